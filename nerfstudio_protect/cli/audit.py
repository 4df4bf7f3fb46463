"""Measure the quality of a protected NeRF or splat and its effect on models. Exits 1 unless it is protected."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from nerfstudio_protect.cli.options import add_overwrite_argument
from nerfstudio_protect.errors import InvalidArgumentError

EXIT_NOT_PROTECTED = 1
REPORT_TITLE = b"<title>Audit of "
RESULT_KEYS = {"views", "quality", "models", "detectors", "verdicts"}
API_OPTIONS = ("models", "label", "views", "boxes", "original", "targets", "edits", "edited_views", "gallery")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scene", type=Path, metavar="SCENE", help="a protected run's config.yml, a baked run, or a splat file")
    add(
        "--original",
        type=Path,
        metavar="PATH",
        help="for a baked run, its protected run or base run; for a splat file, the unprotected file",
    )
    add(
        "--report", type=Path, metavar="OUT.html", help="write an HTML report to this path, and the results as OUT.json"
    )
    add("--json", action="store_true", help="print the results as JSON instead of text")
    add(
        "--label",
        help="class name of the scene, with comma-separated synonyms (default: the run's label, or else the class "
        "that the models agree on)",
    )
    add(
        "--models",
        nargs="*",
        metavar="NAME",
        help="models to evaluate in addition to the targets (default: unseen models of four families, or the 3D "
        "detectors, or both)",
    )
    add("--targets", nargs="+", metavar="NAME", help="the targets of training, where no protected run records them")
    add("--boxes", type=Path, metavar="FILE.json", help="ground-truth boxes for 3D detectors (default: the run's)")
    add("--views", type=int, metavar="N", help="maximum number of held-out views (default: 25)")
    add("--edited-views", type=int, metavar="N", help="views for each edit and for slow models (default: 6)")
    add(
        "--edits",
        nargs="*",
        metavar="NAME",
        help="edits to apply (default: 'jpeg 50' blur 'crop 10%%' halve 'non-local means' bilateral close-up 1080p)",
    )
    add(
        "--gallery",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="images of other scenes, among which image encoders retrieve (default: 24 generated scenes)",
    )
    add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.utils.atomic_write import atomic_write, validate_output_path

    report_path, overwrite = arguments.report, arguments.overwrite
    inputs = [path for path in (arguments.scene, arguments.original, arguments.boxes) if path]
    if report_path is not None:
        if report_path.suffix.lower() not in (".html", ".htm"):
            raise InvalidArgumentError(f"--report must end in .html, got {report_path}")
        for path in (report_path, report_path.with_suffix(".json")):
            validate_output_path(path, inputs, overwrite=overwrite, is_previous_output=_is_report)
    options = {name: value for name in API_OPTIONS if (value := getattr(arguments, name)) is not None}
    with contextlib.redirect_stdout(sys.stderr):  # nerfstudio logs to stdout.
        from nerfstudio_protect.studio.aegis.api import audit

        result = audit(arguments.scene, **options)
    print(json.dumps(result.as_json()) if arguments.json else result.as_text())
    if report_path is not None:
        contents = {
            report_path: result.as_html(str(arguments.scene)),
            report_path.with_suffix(".json"): json.dumps(result.as_json(), indent=1),
        }
        for path, text in contents.items():
            with atomic_write(path, inputs, overwrite=overwrite, is_previous_output=_is_report) as temp_path:
                temp_path.write_text(text, encoding="utf8", errors="backslashreplace")
    return 0 if result.is_protected else EXIT_NOT_PROTECTED


def _is_report(path: Path) -> bool:
    """Return whether `path` is the page or the JSON file of an earlier audit."""
    try:
        content = path.read_bytes()
        return RESULT_KEYS.issubset(json.loads(content)) if path.suffix == ".json" else REPORT_TITLE in content[:1024]
    except (OSError, ValueError, TypeError):
        return False

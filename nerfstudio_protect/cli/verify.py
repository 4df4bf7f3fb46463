"""Search scenes, images and videos for marks. Exits 0 if one is found, 1 if none is, and 2 after any error."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice, tee
from pathlib import Path
from typing import TYPE_CHECKING

from nerfstudio_protect.cli import EXIT_ERROR, options
from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.formats.registry import READABLE_SUFFIXES

if TYPE_CHECKING:
    from nerfstudio_protect.watermark.catalogue.checking import Outcome
    from nerfstudio_protect.watermark.schemes import Scheme
    from nerfstudio_protect.watermark.suspect_verifier import SuspectVerifier
    from nerfstudio_protect.watermark.verdict_files import VerdictFiles

KEY_OPTIONS = ("message", "payload", "scheme", "weights", "image_out")
CLAIM_OPTIONS = ("certificate", "first_seen")
REPORT_OPTIONS = ("claimant", "url", "hide_buyer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Scenes are identified by their content: {', '.join(READABLE_SUFFIXES)}; also inside zip, tar, compressed "
        "files and HTML pages. Without --scheme, every scheme that a ledger lists is searched."
    )
    parser.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="scenes, images, videos, archives, pages or directories"
    )
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("--key", type=Path, nargs="+", action="extend", help="keys, or directories of keys")
    group.add_argument("--claim", type=Path, metavar="claim.zip", help="check this claim, without a key")
    options.add_buyer_arguments(parser, required=False, purpose="to test for")
    add_original_arguments(parser)
    options.add_certificate_argument(parser)
    parser.add_argument(
        "--first-seen",
        type=parse_date,
        metavar="DATE",
        help="with --claim: the earliest date on which the suspect's content existed (ISO 8601; UTC by default)",
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON per suspect, and nothing else")
    parser.add_argument("--mask", type=Path, metavar="OUT.npy", help="write one boolean per row, true where marked")
    parser.add_argument("--highlight", type=Path, metavar="OUT.ply", help="write the scene with each match colored")
    parser.add_argument("--image-out", type=Path, metavar="OUT.png", help="write the image that a learned mark encodes")
    parser.add_argument("--report", type=Path, metavar="OUT.html", help="write a self-contained evidence page")
    add_evidence_arguments(parser)
    options.add_overwrite_argument(parser)
    options.add_worker_arguments(parser)


def add_original_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--original` and `--cameras`."""
    parser.add_argument(
        "--original",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="the unmarked scene, or a directory of them, if no ledger gives its path (repeatable)",
    )
    options.add_cameras_argument(parser)


def add_evidence_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that the evidence page shows."""
    parser.add_argument("--claimant", metavar="TEXT", help="your name, for the evidence page")
    parser.add_argument("--url", help="where the suspect was found, for the evidence page; it is never opened")
    parser.add_argument("--hide-buyer", action="store_true", help="omit the buyer from the evidence")


def parse_date(text: str) -> datetime:
    """Parse an ISO 8601 date or time, in UTC unless it has an offset."""
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def print_outcomes(outcomes: Iterable[Outcome], as_json: bool = False) -> int:
    """Print each outcome as it arrives, and return the exit status for all of them."""
    from tqdm import tqdm

    has_match = has_error = False
    for outcome in outcomes:
        has_match, has_error = has_match or outcome.result.get("found", False), has_error or outcome.has_error
        with tqdm.external_write_mode(nolock=True):  # Creating tqdm's lock would start a process.
            if outcome.has_error and not as_json:
                print(f"ns-protect: {outcome.text}", file=sys.stderr)
            else:
                print(json.dumps(outcome.result) if as_json else outcome.text, flush=True)
    return EXIT_ERROR if has_error else int(not has_match)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.watermark.catalogue.checking import check_files
    from nerfstudio_protect.watermark.verdict_files import VerdictFiles

    _validate_option_combinations(arguments)
    scheme = options.create_scheme(arguments, bool(arguments.image_out))
    verifier = _create_verifier(arguments, scheme)
    verdict_files = VerdictFiles(arguments.mask, arguments.highlight, arguments.image_out, arguments.overwrite)
    _validate_outputs(arguments, verifier, verdict_files)
    if verdict_files.paths:
        outcomes = _check_single_suspect(arguments, verifier, verdict_files)
    else:
        outcomes = check_files(
            arguments.files, verifier, options.create_workers(arguments, scheme), bool(arguments.report)
        )
    if not arguments.report:
        return print_outcomes(outcomes, arguments.json)
    from nerfstudio_protect.watermark.report import write_report

    outcomes_to_print, outcomes_to_report = tee(outcomes)
    exit_status = print_outcomes(outcomes_to_print, arguments.json)
    sections = [outcome.section for outcome in outcomes_to_report if outcome.section]
    write_report(
        arguments.report,
        [],
        sections,
        claimant=arguments.claimant or verifier.claimant,
        url=arguments.url or verifier.url,
        hide_buyer=arguments.hide_buyer,
        overwrite=arguments.overwrite,
    )
    return exit_status


def _validate_option_combinations(arguments: argparse.Namespace) -> None:
    for required_option, names in (("key", KEY_OPTIONS), ("claim", CLAIM_OPTIONS), ("report", REPORT_OPTIONS)):
        for name in names:
            if getattr(arguments, name) and not getattr(arguments, required_option):
                raise InvalidArgumentError(f"--{name.replace('_', '-')} requires --{required_option}")


def _create_verifier(arguments: argparse.Namespace, scheme: Scheme) -> SuspectVerifier:
    originals, cameras = arguments.original, options.read_cameras_argument(arguments)
    if arguments.claim:
        from nerfstudio_protect.watermark.claims.verification import ClaimVerifier

        return ClaimVerifier(
            arguments.claim,
            originals=originals,
            certificates=arguments.certificate,
            first_seen=arguments.first_seen,
            cameras=cameras,
        )
    from nerfstudio_protect.watermark.keys import load_keys
    from nerfstudio_protect.watermark.verification import Verifier

    is_scheme_selected = arguments.scheme or arguments.weights or arguments.image_out
    return Verifier(
        load_keys(arguments.key),
        arguments.message,
        options.parse_payload_argument(arguments, scheme),
        scheme if is_scheme_selected else None,
        originals=originals,
        cameras=cameras,
    )


def _validate_outputs(arguments: argparse.Namespace, verifier: SuspectVerifier, verdict_files: VerdictFiles) -> None:
    outputs = [*verdict_files.paths, *filter(None, [arguments.report])]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InvalidArgumentError(f"output paths must be distinct, got {', '.join(map(str, outputs))}")
    sources = [*arguments.files, *filter(None, [arguments.cameras])]
    verdict_files.validate_paths(verifier, sources)
    if arguments.report:
        from nerfstudio_protect.watermark.report import is_report

        verifier.validate_output(arguments.report, sources, arguments.overwrite, is_report)


def _check_single_suspect(
    arguments: argparse.Namespace, verifier: SuspectVerifier, verdict_files: VerdictFiles
) -> Iterator[Outcome]:
    from nerfstudio_protect.splats.formats.contents import ItemKind, iter_items
    from nerfstudio_protect.watermark.catalogue.checking import create_outcome
    from nerfstudio_protect.watermark.suspect_verifier import SkippedFile
    from nerfstudio_protect.watermark.verdicts import Verdict

    items = (item for path in arguments.files for item in iter_items(path) if item.kind is not ItemKind.OTHER)
    first_items = list(islice(items, 2))
    if arguments.scheduler or [item.kind for item in first_items] not in ([ItemKind.SCENE], [ItemKind.UNREADABLE]):
        raise InvalidArgumentError(
            "--mask, --highlight and --image-out require exactly one file with one scene, and no --scheduler"
        )
    result = verifier.verify_item(first_items[0])
    assert not isinstance(result, SkippedFile)
    yield create_outcome(result, bool(arguments.report))
    if isinstance(result, Verdict):
        verdict_files.write_outputs(result)

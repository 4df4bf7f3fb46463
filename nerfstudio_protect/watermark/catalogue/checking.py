"""Verification of many files, in parallel and resumably."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nerfstudio_protect import __version__
from nerfstudio_protect.errors import ProtectError, escape_control_characters
from nerfstudio_protect.splats.formats import estimate_working_memory
from nerfstudio_protect.splats.formats.contents import list_paths
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.catalogue.journal import Journal
from nerfstudio_protect.watermark.formatting import format_verdict, serialize_verdict
from nerfstudio_protect.watermark.suspect_verifier import Failure, SkippedFile, SuspectVerifier, create_no_suspect_error
from nerfstudio_protect.watermark.verdicts import Verdict
from nerfstudio_protect.workers import Workers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """The result for one suspect, in serializable form."""

    result: dict[str, Any]
    """The object that `ns-protect verify --json` prints."""
    text: str
    """The lines that `ns-protect verify` prints."""
    section: dict[str, Any] | None = None
    """The suspect's section of the evidence page, if it was requested."""

    @property
    def has_error(self) -> bool:
        """Whether `result` contains an error instead of a verdict."""
        return "error" in self.result


@dataclass(frozen=True)
class _FileResult:
    outcomes: list[Outcome]
    skipped_count: int = 0


def create_outcome(result: Verdict | Failure, evidence: bool = False) -> Outcome:
    """Serialize `result`, and render its section of the evidence page if `evidence` is set."""
    section = None
    if evidence:
        from nerfstudio_protect.watermark.report import describe

        section = describe(result)
    if isinstance(result, Verdict):
        return Outcome(serialize_verdict(result), format_verdict(result), section)
    name, text = escape_control_characters(result.name), str(result.error)
    text = text if name in text else f"cannot verify {name}: {text}"
    return Outcome({"file": result.name, "error": text}, text, section)


def check_files(
    files: Iterable[str | Path], verifier: SuspectVerifier, workers: Workers | None = None, evidence: bool = False
) -> Iterator[Outcome]:
    """Verify every scene, image and video in `files`, and log the number of other files.

    An interrupted run resumes with the files that it had not finished.

    Args:
        files: Files, archives and directories. One that contains no suspect produces an error outcome.
        verifier: A `Verifier` or a `ClaimVerifier`.
        workers: The worker pool. Defaults to all local cores.
        evidence: Whether to fill `Outcome.section` for `write_report`.

    Returns:
        One outcome per suspect, in the order of `files`.

    Raises:
        ProtectError: The cluster of `workers` failed.
    """
    paths_by_input = {Path(file): list_paths(Path(file)) for file in files}
    paths = list(dict.fromkeys(path for input_paths in paths_by_input.values() for path in input_paths))
    results = zip(paths, _iter_file_results(paths, verifier, workers or Workers(), evidence), strict=True)
    pending_results = iter(track_progress(results, "Verifying", len(paths)))
    has_suspects: dict[Path, bool] = {}
    skipped_count = 0
    for input_path, input_paths in paths_by_input.items():
        for path in input_paths:
            if path not in has_suspects:
                _, result = next(pending_results)
                has_suspects[path] = bool(result.outcomes)
                skipped_count += result.skipped_count
                yield from result.outcomes
        if not any(has_suspects[path] for path in input_paths):
            yield create_outcome(Failure(str(input_path), create_no_suspect_error(str(input_path))), evidence)
    next(pending_results, None)  # Runs the generator's cleanup.
    if skipped_count and any(has_suspects.values()):
        logger.info("Other files, which were skipped: %d.", skipped_count)


def _iter_file_results(
    paths: Sequence[Path], verifier: SuspectVerifier, workers: Workers, evidence: bool
) -> Iterator[_FileResult]:
    """Yield the result of each of `paths` in order, from the journal or from `workers`."""
    journal = Journal([__version__, verifier.get_cache_key(), evidence], paths)
    results_by_path = {
        path: _FileResult([Outcome(**outcome) for outcome in record["outcomes"]], record["skipped_count"])
        for path in paths
        if (record := journal.read_result(path))
    }
    check_file = partial(_check_file, verifier, evidence, Path.cwd() if workers.scheduler else None)
    completed_tasks = workers.run(
        check_file, [path for path in paths if path not in results_by_path], estimate_working_memory(paths)
    )
    for path in paths:
        while path not in results_by_path:
            completed_path, result = next(completed_tasks)
            if isinstance(result, ProtectError):
                result = _FileResult([create_outcome(Failure(str(completed_path), result), evidence)])
            elif result.outcomes and not any(outcome.has_error for outcome in result.outcomes):
                journal.write_result(completed_path, asdict(result))
            results_by_path[completed_path] = result
        yield results_by_path.pop(path)
    next(completed_tasks, None)  # Shuts the workers down.
    journal.delete_results()


def _check_file(verifier: SuspectVerifier, evidence: bool, working_directory: Path | None, path: Path) -> _FileResult:
    """Verify `path`, which is relative to `working_directory` if that is given."""
    outcomes, skipped_count = [], 0
    for result in verifier.iter_results(working_directory / path if working_directory else path, str(path)):
        if isinstance(result, SkippedFile):
            skipped_count += 1
        else:
            outcomes.append(create_outcome(result, evidence))
    return _FileResult(outcomes, skipped_count)

"""The base class of the key-based and the claim-based verifier."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from nerfstudio_protect.errors import IncompleteSearchError, ProtectError, UnreadableFileError
from nerfstudio_protect.splats.formats.contents import Item, identify_path, iter_items
from nerfstudio_protect.utils.atomic_write import validate_output_path
from nerfstudio_protect.watermark.suspects import Suspect, VideoSuspect, read_suspect
from nerfstudio_protect.watermark.verdicts import Verdict

MAX_LISTED_REASON_COUNT = 3


@dataclass(frozen=True)
class Failure:
    """A suspect that could not be read, or that had no match in an incomplete search."""

    name: str
    error: ProtectError


@dataclass(frozen=True)
class SkippedFile:
    """A file that is not a 3D file, a video, or an image that is large enough to contain a mark."""

    name: str


class SuspectVerifier(ABC):
    """Reads suspects and searches them. Instances can be pickled and sent to worker processes."""

    claimant: str | None = None
    url: str | None = None
    """`claimant` and `url` come from a claim, and are the default values for the evidence page."""

    @abstractmethod
    def search(self, suspect: Suspect) -> Verdict:
        """Search `suspect`, and list each search that could not run in `Verdict.skipped_searches`."""

    @abstractmethod
    def get_cache_key(self) -> object:
        """Return all inputs of a verdict other than the suspect, as a JSON value without secrets."""

    @abstractmethod
    def get_input_paths(self) -> list[Path]:
        """Return the keys, ledgers, claims and originals that a search can read, which no output may replace."""

    def validate_output(
        self, path: Path, sources: Sequence[Path], overwrite: bool, is_previous_output: Callable[[Path], bool]
    ) -> None:
        """Apply `validate_output_path` to `path`, with the files of `sources` and of this verifier as the inputs."""
        inputs = [*self.get_input_paths(), *sources]
        if path.exists() and not is_previous_output(path):  # An earlier output in a searched directory is not an input.
            inputs += [Path(file.name) for source in sources for item in identify_path(source) for file in item.files]
        validate_output_path(path, inputs, overwrite=overwrite, is_previous_output=is_previous_output)

    def iter_results(
        self, source: str | Path | BinaryIO, name: str | None = None
    ) -> Iterator[Verdict | Failure | SkippedFile]:
        """Verify each scene, image and video in `source`. An error in one does not stop the others.

        Args:
            source: A file, directory, archive or web page, as a path or a seekable binary file object.
            name: The name of `source` in the results. By default, its path.

        Returns:
            One result per file or archive member.
        """
        return map(self.verify_item, iter_items(source, name))

    def verify(self, source: str | Path | BinaryIO) -> Verdict:
        """Verify one scene, image or video.

        Args:
            source: A path or a seekable binary file object.

        Returns:
            The verdict. If `source` contains several suspects, the verdict of the first that has a match, or else of
            the first; `iter_results` yields all of them.

        Raises:
            UnreadableFileError: Nothing matched, and `source` contains an unreadable suspect or none at all.
            IncompleteSearchError: Nothing matched, and a required search could not run.
            LedgerError: A ledger cannot be read.
        """
        verdict, failure = None, None
        for result in self.iter_results(source):
            if isinstance(result, Failure):
                failure = failure or result
            elif isinstance(result, Verdict):
                if result.found:
                    return result
                verdict = verdict or result
        if failure:
            raise failure.error
        if verdict is None:
            raise create_no_suspect_error(str(source) if isinstance(source, str | Path) else "the file object")
        return verdict

    def verify_item(self, item: Item) -> Verdict | Failure | SkippedFile:
        """Read and search one item of `iter_items`. An incomplete search without a match is a failure."""
        try:
            if not (suspect := read_suspect(item)):
                return SkippedFile(item.name)
            verdict = self.search(suspect)
        except ProtectError as error:
            return Failure(item.name, error)
        verdict.attributions.sort(key=lambda attribution: attribution.match.log10_p)
        if isinstance(suspect, VideoSuspect) and not verdict.found:
            verdict.notes.append(f"The search covered {len(suspect.images)} evenly spaced frames.")
        if reasons := join_reasons(verdict.skipped_searches):
            if not verdict.found:
                sentences = [f"cannot search {item.name} in full: {reasons}.", *verdict.notes]
                return Failure(item.name, IncompleteSearchError(" ".join(sentences)))
            verdict.notes.append(f"Other marks may have been missed: {reasons}.")
        return verdict


def create_no_suspect_error(name: str) -> UnreadableFileError:
    """Return the error for an input `name` in which nothing can be verified."""
    return UnreadableFileError(f"cannot verify {name}: the input contains no scene, image or video")


def join_reasons(reasons: Sequence[str]) -> str:
    """Join up to `MAX_LISTED_REASON_COUNT` `reasons` with semicolons, and append the number omitted."""
    omitted_count = len(reasons) - MAX_LISTED_REASON_COUNT
    return "; ".join(reasons[:MAX_LISTED_REASON_COUNT]) + (f"; and {omitted_count:,} more" if omitted_count > 0 else "")

"""The issuing transaction, which `embed`, catalogues, training and baking share.

A copy is written to a temporary path and read back, its entry is committed to the ledger, and only then is it renamed
to its output path. A process that is killed at any point therefore leaves no copy without an entry.
"""

import logging
import tempfile
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from nerfstudio_protect.errors import ConflictingMarkError, ProtectError, UnreadableFileError
from nerfstudio_protect.splats.formats import arranged_for, check_copy, read_splats, stored_files, write_splats
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.atomic_write import atomic_write, validate_output_path
from nerfstudio_protect.watermark.keys import Key, format_payload, normalize_message, resolve_payload
from nerfstudio_protect.watermark.ledger import (
    CopyRecord,
    Entry,
    Ledger,
    compute_original_sha256,
    compute_sha256,
    format_path,
    get_first_message,
)
from nerfstudio_protect.watermark.matches import Match
from nerfstudio_protect.watermark.radiance.field import add_radiance_mark
from nerfstudio_protect.watermark.scheme_loading import load_scheme
from nerfstudio_protect.watermark.schemes import KEYED, MarkResult, Scheme, confirm_mark
from nerfstudio_protect.watermark.seeds import derive_seeds

DEFAULT_LAYERS = ("native", "radiance")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Buyer:
    """The recipient of a copy."""

    payload: int
    message: str | None
    """Normalized. None if the payload was given directly."""


@dataclass(frozen=True)
class Original:
    """An unmarked scene on disk, which detection of the radiance layer needs."""

    path: Path
    sha256: str

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Hash the scene at `path`. Raises UnreadableFileError if it cannot be read."""
        try:
            return cls(path, compute_original_sha256(stored_files(path)))
        except OSError as error:
            raise UnreadableFileError(f"cannot read {path}: {str(error.strerror).lower()}") from None


@dataclass(frozen=True)
class WrittenCopy:
    """A copy that was written and read back."""

    match: Match
    sha256: str


def log_omissions(original: Original, omissions: Iterable[str]) -> None:
    """Log a warning for each item of `omissions`, the result of `check_conversion`."""
    for omission in omissions:
        logger.warning("Converting %s: %s.", original.path, omission)


class Issuer:
    """Issues copies under one key. It can be pickled, so that workers can check, mark and write scenes.

    Args:
        key: Secret key from `load_key`.
        scheme: Scheme of the native layer.
        overwrite: Whether an output may replace a file that is not the same buyer's copy of the same original.
        radiance: Whether `mark_scene` adds the radiance layer.

    Raises:
        LedgerError: The key's ledger is missing, read-only, modified, or belongs to another key.
    """

    def __init__(self, key: Key, scheme: Scheme = KEYED, *, overwrite: bool = False, radiance: bool = True) -> None:
        self.key, self.scheme, self.overwrite, self.radiance = key, scheme, overwrite, radiance
        self.ledger = Ledger(key)
        self.ledger.validate_writable()
        # Read here, because the workers of a cluster may have no access to the ledger.
        self._scheme_records = self.ledger.get_schemes()
        bit_counts = {KEYED.bits, scheme.bits, *(record.bits for record in self._scheme_records)}
        self._issued_payloads = {bits: self.ledger.get_payloads(bits) for bits in bit_counts}
        self._hash_cache: dict[tuple[int, ...], str] = {}

    def resolve_buyer(self, message: str | None = None, payload: int | None = None) -> Buyer:
        """Identify the buyer of a copy.

        Args:
            message: Buyer identifier, from which the payload is derived. Excludes `payload`.
            payload: Integer below `2 ** scheme.bits`. Excludes `message`.

        Returns:
            The payload and the normalized message. With neither argument, the scheme's own message is used.

        Raises:
            InvalidArgumentError: The arguments are invalid, or the ledger has the payload under another message.
        """
        if message is None and payload is None:
            message = self.scheme.message
        buyer = Buyer(
            resolve_payload(self.key, message, payload, self.scheme.bits), message and normalize_message(message)
        )
        self.ledger.validate_message(self._format_payload(buyer), buyer.message)
        return buyer

    def save_original(self, splats: Splats) -> Original:
        """Save an unmarked scene that exists only in memory in the ledger's `originals_directory`. Idempotent."""
        self.ledger.migrate()
        self.ledger.originals_directory.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.ledger.originals_directory, prefix=".partial-") as temp_directory:
            write_splats(splats, temp_path := Path(temp_directory, "original.ply"))
            sha256 = compute_sha256([temp_path])
            return Original(temp_path.replace(self.ledger.get_saved_original_path(sha256)), sha256)

    def get_saved_original(self, sha256: str) -> Original:
        """Return an earlier result of `save_original`. Raises UnreadableFileError if it is missing or has changed."""
        original = Original.from_path(self.ledger.get_saved_original_path(sha256))
        if original.sha256 != sha256:
            raise UnreadableFileError(f"the original {original.path} has changed: its SHA-256 is {original.sha256}")
        return original

    def check_unmarked(self, splats: Splats, buyers: Collection[Buyer], name: str, sha256: str | None = None) -> None:
        """Reject a scene with another buyer's mark, which would remain in the new copy and implicate that buyer.

        Args:
            splats: The scene to be marked.
            buyers: The recipients of the new copies.
            name: Name of the scene in the error message.
            sha256: Hash of the scene's file. With it, a recorded copy or a known original needs no search.

        Raises:
            ConflictingMarkError: This key has marked the scene for another buyer, with any scheme in the ledger.
        """
        if sha256 is not None:
            for entry in self.ledger.find_copies(sha256):
                self._check_same_buyer(entry.payload, entry.scheme, buyers, name)
            # A marked scene is only ever issued to its own buyer, so one that was issued to two has passed this check.
            if self.ledger.has_multiple_buyers(sha256):
                return
        for scheme in self._load_schemes():
            payloads = self._issued_payloads[scheme.bits]
            for match in scheme.find_marks(splats, {self.key: payloads}):
                if not scheme.capabilities.has_weak_p_values or match.payload in payloads:
                    self._check_same_buyer(match.payload_hex, scheme.name, buyers, name)

    def describe_other_buyer(self, payload_hex: str, buyers: Collection[Buyer]) -> str | None:
        """Return the quoted message or the payload of `payload_hex`, or None if it belongs to each of `buyers`."""
        # A message's shorter payload is a prefix of its longer one.
        digit_count = min(len(payload_hex), self.scheme.bits // 4)
        if all(self._format_payload(buyer)[:digit_count] == payload_hex[:digit_count] for buyer in buyers):
            return None
        message = get_first_message(self.ledger.find_entries(int(payload_hex, 16), 4 * len(payload_hex)))
        return f'"{message}"' if message else f"payload {payload_hex}"

    def mark_scene(self, splats: Splats, original: Original, buyer: Buyer, output: Path | None = None) -> MarkResult:
        """Add the radiance layer and then the native layer.

        Args:
            splats: All Gaussians of `original`, because the layout of the radiance field depends on them.
            original: The file that detection will read.
            buyer: The recipient.
            output: If given, the rows are selected and ordered for its format before the native layer is added.

        Returns:
            The marked scene and its layers.

        Raises:
            EmbeddingError: The scheme cannot mark the scene.
        """
        if self.radiance:
            splats = add_radiance_mark(splats, original.sha256, derive_seeds(self.key, [buyer.payload]))
        result = self.scheme.mark_splats(arranged_for(splats, output) if output else splats, self.key, buyer.payload)
        return replace(result, layers=(*result.layers, "radiance")) if self.radiance else result

    def write_copy(self, marked_splats: Splats, temp_path: Path, buyer: Buyer, output: Path) -> WrittenCopy:
        """Write a marked scene, and check the file by reading it back.

        Args:
            marked: The marked scene.
            temp_path: The path that `stage_copy` or `commit_copy` yields.
            buyer: The buyer whose mark the file must contain.
            output: The final path, which error messages name.

        Returns:
            The match in the file, and the file's hash.

        Raises:
            EmbeddingError: The file does not contain the mark, or differs from `marked_splats` beyond the tolerance.
        """
        write_splats(marked_splats, temp_path)
        with ThreadPoolExecutor(1) as executor:
            sha256 = executor.submit(compute_sha256, [temp_path])
            copy = read_splats(temp_path)
            check_copy(marked_splats, copy, output)
            match = confirm_mark(copy, self.key, buyer.payload, str(output), self.scheme)
            return WrittenCopy(match, sha256.result())

    def find_copy_entries(self, path: Path) -> list[Entry]:
        """Return the entries that record the current content of the file or directory `path` as a copy."""
        if path.is_dir():
            return self.ledger.find_copies(compute_sha256([path]))
        file_stat = path.stat()
        file_state = (
            file_stat.st_dev,
            file_stat.st_ino,
            file_stat.st_size,
            file_stat.st_mtime_ns,
            file_stat.st_ctime_ns,
        )
        if file_state not in self._hash_cache:
            self._hash_cache[file_state] = compute_sha256([path])
        return self.ledger.find_copies(self._hash_cache[file_state])

    def is_copy(self, original: Original | None, buyer: Buyer, path: Path) -> bool:
        """Return whether `path` contains a recorded copy of `original` for `buyer`."""
        if original is None or not path.exists():
            return False
        expected_identity = (self._format_payload(buyer), original.sha256)
        return any((entry.payload, entry.source_sha256) == expected_identity for entry in self.find_copy_entries(path))

    def validate_output(
        self, original: Original | None, buyer: Buyer, output: Path, inputs: Collection[Path] = ()
    ) -> None:
        """Apply the overwrite policy of `commit_copy` before any work. Raises as `validate_output_path` does."""
        is_copy = partial(self.is_copy, original, buyer)
        inputs = self._list_inputs(original, inputs)
        validate_output_path(output, inputs, overwrite=self.overwrite, is_previous_output=is_copy)

    def stage_copy(
        self, original: Original, buyer: Buyer, output: Path, inputs: Collection[Path] = ()
    ) -> AbstractContextManager[Path]:
        """Return the `atomic_write` of `commit_copy`, for callers that call `record_copy` with a known hash."""
        is_copy = partial(self.is_copy, original, buyer)
        inputs = self._list_inputs(original, inputs)
        return atomic_write(output, inputs, overwrite=self.overwrite, is_previous_output=is_copy)

    def record_copy(
        self, original: Original, buyer: Buyer, output: Path | None, sha256: str | None, layers: tuple[str, ...]
    ) -> None:
        """Commit the entry of the copy that has the hash `sha256`. `output` is None for a file object. Idempotent."""
        record = CopyRecord(
            payload=self._format_payload(buyer),
            message=buyer.message,
            source=format_path(original.path),
            source_sha256=original.sha256,
            output=format_path(output) if output else "",
            output_sha256=sha256,
            scheme=self.scheme.name,
            layers=layers,
            weights=format_path(self.scheme.weights) if self.scheme.weights else None,
        )
        self.ledger.append([record])

    def reserve_entry(self, original: Original, buyer: Buyer, output: Path) -> None:
        """Record an unfinished copy, before marked data such as a checkpoint is stored outside `commit_copy`."""
        self.record_copy(original, buyer, output, None, DEFAULT_LAYERS)

    @contextmanager
    def commit_copy(
        self,
        original: Original,
        buyer: Buyer,
        output: Path,
        layers: tuple[str, ...] = DEFAULT_LAYERS,
        inputs: Collection[Path] = (),
    ) -> Iterator[Path]:
        """Record the file or directory that the block creates at the yielded path, then rename it to `output`.

        Args:
            original: The scene that the copy is made from.
            buyer: The recipient.
            output: Final path of the copy.
            layers: The watermark layers that the copy contains.
            inputs: Additional paths that `output` must never replace.

        Yields:
            A temporary path with the same name as `output`.

        Raises:
            OutputExistsError: `output` exists, and the overwrite policy protects it.
            LedgerError: The entry could not be committed. `output` is then unchanged.
        """
        with self.stage_copy(original, buyer, output, inputs) as temp_path:
            yield temp_path
            self.record_copy(original, buyer, output, compute_sha256([temp_path]), layers)

    def _format_payload(self, buyer: Buyer) -> str:
        return format_payload(buyer.payload, self.scheme.bits)

    def _list_inputs(self, original: Original | None, inputs: Collection[Path]) -> list[Path]:
        original_paths = [original.path, *stored_files(original.path)] if original else []
        return [*inputs, *original_paths, *self.ledger.files]

    def _load_schemes(self) -> Iterator[Scheme]:
        """Yield the keyed scheme first, so that a conflict with it is found before torch is imported."""
        schemes = {KEYED.name: KEYED, self.scheme.name: self.scheme}
        yield from list(schemes.values())
        for record in self._scheme_records:
            try:
                if record.name not in schemes and (scheme := load_scheme(record)).name not in schemes:
                    yield schemes.setdefault(scheme.name, scheme)
            except ProtectError as error:
                logger.warning("The source was not searched for one of the ledger's schemes: %s", error)

    def _check_same_buyer(self, payload_hex: str, scheme_name: str, buyers: Collection[Buyer], name: str) -> None:
        if other_buyer := self.describe_other_buyer(payload_hex, buyers):
            mark_kind = "mark" if scheme_name == KEYED.name else "learned mark"
            raise ConflictingMarkError(
                f"{name} already contains this key's {mark_kind} for {other_buyer}; mark the original instead"
            )

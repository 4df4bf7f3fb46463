"""Locating, reading and appending to the ledger of a key."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from enum import Enum
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.errors import InvalidArgumentError, LedgerError
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.ledger.chain import Head
from nerfstudio_protect.watermark.ledger.database import Database, open_database
from nerfstudio_protect.watermark.ledger.entries import FORMAT_VERSION, CopyRecord, Entry, SchemeRecord

if TYPE_CHECKING:
    from jaxtyping import UInt64

    from nerfstudio_protect.watermark.ledger.proof import EntryProof

FILE_MODE = 0o600

logger = logging.getLogger(__name__)


class LedgerStatus(Enum):
    """Whether a ledger is complete. Each value continues the phrase "the ledger PATH"."""

    OK = "is complete"
    MISSING = "is missing"
    FOREIGN = "belongs to another key"
    MODIFIED = "was modified outside ns-protect"
    FORKED = "is forked: a second ledger exists beside the symbolic link to the key"


class Ledger:
    """The ledger of a key. No connection stays open between calls, and reading never creates or migrates the file.

    Args:
        key: A key from `load_key` or `create_key`.

    Raises:
        InvalidArgumentError: `key` has no file.
    """

    def __init__(self, key: Key) -> None:
        if key.path is None:
            raise InvalidArgumentError(f"the key {key.fingerprint} has no file, and therefore no ledger")
        self.key = key
        # When the key is a symbolic link, the ledger can be beside the target or beside the link.
        candidate_paths = [Path(f"{path}.ledger") for path in (key.path.resolve(), key.path.absolute())]
        existing_paths = [path for path in candidate_paths if path.exists()]
        non_empty_paths = [path for path in existing_paths if path.stat().st_size]
        self.path = (non_empty_paths or existing_paths or candidate_paths)[0]
        self._is_forked = len({path.resolve() for path in non_empty_paths}) > 1
        self.backup_path = Path(f"{self.path}.format-1")
        """The content of a format 1 ledger before its migration."""
        self.head_path = Path(f"{self.path}.head")
        """Records the number of signed entries outside the database, where an SQL statement cannot roll it back."""
        self.originals_directory = self.path.with_suffix(".originals")
        """Contains the originals that training and baking save."""
        self.files = [key.path, self.path, self.head_path]
        """The files of the key and the ledger, which no output may replace."""

    def get_status(self, check_index: bool = False) -> LedgerStatus:
        """Check the signed head and the number of entries. `integrity.check_ledger` also checks every signature.

        Args:
            check_index: Whether to also authenticate the payloads, originals, layers and schemes that are searched
                for. This reads every row.
        """
        if not self.path.exists():
            return LedgerStatus.MISSING
        with self.open_for_reading() as database:
            if database.is_foreign:
                return LedgerStatus.FOREIGN
            head = self._read_head(database)
            if not head or head.entry_count != database.read_integer("SELECT count(*) FROM entries"):
                return LedgerStatus.MODIFIED
            if database.format_version == 1 and self.key.has_ledger:  # The key is newer than format 1.
                return LedgerStatus.MODIFIED
            is_signed = database.format_version == FORMAT_VERSION
            if check_index and is_signed and head.index_hash != database.compute_index_hash():
                return LedgerStatus.MODIFIED
        return LedgerStatus.FORKED if self._is_forked else LedgerStatus.OK

    def was_created(self) -> bool:
        """Return whether the key is known to have had a ledger.

        Version 1.0.0 created the ledger with the first copy, so for its keys only neighboring files are evidence.
        """
        if self.key.has_ledger or self.originals_directory.exists():
            return True
        for path in self.path.parent.iterdir():
            if path.name.startswith(self.path.name):
                return True
            if path.suffix == ".ledger" and path.is_file() and self.key.fingerprint.encode() in path.read_bytes():
                return True
        return False

    def get_cache_key(self) -> str:
        """Return a string that changes whenever the file does, for use in cache keys."""
        if not self.path.exists():
            return ""
        with self.open_for_reading() as database:
            file_stat = self.path.stat()
            return f"{self._read_head(database)} {file_stat.st_size} {file_stat.st_mtime_ns}"

    def entries(self, on_invalid: Callable[[LedgerError], None] | None = None) -> list[Entry]:
        """Verify and list the issued copies.

        Args:
            on_invalid: Called with the error of each modified entry, which is omitted. By default, it is raised.

        Returns:
            The entries, oldest first. The entry that reserved a copy is omitted once that copy is finished.

        Raises:
            LedgerError: The file is not a ledger, has a newer format, or has a modified entry.
        """
        with self.open_for_reading() as database:
            rows, head = list(database.read_rows("ORDER BY id DESC")), self._read_head(database)
        # Following the chain backward from the signed head is several times faster than verifying each signature.
        entries, trusted_hash = [], head.last_hash if head else None
        for row in track_progress(rows, "Checking entries"):
            try:
                entries.append(database.verify_row(row, trusted_hash))
                trusted_hash = row["previous"]
            except LedgerError as error:
                if on_invalid is None:
                    raise
                on_invalid(error)
        finished_copies = {
            (entry.payload, entry.source_sha256, entry.output) for entry in entries if entry.output_sha256
        }
        return [
            entry
            for entry in reversed(entries)
            if entry.output_sha256 or (entry.payload, entry.source_sha256, entry.output) not in finished_copies
        ]

    def find_entries(self, payload: int, bits: int = 64, min_format_version: int = 1) -> list[Entry]:
        """Look up and verify the entries of one payload.

        Args:
            payload: The payload of a match.
            bits: Length of the payload.
            min_format_version: Format of the detected mark. Entries that were recorded in an older format cannot
                describe it, and were not signed when they were recorded.

        Returns:
            The entries, oldest first.

        Raises:
            LedgerError: One of the entries was modified or moved.
        """
        return self._find_verified_entries(
            "WHERE payload = ? AND format_version >= ? ORDER BY id", (f"{payload:0{bits // 4}x}", min_format_version)
        )

    def find_copies(self, output_sha256: str) -> list[Entry]:
        """Return the verified entries of the copy that has the hash `output_sha256`."""
        return self._find_verified_entries("WHERE output_sha256 = ? ORDER BY id", (output_sha256,))

    def has_multiple_buyers(self, source_sha256: str) -> bool:
        """Return whether the original with this hash was issued under two 64-bit payloads, in the current format."""
        clauses = "WHERE source_sha256 = ? AND length(payload) = 16 AND format_version = ? GROUP BY payload LIMIT 2"
        return len(self._find_verified_entries(clauses, (source_sha256, FORMAT_VERSION))) == 2

    def get_payloads(
        self, bits: int = 64, source_sha256: str | None = None, layer: str | None = None
    ) -> UInt64[np.ndarray, " payloads"]:
        """List the payloads to search for. They are not verified, so only `find_entries` may name a buyer.

        Args:
            bits: Length of the payloads.
            source_sha256: If given, only payloads of copies of this original.
            layer: If given, only payloads of copies that may contain this watermark layer.

        Returns:
            Distinct payloads in ascending order.
        """
        query = "SELECT group_concat(payload, :padding) FROM entries WHERE length(payload) = :digit_count"
        query += " AND source_sha256 = :source_sha256" if source_sha256 else ""
        query += " AND instr(layers, :layer)" if layer else ""
        padding = "0" * (16 - bits // 4)
        parameters = {"padding": padding, "digit_count": bits // 4, "source_sha256": source_sha256, "layer": layer}
        with self.open_for_reading() as database:
            digits = database.connection.execute(query, parameters).fetchone()[0]
        try:
            payloads = np.frombuffer(bytes.fromhex(padding + digits if digits else ""), ">u8").astype(np.uint64)
        except ValueError:
            raise LedgerError(f"the ledger {self.path} was modified: a payload is not hexadecimal") from None
        # Requesting the counts selects the sorting algorithm, which is several times faster than the hashing one.
        return np.unique(payloads, return_counts=True)[0]

    def get_originals(self) -> dict[str, list[Path]]:
        """Return the paths at which each original with a radiance layer may be found, by its SHA-256."""
        originals: dict[str, list[Path]] = {}
        with self.open_for_reading() as database:
            for sha256, source, layers in database.connection.execute(
                "SELECT DISTINCT source_sha256, source, layers FROM entries"
            ):
                if "radiance" in str(layers):
                    originals.setdefault(str(sha256), []).append(Path(str(source)))
        return {
            sha256: list(dict.fromkeys([*paths, self.get_saved_original_path(sha256)]))
            for sha256, paths in originals.items()
        }

    def get_saved_original_path(self, sha256: str) -> Path:
        """Return the path in `originals_directory` for the original that has the hash `sha256`."""
        return self.originals_directory / f"{sha256}.ply"

    def get_schemes(self) -> list[SchemeRecord]:
        """Return each distinct scheme that the entries record."""
        with self.open_for_reading() as database:
            rows = database.connection.execute(
                "SELECT DISTINCT scheme, length(payload), weights FROM entries WHERE length(payload) BETWEEN 1 AND 16"
            )
            return [
                SchemeRecord(str(name), 4 * length, weights and Path(str(weights))) for name, length, weights in rows
            ]

    def export_proof(self, entry: Entry, hide_buyer: bool = False) -> EntryProof:
        """Return the proof with which a third party verifies `entry`. See `export.export_proof`."""
        from nerfstudio_protect.watermark.ledger.export import export_proof

        with self.open_for_reading() as database:
            return export_proof(database, entry.number, hide_buyer)

    def create_empty_file(self) -> None:
        """Create an empty ledger. Raises LedgerError if the file exists."""
        try:
            self.path.touch(FILE_MODE, exist_ok=False)
        except FileExistsError:
            raise LedgerError(f"the ledger {self.path} already exists; rename it before creating a new one") from None
        self.head_path.unlink(missing_ok=True)

    def validate_writable(self) -> None:
        """Check that `append` would extend the key's existing record. Nothing is written.

        Raises:
            LedgerError: The ledger is missing, belongs to another key, has no valid head, or is read-only.
        """
        status = self.get_status()
        if status is LedgerStatus.MISSING and self.was_created() and not self.path.exists():
            raise self._create_status_error(status)
        with self.open_for_reading() as database:
            self._require_head(database)
        if not all(os.access(path, os.W_OK) for path in (self.path.parent, self.path) if path.exists()):
            raise LedgerError(f"cannot write the ledger {self.path}: the file or its directory is read-only")
        if status in (LedgerStatus.MODIFIED, LedgerStatus.FORKED):
            logger.warning("The ledger %s %s.", self.path, status.value)

    def validate_message(self, payload: str, message: str | None) -> None:
        """Raise InvalidArgumentError if the hexadecimal `payload` of `message` was issued for another message."""
        with self.open_for_reading() as database:
            _validate_message(database, payload, message)

    def append(self, records: Sequence[CopyRecord]) -> None:
        """Sign and commit an entry for each record, unless the same copy is already recorded.

        A format 1 ledger is migrated in the same transaction.

        Args:
            records: The copies to record.

        Raises:
            LedgerError: As for `validate_writable`.
            InvalidArgumentError: The payload of a record was issued for another message.
        """
        with self.open_for_writing() as database:
            head = self._require_head(database)
            issue_time = datetime.now(UTC).isoformat(timespec="seconds")
            new_records = [record for record in dict.fromkeys(records) if not _is_recorded(database, record)]
            entries = [
                Entry(**vars(record), number=number, issued=issue_time, format_version=FORMAT_VERSION)
                for number, record in enumerate(new_records, head.last_number + 1)
            ]
            database.insert_entries(entries, head)
            for record in new_records:
                _validate_message(database, record.payload, record.message)

    def migrate(self) -> None:
        """Sign a format 1 ledger in place, after saving it as `backup_path`. A format 2 ledger is unchanged."""
        with self.open_for_writing():
            pass

    def open_for_reading(self) -> AbstractContextManager[Database]:
        """Return a context manager for one read transaction."""
        return open_database(self.path, self.key)

    @contextmanager
    def open_for_writing(self) -> Iterator[Database]:
        """Take the write lock, migrate the file to format 2, and commit if the block succeeds."""
        if not self.path.exists():
            self.validate_writable()
            logger.warning(
                "Starting the ledger %s. If this key has issued copies before, keep their ledger too.", self.path
            )
            self.path.touch(FILE_MODE)
        with open_database(self.path, self.key, write=True) as database:
            self._require_head(database)
            if database.format_version != FORMAT_VERSION:
                entries = [database.parse_row(row).entry for row in database.read_rows()]
                if database.format_version == 1:
                    self._write_backup(database)
                database.create_schema()
                database.insert_entries(entries, Head())
            yield database
            entry_count = self._require_head(database).entry_count
        # After the commit, so that a kill or a concurrent writer can leave the count too low, and never too high.
        with atomic_write(self.head_path, overwrite=True) as temp_path:
            temp_path.write_text(f"{self.key.fingerprint} {entry_count}\n")

    def _find_verified_entries(self, clauses: str, parameters: Sequence[object]) -> list[Entry]:
        with self.open_for_reading() as database:
            return [database.verify_row(row) for row in database.read_rows(clauses, parameters)]

    def _read_head(self, database: Database) -> Head | None:
        """Return the head to append after, or None if it is invalid or older than `head_path` records."""
        head_file_match = self.head_path.exists() and re.match(
            rb"%s (\d{1,18})" % self.key.fingerprint.encode(), self.head_path.read_bytes()
        )
        if database.format_version == FORMAT_VERSION:
            head = database.read_head()
            return None if head and head_file_match and head.entry_count < int(head_file_match[1]) else head
        has_lost_tables = database.format_version is None and database.read_integer("PRAGMA schema_version")
        return (
            None if head_file_match or has_lost_tables else Head(database.read_integer("SELECT count(*) FROM entries"))
        )

    def _require_head(self, database: Database) -> Head:
        if database.is_foreign:
            raise self._create_status_error(LedgerStatus.FOREIGN)
        if not (head := self._read_head(database)):
            raise self._create_status_error(LedgerStatus.MODIFIED)
        return head

    def _create_status_error(self, status: LedgerStatus) -> LedgerError:
        first_step = "" if status is LedgerStatus.MISSING else "rename the file and "
        recovery_hint = f"or {first_step}create a new ledger with `ns-protect ledger {self.key.path} --create`"
        if status is LedgerStatus.MODIFIED and self.head_path.exists():
            recovery_hint = f"or, to accept an older backup, delete {self.head_path}; {recovery_hint}"
        return LedgerError(
            f"the ledger {self.path} {status.value}; restore the key's ledger to that path, {recovery_hint}"
        )

    def _write_backup(self, database: Database) -> None:
        content = database.connection.serialize()
        paths = chain([self.backup_path], (Path(f"{self.backup_path}.{number}") for number in count(2)))
        path = next(path for path in paths if not path.exists() or path.read_bytes() == content)
        if not path.exists():
            with atomic_write(path) as temp_path:
                temp_path.touch(FILE_MODE)
                with temp_path.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
        logger.info("Migrating the ledger to format %d. Its backup is %s.", FORMAT_VERSION, path)
        if other_fingerprints := sorted(database.fingerprints - {self.key.fingerprint}):
            logger.warning("The entries of the keys %s remain only in the backup.", ", ".join(other_fingerprints))


def _validate_message(database: Database, payload: str, message: str | None) -> None:
    for row in database.read_rows("WHERE payload = ? AND message != ? LIMIT 1", (payload, message)):
        other_message = database.verify_row(row).message
        raise InvalidArgumentError(
            f'the message "{message}" has the same payload, {payload}, as "{other_message}"; use another message'
        )


def _is_recorded(database: Database, record: CopyRecord) -> bool:
    """Return whether an entry describes the same bytes for the same buyer, at the same path or at a deleted path."""
    clauses = "WHERE source_sha256 = ? AND payload = ? AND output_sha256 IS ? AND format_version = ?"
    rows = database.read_rows(clauses, (record.source_sha256, record.payload, record.output_sha256, FORMAT_VERSION))
    return any(
        (entry.message, entry.source) == (record.message, record.source)
        and (entry.output == record.output or (entry.output_sha256 and not os.path.exists(entry.output)))
        for entry in map(database.verify_row, rows)
    )

"""Checking a whole ledger, and timestamping it with an RFC 3161 authority."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from cryptography import x509

from nerfstudio_protect.errors import LedgerError
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.ledger.chain import Head
from nerfstudio_protect.watermark.ledger.database import Database
from nerfstudio_protect.watermark.ledger.entries import FORMAT_VERSION
from nerfstudio_protect.watermark.ledger.merkle import MerkleTree, hash_leaf
from nerfstudio_protect.watermark.ledger.store import Ledger, LedgerStatus
from nerfstudio_protect.watermark.ledger.timestamps import Timestamp, check_token, request_token


@dataclass
class CheckResult:
    """The result of `check_ledger`."""

    is_signed: bool
    """False for a format 1 ledger, of which only the messages can be authenticated."""
    entry_count: int
    root: bytes | None = None
    """Merkle root of all statements, which a timestamp token covers. None if there are none."""
    problems: list[str] = field(default_factory=list)
    """One line for each modification that was detected."""
    timestamps: list[Timestamp] = field(default_factory=list)


def check_ledger(ledger: Ledger, trusted_certificates: Sequence[x509.Certificate] = ()) -> CheckResult:
    """Verify every signature, every link of the hash chain, the head, and every timestamp token. Nothing is written.

    Args:
        ledger: The ledger to check.
        trusted_certificates: Root certificates against which the tokens are verified.

    Returns:
        The detected modifications and the timestamps.

    Raises:
        LedgerError: The ledger is missing, unreadable, or belongs to another key.
    """
    status = ledger.get_status()
    if status in (LedgerStatus.MISSING, LedgerStatus.FOREIGN):
        raise LedgerError(f"the ledger {ledger.path} {status.value}")
    with ledger.open_for_reading() as database:
        rows = list(database.read_rows())
        is_signed = database.format_version == FORMAT_VERSION
        head = database.read_head() if is_signed else None
        tokens = list(database.connection.execute("SELECT entry_count, token FROM timestamps")) if is_signed else []
    # The transaction has ended, so that verifying a long ledger does not block writers.
    result = CheckResult(database.format_version != 1, len(rows))
    leaf_hashes = _check_rows(database, rows, head, result.problems)
    if is_signed:
        _check_tokens(leaf_hashes, tokens, trusted_certificates, result)
    if status is LedgerStatus.MODIFIED and not is_signed:
        result.problems.append(f"the signatures of the ledger {ledger.path} were removed")
    elif status is LedgerStatus.MODIFIED and not result.problems:
        result.problems.append(
            f"the ledger was rolled back: {ledger.head_path} records more than {len(rows):,} entries"
        )
    return result


def timestamp_ledger(ledger: Ledger, url: str, trusted_certificates: Sequence[x509.Certificate] = ()) -> Timestamp:
    """Request and store an RFC 3161 token that covers all current entries. A format 1 ledger is migrated first.

    Args:
        ledger: The ledger to timestamp.
        url: URL of the timestamp authority. It receives only a hash.
        trusted_certificates: If any are given, a token that does not verify against them is rejected.

    Returns:
        The content of the token.

    Raises:
        LedgerError: The ledger is empty or modified, or the authority is unreachable or returns an invalid token.
    """
    ledger.validate_writable()
    if ledger.path.exists():
        ledger.migrate()
    result = check_ledger(ledger)
    if result.problems or result.root is None:
        raise LedgerError(f"cannot timestamp {ledger.path}: {next(iter(result.problems), 'the ledger has no entries')}")
    token = request_token(url, result.root)
    if not (timestamp := check_token(token, result.root, result.entry_count, trusted_certificates)):
        raise LedgerError(f"the token of {url} is malformed or does not cover the Merkle root")
    if trusted_certificates and not timestamp.is_trusted:
        raise LedgerError(f"the token of {url}, signed by {timestamp.authority}, does not verify against --certificate")
    host = urlsplit(url).netloc.rpartition("@")[2]
    with ledger.open_for_writing() as database:
        database.connection.execute("INSERT INTO timestamps VALUES (?, ?, ?)", (result.entry_count, host, token))
    return timestamp


def _check_rows(database: Database, rows: list[sqlite3.Row], head: Head | None, problems: list[str]) -> list[bytes]:
    """Append to `problems`, and return the leaf hash of each valid row."""
    leaf_hashes = []
    expected_hash: str | None = Head().last_hash  # None after an invalid row, whose original hash is unknown.
    for row in track_progress(rows, "Checking entries"):
        try:
            entry = database.verify_row(row)
        except LedgerError as error:
            problems.append(str(error))
            expected_hash = None
            continue
        if database.format_version == FORMAT_VERSION:
            if expected_hash not in (None, row["previous"]):
                problems.append(f"an entry before entry {entry.number} was removed or replaced")
            leaf_hashes.append(
                hash_leaf(database.signer.encode_statement(entry, row["previous"], row["seed_commitment"]))
            )
            expected_hash = leaf_hashes[-1].hex()
    if database.format_version == FORMAT_VERSION:
        if head is None:
            problems.append("the signed head was modified or removed, so the last entries may be missing")
        elif head.entry_count != len(rows) or expected_hash not in (None, head.last_hash):
            problems.append(
                f"the signed head records {head.entry_count:,} entries up to entry {head.last_number}, "
                f"which the {len(rows):,} stored entries do not match"
            )
    return leaf_hashes


def _check_tokens(
    leaf_hashes: list[bytes],
    tokens: list[sqlite3.Row],
    trusted_certificates: Sequence[x509.Certificate],
    result: CheckResult,
) -> None:
    tree = MerkleTree(leaf_hashes)
    result.root = tree.compute_root(len(leaf_hashes)) if leaf_hashes else None
    for entry_count, token in tokens:
        root = entry_count in range(1, len(leaf_hashes) + 1) and tree.compute_root(entry_count)
        if root and (timestamp := check_token(token, root, entry_count, trusted_certificates)):
            result.timestamps.append(timestamp)
        else:
            result.problems.append(f"the timestamp of the first {entry_count} entries does not match them")

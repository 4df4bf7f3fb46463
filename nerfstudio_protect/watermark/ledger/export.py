"""Exporting the proof of one entry from a ledger."""

from nerfstudio_protect.errors import LedgerError
from nerfstudio_protect.watermark.ledger.database import Database
from nerfstudio_protect.watermark.ledger.entries import FORMAT_VERSION
from nerfstudio_protect.watermark.ledger.merkle import MerkleTree
from nerfstudio_protect.watermark.ledger.proof import MAX_TIMESTAMP_COUNT, BuyerDisclosure, EntryProof, TimestampProof
from nerfstudio_protect.watermark.ledger.timestamps import check_token

# With min(), SQLite takes the other columns from the row that has the minimum.
FIRST_TOKENS_QUERY = """
SELECT entry_count, token, min(rowid) FROM timestamps WHERE entry_count > ? GROUP BY host ORDER BY min(rowid) LIMIT ?"""


def export_proof(database: Database, number: int, hide_buyer: bool) -> EntryProof:
    """Return the proof of one entry, which contains no local path and only hashes of the other entries.

    Args:
        database: The open ledger.
        number: Number of the entry.
        hide_buyer: Whether to leave the buyer commitment unopened.

    Returns:
        The signed statement, and from each timestamp authority the first token that covers it.

    Raises:
        LedgerError: The ledger has not been migrated, or the entry or the chain under a token was modified.
    """
    if database.format_version != FORMAT_VERSION:
        raise LedgerError(f"the ledger {database.path} is unsigned; sign it with `ns-protect ledger KEY --migrate`")
    row = next(database.read_rows("WHERE id = ?", (number,)), None)
    signed_entry = row and database.parse_row(row)
    if not signed_entry or not (statement := database.signer.verify_entry(signed_entry)):
        raise LedgerError(f"entry {number} of the ledger {database.path} was modified or removed")
    buyer = None
    if signed_entry.entry.message and not hide_buyer:
        buyer = BuyerDisclosure(signed_entry.entry.message, database.signer.derive_buyer_salt(signed_entry.entry))
    return EntryProof(statement.decode(), signed_entry.signature, buyer, _export_timestamps(database, number))


def _export_timestamps(database: Database, number: int) -> tuple[TimestampProof, ...]:
    index = database.read_integer(f"SELECT count(*) FROM entries WHERE id < {number:d}")
    tokens = database.connection.execute(FIRST_TOKENS_QUERY, (index, MAX_TIMESTAMP_COUNT)).fetchall()
    if not tokens:
        return ()
    # Each row stores the hash of its predecessor, and the head stores the last one.
    query = "SELECT previous FROM entries ORDER BY id LIMIT -1 OFFSET 1"
    hashes = [*database.connection.execute(query), *database.connection.execute("SELECT last_hash FROM head")]
    error = LedgerError(f"the ledger {database.path} does not match its timestamps; run `ns-protect ledger --check`")
    try:
        tree = MerkleTree([bytes.fromhex(hex_digest) for (hex_digest,) in hashes])
    except (ValueError, TypeError):
        raise error from None
    if not all(
        entry_count in range(len(hashes) + 1) and check_token(token, tree.compute_root(entry_count), entry_count)
        for entry_count, token, _ in tokens
    ):
        raise error
    return tuple(TimestampProof(tree.compute_path(index, entry_count), token) for entry_count, token, _ in tokens)

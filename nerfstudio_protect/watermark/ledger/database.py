"""The SQLite schema of ledger formats 1 and 2, and one transaction on a ledger file."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple
from pathlib import Path
from urllib.parse import quote

import msgspec

from nerfstudio_protect.errors import LedgerError
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.ledger.chain import Head, SignedEntry, Signer, extend_index_hash
from nerfstudio_protect.watermark.ledger.entries import FORMAT_VERSION, Entry

LOCK_TIMEOUT_SECONDS = 120

SCHEMA = (
    """CREATE TABLE copies (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    payload TEXT NOT NULL,
    message TEXT,
    issued TEXT NOT NULL,
    source TEXT NOT NULL,
    source_sha256 TEXT,
    output TEXT NOT NULL,
    output_sha256 TEXT,
    format_version INTEGER NOT NULL,
    scheme TEXT NOT NULL,
    layers TEXT NOT NULL,
    weights TEXT,
    seed_commitment TEXT,
    previous TEXT NOT NULL,
    signature TEXT NOT NULL
)""",
    """CREATE TABLE head (
    key TEXT PRIMARY KEY, entry_count INT, last_number INT, last_hash TEXT, index_hash TEXT, signature TEXT
)""",
    "CREATE TABLE timestamps (entry_count INTEGER NOT NULL, host TEXT NOT NULL, token BLOB NOT NULL)",
    "CREATE INDEX by_payload ON copies (payload, layers)",
    "CREATE INDEX by_source ON copies (source_sha256, payload, layers)",
    "CREATE INDEX by_source_path ON copies (source_sha256, source, layers)",
    "CREATE INDEX by_output ON copies (output_sha256)",
    "CREATE INDEX by_scheme ON copies (scheme, length(payload), weights)",
)
COLUMNS = (
    "id, key, payload, message, issued, source, source_sha256, output, output_sha256, "
    "format_version, scheme, layers, weights, seed_commitment, previous, signature"
)
# Format 1 did not record whether a keyed copy has a render mark, so each of them may have one.
FORMAT_1_QUERY = """
SELECT *, 1, iif(length(payload) = 16, 'keyed', 'learned'), iif(length(payload) = 16, 'native,render', 'native'),
    NULL, NULL, '', ''
FROM copies WHERE key = '{fingerprint}'"""
# The same lines as in `Signer.sign_entries`. SQL does not select a BLOB by its text, so such a row gives an empty line.
INDEX_LINES_QUERY = """
SELECT CAST(iif('blob' IN (typeof(payload), typeof(source_sha256), typeof(layers), typeof(scheme)), '',
    printf('%s\n%s\n%s\n%s', payload, source_sha256, layers, scheme)) AS BLOB)
FROM entries ORDER BY id"""
EMPTY_QUERY = f"SELECT {', '.join('NULL' for _ in COLUMNS.split())} WHERE 0"


class Database:
    """An open ledger file. The temporary view `entries` has the rows of one key in the columns of format 2."""

    def __init__(self, connection: sqlite3.Connection, path: Path, key: Key) -> None:
        self.connection, self.path, self.fingerprint, self.signer = connection, path, key.fingerprint, Signer(key)
        if (version := self.read_integer("PRAGMA user_version")) > FORMAT_VERSION:
            raise LedgerError(f"{path} is a ledger of a newer format, {version}; upgrade nerfstudio-protect")
        # An SQL dump omits user_version, so the columns determine the format.
        columns = {row["name"] for row in connection.execute("PRAGMA table_info(copies)")}
        self.format_version = 2 if "signature" in columns else 1 if columns else None
        """None if the file has no table of copies."""
        fingerprint_query = "SELECT key FROM head" if self.format_version == 2 else "SELECT DISTINCT key FROM copies"
        self.fingerprints = {row[0] for row in connection.execute(fingerprint_query)} if columns else set()
        """Fingerprints of the keys that wrote to the file. Only format 1 allows more than one."""
        self._create_view()

    @property
    def is_foreign(self) -> bool:
        """Whether only other keys wrote to the file."""
        return bool(self.fingerprints) and self.fingerprint not in self.fingerprints

    def read_integer(self, query: str) -> int:
        """Return the single integer that `query` selects."""
        return self.connection.execute(query).fetchone()[0]

    def read_rows(self, clauses: str = "ORDER BY id", parameters: Sequence[object] = ()) -> Iterator[sqlite3.Row]:
        """Return the rows of `entries` that the SQL `clauses` select."""
        return self.connection.execute(f"SELECT * FROM entries {clauses}", parameters)

    def parse_row(self, row: sqlite3.Row) -> SignedEntry:
        """Convert `row` without verifying it. Raises LedgerError if a column has the wrong type."""
        fields = dict(row) | {"number": row["id"], "layers": str(row["layers"]).split(",")}
        try:
            return msgspec.convert(fields | {"entry": fields}, SignedEntry)
        except msgspec.ValidationError as error:
            raise LedgerError(f"entry {row['id']} of the ledger {self.path} was modified: {error}") from None

    def verify_row(self, row: sqlite3.Row, trusted_hash: str | None = None) -> Entry:
        """Convert `row`. Raises LedgerError unless its message is authentic and, in format 2, `verify_entry` passes."""
        signed_entry = self.parse_row(row)
        is_authentic = row["key"] == self.fingerprint and self.signer.is_message_authentic(signed_entry.entry)
        if not is_authentic or (self.format_version == 2 and not self.signer.verify_entry(signed_entry, trusted_hash)):
            raise LedgerError(f"entry {row['id']} of the ledger {self.path} was modified or moved")
        return signed_entry.entry

    def read_head(self) -> Head | None:
        """Return the head of a format 2 ledger, or None if it is missing or its signature is invalid."""
        query = "SELECT entry_count, last_number, last_hash, index_hash, signature FROM head WHERE key = ?"
        row = self.connection.execute(query, (self.fingerprint,)).fetchone()
        head = row and Head(*row[:-1])
        return head if head and self.signer.verify_head(head, row["signature"]) else None

    def compute_index_hash(self) -> str:
        """Return the `Head.index_hash` of the rows as they are stored."""
        return extend_index_hash(Head().index_hash, (line for (line,) in self.connection.execute(INDEX_LINES_QUERY)))

    def create_schema(self) -> None:
        """Replace the table of copies, if there is one, with the empty tables of format 2."""
        for statement in ("DROP VIEW entries", "DROP TABLE IF EXISTS copies", *SCHEMA):
            self.connection.execute(statement)
        self.format_version, self.fingerprints = FORMAT_VERSION, {self.fingerprint}
        self._create_view()

    def insert_entries(self, entries: Sequence[Entry], head: Head) -> None:
        """Sign `entries`, insert them after `head`, and store the new head."""
        insert_statement = f"INSERT INTO copies ({COLUMNS}) VALUES (:{COLUMNS.replace(', ', ', :')})"
        signed_entries, head = self.signer.sign_entries(entries, head)
        for signed_entry in signed_entries:
            columns = {
                "id": signed_entry.entry.number,
                "key": self.fingerprint,
                "layers": ",".join(signed_entry.entry.layers),
            }
            self.connection.execute(insert_statement, vars(signed_entry) | vars(signed_entry.entry) | columns)
        head_row = (self.fingerprint, *astuple(head), self.signer.sign_head(head))
        self.connection.execute("REPLACE INTO head VALUES (?, ?, ?, ?, ?, ?)", head_row)
        self.connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _create_view(self) -> None:
        if self.format_version is None or self.is_foreign:
            query = EMPTY_QUERY
        elif self.format_version == 1:
            query = FORMAT_1_QUERY.format(fingerprint=self.fingerprint)
        else:
            query = f"SELECT {COLUMNS} FROM copies"
        self.connection.execute(f"CREATE TEMP VIEW entries ({COLUMNS}) AS {query}")


@contextmanager
def open_database(path: Path, key: Key, *, write: bool = False) -> Iterator[Database]:
    """Run the block in one transaction on the ledger file `path`. A missing file reads as an empty one.

    Args:
        path: The ledger file. It is never created.
        key: The key whose entries the view `entries` shows.
        write: Whether to take the write lock at the start, which serializes concurrent writers.

    Raises:
        LedgerError: The file is not a ledger, has a newer format, or stays locked past the timeout.
    """
    # With mode=rw, SQLite rolls back the journal of a killed writer, and still opens a read-only file.
    # Path.as_uri would import urllib.request, which takes 30 ms.
    uri = f"file:{quote(bytes(path), safe='')}?mode=rw" if write or path.exists() else ":memory:"
    try:
        with closing(sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, uri=True)) as connection, connection:
            connection.row_factory = sqlite3.Row
            # An earlier signed head that remained in free space could be used to hide the removal of later entries.
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute("PRAGMA temp_store = MEMORY")
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield Database(connection, path, key)
    except sqlite3.Error as error:
        raise LedgerError(f"cannot use the ledger {path}: {error}") from None

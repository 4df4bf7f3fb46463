"""Ledgers with synthetic entries, and direct SQL access to them."""

import hashlib
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from nerfstudio_protect.watermark.keys import format_payload, load_key
from nerfstudio_protect.watermark.ledger import CopyRecord, Ledger

FORMAT_1_DIRECTORY = Path(__file__).parents[2] / "stored" / "format-1"
FORMAT_1_BUYER = "ACME, order 1042"
CLI_COMMAND = [sys.executable, "-uc", "import sys; from nerfstudio_protect.cli import main; sys.exit(main())"]


def create_record(key, message, bits=64):
    return CopyRecord(
        payload=format_payload(key.derive_payload(message, bits), bits),
        message=message,
        source="/private/original.ply",
        source_sha256=hashlib.sha256(b"original").hexdigest(),
        output=f"/private/{message}.ply",
        output_sha256=hashlib.sha256(f"copy for {message}".encode()).hexdigest(),
        scheme="keyed" if bits == 64 else "learned",
        layers=("native", "radiance"),
    )


def append_buyers(key, numbers):
    """Append an entry for "buyer N" for each of `numbers`, and return the ledger."""
    ledger = Ledger(key)
    ledger.append([create_record(key, f"buyer {number}") for number in numbers])
    return ledger


def execute_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def copy_format_1_key(name="old.key", with_ledger=True):
    """Copy the stored key of version 1.0.0 to `name`, and load it."""
    shutil.copyfile(FORMAT_1_DIRECTORY / "studio.key", name)
    if with_ledger:
        shutil.copyfile(FORMAT_1_DIRECTORY / "studio.key.ledger", f"{name}.ledger")
    return load_key(name)

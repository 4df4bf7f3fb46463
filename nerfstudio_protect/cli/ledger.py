"""List, check or timestamp the copies that a key has issued."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from nerfstudio_protect.cli.options import add_certificate_argument
from nerfstudio_protect.errors import InvalidArgumentError, LedgerError, escape_control_characters

if TYPE_CHECKING:
    from nerfstudio_protect.watermark.ledger import Ledger
    from nerfstudio_protect.watermark.ledger.timestamps import Timestamp

EXIT_CHECK_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("key", type=Path, metavar="KEY", help="the key; its ledger is KEY.ledger")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--json", action="store_true", help="list each copy as one line of JSON, with file hashes")
    action.add_argument(
        "--check", action="store_true", help="verify the signatures, hash chain and timestamps; exit 1 on a failure"
    )
    action.add_argument("--timestamp", metavar="URL", help="get and store an RFC 3161 token that dates all entries")
    action.add_argument("--migrate", action="store_true", help="sign a format 1 ledger now, keeping a backup")
    action.add_argument("--create", action="store_true", help="start an empty ledger for a key whose ledger is lost")
    add_certificate_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.watermark.keys import load_key
    from nerfstudio_protect.watermark.ledger import Ledger

    if arguments.certificate and not arguments.check and arguments.timestamp is None:
        raise InvalidArgumentError("--certificate requires --check or --timestamp")
    ledger = Ledger(load_key(arguments.key))
    if arguments.check:
        return _check_ledger(ledger, arguments.certificate)
    if arguments.timestamp is not None:
        _timestamp_ledger(ledger, arguments.timestamp, arguments.certificate)
    elif arguments.migrate:
        ledger.migrate()
        _print_line(f"{ledger.path} is signed.")
    elif arguments.create:
        ledger.create_empty_file()
        _print_line(f"Created {ledger.path}. Copies that this key issued earlier are not listed.")
    else:
        return _list_entries(ledger, arguments.json)
    return 0


def _list_entries(ledger: Ledger, as_json: bool) -> int:
    from nerfstudio_protect.watermark.ledger import LedgerStatus

    status = ledger.get_status()
    if status is LedgerStatus.FOREIGN or (status is LedgerStatus.MISSING and ledger.was_created()):
        raise LedgerError(f"the ledger {ledger.path} {status.value}")
    if status is not LedgerStatus.OK:
        _print_line(f"The ledger {ledger.path} {status.value}.", sys.stderr)
    errors: list[LedgerError] = []
    entries = ledger.entries(errors.append)
    for entry in entries:
        if as_json:
            print(json.dumps(asdict(entry)))
        else:
            _print_line(f"{entry.issued}  {entry.payload}  {entry.message or '-'}  {entry.output or '-'}")
    for error in errors:
        _print_line(f"Not listed: {error}.", sys.stderr)
    if errors or status is LedgerStatus.MODIFIED:
        return EXIT_CHECK_FAILED
    if not entries and not as_json:
        _print_line(f"{ledger.path} records no copies.")
    return 0


def _check_ledger(ledger: Ledger, certificate_paths: list[Path]) -> int:
    from nerfstudio_protect.watermark.ledger.integrity import check_ledger
    from nerfstudio_protect.watermark.ledger.timestamps import read_certificates

    result = check_ledger(ledger, read_certificates(certificate_paths))
    problems = result.problems
    if certificate_paths:
        problems += [
            f"the token of {item.authority} does not verify against --certificate"
            for item in result.timestamps
            if not item.is_trusted
        ]
    for timestamp in result.timestamps:
        _print_timestamp(timestamp)
    for problem in problems:
        _print_line(f"FAILED: {problem}.")
    if problems:
        return EXIT_CHECK_FAILED
    if result.is_signed:
        _print_line(f"{ledger.path} is intact. Entries with a valid signature and hash link: {result.entry_count:,}.")
    else:
        _print_line(
            f"{ledger.path} has format 1 and is unsigned. The buyers of its {result.entry_count:,} entries are "
            "authentic, but other changes cannot be detected; sign it with --migrate."
        )
    return 0


def _timestamp_ledger(ledger: Ledger, url: str, certificate_paths: list[Path]) -> None:
    from nerfstudio_protect.watermark.ledger.integrity import timestamp_ledger
    from nerfstudio_protect.watermark.ledger.timestamps import read_certificates

    _print_timestamp(timestamp_ledger(ledger, url, read_certificates(certificate_paths)))


def _print_timestamp(timestamp: Timestamp) -> None:
    trust_status = "verified" if timestamp.is_trusted else "NOT verified; pass its root certificate with --certificate"
    _print_line(
        f"Timestamp {timestamp.time:%Y-%m-%d %H:%M:%S} UTC of the first {timestamp.entry_count:,} entries, "
        f"by {timestamp.authority}: {trust_status}."
    )


def _print_line(text: str, file: TextIO | None = None) -> None:
    print(escape_control_characters(text), file=file)

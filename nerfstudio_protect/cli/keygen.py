"""Create a secret key and its empty ledger."""

import argparse
from pathlib import Path

from nerfstudio_protect.errors import OutputExistsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("key", type=Path, metavar="KEY", help="the file to create; it is never overwritten")


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.watermark.keys import create_key

    ledger_path = Path(f"{arguments.key}.ledger")
    if not arguments.key.exists() and ledger_path.exists() and ledger_path.stat().st_size:
        raise OutputExistsError(
            f"cannot create {arguments.key}: {ledger_path} is the ledger of an earlier key; "
            "restore that key, or choose another path"
        )
    key = create_key(arguments.key)
    print(f"Wrote {key.name} (fingerprint {key.fingerprint}) and its ledger {ledger_path}.")
    print("Keep both secret, together and backed up: marks cannot be read without the key.")
    return 0

"""Write a claim that a third party can check without the key. Exits 1, and writes nothing, if no suspect matches."""

import argparse
from pathlib import Path

from nerfstudio_protect.cli.options import add_overwrite_argument, read_cameras_argument
from nerfstudio_protect.cli.verify import (
    add_evidence_arguments,
    add_original_arguments,
    print_outcomes,
)
from nerfstudio_protect.errors import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suspects", type=Path, nargs="+", metavar="SUSPECT", help="scenes, images, videos or archives")
    parser.add_argument("--key", type=Path, required=True, help="the key that issued the copies")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="claim.zip", help="the claim to write")
    parser.add_argument("--message", metavar="TEXT", help="claim only this buyer's mark")
    add_evidence_arguments(parser)
    add_original_arguments(parser)
    add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.watermark.claims.creation import create_claim
    from nerfstudio_protect.watermark.keys import load_key

    result = create_claim(
        arguments.suspects,
        arguments.output,
        load_key(arguments.key),
        claimant=arguments.claimant,
        url=arguments.url,
        hide_buyer=arguments.hide_buyer,
        message=arguments.message,
        originals=arguments.original,
        cameras=read_cameras_argument(arguments),
        overwrite=arguments.overwrite,
    )
    exit_status = print_outcomes(result.outcomes)
    print(escape_control_characters(f"Wrote {result.path}.") if result.path else "No claim was written.")
    return exit_status

"""Distill a NeRF run into a release for distribution: protected, watermarked, or both."""

import argparse
from pathlib import Path

from nerfstudio_protect.cli.options import add_overwrite_argument
from nerfstudio_protect.errors import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", type=Path, metavar="CONFIG", help="config.yml of a protected run or, with --key, of any NeRF run"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="directory to create")
    parser.add_argument("--steps", type=int, help="training steps in each of at most three rounds (default: 1000)")
    parser.add_argument("--key", type=Path, metavar="FILE", help="key from `keygen`, to add the radiance watermark")
    buyer = parser.add_mutually_exclusive_group()
    buyer.add_argument("--message", metavar="TEXT", help="the buyer of the release, as any text")
    buyer.add_argument("--payload", metavar="HEX", help="the buyer of the release, as 16 hexadecimal digits")
    add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.watermark.keys import load_key, parse_payload

    key = None if arguments.key is None else load_key(arguments.key)
    payload = None if arguments.payload is None else parse_payload(arguments.payload)
    from nerfstudio_protect.studio.aegis.bake import DEFAULT_STEP_COUNT, bake

    steps = DEFAULT_STEP_COUNT if arguments.steps is None else arguments.steps
    buyer = {"key": key, "message": arguments.message, "payload": payload}
    result = bake(arguments.config, arguments.output, steps, overwrite=arguments.overwrite, **buyer)
    if result.protected is not None:
        print("The protected run:", *map(escape_control_characters, result.protected.format_summary()), sep="\n  ")
    print("The baked run:", *map(escape_control_characters, result.baked.format_summary()), sep="\n  ")
    if result.mark_z is not None:
        print(f"The watermark was detected in renders of the release with a z-score of {result.mark_z:.1f}.")
        print(f"Keep the unmarked original {result.original}: verification requires it.")
    print(f"Wrote {arguments.output / 'config.yml'}.")
    return 0

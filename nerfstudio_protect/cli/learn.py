"""Train the learned scheme's injector and extractor on unmarked splats."""

import argparse
from pathlib import Path

from nerfstudio_protect.cli.options import add_overwrite_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenes", type=Path, nargs="+", metavar="SCENE", help="splat files, or directories of them")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT.safetensors",
        help="the weights to write; an interrupted run resumes from OUT.safetensors.checkpoint",
    )
    parser.add_argument("--preset", default="compact", help="compact (the default), paper, or a TOML file")
    parser.add_argument("--bits", type=int, help="message length: a multiple of 4 from 8 to 32 (default: 16)")
    add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.splats.formats import splat_files
    from nerfstudio_protect.watermark.learned.design import load_design

    design = load_design(arguments.preset, arguments.bits)
    from nerfstudio_protect.watermark.learned.training import train_networks

    scenes = [file for path in arguments.scenes for file in splat_files(path) or [path]]
    train_networks(scenes, arguments.output, design, arguments.overwrite)
    print(f"Wrote {arguments.output}. Keep it: watermarks embedded with these weights cannot be decoded without them.")
    return 0

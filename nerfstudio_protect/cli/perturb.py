"""Protect a Gaussian splat file from image models."""

import argparse
from pathlib import Path

from nerfstudio_protect.errors import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # Omitted options take the defaults of `perturb`.
    parser.add_argument("source", type=Path, metavar="IN", help="splat file to protect")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="file to write; its suffix selects the format"
    )
    parser.add_argument(
        "--targets",
        nargs="+",
        metavar="NAME",
        help="image models to train against (default: four ImageNet classifiers)",
    )
    parser.add_argument(
        "--label", help="class name or index of the scene's content (default: each target's prediction)"
    )
    parser.add_argument("--closeness", type=float, metavar="DB", help="minimum PSNR over whole frames (default: 38)")
    parser.add_argument(
        "--object-closeness",
        type=float,
        metavar="DB",
        help="minimum PSNR over covered pixels (default: the lower of 32 and closeness - 6)",
    )
    parser.add_argument("--tint", type=float, metavar="DB", help="minimum PSNR of the error's chroma (default: 45)")
    parser.add_argument("--steps", type=int, metavar="N", help="training steps (default: 300 per target, plus 300)")
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.aegis.perturb import perturb

    result = perturb(**{name: value for name, value in vars(arguments).items() if name != "run"})
    for line in (*result.format_summary(), f"Wrote {arguments.output}."):
        print(escape_control_characters(line))
    return 0

"""Train a compact 3D detector on procedural rooms, as a target for protecting NeRFs."""

import argparse
from pathlib import Path

from nerfstudio_protect.cli.options import add_overwrite_argument
from nerfstudio_protect.errors import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "objects",
        type=Path,
        nargs="*",
        metavar="OBJECT",
        help="splat files of single objects, to use in addition to the procedural objects",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.safetensors", help="the file to write")
    parser.add_argument("--backbone", default="resnet", choices=("resnet", "vgg"), help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, help="number of training steps (default: 10000)")
    add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.aegis.detector.training import DEFAULT_STEP_COUNT, train_detector

    output, steps = arguments.output, DEFAULT_STEP_COUNT if arguments.steps is None else arguments.steps
    train_detector(arguments.objects, output, arguments.backbone, steps, arguments.overwrite)
    print(escape_control_characters(f"Wrote {output}. Its target name is detector:{output}."))
    return 0

"""Sample an unprotected or protected NeRF into a voxel grid for NeRF-RPN."""

import argparse
from pathlib import Path

from nerfstudio_protect.cli.options import add_overwrite_argument
from nerfstudio_protect.errors import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the config.yml of a run")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.npz", help="the file to write")
    parser.add_argument(
        "--resolution",
        type=int,
        default=128,
        metavar="N",
        help="voxels along the longest side, 8 to 512 (default: %(default)s)",
    )
    parser.add_argument(
        "--box",
        type=float,
        nargs=6,
        metavar=("X0", "Y0", "Z0", "X1", "Y1", "Z1"),
        help="minimum and maximum corner, in the run's coordinates (default: the scene box)",
    )
    add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.studio.aegis.voxels import write_voxels

    output = arguments.output
    grid = write_voxels(arguments.config, output, arguments.resolution, arguments.box, overwrite=arguments.overwrite)
    print(escape_control_characters(f"Wrote {output}: {' x '.join(map(str, grid.shape))} voxels."))
    return 0

"""Wall-clock time of the commands on a million Gaussians, and of splat-transform on the same file."""

import tempfile
from pathlib import Path

from benchmarks.common import time_command
from benchmarks.keyed.trials import create_collage
from nerfstudio_protect.splats.formats import write_splats

ROW_COUNT = 1_000_000
REPEAT_COUNT = 3
TIMED_COMMANDS = {
    "splat-transform": ("splat-transform", "-q -w -g cpu in.ply out.compressed.ply"),
    "embed": (None, "embed in.ply -o out.ply --key key --message buyer --overwrite"),
    "verify, marked": (None, "verify out.ply --key key"),
    "verify, unmarked": (None, "verify in.ply --key key"),
}


def measure_speed(rng):
    """Return the minimum time in seconds of each command, by SH degree."""
    seconds = {}
    for sh_degree in (0, 3):
        with tempfile.TemporaryDirectory() as directory:
            time_command(directory, "keygen", "key")
            write_splats(create_collage(ROW_COUNT, sh_degree), Path(directory, "in.ply"))
            seconds[f"SH degree {sh_degree}"] = {
                name: time_command(directory, *arguments.split(), program=program, repeats=REPEAT_COUNT)[0]
                for name, (program, arguments) in TIMED_COMMANDS.items()
            }
    return seconds

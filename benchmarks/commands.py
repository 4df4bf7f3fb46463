"""Times each short command and public function on small and large inputs. Run it on an idle machine.

    NS_PROTECT_DATA=DATA python -m benchmarks.commands [CASE ...] [--output DIRECTORY]

Training, refinement and baking are timed by their own benchmarks.
"""

import gzip
import os
import struct
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.common import BenchmarkCases, format_table, get_data_directory, time_command
from benchmarks.keyed.trials import create_collage, create_seeded_key
from benchmarks.scale import create_key_ring
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.render import composite_to_uint8, render
from nerfstudio_protect.watermark.catalogue.buyers import read_buyers
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keyed.marking import mark_splats

ROW_COUNTS = (20_000, 1_000_000)
SPLAT_SUFFIXES = (".ply", ".compressed.ply", ".spz", ".splat", ".sog")
KEY_OPTION = "--key ring/0.key"
MEMORY_LIMIT_KB = 1_000_000
"""Data segment limit for rejecting oversized input. Commands that import torch get three times as much."""


def time_splat_commands(directory):
    create_key_ring(directory, 1)
    commands = {
        "--help": "--help",
        "ledger": "ledger ring/0.key",
        **{
            f"embed as {suffix}": f"embed in.ply -o out{suffix} {KEY_OPTION} --message a --overwrite"
            for suffix in SPLAT_SUFFIXES
        },
        **{f"verify {suffix}": f"verify out{suffix} {KEY_OPTION}" for suffix in SPLAT_SUFFIXES},
        "verify --mask --highlight": f"verify out.ply {KEY_OPTION} --mask m.npy --highlight h.ply --overwrite",
        "verify --report": f"verify out.ply {KEY_OPTION} --report r.html",
        "verify --scheme learned": f"verify out.ply {KEY_OPTION} --scheme learned",
        "verify an image of 512 or 2,048 pixels": f"verify screenshot.png {KEY_OPTION}",
    }
    rows = {name: [] for name in commands}
    for row_count, image_size in zip(ROW_COUNTS, (512, 2048), strict=True):
        splats = create_collage(row_count)
        write_splats(splats, directory / "in.ply")
        Image.fromarray(composite_to_uint8(render(splats, pick_cameras(splats, 1, image_size)[0]))).save(
            directory / "screenshot.png"
        )
        for name, arguments in commands.items():
            rows[name].append("{:.2f} s, {:.0f} MB".format(*time_command(directory, *arguments.split())))
    return format_table(
        ["ns-protect", *(f"{row_count:,} Gaussians" for row_count in ROW_COUNTS)], [[n, *r] for n, r in rows.items()]
    )


def time_functions(directory):
    key, rows = create_seeded_key("functions"), {}

    def time_call(name, call):
        start = time.perf_counter()
        result = call()
        rows.setdefault(name, []).append(f"{time.perf_counter() - start:.3f} s")
        return result

    for row_count in ROW_COUNTS:
        splats = create_collage(row_count)
        render(splats.take(slice(100)), pick_cameras(splats, 1, 16)[0])
        for suffix in SPLAT_SUFFIXES:
            time_call(f"write_splats, {suffix}", partial(write_splats, splats, directory / f"scene{suffix}"))
            time_call(f"read_splats, {suffix}", partial(read_splats, directory / f"scene{suffix}"))
        marked = time_call("mark_splats", partial(mark_splats, splats, key, 1))
        time_call("find_marks", partial(find_marks, marked, {key: [1]}))
        cameras = time_call("pick_cameras, 8", partial(pick_cameras, splats, 8, 512))
        time_call("render, 512 pixels", partial(render, splats, cameras[0]))
        (directory / "buyers.csv").write_text("\n".join(["buyer", *map(str, range(row_count))]))
        time_call("read_buyers", partial(read_buyers, directory / "buyers.csv"))
    return format_table(
        ["Function", *(f"{row_count:,} rows" for row_count in ROW_COUNTS)], [[n, *r] for n, r in rows.items()]
    )


def time_voxels(directory):
    run = get_data_directory() / "outputs/bedroom/nerfacto/base"
    times = {
        n: time_command(directory, "voxels", run, "-o", "grid.npz", "--resolution", n, "--overwrite") for n in (32, 256)
    }
    (directory / "grid.npz").unlink()
    return format_table(
        ["voxels", "Time", "Memory"], [[f"{n}³", f"{s:.0f} s", f"{mb:.0f} MB"] for n, (s, mb) in times.items()]
    )


def time_rejections(directory):
    """Time commands whose input exceeds a documented limit, under a memory limit."""
    create_key_ring(directory, 1)
    write_splats(create_collage(1), directory / "rows.ply")
    header = (directory / "rows.ply").read_bytes().replace(b"vertex 1\n", b"vertex 50000001\n")
    (directory / "rows.ply").write_bytes(header)
    os.truncate(directory / "rows.ply", 3 << 30)
    (directory / "bomb.spz").write_bytes(gzip.compress(b"NGSP" + struct.pack("<IIBBBB", 3, 40_000_000, 3, 12, 0, 0)))
    Image.new("1", (9000, 9000)).save(directory / "huge.png")
    commands = {
        "50,000,001 rows": (f"verify rows.ply {KEY_OPTION}", 1),
        "9 GB unpacked": (f"verify bomb.spz {KEY_OPTION}", 1),
        "81 million pixels": (f"verify huge.png {KEY_OPTION}", 1),
        "A grid of 513³": (f"voxels {get_data_directory()}/outputs/cup/nerfacto/base -o g.npz --resolution 513", 3),
    }
    rows = []
    for name, (arguments, limit_factor) in commands.items():
        start = time.perf_counter()
        command = (
            f"ulimit -d {limit_factor * MEMORY_LIMIT_KB}; {Path(sys.executable).with_name('ns-protect')} {arguments}"
        )
        result = subprocess.run(command, shell=True, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 2 and result.stderr.count("\n") == 1, result.stderr
        rows.append([name, f"{limit_factor} GB", f"{time.perf_counter() - start:.1f} s", result.stderr.strip()])
    (directory / "rows.ply").unlink()
    return format_table(["Input", "Memory limit", "Time", "Message"], rows)


def main():
    cases = BenchmarkCases(
        lambda _: {
            "splat-commands": time_splat_commands,
            "functions": time_functions,
            "voxels": time_voxels,
            "rejections": time_rejections,
        }
    )
    print(*cases.run_from_command_line(__doc__, "benchmark-results/commands").values(), sep="\n\n")


if __name__ == "__main__":
    main()

"""Benchmark embed and verify on each format and container, on 2,048-Gaussian crops, and against splat-transform.

    NS_PROTECT_DATA=DATA python -m benchmarks.formats [CASE ...] [--output DIRECTORY]

It needs splat-transform and Chromium on PATH, and an idle machine for the speed cases. splat-transform decodes lazily,
so its time to read a file is measured as a conversion to PLY.
"""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.common import BenchmarkCases, format_table, get_data_directory, time_command
from benchmarks.formats.browser import measure_browser_renders
from benchmarks.formats.encoders import ENCODERS, write_with_encoder
from nerfstudio_protect import create_key, embed, load_key, read_splats, verify, write_splats
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.formats import get_copy_name
from nerfstudio_protect.splats.scene import SH_COEFFICIENT_COUNTS, concatenate_splats

SCENE_NAME = "splats/narcissus.sog"
BUYER = "Buyer A"
CROP_SIZE, CROP_COUNT = 2048, 5
LARGE_ROW_COUNT = 1_000_000
SPEED_CASES = {0: tuple(ENCODERS), 3: ("spz", "glb", "spz-glb", "streamed-sog", "lod-spz", "ksplat", "lcc", "lcc2")}
"""The formats that are timed, by SH degree."""
MEMORY_CASES = ("glb", "spz-glb", "streamed-sog", "lod-spz", "ksplat", "lcc", "zip")


def load_scene():
    return read_splats(get_data_directory() / SCENE_NAME).take(slice(None)).drop_sh_rest()


def tile_scene(splats, row_count, sigma):
    """Repeat `splats` on a grid up to `row_count` rows, with noise of `sigma` on the carriers of each tile."""
    rng, spacing = np.random.default_rng(0), np.ptp(splats.means, axis=0)
    offsets = [spacing * np.float32([index % 4, 0, index // 4]) for index in range(-(-row_count // len(splats)))]
    tiles = [replace(splats, means=splats.means + offset) for offset in offsets]
    tiles = [attacks.add_noise(tile, sigma, rng) for tile in tiles] if sigma else tiles
    return concatenate_splats(tiles).take(slice(row_count))


def mark_scene(directory, splats):
    """Write studio.key and marked.ply, a copy of `splats` for BUYER, to `directory`."""
    write_splats(splats, directory / "original.ply")
    embed(directory / "original.ply", directory / "marked.ply", create_key(directory / "studio.key"), BUYER)
    return len(splats)


def is_traced(path, key, message=BUYER):
    return [attribution.message for attribution in verify(path, key).attributions] == [message]


def measure_support(cases, name, directory):
    """Mark a source in the format `name`, and verify a marked scene and its crops after conversion to it."""
    cases["marked-scene"]
    key, marked_splats = (
        load_key(cases.output / "marked-scene/studio.key"),
        read_splats(cases.output / "marked-scene/marked.ply"),
    )
    source, seller_key = (
        write_with_encoder(directory / "source", name, load_scene()),
        create_key(directory / "seller.key"),
    )
    copy_path = embed(source, directory / get_copy_name(source), seller_key, BUYER).path
    rows = np.random.default_rng(0).integers(len(marked_splats), size=CROP_COUNT)
    crops = [marked_splats.take(attacks.find_nearest_rows(marked_splats, row, CROP_SIZE)) for row in rows]
    crop_paths = [write_with_encoder(directory / f"piece-{index}", name, crop) for index, crop in enumerate(crops)]
    return {
        "embed": ("".join(copy_path.suffixes[-2:]) or "directory")
        if is_traced(copy_path, seller_key)
        else "NOT TRACED",
        "verify": is_traced(write_with_encoder(directory / "converted", name, marked_splats.take(slice(None))), key),
        "pieces": sum(is_traced(path, key) for path in crop_paths),
    }


def write_large_files(cases, degree, directory):
    cases["marked-large-scene"]
    marked_splats = read_splats(cases.output / "marked-large-scene/marked.ply").take(slice(None))
    sh_shape = len(marked_splats), SH_COEFFICIENT_COUNTS[degree], 3
    marked_splats = replace(
        marked_splats, sh_rest=0.05 * np.random.default_rng(0).standard_normal(sh_shape, np.float32)
    )
    return {name: str(write_with_encoder(directory, name, marked_splats).absolute()) for name in SPEED_CASES[degree]}


def time_verification(cases, directory, path, repeats=1):
    key_path = (cases.output / "marked-large-scene/studio.key").absolute()
    return time_command(directory, "verify", path, "--key", key_path, repeats=repeats)


def measure_speed(cases, degree, name, directory):
    path = cases[f"large-files-sh{degree}"][name]
    seconds, megabytes = time_verification(cases, directory, path, repeats=2)
    if converter_case := ENCODERS[name].converter_case:
        converter_seconds = cases[f"speed-sh{degree}-{converter_case}"]["converter_seconds"]
    else:
        arguments = "-q", "-w", "-g", "cpu", path, "out.ply"
        converter_seconds, _ = time_command(directory, *arguments, program="splat-transform", repeats=2)
        (directory / "out.ply").unlink()
    return {"seconds": seconds, "megabytes": megabytes, "converter_seconds": converter_seconds}


def measure_memory(cases, name, directory):
    cases["marked-large-scene"]
    marked_splats = read_splats(cases.output / "marked-large-scene/marked.ply")
    path = write_with_encoder(directory / "scene", name, tile_scene(marked_splats, 10 * LARGE_ROW_COUNT, sigma=0))
    _, megabytes = time_verification(cases, directory, path.absolute())
    shutil.rmtree(directory / "scene")
    return megabytes


def create_cases(cases):
    return {
        "marked-scene": lambda directory: mark_scene(directory, load_scene()),
        "marked-large-scene": lambda directory: mark_scene(directory, tile_scene(load_scene(), LARGE_ROW_COUNT, 0.02)),
        **{f"large-files-sh{degree}": partial(write_large_files, cases, degree) for degree in SPEED_CASES},
        **{f"support-{name}": partial(measure_support, cases, name) for name in ENCODERS},
        **{
            f"speed-sh{degree}-{name}": partial(measure_speed, cases, degree, name)
            for degree, names in SPEED_CASES.items()
            for name in names
        },
        **{f"memory-{name}": partial(measure_memory, cases, name) for name in MEMORY_CASES},
        "browser": lambda directory: measure_browser_renders(directory, load_scene(), create_key(directory / "a.key")),
    }


def format_row(name, results):
    cells = [""] * 3
    if support := results.get(f"support-{name}"):
        cells = [
            support["embed"],
            "traced" if support["verify"] else "NOT TRACED",
            f"{support['pieces']}/{CROP_COUNT}",
        ]
    speeds = [results.get(f"speed-sh{degree}-{name}") for degree in SPEED_CASES]
    converter_input = f" ({ENCODERS[name].converter_case})" if ENCODERS[name].converter_case else ""
    for speed in speeds:
        cells.append(f"{speed['seconds']:.2f} / {speed['converter_seconds']:.2f}{converter_input}" if speed else "")
    for megabytes in (speeds[0] and speeds[0]["megabytes"], results.get(f"memory-{name}")):
        cells.append(f"{megabytes:,.0f}" if megabytes else "")
    return [name, *cells]


def main():
    results = BenchmarkCases(create_cases).run_from_command_line(__doc__, "outputs/benchmarks/formats")
    header = ["Format", "embed writes", "verify", f"Pieces of {CROP_SIZE:,}"]
    header += [f"Seconds for 1M at SH degree {degree}: verify / splat-transform" for degree in SPEED_CASES]
    rows = [format_row(name, results) for name in ENCODERS]
    print(format_table([*header, "MB for 1M", "MB for 10M"], [row for row in rows if any(row[1:])]), end="\n\n")
    psnr_rows = [[comparison, f"{psnr:.1f} dB"] for comparison, psnr in results.get("browser", {}).items()]
    print(format_table(["In Chromium", "PSNR"], psnr_rows))


if __name__ == "__main__":
    main()

"""Time and memory for large scenes, key rings and catalogues, through the ns-protect command.

    NS_PROTECT_DATA=DATA python -m benchmarks.scale [CASE ...] [--output DIRECTORY]

Run it on an idle machine. A case whose JSON is in the output directory is not run again.
"""

import math
import shutil

import numpy as np

from benchmarks.common import BenchmarkCases, format_table, get_data_directory, time_command
from benchmarks.keyed.trials import (
    MarkedCopy,
    apply_random_grade,
    create_collage,
    create_seeded_key,
    insert_into_host,
    load_benchmark_scenes,
    take_random_part,
)
from nerfstudio_protect import create_key, embed, read_splats, write_splats
from nerfstudio_protect.splats.attacks import add_noise
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.significance import MAX_FALSE_POSITIVE_RATE

KEY_COUNT = 100
PAYLOAD_COUNT = 20
EMBED_ARGUMENTS = ("embed", "in.ply", "-o", "out.ply", "--key", "ring/0.key", "--message", "buyer", "--overwrite")


def create_key_ring(directory, key_count):
    """Create keys in `directory`/ring. Each has issued a copy of a small scene, so its known payloads are searched."""
    (directory / "ring").mkdir()
    scan = read_splats(get_data_directory() / "splats" / "massa.sog")
    write_splats(take_random_part(scan, 1000, np.random.default_rng(0)), directory / "small.ply")
    for index in range(key_count):
        key = create_key(directory / f"ring/{index}.key")
        embed(directory / "small.ply", directory / "small-copy.ply", key, "first buyer", overwrite=True)


def measure_scene_sizes(directory):
    create_key_ring(directory, 1)
    commands = [EMBED_ARGUMENTS, *(("verify", name, "--key", "ring") for name in ("out.ply", "in.ply"))]
    rows = []
    for sh_degree in (0, 3):
        for row_count in (1_000_000, 10_000_000):
            write_splats(create_collage(row_count, sh_degree), directory / "in.ply")
            max_megabytes = 3 * (directory / "in.ply").stat().st_size / 1e6 + 500
            runs = [time_command(directory, *arguments, repeats=2) for arguments in commands]
            cells = [f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes in runs]
            rows.append([f"{row_count:,}, SH {sh_degree}", *cells, f"{max_megabytes:.0f} MB"])
            for name in ("in.ply", "out.ply"):
                (directory / name).unlink()
    return format_table(["Gaussians", "embed", "verify, marked", "verify, unmarked", "Memory limit"], rows)


def measure_ring_time(directory):
    create_key_ring(directory, KEY_COUNT)
    rows = []
    for source in ("donut.ply", "tarot.splat", "playbot"):
        write_splats(splats := read_splats(get_data_directory() / "splats" / source), directory / "in.ply")
        time_command(directory, *EMBED_ARGUMENTS)
        for name, label in (("out.ply", "marked"), ("in.ply", "unmarked")):
            key_seconds, ring_seconds = (
                time_command(directory, "verify", name, "--key", key, repeats=3)[0] for key in ("ring/0.key", "ring")
            )
            cells = f"{key_seconds:.2f} s", f"{ring_seconds:.2f} s", f"{ring_seconds / key_seconds:.1f}"
            rows.append([f"{len(splats):,}, {label}", *cells])
    return format_table(["Gaussians", "1 key", f"{KEY_COUNT} keys", "Ratio"], rows)


def measure_ring_recall(_):
    """Count the detections of one key alone and in a ring. The ring's threshold per key is KEY_COUNT times lower."""
    rng, host = np.random.default_rng(0), create_collage(100_000)
    other_keys = {create_seeded_key(f"seller {index}"): range(PAYLOAD_COUNT) for index in range(KEY_COUNT - 1)}

    def insert_part(splats, row_count, attack):
        return insert_into_host(host, attack(take_random_part(splats, row_count, rng)), rng)[0]

    suspects = {
        "Whole": lambda splats: splats,
        "A part of 128": lambda splats: take_random_part(splats, 128, rng),
        "1,000 among 100,000": lambda splats: insert_part(splats, 1000, lambda part: part),
        "The same with noise of 0.015": lambda splats: insert_part(splats, 1000, lambda p: add_noise(p, 0.015, rng)),
        "2,048, graded, among 100,000": lambda splats: insert_part(splats, 2048, lambda p: apply_random_grade(p, rng)),
        "Whole, with noise of 0.15": lambda splats: add_noise(splats, 0.15, rng),
        "8,192 with noise of 0.1, among 100,000": lambda s: insert_part(s, 8192, lambda p: add_noise(p, 0.1, rng)),
    }
    scenes, counts = load_benchmark_scenes(), {name: np.zeros(3, int) for name in suspects}
    ring_log10_p = math.log10(MAX_FALSE_POSITIVE_RATE / KEY_COUNT)
    for scene in scenes:
        copy = MarkedCopy(take_random_part(scene.original, 100_000, rng).drop_sh_rest(), scene.name)
        known_payloads = {copy.key: [copy.payload, *range(PAYLOAD_COUNT - 1)]}
        for name, create_suspect in suspects.items():
            suspect = create_suspect(copy.splats)
            single_key_matches, ring_matches = (
                find_marks(suspect, known_payloads),
                find_marks(suspect, other_keys | known_payloads),
            )
            assert all(
                (match.key, match.payload) == (copy.key, copy.payload) for match in single_key_matches + ring_matches
            ), name
            counts[name] += (
                len(single_key_matches),
                sum(match.log10_p <= ring_log10_p for match in single_key_matches),
                len(ring_matches),
            )
    header = [f"Detected, of {len(scenes)}", "1 key", f"1 key, log10_p ≤ {ring_log10_p:.0f}", f"{KEY_COUNT} keys"]
    return format_table(header, [[name, *values] for name, values in counts.items()])


def measure_catalogue(directory):
    buyer_count, sources = 4, get_data_directory() / "splats"
    (directory / "buyers.csv").write_text("\n".join(["buyer", *map(str, range(buyer_count))]))
    rows = []
    for label, worker_arguments in (("One", ["--workers", "1"]), ("Default", [])):
        create_key_ring(directory, 1)
        options = ["--key", "ring/0.key", *worker_arguments]
        embed_arguments = ["embed", sources, "-o", "sold", "--buyers", "buyers.csv", "--format", "ply", *options]
        commands = embed_arguments, embed_arguments, ["verify", "sold", *options]
        rows.append([label, *(f"{time_command(directory, *arguments)[0]:.1f} s" for arguments in commands)])
        for name in ("ring", "sold"):
            shutil.rmtree(directory / name)
    copy_count = buyer_count * len(load_benchmark_scenes())
    return format_table(["Workers", f"embed {copy_count} copies", "The same again", "verify them"], rows)


CASES = {
    "size": measure_scene_sizes,
    "keys": measure_ring_time,
    "ring_recall": measure_ring_recall,
    "catalogue": measure_catalogue,
}

if __name__ == "__main__":
    print(
        *BenchmarkCases(lambda _: CASES).run_from_command_line(__doc__, "benchmark-results/scale").values(), sep="\n\n"
    )

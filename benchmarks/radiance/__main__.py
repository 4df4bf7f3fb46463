"""Attack marked copies, print the table of results, and plot the z-score against the quality that the attacker keeps.

Each result is cached in the output directory, so the benchmark can run in parts. The table covers all cached results
of the selected scenes. NS_PROTECT_DATA names the data directory. Training uses CUDA if it is available.
"""

import argparse
import functools
import json
from pathlib import Path

import numpy as np
from loky import get_reusable_executor

from benchmarks.common import format_table, load_or_measure
from benchmarks.radiance.cases import CASES, DETECTION_CASES, THRESHOLD_Z
from benchmarks.radiance.scenes import ROOMS, TEST_OBJECTS, TUNING_OBJECTS, Scene


def run_cases(output_directory, case_names, scene_name):
    scene = Scene(scene_name, output_directory)
    for name in case_names:
        load_or_measure(output_directory, f"{scene_name}-{name}", functools.partial(CASES[name], scene))


def read_results(output_directory, scene_names, case_name):
    paths = {name: output_directory / f"{name}-{case_name}.json" for name in scene_names}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def format_range(values):
    low, high = (f"{value:.1f}" for value in np.percentile(values, [0, 100])) if values else ("", "")
    return low if low == high else f"{low} to {high}"


def format_detection_row(title, results):
    trials = [trial for scene_trials in results.values() for trial in scene_trials]
    if not trials:
        return [title, "not run", *[""] * 7]
    scores = [z for trial in trials for z in trial["z"]]
    registered_scores = [z for trial in trials if trial["is_registered"] for z in trial["z"]]
    misses = {name: sum(z < THRESHOLD_Z for trial in results[name] for z in trial["z"]) for name in results}
    return [
        title,
        f"{sum(z >= THRESHOLD_Z for z in scores)} of {len(scores)}",
        sum(not trial["is_registered"] for trial in trials),
        format_range(registered_scores),
        f"{np.median(scores):.1f}",
        format_range([trial["psnr"] for trial in trials if trial["psnr"]]),
        f"{max(trial['max_other_z'] for trial in trials):.1f}",
        f"{np.median([trial['cpu_seconds'] for trial in trials]):.1f}",
        ", ".join(f"{name} ({count})" for name, count in misses.items() if count),
    ]


def print_tables(read):
    header = ["Suspect", "Traced", "Not registered", "z", "Median z", "Kept, dB", "Best other buyer", "CPU s", "Misses"]
    print(f"A match needs z >= {THRESHOLD_Z:.2f}.\n")
    print(
        format_table(header, [format_detection_row(title, read(name)) for name, (title, _) in DETECTION_CASES.items()])
    )
    if null_results := read("null"):
        scores = np.concatenate(list(null_results.values()))
        p_values = np.exp(-(scores.clip(min=0) ** 2) / 2)
        mean, deviation, maximum = scores.mean(), scores.std(), scores.max()
        print(f"\n{len(scores):,} null tests: mean z {mean:.3f}, deviation {deviation:.3f}, maximum {maximum:.2f}\n")
        rows = [
            [bound, (p_values <= bound).sum(), f"{bound * len(scores):g}"] for bound in (0.1, 1e-2, 1e-3, 1e-4, 1e-5)
        ]
        print(format_table(["Reported p at most", "Tests", "Allowed on average"], rows))
    if quality := read("quality"):
        psnrs = {name: list(result.values()) for name, result in quality.items()}
        psnrs["Mean"] = np.mean(list(psnrs.values()), axis=0)
        rows = [[name, *(f"{psnr:.1f}" for psnr in values)] for name, values in psnrs.items()]
        print("", format_table(["PSNR, dB", "Native layer", "Radiance layer", "Both"], rows), sep="\n")


def plot_scores(read, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="PSNR that the attacker keeps, dB", ylabel="z-score", yscale="log")
    for name, (title, _) in DETECTION_CASES.items():
        trials = [trial for trials in read(name).values() for trial in trials if trial["psnr"]]
        if trials:
            axes.scatter([t["psnr"] for t in trials], [max(np.median(t["z"]), 1) for t in trials], label=title)
    axes.axhline(THRESHOLD_Z, color="black", linestyle="--", label="Threshold: 1e-9 among 1,000 buyers")
    axes.set_yticks([1, 2, 5, 10, 20, 50, 100], ["1 or less", 2, 5, 10, 20, 50, 100])
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--scenes", nargs="+", choices=[*TEST_OBJECTS, *ROOMS, *TUNING_OBJECTS], default=[*TEST_OBJECTS, *ROOMS]
    )
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks/radiance"))
    parser.add_argument("--jobs", type=int, default=1, help="number of processes, each of which takes whole scenes")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    run_scene = functools.partial(run_cases, arguments.output, arguments.cases)
    list((get_reusable_executor(arguments.jobs).map if arguments.jobs > 1 else map)(run_scene, arguments.scenes))
    read = functools.partial(read_results, arguments.output, arguments.scenes)
    print_tables(read)
    plot_scores(read, arguments.output / "z-against-quality.png")


if __name__ == "__main__":
    main()

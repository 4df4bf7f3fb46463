"""Measure the native watermark. It needs NS_PROTECT_DATA, and splat-transform on PATH.

Results are cached in the output directory, so an interrupted run resumes. Delete the directory to measure again.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.common import load_or_measure
from benchmarks.keyed import cases, tables
from benchmarks.keyed.false_positives import measure_false_positives
from benchmarks.keyed.speed import measure_speed
from benchmarks.keyed.trials import BenchmarkScene, load_benchmark_scenes
from benchmarks.keyed.uniform_scenes import measure_uniform_scenes

CASE_NAMES = [*cases.SCENE_CASES, "uniform", "false-positives", "speed"]
HOST_SCENE_NAME = "playbot"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="*", help="splat files; by default those in $NS_PROTECT_DATA/splats")
    parser.add_argument("--cases", nargs="+", choices=CASE_NAMES, default=CASE_NAMES)
    parser.add_argument("--parts", type=int, default=cases.PARTS_PER_COPY, help="trials per copy and part size")
    parser.add_argument("--trials", type=int, default=108_000, help="trials of the false-positives case")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/keyed"))
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    cases.PARTS_PER_COPY = arguments.parts
    scenes = [BenchmarkScene(path) for path in arguments.scenes] or load_benchmark_scenes()
    host = next(scene for scene in load_benchmark_scenes() if scene.name == HOST_SCENE_NAME).original.drop_sh_rest()
    results = tables.SceneResults({scene.name: {} for scene in scenes})
    for scene in scenes:
        for name in filter(arguments.cases.__contains__, cases.SCENE_CASES):
            measure = partial(cases.SCENE_CASES[name], scene, host)
            results.outcomes_by_scene[scene.name] |= load_or_measure(arguments.output, f"{scene.name} {name}", measure)
    sections = {
        "Targets": tables.format_targets(results),
        "Quality": tables.format_quality(results),
        "The paper's attacks": tables.format_paper_attacks(results),
        "Removal": tables.format_removal(results),
        "Collusion": tables.format_collusion(results),
    }
    for name, title, measure, format_result in (
        ("uniform", "Uniform scenes", measure_uniform_scenes, tables.format_uniform_scenes),
        (
            "false-positives",
            "False positives",
            partial(measure_false_positives, scenes, arguments.trials),
            tables.format_false_positives,
        ),
        ("speed", "Speed", measure_speed, tables.format_speed),
    ):
        if name in arguments.cases:
            sections[title] = format_result(load_or_measure(arguments.output, name, measure))
    print(*(f"\n## {title}\n\n{table}" for title, table in sections.items() if table), sep="\n")
    if "parts" in arguments.cases:
        tables.plot_part_sizes(results, arguments.output / "part-sizes.png")


if __name__ == "__main__":
    main()

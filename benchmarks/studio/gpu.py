"""Times splatfacto-ngsmarker and `bake` on a GPU, start-up included, and prints each figure beside its target.

    NS_PROTECT_DATA=DATA python -m benchmarks.studio.gpu [training] [bake] [marked-bake] [--steps N] [--random-weights]

The runs to bake are cases of benchmarks.nerf.gpu, whose output directory and cached results this command shares.
"""

import argparse
import functools
from pathlib import Path

import torch

from benchmarks.common import BenchmarkCases, format_table, get_data_directory
from benchmarks.nerf import gpu as nerf_gpu
from benchmarks.nerf.commands import run_timed
from nerfstudio_protect import create_key
from nerfstudio_protect.aegis.recipe import DEFAULT_TARGETS

TABLE_ROWS = {
    "training": ("splatfacto-ngsmarker against upstream splatfacto, on bedroom", "+3%"),
    "bake": ("Bake a protected full-size nerfacto of bedroom", "300 s"),
    "marked-bake": ("Bake its unprotected base run with --key", ""),
}


def create_buyer_arguments(directory, prefix):
    return f"{prefix}key", create_key(directory / "studio.key").path, f"{prefix}message", "ACME"


def time_training(directory, step_count):
    """Time both methods. The first run only warms up gsplat's and torch's compilation caches."""
    options = ["--data", get_data_directory() / "scenes/bedroom", "--output-dir", directory, "--vis", "tensorboard"]
    options += ["--steps-per-eval-image", 0, "--steps-per-eval-all-images", 0, "--max-num-iterations"]
    run_training = functools.partial(run_timed, directory, "ns-train", environment=nerf_gpu.stub_alexnet(directory))
    run_training("splatfacto", *options, 2)
    upstream_seconds = run_training("splatfacto", *options, step_count)["seconds"]
    buyer_arguments = create_buyer_arguments(directory, "--pipeline.model.")
    marked_seconds = run_training("splatfacto-ngsmarker", *options, step_count, *buyer_arguments)["seconds"]
    overhead = marked_seconds / upstream_seconds - 1
    return {
        "summary": f"{overhead:+.1%} ({marked_seconds:.0f} s against {upstream_seconds:.0f} s, {step_count:,} steps)"
    }


def time_marked_bake(directory, results):
    arguments = [
        results["base-nerfacto"]["config"],
        "-o",
        directory / "release",
        *create_buyer_arguments(directory, "--"),
    ]
    return run_timed(directory, "ns-protect", "bake", *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", choices=list(TABLE_ROWS), metavar="CASE", help=f"of {', '.join(TABLE_ROWS)}"
    )
    parser.add_argument("--steps", type=int, default=30_000, help="steps of each splat training")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/nerf-gpu"))
    parser.add_argument("--random-weights", action="store_true", help="use untrained targets, and download nothing")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark requires a CUDA device")
    targets = ["benchmarks.nerf.random_targets:" * arguments.random_weights + name for name in DEFAULT_TARGETS]

    def create_cases(results):
        return nerf_gpu.create_cases(results, targets) | {
            "training": functools.partial(time_training, step_count=arguments.steps),
            "marked-bake": functools.partial(time_marked_bake, results=results),
        }

    results = BenchmarkCases(create_cases, arguments.output.resolve())
    rows = [
        (
            TABLE_ROWS[name][0],
            results[name].get("summary") or nerf_gpu.format_result(results[name]),
            TABLE_ROWS[name][1],
        )
        for name in arguments.cases or TABLE_ROWS
    ]
    print(format_table((f"Work ({torch.cuda.get_device_name()})", "Measured", "Target"), rows))


if __name__ == "__main__":
    main()

"""Times protection on a GPU, start-up included, and prints each measurement next to its target and the paper's.

    NS_PROTECT_DATA=DATA python -m benchmarks.nerf.gpu [CASE ...] [--random-weights]

Run it from the repository root. A case whose JSON file exists in the output directory is not run again.
"""

import argparse
import functools
import shutil
import subprocess
from pathlib import Path

import torch
import torchvision

from benchmarks.common import BenchmarkCases, format_table, get_data_directory
from benchmarks.nerf.cases import measure_render_time
from benchmarks.nerf.commands import get_base_run, protect_nerf, protect_splat, run_timed
from nerfstudio_protect.aegis.recipe import DEFAULT_TARGETS
from nerfstudio_protect.demo.sample_scene import generate_sample_splats
from nerfstudio_protect.splats.formats import write_splats

BASE_STEP_COUNT = 500
CASE_ROWS = {
    "vit": ("Protect mic against ViT-B/16 at 43 dB", "60 s", "5.81 h"),
    "bedroom": ("The default ensemble on a full-size nerfacto of bedroom", "300 s", ""),
    "bake": ("Bake that run", "300 s", ""),
    "render": ("Render that run, against its clean render", "+15%", "+52%"),
    "perturb": ("perturb on 1,000,000 Gaussians", "180 s", ""),
    "instant-ngp": ("Protect an instant-ngp of bedroom against ResNet-18", "", ""),
}


def stub_alexnet(directory):
    """Write an untrained AlexNet in place of upstream's LPIPS download, and return the environment that selects it."""
    alexnet_path = directory / "hub/checkpoints" / Path(torchvision.models.AlexNet_Weights.DEFAULT.url).name
    alexnet_path.parent.mkdir(parents=True)
    torch.save(torchvision.models.alexnet().state_dict(), alexnet_path)
    return {"TORCH_HOME": str(directory)}


def train_base_run(directory, method):
    """Train `method` on bedroom with its default model, and return the timing and the path of the config."""
    options = ["--data", get_data_directory() / "scenes/bedroom", "--output-dir", directory, "--vis", "tensorboard"]
    options += ["--max-num-iterations", BASE_STEP_COUNT, "--steps-per-eval-image", 0, "--steps-per-eval-batch", 0]
    timing = run_timed(directory, "ns-train", method, *options, environment=stub_alexnet(directory))
    shutil.rmtree(directory / "hub")
    return timing | {"config": str(next(directory.glob(f"*/{method}/*/config.yml")))}


def time_bake(directory, run):
    try:
        return run_timed(directory, "ns-protect", "bake", run, "-o", directory / "release")
    except subprocess.CalledProcessError:
        return {"error": (directory / "log.txt").read_text().splitlines()[-1]}


def time_perturb(directory, targets):
    write_splats(generate_sample_splats(1_000_000), directory / "source.ply")
    return protect_splat(directory, directory / "source.ply", targets=targets)


def create_cases(results, targets):
    """Return the benchmark's functions by case name. `targets` are in the order of `DEFAULT_TARGETS`."""
    vit, *_, resnet18 = targets
    return {
        "base-nerfacto": functools.partial(train_base_run, method="nerfacto"),
        "base-instant-ngp": functools.partial(train_base_run, method="instant-ngp"),
        "vit": lambda directory: protect_nerf(directory, get_base_run("mic"), targets=vit, closeness=43),
        "bedroom": lambda directory: protect_nerf(directory, results["base-nerfacto"]["config"], targets=targets),
        "bake": lambda directory: time_bake(directory, results.get_run_config_path("bedroom")),
        "render": lambda _: measure_render_time(results.get_run_config_path("bedroom")),
        "perturb": functools.partial(time_perturb, targets=targets),
        "instant-ngp": lambda directory: protect_nerf(
            directory, results["base-instant-ngp"]["config"], targets=resnet18
        ),
    }


def format_result(result):
    if "error" in result:
        return result["error"]
    if "protected" in result and "upstream" in result:
        clean_ratio, upstream_ratio = (result["protected"] / result[name] - 1 for name in ("clean", "upstream"))
        return f"{clean_ratio:+.0%} ({upstream_ratio:+.0%} against upstream nerfstudio)"
    steps = f" ({result['training_seconds']:.0f} s in {result['steps']} steps)" if "steps" in result else ""
    return f"{result['seconds']:.0f} s{steps}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", choices=list(CASE_ROWS), metavar="CASE", help=f"one of {', '.join(CASE_ROWS)}"
    )
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/nerf-gpu"))
    parser.add_argument("--random-weights", action="store_true", help="use untrained targets, and download nothing")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark requires a CUDA device")
    prefix = "benchmarks.nerf.random_targets:" if arguments.random_weights else ""
    targets = [prefix + name for name in DEFAULT_TARGETS]
    results = BenchmarkCases(functools.partial(create_cases, targets=targets), arguments.output.resolve())
    rows = [
        [CASE_ROWS[name][0], format_result(results[name]), *CASE_ROWS[name][1:]]
        for name in arguments.cases or CASE_ROWS
    ]
    device = torch.cuda.get_device_name() + ", untrained targets" * arguments.random_weights
    print(format_table([f"Work ({device})", "Measured", "Target", "The paper"], rows))


if __name__ == "__main__":
    main()

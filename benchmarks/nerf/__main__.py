"""Protection from image models: prints the tables, and plots accuracy against the quality budget.

    NS_PROTECT_DATA=DATA python -m benchmarks.nerf [CASE ...]

DATA contains splats/, outputs/SCENE/nerfacto/base and the datasets of those runs. A case whose JSON file exists in the
output directory is not run again, so use another --output for other options.
"""

import argparse
import functools
from dataclasses import fields, replace
from pathlib import Path

from benchmarks.common import BenchmarkCases
from benchmarks.nerf import cases, tables
from benchmarks.nerf.commands import get_base_run, protect_nerf
from benchmarks.nerf.retraining import measure_retraining

VIT = "vit_base_patch16_224"
NAMED_MODELS = {
    "clip": "clip:ViT-B-32-quickgelu/openai",
    "siglip": "hf:google/siglip-base-patch16-224",
    "dinov2": "hf:facebook/dinov2-small",
    "detr": "hf:facebook/detr-resnet-50",
}
PAPER_TIME_FACTOR = 4


def create_cases(results, protocol):
    """Return the benchmark's functions by case name."""

    def add_protected_scene(name, scene, scene_protocol, measurements):
        """Add the case protect-`name`, and for each of `measurements` a case that depends on it."""

        def run_measurement(function, directory):
            results[f"protect-{name}"]
            path = cases.find_protected_scene(results.output / f"protect-{name}", scene)
            return function(directory, scene, path, scene_protocol)

        functions[f"protect-{name}"] = lambda directory: cases.protect_scene(directory, scene, scene_protocol)
        functions.update(
            {f"{key}-{name}": functools.partial(run_measurement, value) for key, value in measurements.items()}
        )

    def protect_with_paper_preset(directory):
        """Train the paper preset for `PAPER_TIME_FACTOR` times the total run time of the default recipe."""
        default_result = results["vit"]
        seconds = (PAPER_TIME_FACTOR - 1) * default_result["seconds"] + default_result["training_seconds"]
        return protect_nerf(directory, get_base_run("mic"), targets=VIT, preset="paper", minutes=seconds / 60)

    functions = {
        "vit": lambda directory: protect_nerf(
            directory, get_base_run("mic"), protocol.steps, targets=VIT, closeness=43
        ),
        "paper": protect_with_paper_preset,
        "sweep": cases.compare_at_equal_time,
        "overhead": lambda _: cases.measure_render_time(results.get_run_config_path("protect-mic")),
    }
    for scene in cases.LABELS:
        measurements = {"audit": cases.audit_scene, "curve": cases.measure_budget_curve}
        if scene in cases.SPLAT_PATHS:
            measurements["converted"] = cases.audit_converted_splat
        else:
            measurements["bake"] = cases.audit_baked_run
        if scene == "mic":
            measurements["retrained"] = measure_retraining
        add_protected_scene(scene, scene, protocol, measurements)
    for scene in ("mic", "guitar"):
        for name, model in NAMED_MODELS.items():
            named_protocol = replace(protocol, targets=(model,), transfer_models=())
            add_protected_scene(f"{scene}-{name}", scene, named_protocol, {"audit": cases.audit_scene})
    return functions


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    case_names = list(create_cases(None, cases.Protocol()))
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"one of {', '.join(case_names)}; all by default")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/nerf"))
    parser.add_argument("--steps", type=int, help="training steps")
    parser.add_argument("--targets", nargs="+", help="models to train against")
    parser.add_argument("--transfer-models", nargs="*", help="unseen models to evaluate")
    parser.add_argument("--views", type=int, help="held-out views")
    parser.add_argument("--edited-views", type=int, help="views for each edit, and for each point of a curve")
    arguments = parser.parse_args(argv)
    if unknown_names := set(arguments.cases) - set(case_names):
        parser.error(f"unknown CASE {unknown_names.pop()!r}")
    options = {field.name: getattr(arguments, field.name) for field in fields(cases.Protocol)}
    protocol = cases.Protocol(**{name: value for name, value in options.items() if value is not None})
    benchmark = BenchmarkCases(functools.partial(create_cases, protocol=protocol), arguments.output.resolve())
    results = {name: benchmark[name] for name in arguments.cases or case_names}
    print(tables.format_tables(results))
    for name, result in results.items():
        if "curve" in result:
            tables.plot_budget_curve(result["curve"], name.removeprefix("curve-"), benchmark.output / f"{name}.png")


if __name__ == "__main__":
    main()

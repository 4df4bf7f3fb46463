"""Measure protection from 3D detectors: the default recipe, baking, and the paper's ablations.

    NS_PROTECT_DATA=DATA python -m benchmarks.voxels [CASE ...] [--output DIRECTORY]

A case whose JSON file is in the output directory is not run again.
"""

from functools import partial

from benchmarks.common import BenchmarkCases, format_table
from benchmarks.voxels import cases
from nerfstudio_protect.aegis.evaluation.detection import SAMPLINGS

METRICS = {"recall25": "Recall25", "recall50": "Recall50", "ap25": "AP25", "ap50": "AP50"}


def create_cases(results):
    return {
        **{scene: partial(cases.measure_protection, scene=scene) for scene in cases.ROOM_SEEDS},
        "bake-desk": lambda directory: cases.measure_baked_run(directory, results.get_run_config_path("desk")),
        **{name: partial(cases.measure_ablation, name=name) for name in cases.ABLATION_TABLES},
    }


def format_change(detector, sampling, metric):
    pair = detector["samplings"][sampling]
    return f"{pair['before'][metric]:.1f} → {pair['after'][metric]:.1f}"


def main():
    results = BenchmarkCases(create_cases).run_from_command_line(__doc__, "benchmark-results/voxels")
    default_rows, sampling_rows, error_rows, ablation_rows = [], [], [], []
    edited_samplings = list(SAMPLINGS)[1:]
    for name, result in results.items():
        if "error" in result:
            error_rows.append([name, result["error"]])
            continue
        psnr = f"{result['quality']['psnr']:.1f} dB"
        for detector in result["detectors"]:
            changes = [format_change(detector, "none", metric) for metric in METRICS]
            if name in cases.ABLATION_TABLES:
                ablation_rows.append([name, cases.ABLATION_TABLES[name], psnr, *changes])
                continue
            off_path_cell = f"{result['off_path_psnr']:.1f} dB" if "off_path_psnr" in result else ""
            default_rows.append(
                [name, psnr, off_path_cell, f"{result['cpu_seconds']:.0f} s", detector["model"], *changes]
            )
            changes = [format_change(detector, sampling, "ap25") for sampling in edited_samplings]
            sampling_rows.append([name, detector["model"], *changes, detector["verdict"]])
    print(
        format_table(["Case", "Closeness", "Off the path", "CPU time", "Detector", *METRICS.values()], default_rows),
        format_table(["AP25", "Detector", *edited_samplings, "Verdict"], sampling_rows),
        format_table(["Case", "Error"], error_rows),
        format_table(["Ablation", "Paper's table", "Closeness", *METRICS.values()], ablation_rows),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()

"""The tables and the plot of benchmarks.nerf."""

import matplotlib.pyplot as plt

from benchmarks.common import format_table
from nerfstudio_protect.aegis.evaluation.edits import EDIT_NAMES

QUALITY_HEADER = ["Frame", "Covered", "Tint"]


def format_quality(result):
    if "quality" not in result:
        return ["-"] * len(QUALITY_HEADER)
    return [f"{result['quality'][name]:.1f} dB" for name in ("psnr", "object_psnr", "tint")]


def count_retained_views(models, edit="none"):
    """Return the number of views on which `models` stay correct, and the number on which they were correct."""
    counts = [model["counts"][edit] for model in models if edit in model["counts"]]
    return sum(count["kept"] for count in counts), sum(count["top1_before"] for count in counts)


def format_retention(models, edit="none"):
    retained_count, correct_count = count_retained_views(models, edit)
    return f"{retained_count} of {correct_count}" if correct_count else "-"


def group_models(result):
    """Group the models of an evaluation by family, and by whether they were targets of training."""
    groups = {}
    for model in result["models"]:
        name = f"{'named' if model.get('trained_against') else 'unseen'} {model['family']}"
        groups.setdefault(name, []).append(model)
    return groups


def format_tables(results):
    """Format `results`, which maps case names to their results, as Markdown tables."""
    timings, retentions, curves, equal_time_rows, render_times, errors = ([] for _ in range(6))
    edits = ["none", *EDIT_NAMES]
    for name, result in results.items():
        if "seconds" in result:
            times = [f"{result[key]:.0f} s" for key in ("seconds", "cpu_seconds")]
            accuracy = format_retention(result.get("models", []))
            timings.append([name, result.get("steps", "-"), *times, *format_quality(result), accuracy])
        elif "models" in result:
            for group, models in group_models(result).items():
                cells = [format_retention(models, edit) for edit in edits]
                retentions.append([name, *format_quality(result), group, *cells])
        for point in result.get("curve", ()):
            cells = [f"{group} {format_retention(models)}" for group, models in group_models(point).items()]
            curves.append([name, *format_quality(point), "; ".join(cells)])
        for point in result.get("points", ()):
            settings = point["method"], point["setting"], point["steps"]
            equal_time_rows.append([*settings, *format_quality(point), format_retention(point["models"])])
        if "upstream" in result:
            for renderer, seconds in result.items():
                ratios = [f"{seconds / result[baseline] - 1:+.0%}" for baseline in ("upstream", "clean")]
                render_times.append([renderer, f"{seconds:.3f} s", *ratios])
        if "error" in result:
            errors.append([name, result["error"]])
    tables = [
        format_table(["Case", "Steps", "Time", "CPU time", *QUALITY_HEADER, "Targets still correct"], timings),
        format_table(["Case", *QUALITY_HEADER, "Views still correct", *edits], retentions),
        format_table(["Case", *QUALITY_HEADER, "Views still correct"], curves),
        format_table(["Equal time", "Setting", "Steps", *QUALITY_HEADER, "Still correct"], equal_time_rows),
        format_table(["Render", "Time", "Against upstream", "Against clean"], render_times),
        format_table(["Case", "Error"], errors),
    ]
    return "\n\n".join(filter(None, tables))


def plot_budget_curve(curve, title, path):
    """Plot each family's fraction of views that stay correct against the PSNR over the frame."""
    lines = {}
    for point in curve:
        for group, models in group_models(point).items():
            retained_count, correct_count = count_retained_views(models)
            if correct_count:
                lines.setdefault(f"{group} ({correct_count} views)", []).append(
                    (point["quality"]["psnr"], 100 * retained_count / correct_count)
                )
    figure, axes = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    for (label, points), marker in zip(lines.items(), "os^Dv<>", strict=False):
        axes.plot(*zip(*points, strict=True), marker=marker, label=label, clip_on=False, alpha=0.8)
    psnrs = [point["quality"]["psnr"] for point in curve]
    axes.set_xticks(psnrs, ["{psnr:.0f} ({object_psnr:.0f})".format(**point["quality"]) for point in curve])
    axes.set(xlabel="PSNR in dB over the frame (and over covered pixels)", ylabel="Correct views that stay correct (%)")
    axes.set(title=title, ylim=(0, 100))
    axes.invert_xaxis()
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)

"""Markdown tables and a plot of the results. A row whose case did not run is omitted."""

import numpy as np

from benchmarks.common import format_table
from benchmarks.keyed.cases import OPACITY_GAINS, OUTPUT_SUFFIXES, PAPER_ATTACKS, PART_SIZES
from benchmarks.keyed.false_positives import LOG10_LEVELS

PAPER_BIT_ACCURACIES = (98.35, 97.06, 98.31, 98.35, 97.93, 97.41, 98.35, 96.28)
PAPER_GAUSSIAN_ACCURACIES = (97.90, 96.80, 97.80, 97.90, 97.40, 97.50, 97.90, 96.30)
"""NGS-Marker's accuracies in percent under each of PAPER_ATTACKS (Qin et al., ICLR 2026)."""

DETECTION_RATES = [
    ("Parts of 512, blind", "blind 512", 0.99),
    ("Parts of 128, payload known", "known 128", 0.99),
    ("Parts of 1,024, blind, after noise of 0.015, splitting half, dropping half and a transform", "edited", 0.99),
    *((f"Transformed and converted to {s[1:]}: whole files, blind", f"whole {s}", 0.98) for s in OUTPUT_SUFFIXES),
    *((f"Transformed and converted to {s[1:]}: parts of 1,024, blind", f"parts {s}", 0.98) for s in OUTPUT_SUFFIXES),
    ("Parts of 2,048 after a color grade, blind", "graded", 0.95),
    *((f"The same with opacity times {gain}", f"opacity {gain}", None) for gain in OPACITY_GAINS),
    ("Parts of 1,024, with the seed alone, at 1e-30", "claim", None),
    ("Whole objects after noise of 0.15, payload known", "noise", 0.95),
    ("Whole objects after `--decimate 50%`, payload known", "decimate", 0.95),
    ("The same, then converted to spz", "decimate, then spz", None),
    ("1,000 among 500,000 others, blind", "in host", 1),
    ("The same after noise of 0.015", "in host, noisy", None),
    ("Ten buyers' parts of 600, blind: coincident, rows in order", "coincident", 1),
    ("The same, adjacent, rows shuffled", "adjacent", 1),
    ("The same, overlapping by half, rows shuffled", "overlapping", None),
    ("Marked again with another key: first mark, whole objects, payload known", "first, whole", None),
    ("Marked again: first mark, parts of 2,048, payload known", "first, parts", None),
    ("Marked again: second mark, parts of 512, blind", "second, parts", None),
    ("Control: unmarked parts of 1,024", "unmarked", None),
]
"""The label, the outcome's name and the target of each row."""


class SceneResults:
    """Lists of outcomes by scene and by name."""

    def __init__(self, outcomes_by_scene):
        self.outcomes_by_scene = outcomes_by_scene

    def __contains__(self, name):
        return all(name in outcomes for outcomes in self.outcomes_by_scene.values())

    def get_all(self, name):
        return [outcome for outcomes in self.outcomes_by_scene.values() for outcome in outcomes[name]]

    def get_means(self, name):
        return np.array([np.mean(outcomes[name]) for outcomes in self.outcomes_by_scene.values()])


def format_status(is_met):
    return "met" if is_met else "MISSED"


def format_targets(results):
    rows = []
    if "psnr" in results:
        psnr = results.get_means("psnr")
        target = f"45, worst 43: {format_status(psnr.mean() >= 45 and psnr.min() >= 43)}"
        rows.append(["PSNR on covered pixels", f"{psnr.mean():.1f} dB", f"{psnr.min():.1f} dB", target])
    for label, name, min_rate in DETECTION_RATES:
        if name in results:
            rate, trial_count = np.mean(results.get_all(name)), len(results.get_all(name))
            target = "" if min_rate is None else f"{min_rate:.0%}: {format_status(rate >= min_rate)}"
            rows.append([label, f"{rate:.1%} of {trial_count:,}", f"{results.get_means(name).min():.1%}", target])
    if "in host iou" in results:
        iou, noisy_iou = results.get_means("in host iou"), results.get_means("in host, noisy iou")
        target = f"0.8: {format_status(iou.min() >= 0.8)}"
        rows.append(["Mask IoU, 1,000 among 500,000", f"{iou.mean():.2f}", f"{iou.min():.2f}", target])
        rows.append(["The same after noise of 0.015", f"{noisy_iou.mean():.2f}", f"{noisy_iou.min():.2f}", ""])
    return format_table(["Case", "All scenes", "Worst scene", "Target"], rows)


def format_quality(results):
    columns = [
        (label, digits, results.get_means(name))
        for label, name, digits in (
            ("PSNR", "psnr", 1),
            ("SSIM", "ssim", 4),
            ("LPIPS", "lpips", 4),
            ("Marked twice, PSNR", "twice psnr", 1),
        )
        if name in results
    ]
    cells = [[f"{value:.{digits}f}" for value in (*means, means.mean())] for _, digits, means in columns]
    rows = list(zip([*results.outcomes_by_scene, "Mean"], *cells, strict=True)) if columns else []
    return format_table(["Scene", *(label for label, _, _ in columns)], rows)


def format_paper_attacks(results):
    def format_percentage(name):
        return f"{100 * results.get_means(name).mean():.2f}"

    rows = [
        [name, format_percentage(f"bits {name}"), bit_accuracy, format_percentage(f"rows {name}"), accuracy]
        for name, bit_accuracy, accuracy in zip(
            PAPER_ATTACKS, PAPER_BIT_ACCURACIES, PAPER_GAUSSIAN_ACCURACIES, strict=True
        )
        if f"bits {name}" in results
    ]
    return format_table(
        ["Attack", "Bit accuracy of 64, %", "NGS-Marker, of 16", "Gaussian accuracy, %", "NGS-Marker"], rows
    )


def format_removal(results):
    rows = [
        [f"{attack.capitalize()} noise, {label}", f"{psnr.mean():.1f}", f"{psnr.max():.1f}"]
        for scope, label in (("whole", "whole object"), ("parts", "parts of 2,048"))
        for attack in ("uniform", "targeted")
        if f"removal {scope} {attack}" in results
        for psnr in [results.get_means(f"removal {scope} {attack}")]
    ]
    return format_table(["Attack, and what is no longer detected", "Attacker's PSNR, mean", "Maximum"], rows)


def format_collusion(results):
    rows = [
        [name.capitalize(), f"{results.get_means(f'{name} recall').mean():.0%}", sum(results.get_all(f"{name} false"))]
        for name in ("mean", "median", "interleaving")
        if f"{name} recall" in results
    ]
    return format_table(["Combination of three copies", "Colluders detected", "Other buyers detected"], rows)


def format_uniform_scenes(outcomes_by_scene):
    names = [name for name in next(iter(outcomes_by_scene.values())) if name != "psnr"]
    rows = [
        [
            scene,
            f"{np.mean(outcomes['psnr']):.1f}",
            f"{min(outcomes['psnr']):.1f}",
            *(f"{sum(outcomes[name])} of {len(outcomes[name])}" for name in names),
        ]
        for scene, outcomes in outcomes_by_scene.items()
    ]
    return format_table(["Scene, and tenths of it", "PSNR", "Worst key", *names], rows)


def format_false_positives(counts):
    totals = np.sum(list(counts.values()), axis=0)
    bounds = [totals[0] * 10.0**level for level in LOG10_LEVELS]
    rows = [[name, *values] for name, values in {**counts, "All": totals}.items()]
    rows.append([f"Bound: {format_status((totals[1:] <= bounds).all())}", "", *(f"{bound:g}" for bound in bounds)])
    return format_table(["Suspect", "Trials", *(f"p ≤ 1e{level}" for level in LOG10_LEVELS)], rows)


def format_speed(seconds):
    rows = [
        [
            name,
            *(f"{value:.2f} s" for value in times.values()),
            format_status(times["embed"] <= 2 * times["splat-transform"]),
        ]
        for name, times in seconds.items()
    ]
    return format_table(["1M Gaussians", *next(iter(seconds.values())), "embed within twice splat-transform"], rows)


def plot_part_sizes(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for mode, label in (("known", "Payload known"), ("blind", "Blind")):
        rates = 100 * np.array([results.get_means(f"{mode} {size}") for size in PART_SIZES])
        axes.plot(PART_SIZES, rates.mean(axis=1), "o-", label=label)
        axes.fill_between(PART_SIZES, rates.min(axis=1), rates.max(axis=1), alpha=0.2)
    axes.set_xscale("log", base=2)
    axes.set_xticks(PART_SIZES, map(str, PART_SIZES))
    axes.set(xlabel="Gaussians in the part", ylabel="Parts detected, %", title="Mean and range over scenes")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)

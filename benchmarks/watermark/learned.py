"""Compares the learned scheme with the keyed scheme and the paper: python -m benchmarks.watermark.learned

The scenes are those of $NS_PROTECT_DATA/splats, and the largest is the unmarked host of the others. Delete the output
directory to measure again.
"""

import argparse
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.common import format_table, get_data_directory, load_or_measure
from benchmarks.keyed.cases import PAPER_ATTACKS
from benchmarks.keyed.tables import PAPER_BIT_ACCURACIES
from benchmarks.keyed.trials import (
    BenchmarkScene,
    create_seeded_key,
    get_match_mask,
    insert_into_host,
    take_random_part,
)
from nerfstudio_protect.splats.attacks import find_nearest_rows
from nerfstudio_protect.splats.formats import splat_files
from nerfstudio_protect.splats.morton import compute_morton_order
from nerfstudio_protect.splats.render import composite_to_uint8, render
from nerfstudio_protect.utils.metrics import compute_lpips, compute_ssim
from nerfstudio_protect.watermark.learned.calibration import iter_unmarked_min_logits
from nerfstudio_protect.watermark.learned.keying import whiten_payload
from nerfstudio_protect.watermark.learned.patches import PATCH_SIZE, to_patch_tensors
from nerfstudio_protect.watermark.learned.scheme import LearnedScheme
from nerfstudio_protect.watermark.learned.text_encoder import TextEncoder

PART_COUNT = 10
PROBE_COUNT = 40
"""Number of Gaussians of a mixed scene whose neighborhood is decoded."""
MIN_MARKED_BIT_ACCURACY = 0.75
"""The paper classifies a Gaussian as marked if its neighborhood has at least this bit accuracy."""
INJECTION_COUNT = 4
"""Mean number of times that the repeated injector processes each Gaussian."""
UNMARKED_PATCH_COUNT = 200
KEY, PAYLOAD = create_seeded_key("learned"), 0x1042
PAPER_RESULTS = {
    "progressive": (97.94, 96.60, 40.17, 0.995, 0.007),
    "once": (57.54, 55.90, 27.07, 0.962, 0.060),
    "repeated": (69.25, 72.30, 25.54, 0.886, 0.105),
}
"""Bit accuracy, per-Gaussian accuracy, PSNR, SSIM and LPIPS (Qin et al., ICLR 2026, table 2)."""
METHOD_LABELS = {
    "keyed": "Keyed, 64 bits",
    "progressive": "Learned",
    "once": "Injector, once",
    "repeated": "Injector, repeated",
}


def compute_bit_accuracy(scheme, part):
    logits = scheme.networks.extractor(to_patch_tensors(part, scheme.networks.device), scheme.get_phases(KEY)).cpu()
    return float(((logits > 0) == whiten_payload(KEY, PAYLOAD, scheme.bits)).float().mean())


def apply_attacks(part, attacks, rng):
    for attack in attacks:
        part = attack(part, rng)
    return part


def measure_quality(scene, marked_splats):
    pair = composite_to_uint8(scene.images[0]), composite_to_uint8(render(marked_splats, scene.cameras[0]))
    return {"psnr": scene.compute_psnr(marked_splats), "ssim": compute_ssim(*pair), "lpips": compute_lpips(*pair)}


@cache
def encode_message(bits, device):
    return TextEncoder(device)(whiten_payload(KEY, PAYLOAD, bits)[None])[0]


def apply_injector(scheme, splats, patches):
    """Apply the injector to each of `patches` in turn, as the paper's baselines do."""
    splats = replace(splats, log_scales=splats.log_scales.copy(), sh_dc=splats.sh_dc.copy())
    networks = scheme.networks
    for rows in patches:
        patch = to_patch_tensors(splats.take(rows), networks.device)
        marked_splats = networks.injector(
            patch, encode_message(scheme.bits, networks.device), scheme.networks.extractor, scheme.get_phases(KEY)
        )
        splats.log_scales[rows], splats.sh_dc[rows] = marked_splats.log_scales.cpu(), marked_splats.sh_dc.cpu()
    return splats


def create_mixed_scene(marked_splats, host, rng):
    """Insert four patches of `marked_splats` into `host`. Return the scene, its part mask and balanced probe rows."""
    part = take_random_part(marked_splats, 4 * PATCH_SIZE, rng)
    suspect, ground_truth = insert_into_host(
        take_random_part(host, 3 * len(part), rng), part, rng, is_interleaved=False
    )
    probes = np.concatenate(
        [rng.choice(np.flatnonzero(class_mask), PROBE_COUNT // 2) for class_mask in (ground_truth, ~ground_truth)]
    )
    return suspect, ground_truth, probes


def compute_balanced_accuracy(match, ground_truth):
    """Return the mean of the per-Gaussian accuracies of `match` on the marked part and on the host."""
    is_correct = get_match_mask(match, len(ground_truth)) == ground_truth
    return (is_correct[ground_truth].mean() + is_correct[~ground_truth].mean()) / 2


def measure_learned_scheme(method, scheme, scene, host, rng):
    original, patch_count = scene.original, -(-len(scene.original) // PATCH_SIZE)
    start_time = time.process_time()
    if method == "progressive":
        marked_splats = scheme.mark_splats(original, KEY, PAYLOAD).splats
    elif method == "once":
        marked_splats = apply_injector(
            scheme, original, np.array_split(compute_morton_order(original.means), patch_count)
        )
    else:
        centers = rng.integers(len(original), size=INJECTION_COUNT * patch_count)
        marked_splats = apply_injector(
            scheme, original, [find_nearest_rows(original, row, PATCH_SIZE) for row in centers]
        )
    result = {"seconds": time.process_time() - start_time} | measure_quality(scene, marked_splats)
    for name, attacks in PAPER_ATTACKS.items() if method == "progressive" else [("None", [])]:
        parts = [
            apply_attacks(take_random_part(marked_splats.drop_sh_rest(), PATCH_SIZE, rng), attacks, rng)
            for _ in range(PART_COUNT)
        ]
        result[f"bits {name}"] = np.mean([compute_bit_accuracy(scheme, part) for part in parts])
        result[f"read {name}"] = np.mean(
            [[m.payload for m in scheme.find_marks(p, {KEY: []})] == [PAYLOAD] for p in parts]
        )
    suspect, ground_truth, probes = create_mixed_scene(marked_splats, host, rng)
    result["paper's rule"] = np.mean(
        [
            compute_bit_accuracy(scheme, suspect.take(find_nearest_rows(suspect, row, PATCH_SIZE)))
            >= MIN_MARKED_BIT_ACCURACY
            for row in probes
        ]
        == ground_truth[probes]
    )
    match = next(iter(scheme.find_marks(suspect, {KEY: [PAYLOAD]})), None)
    return result | {"gaussians": compute_balanced_accuracy(match, ground_truth)}


def measure_keyed_scheme(scene, host, rng):
    start_time = time.process_time()
    copy = scene.copies[0]
    result = {"seconds": (time.process_time() - start_time) / len(scene.copies)} | measure_quality(scene, copy.splats)
    for name, attacks in PAPER_ATTACKS.items():
        detection_rate = np.mean(
            [
                copy.is_detected(apply_attacks(take_random_part(copy.splats, PATCH_SIZE, rng), attacks, rng))
                for _ in range(PART_COUNT)
            ]
        )
        result |= {f"bits {name}": (1 + detection_rate) / 2, f"read {name}": detection_rate}
    suspect, ground_truth, _ = create_mixed_scene(copy.splats, host, rng)
    return result | {"gaussians": compute_balanced_accuracy(copy.find_match(suspect), ground_truth)}


def draw_logo(path):
    logo = Image.new("RGB", (256, 256), "white")
    draw = ImageDraw.Draw(logo)
    draw.rounded_rectangle((12, 12, 244, 244), 56, fill=(20, 70, 170))
    draw.text((128, 108), "3D", "white", ImageFont.load_default(150), anchor="mm", stroke_width=3)
    draw.rectangle((52, 188, 204, 212), fill=(255, 190, 0))
    logo.save(path)
    return path


def measure_image_mark(scheme, scene, output, rng):
    marked_splats = scheme.mark_splats(scene.original, KEY, PAYLOAD).splats

    def decode_images(splats, key):
        matches = [
            match
            for _ in range(PART_COUNT)
            for match in scheme.find_marks(take_random_part(splats, PATCH_SIZE, rng), {key: []})
        ]
        return [match.image for match in matches if match.image is not None]

    decoded_images = decode_images(marked_splats, KEY)
    Image.fromarray(np.hstack([scheme.image, *decoded_images[:4]])).save(output / f"{scene.name} image.png")
    return {
        "psnr": scene.compute_psnr(marked_splats),
        "found": len(decoded_images) / PART_COUNT,
        "correlation": np.mean(
            [np.corrcoef(decoded_image.ravel(), scheme.image.ravel())[0, 1] for decoded_image in decoded_images] or [0]
        ),
        "false_positives": len(
            decode_images(scene.original, KEY) + decode_images(marked_splats, create_seeded_key("wrong"))
        ),
    }


def print_tables(results, threshold):
    def format_mean(case, name, factor=1, digits=2):
        return f"{factor * np.mean([cases[case][name] for cases in results.values()]):.{digits}f}"

    rows = []
    for case, label in METHOD_LABELS.items():
        accuracy = [format_mean(case, name, 100) for name in ("bits None", "gaussians")]
        quality = [format_mean(case, "psnr"), format_mean(case, "ssim", 1, 4), format_mean(case, "lpips", 1, 4)]
        rows.append([label, *accuracy, *quality, format_mean(case, "seconds", 1, 1)])
        rows += [[f"{label}: the paper", *PAPER_RESULTS[case], ""]] if case in PAPER_RESULTS else []
    print(
        format_table(
            ["Method", "Bit accuracy, %", "per-Gaussian accuracy, %", "PSNR", "SSIM", "LPIPS", "CPU seconds"], rows
        ),
        "\n",
    )
    rows = [
        [
            attack,
            format_mean("progressive", f"bits {attack}", 100),
            paper_accuracy,
            *(format_mean(c, f"read {attack}", 100) for c in ("progressive", "keyed")),
        ]
        for attack, paper_accuracy in zip(PAPER_ATTACKS, PAPER_BIT_ACCURACIES, strict=True)
    ]
    print(
        format_table(["Edit", "Learned: bit accuracy, %", "The paper", "Learned: named, %", "Keyed: named, %"], rows),
        "\n",
    )
    columns = {
        "Keyed, PSNR": ("keyed", "psnr", ".1f"),
        "Learned, PSNR": ("progressive", "psnr", ".1f"),
        "Image, PSNR": ("image", "psnr", ".1f"),
        "Parts decoded": ("image", "found", ".0%"),
        "Correlation": ("image", "correlation", ".2f"),
        "False images": ("image", "false_positives", "d"),
    }
    rows = [
        [name, *(f"{cases[case][metric_name]:{format_spec}}" for case, metric_name, format_spec in columns.values())]
        for name, cases in results.items()
    ]
    print(format_table(["Scene", *columns], rows), "\n")
    print("Learned, per-Gaussian accuracy by the paper's rule, %:", format_mean("progressive", "paper's rule", 100))
    unmarked_statistics = [statistic for cases in results.values() for statistic in cases["unmarked"]]
    print(
        f"Largest statistic of {len(unmarked_statistics):,} unmarked patches: {max(unmarked_statistics):.2f}. "
        f"Threshold: {threshold:.2f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help="default: the shipped ones")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/learned"))
    arguments = parser.parse_args()
    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    scheme, image_scheme = (
        LearnedScheme(arguments.weights),
        LearnedScheme(arguments.weights, draw_logo(output / "logo.png")),
    )
    scenes = [BenchmarkScene(path) for path in splat_files(get_data_directory() / "splats")]
    *scenes, largest_scene = sorted(scenes, key=lambda scene: len(scene.original))
    host = largest_scene.original.drop_sh_rest()
    results = {}
    for scene in scenes:
        cases = {method: partial(measure_learned_scheme, method, scheme, scene, host) for method in PAPER_RESULTS} | {
            "keyed": partial(measure_keyed_scheme, scene, host),
            "image": partial(measure_image_mark, image_scheme, scene, output),
            "unmarked": lambda r, s=scene: list(
                iter_unmarked_min_logits(scheme.networks, [s.original], UNMARKED_PATCH_COUNT, r)
            ),
        }
        results[scene.name] = {
            name: load_or_measure(output, f"{scene.name} {name}", case) for name, case in cases.items()
        }
    print_tables(results, scheme.networks.calibration.threshold)


if __name__ == "__main__":
    main()

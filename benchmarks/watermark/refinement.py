"""Compares embed --refine with the default embedding: python -m benchmarks.watermark.refinement [SCENE...]

Both copies are written to files. The evaluation views differ from those that refinement uses. A scene with a
SCENE.json of cameras is also evaluated from those. Delete the output directory to measure again.
"""

import time
from functools import partial

import numpy as np
from PIL import Image

from benchmarks.common import compute_covered_psnr, format_table, load_or_measure
from benchmarks.keyed.trials import get_match_mask, insert_into_host, take_random_part
from benchmarks.watermark.common import (
    KEY,
    PAYLOAD,
    get_key_path,
    load_dataset_cameras,
    measure_part_detection_rate,
    parse_arguments,
)
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.cameras import ViewSelector, pick_cameras
from nerfstudio_protect.splats.formats import read_splats
from nerfstudio_protect.splats.render import composite_to_uint8, render
from nerfstudio_protect.watermark.embedding import embed
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keys import load_key
from nerfstudio_protect.watermark.refined_scheme import RefinedScheme
from nerfstudio_protect.watermark.schemes import KEYED

VIEW_COUNT, IMAGE_SIZE = 8, 512
TRIAL_COUNT = 40
METHODS = "unrefined", "refined"


def measure_robustness(copy, original, rng):
    """Measure detection under attacks, which refinement could degrade because it marks fewer Gaussians."""

    def find_match(suspect, is_known):
        return next(iter(find_marks(suspect, {KEY: [PAYLOAD] * is_known}, blind=not is_known)), None)

    def apply_attacks(part):
        part = attacks.split_gaussians(attacks.add_noise(part, 0.015, rng), 0.5, rng)
        return attacks.apply_random_transform(attacks.drop_gaussians(part, 0.5, rng), rng)

    scene, ground_truth = insert_into_host(original, take_random_part(copy, 1000, rng), rng)
    mask = get_match_mask(find_match(scene, False), len(scene))
    noisy_match = find_match(attacks.add_noise(copy, 0.15, rng), True)
    return {
        "512": measure_part_detection_rate(copy, rng),
        "128": np.mean([bool(find_match(take_random_part(copy, 128, rng), True)) for _ in range(TRIAL_COUNT)]),
        "edited": np.mean(
            [bool(find_match(apply_attacks(take_random_part(copy, 1024, rng)), False)) for _ in range(TRIAL_COUNT)]
        ),
        "noise": noisy_match.log10_p if noisy_match else 0,
        "iou": (mask & ground_truth).sum() / (mask | ground_truth).sum(),
    }


def measure_scene(path, suffix, directory, rng):
    original, key = read_splats(path), load_key(get_key_path(directory))
    views = {
        "whole": pick_cameras(original, VIEW_COUNT, IMAGE_SIZE),
        "close": ViewSelector(original, IMAGE_SIZE).select_close_views(VIEW_COUNT // 2, rng),
    }
    views["dataset"] = load_dataset_cameras(path)
    result, images = {"gaussians": len(original)}, [render(original, views["close"][0])]
    for method in METHODS:
        output = directory / f"{path.name.split('.')[0]} {method}{suffix}"
        scheme = KEYED if method == "unrefined" else RefinedScheme.writing(output)
        start_time = time.perf_counter(), time.process_time()
        embed(path, output, key, payload=PAYLOAD, scheme=scheme, overwrite=True)
        result[method] = {
            "seconds": time.perf_counter() - start_time[0],
            "cpu_seconds": time.process_time() - start_time[1],
        }
        copy = read_splats(output)
        result[method] |= {
            name: compute_covered_psnr(original, copy, cameras) for name, cameras in views.items() if cameras
        }
        result[method] |= measure_robustness(copy, original, rng)
        images.append(render(copy, views["close"][0]))
    differences = [(0.5 + 16 * (image - images[0])).clip(0, 1) for image in images]
    rows = np.hstack([composite_to_uint8(image) for image in images]), np.uint8(255 * np.hstack(differences)[..., :3])
    Image.fromarray(np.vstack(rows)).save(output.with_name(f"{output.name}.png"))
    return result


def main():
    arguments = parse_arguments(__doc__, "refine", suffix=".ply")
    quality_rows, robustness_rows = [], []
    for path in arguments.scenes:
        name = f"{path.name.split('.')[0]} as {arguments.suffix[1:]}"
        result = load_or_measure(
            arguments.output, name, partial(measure_scene, path, arguments.suffix, arguments.output)
        )
        unrefined_result, refined_result = (result[method] for method in METHODS)
        gains = [
            f"{unrefined_result[views]:.1f} → {refined_result[views]:.1f} "
            f"({refined_result[views] - unrefined_result[views]:+.1f})"
            if views in unrefined_result
            else ""
            for views in ("whole", "close", "dataset")
        ]
        quality_rows.append(
            (
                name,
                f"{result['gaussians']:,}",
                *gains,
                f"{refined_result['cpu_seconds']:.0f}",
                f"{refined_result['seconds']:.0f}",
            )
        )
        format_specs = {"512": ".1%", "128": ".0%", "edited": ".0%", "noise": ".0f", "iou": ".2f"}
        robustness_rows.append(
            (
                name,
                *(
                    f"{unrefined_result[case]:{format_spec}} → {refined_result[case]:{format_spec}}"
                    for case, format_spec in format_specs.items()
                ),
            )
        )
    print(
        format_table(
            ("Scene", "Gaussians", "Picked views, dB", "Close-ups, dB", "Dataset cameras, dB", "CPU s", "Wall s"),
            quality_rows,
        )
    )
    print()
    print(
        format_table(
            ("Scene", "Parts of 512", "128, known", "1,024, edited", "Noise of 0.15, log10 p", "Mask IoU"),
            robustness_rows,
        )
    )


if __name__ == "__main__":
    main()

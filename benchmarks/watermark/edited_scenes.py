"""Measures both schemes on composed, edited and animated scenes.

    python -m benchmarks.watermark.edited_scenes [SCENE...]

Edits are applied to parts of 8,192 Gaussians, which are searched blind. The animation is a directory of frames
that `ns-protect embed` marks with its defaults. Delete the output directory to measure again.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.common import format_table, get_data_directory, load_or_measure
from benchmarks.keyed.trials import take_random_part
from benchmarks.watermark.common import KEY, get_key_path, parse_arguments
from benchmarks.watermark.learned import compute_balanced_accuracy, create_mixed_scene
from nerfstudio_protect import load_key, read_splats, verify, write_splats
from nerfstudio_protect.splats.attacks import find_nearest_rows
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.render import render
from nerfstudio_protect.utils.metrics import mse_to_psnr
from nerfstudio_protect.watermark.catalogue.issuing import issue, plan_orders
from nerfstudio_protect.watermark.learned.patches import PATCH_SIZE
from nerfstudio_protect.watermark.learned.scheme import LearnedScheme
from nerfstudio_protect.watermark.schemes import KEYED
from nerfstudio_protect.workers import Workers

PAYLOAD = 0x1042
PART_COUNT = 10
FRAME_COUNT = 3
DEGREES_PER_FRAME = 1.0


def recolor_region(splats, rng):
    """Permute the color channels of a connected half of `splats`, and darken it."""
    rows = find_nearest_rows(splats, rng.integers(len(splats)), len(splats) // 2)
    sh_dc = splats.sh_dc.copy()
    sh_dc[rows] = 0.7 * np.roll(sh_dc[rows], 1, axis=1) - 0.3
    return replace(splats, sh_dc=sh_dc)


def twist_scene(splats, degrees):
    """Rotate each Gaussian about the y axis by `degrees` per standard deviation of its height."""
    offsets = splats.means - np.median(splats.means, axis=0)
    rotations = Rotation.from_rotvec(np.outer(degrees * offsets[:, 1] / offsets[:, 1].std(), [0, 1, 0]), degrees=True)
    quats = (rotations * Rotation.from_quat(np.array(splats.quats), scalar_first=True)).as_quat(scalar_first=True)
    means = splats.means - offsets + rotations.apply(offsets)
    return replace(splats, means=means.astype(np.float32), quats=quats.astype(np.float32))


def deform_scene(splats, rng):
    """Twist `splats` by 30 degrees, and stretch each axis of each Gaussian by a random factor of about 10%."""
    log_scales = splats.log_scales + rng.normal(0, 0.1, splats.log_scales.shape).astype(np.float32)
    return replace(twist_scene(splats, 30), log_scales=log_scales)


EDITS = {"Unedited": lambda splats, _: splats, "Recolored": recolor_region, "Deformed": deform_scene}


def measure_scheme(scheme, original, host, rng):
    marked_splats = scheme.mark_splats(original, KEY, PAYLOAD).splats.drop_sh_rest()

    def measure_detection_rate(splats, edit):
        parts = (edit(take_random_part(splats, PATCH_SIZE, rng), rng) for _ in range(PART_COUNT))
        return np.mean([[match.payload for match in scheme.find_marks(part, {KEY: []})] == [PAYLOAD] for part in parts])

    suspect, ground_truth, _ = create_mixed_scene(marked_splats, host, rng)
    match = next(iter(scheme.find_marks(suspect, {KEY: [PAYLOAD]})), None)
    return {
        "Per-Gaussian accuracy": compute_balanced_accuracy(match, ground_truth),
        **{name: measure_detection_rate(marked_splats, edit) for name, edit in EDITS.items()},
        "Unmarked": measure_detection_rate(original, EDITS["Unedited"]),
    }


def measure_animation(original, _):
    """Return the PSNR of the watermark's change between consecutive frames, and the number of attributed frames."""
    frames = [twist_scene(original, index * DEGREES_PER_FRAME) for index in range(FRAME_COUNT)]
    with tempfile.TemporaryDirectory() as temp_directory:
        source, output = Path(temp_directory, "frames"), Path(temp_directory, "copies")
        source.mkdir()
        for index, frame in enumerate(frames):
            write_splats(frame, source / f"{index}.ply")
        key = load_key(get_key_path(Path(temp_directory)))
        list(issue(plan_orders(source, output, key, message="ACME"), key, workers=Workers(1)))
        paths = sorted(output.glob("*.ply"))
        attributed_count = sum(verify(path, key, message="ACME").found for path in paths)
        errors = []
        for camera in pick_cameras(original, 3, 512):
            unmarked_renders = np.stack([render(frame, camera) for frame in frames])
            residuals = np.stack([render(read_splats(path), camera) for path in paths]) - unmarked_renders
            errors.append(np.mean(np.diff(residuals, axis=0)[unmarked_renders[1:, ..., 3] >= 0.5][:, :3] ** 2))
    return {"flicker": mse_to_psnr(float(np.mean(errors))), "attributed": attributed_count}


def main():
    arguments = parse_arguments(__doc__, "edited-scenes")
    host = read_splats(get_data_directory() / "splats/playbot").drop_sh_rest()
    schemes = {"keyed": KEYED, "learned": LearnedScheme()}
    scheme_rows, animation_rows = [], []
    for path in arguments.scenes:
        name, original = path.name.split(".")[0], read_splats(path).drop_sh_rest()
        for scheme_name, scheme in schemes.items():
            measure = partial(measure_scheme, scheme, original, host)
            result = load_or_measure(arguments.output, f"{name} {scheme_name}", measure)
            scheme_rows.append([name, scheme_name, *(f"{value:.1%}" for value in result.values())])
        animation = load_or_measure(arguments.output, f"{name} animation", partial(measure_animation, original))
        animation_rows.append([name, f"{animation['flicker']:.1f}", f"{animation['attributed']} of {FRAME_COUNT}"])
    print(format_table(["Scene", "Scheme", "Per-Gaussian accuracy", *EDITS, "Unmarked"], scheme_rows), end="\n\n")
    print(format_table(["Scene", "Frame-to-frame change, dB", "Frames attributed"], animation_rows))


if __name__ == "__main__":
    main()

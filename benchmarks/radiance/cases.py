"""One function per row of the table. Each takes a scene and a generator, and returns a list of trials."""

import math
import time
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.common import compute_covered_psnr
from benchmarks.radiance import images
from benchmarks.radiance.scenes import BUYER_COUNT, KEY, PAYLOAD
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.render import composite_to_uint8, render
from nerfstudio_protect.splats.scene import concatenate_splats, opacities_to_logits
from nerfstudio_protect.splats.similarity import Similarity
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.utils.video import read_video
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.radiance.detection import detect_in_images, detect_in_scene
from nerfstudio_protect.watermark.radiance.field import add_radiance_mark
from nerfstudio_protect.watermark.radiance.index import load_index
from nerfstudio_protect.watermark.radiance.scoring import MAX_EXACT_SCORES, score_seeds
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.watermark.radiance.helpers import generate_textured_scene

THRESHOLD_Z = math.sqrt(2 * math.log(2 * BUYER_COUNT / 1e-9))
"""Hoeffding's threshold for `BUYER_COUNT` buyers, where the native layer takes half of the false-positive rate."""
OTHER_KEY = Key(bytes(32))
SCREENSHOT_COUNT = 10
BROWSER_SCREENSHOT_COUNT = 4
TRAINING_VIEW_COUNT = 120
NULL_TEST_COUNT = 12_500
CATALOGUE_SIZE = 100


def to_single_test_z(score):
    """Return the z-score at which one test has the bound of `score`, which is corrected for its vote sets."""
    return math.sqrt(-2 * math.log(10) * score.log10_p)


def run_trial(scene, detect, suspect, payloads=(PAYLOAD,), psnr=None, other_originals=()):
    """Detect with a warm index, and return the z-scores of `payloads` and the highest among the other buyers."""
    originals = [*other_originals, scene.original]
    for original in originals:
        load_index(original.sha256, original.load, original.cameras)
    start_time = time.process_time()
    detections = [d for d in detect(suspect, originals) if d.original is scene.original and d.votes is not None]
    scores = {}
    if detections:
        seeds = derive_seeds(KEY, range(BUYER_COUNT))
        scores = {
            score.seed_index: to_single_test_z(score)
            for score in score_seeds(detections[0].votes, scene.original.sha256, seeds)
        }
    return {
        "is_registered": bool(detections),
        "z": [scores.pop(payload, 0.0) for payload in payloads],
        "max_other_z": max(scores.values(), default=0.0),
        "psnr": psnr,
        "cpu_seconds": time.process_time() - start_time,
    }


def run_scene_trial(scene, suspect, rng, payloads=(PAYLOAD,)):
    """Measure the quality of `suspect`, and search it in a random frame and scale."""
    similarity = Similarity(Rotation.random(random_state=rng).as_matrix(), 2 ** rng.uniform(-2, 2), rng.normal(size=3))
    return [
        run_trial(scene, detect_in_scene, similarity.transform_splats(suspect), payloads, compute_psnr(scene, suspect))
    ]


def sample_evaluation_cameras(scene):
    return images.sample_screenshot_cameras(scene, 4, np.random.default_rng(99), 400, 300)


def compute_psnr(scene, suspect):
    return compute_covered_psnr(scene.splats, suspect, sample_evaluation_cameras(scene))


def add_attacker_field(scene, psnr):
    """Add a field from another key to the copy, scaled so that the result has `psnr` dB against the original."""
    remarked = add_radiance_mark(scene.copy, "ff" * 32, derive_seeds(OTHER_KEY, [0]))
    gain = 1.0
    for _ in range(4):
        suspect = replace(scene.copy, sh_dc=scene.copy.sh_dc + gain * (remarked.sh_dc - scene.copy.sh_dc))
        gain *= 10 ** ((compute_psnr(scene, suspect) - psnr) / 20)
    return suspect


def load_or_train(scene, name, train):
    """Store trained suspects, so that a changed detector can be scored without training again."""
    if not (path := scene.output_directory / f"{scene.name}-{name}.ply").exists():
        write_splats(train(), path)
    return read_splats(path)


def render_training_views(scene, splats, rng):
    from benchmarks.radiance import splat_training

    cameras = scene.sample_cameras(TRAINING_VIEW_COUNT, splat_training.IMAGE_SIZE, rng)
    return splat_training.render_training_views(splats, cameras)


def measure_retraining(scene, rng, field_psnr=None):
    def train():
        from benchmarks.radiance.splat_training import train_from_random_start

        source = add_attacker_field(scene, field_psnr) if field_psnr else scene.copy
        return train_from_random_start(render_training_views(scene, source, np.random.default_rng(0)), rng.spawn(1)[0])

    return run_scene_trial(scene, load_or_train(scene, f"retrained-{field_psnr or 'copy'}", train), rng)


def measure_fine_tuning(scene, rng):
    def train():
        from benchmarks.radiance.splat_training import STEP_COUNT, train_splats

        views = render_training_views(scene, scene.copy, np.random.default_rng(0))
        noisy = attacks.add_noise(scene.copy, 0.6, np.random.default_rng(1))
        return train_splats(noisy, views, STEP_COUNT // 8, scene.selector.radius, rng.spawn(1)[0])

    return run_scene_trial(scene, load_or_train(scene, "fine-tuned", train), rng)


def measure_nerf(scene, rng):
    """Search 8 renders of the NeRF from new cameras. Its grid is bounded, so rooms are skipped."""
    from benchmarks.radiance.nerf_training import GridNerf

    if scene.is_room:
        return []
    nerf = GridNerf(scene.selector.center, 1.1 * scene.selector.radius)
    nerf.train(render_training_views(scene, scene.copy, rng), rng)
    cameras = scene.sample_cameras(8, 400, rng)
    rendered, expected = np.array([(nerf.render(camera), render(scene.splats, camera)) for camera in cameras]).swapaxes(
        0, 1
    )
    psnr = -10 * math.log10(np.square(rendered - expected)[expected[..., 3] > 0.5][:, :3].mean())
    return [run_trial(scene, detect_in_images, list(map(composite_to_uint8, rendered)), psnr=psnr)]


def iter_screenshots(scene, splats, count, rng):
    quantized = images.simulate_viewer_quantization(splats)
    for camera in images.sample_screenshot_cameras(scene, count, rng):
        background = images.sample_background(800, 600, rng)
        yield images.edit_screenshot(images.render_screenshot(quantized, camera, background, rng.choice([1, 1.5])), rng)


def run_screenshot_trials(scene, screenshots, name):
    for index, screenshot in enumerate(screenshots):
        Image.fromarray(screenshot).save(scene.output_directory / f"{scene.name}-{name}-{index}.png", compress_level=1)
        yield run_trial(scene, detect_in_images, [screenshot])


def measure_screenshots(scene, rng):
    return list(run_screenshot_trials(scene, iter_screenshots(scene, scene.copy, SCREENSHOT_COUNT, rng), "screenshot"))


def measure_browser_screenshots(scene, rng):
    from benchmarks.radiance.browser import take_browser_screenshots

    cameras = images.sample_screenshot_cameras(scene, BROWSER_SCREENSHOT_COUNT, rng)
    screenshots = [images.edit_screenshot(image, rng) for image in take_browser_screenshots(scene.copy, cameras, rng)]
    return list(run_screenshot_trials(scene, screenshots, "browser"))


def measure_video(scene, rng):
    from tests.utils.videos import write_video

    if not (path := scene.output_directory / f"{scene.name}.mp4").exists():
        with atomic_write(path) as temp_path:
            frames = images.iter_video_frames(scene, images.simulate_viewer_quantization(scene.copy), rng)
            write_video(temp_path, frames, 24, crf="28")
    return [run_trial(scene, detect_in_images, read_video(path).frames)]


def measure_grade(scene, rng, opacity_factor):
    graded = attacks.apply_color_grade(scene.copy, rng.uniform(0.8, 1.2, 3), rng.uniform(-0.05, 0.05, 3))
    return run_scene_trial(
        scene, replace(graded, opacity_logits=opacities_to_logits(opacity_factor * graded.opacities)), rng
    )


def measure_attacker_field(scene, rng):
    return run_scene_trial(scene, add_attacker_field(scene, 33), rng)


def measure_collusion(scene, rng):
    payloads = range(10)
    copies = [scene.mark_copy(payload) for payload in payloads]
    means = {name: np.mean([getattr(copy, name) for copy in copies], axis=0) for name in attacks.CARRIER_FIELDS}
    return run_scene_trial(scene, replace(scene.copy, **means), rng, payloads)


def measure_hosted_part(scene, rng):
    """Mirror half of the copy, and place it among three generated objects that have twice its Gaussians in total."""
    part = scene.copy.take(attacks.find_nearest_rows(scene.copy, rng.integers(len(scene.copy)), len(scene.copy) // 2))
    scale = 1 / scene.selector.radius
    rotation = -Rotation.random(random_state=rng).as_matrix()
    parts = [Similarity(rotation, scale, -scale * rotation @ scene.selector.center).transform_splats(part)]
    for seed, translation in enumerate(2.5 * np.eye(3)):
        parts.append(
            Similarity(np.eye(3), 1, translation).transform_splats(generate_textured_scene(seed, len(scene.copy) // 3))
        )
    return [run_trial(scene, detect_in_scene, concatenate_splats(parts))]


def measure_catalogue(scene, rng):
    """Search screenshots in a catalogue whose other works are generated."""
    others = [
        replace(scene.original, sha256=f"{seed:064x}", load=partial(generate_textured_scene, seed), cameras=())
        for seed in range(CATALOGUE_SIZE - 1)
    ]
    screenshots = iter_screenshots(scene, scene.copy, 2, rng)
    return [run_trial(scene, detect_in_images, [screenshot], other_originals=others) for screenshot in screenshots]


def measure_null_scores(scene, rng):
    """Score seeds that marked nothing, in equal numbers: an unmarked render, other buyers, other keys, other works."""
    payloads, sha256 = np.arange(NULL_TEST_COUNT // 4) + BUYER_COUNT, scene.original.sha256
    cameras = images.sample_screenshot_cameras(scene, 4, rng)
    unmarked_votes, marked_votes = (
        detect_in_images([composite_to_uint8(render(splats, camera)) for camera in cameras], [scene.original])[0].votes
        for splats in (scene.splats, scene.copy)
    )
    tests = [(unmarked_votes, sha256, derive_seeds(KEY, payloads)), (marked_votes, sha256, derive_seeds(KEY, payloads))]
    tests += [(marked_votes, sha256, derive_seeds(Key(rng.bytes(32)), [PAYLOAD])) for _ in payloads]
    tests += [(marked_votes, rng.bytes(32).hex(), derive_seeds(KEY, [PAYLOAD])) for _ in payloads]
    return [
        round(score.z, 3)
        for votes, test_sha256, seeds in tests
        for start in range(0, len(seeds), MAX_EXACT_SCORES)
        for score in score_seeds(votes, test_sha256, seeds.take(slice(start, start + MAX_EXACT_SCORES)))
    ]


def measure_quality(scene, rng):
    """Also save the original, the copy and their difference times 20, side by side over white and over black."""
    cameras = scene.sample_cameras(8, 512, rng) if scene.is_room else pick_cameras(scene.splats, 8, 512)
    original, copy = (render(splats, cameras[0]) for splats in (scene.splats, scene.copy))
    difference = np.rint(255 * (0.5 + 20 * (copy - original)[..., :3]).clip(0, 1)).astype(np.uint8)
    rows = [
        np.hstack([composite_to_uint8(original, gray), composite_to_uint8(copy, gray), difference]) for gray in (1, 0)
    ]
    Image.fromarray(np.vstack(rows)).save(scene.output_directory / f"{scene.name}-quality.png")
    variants = {
        "native": mark_splats(scene.splats, KEY, PAYLOAD),
        "radiance": add_radiance_mark(scene.splats, scene.original.sha256, derive_seeds(KEY, [PAYLOAD])),
        "both": scene.copy,
    }
    return {name: compute_covered_psnr(scene.splats, splats, cameras) for name, splats in variants.items()}


DETECTION_CASES = {
    "retrain": ("A splat retrained from 120 renders, in another frame and scale", measure_retraining),
    "nerf": ("8 renders of a NeRF trained from 120 renders", measure_nerf),
    "screenshot": ("One 800-pixel screenshot: simulated viewer, cropped, graded, JPEG 75", measure_screenshots),
    "browser": ("The same from splat-transform's HTML viewer in Chromium", measure_browser_screenshots),
    "catalogue": (f"A screenshot, among {CATALOGUE_SIZE} works", measure_catalogue),
    "video": ("3 seconds of H.264 at 720p and CRF 28", measure_video),
    "grade-0.8": ("A color grade with opacity times 0.8", partial(measure_grade, opacity_factor=0.8)),
    "grade-1.5": ("A color grade with opacity times 1.5", partial(measure_grade, opacity_factor=1.5)),
    "fine-tune": ("Noise of 0.6, then fine-tuning on the copy's renders", measure_fine_tuning),
    "field": ("A field of the attacker's own, at 33 dB", measure_attacker_field),
    "field-retrain": (
        "A field of the attacker's own at 34 dB, then retraining",
        partial(measure_retraining, field_psnr=34),
    ),
    "collusion": ("The mean of 10 buyers' copies", measure_collusion),
    "hosted": ("A mirrored half inside a host scene", measure_hosted_part),
}
CASES = {name: measure for name, (_, measure) in DETECTION_CASES.items()} | {
    "null": measure_null_scores,
    "quality": measure_quality,
}

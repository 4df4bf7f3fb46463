import functools
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.render import Camera, composite_to_uint8, render
from nerfstudio_protect.splats.scene import concatenate_splats
from nerfstudio_protect.splats.similarity import Similarity
from nerfstudio_protect.utils.images import apply_jpeg_round_trip
from nerfstudio_protect.utils.video import read_video
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.radiance import signs
from nerfstudio_protect.watermark.radiance.detection import Original, Status, detect_in_images, detect_in_scene
from nerfstudio_protect.watermark.radiance.features import compute_similarities, extract_features
from nerfstudio_protect.watermark.radiance.field import add_radiance_mark
from nerfstudio_protect.watermark.radiance.scoring import score_seeds
from nerfstudio_protect.watermark.seeds import Seeds, derive_seeds
from tests.utils.videos import write_video
from tests.watermark.radiance.helpers import generate_textured_scene, get_screenshot_camera, take_screenshot

THRESHOLD_Z = 7.6
SEEDS = derive_seeds(Key(bytes(range(32))), range(100))
BUYER_INDEX = 5
ORIGINALS = [Original(f"{seed:064x}", functools.partial(generate_textured_scene, seed)) for seed in range(3)]
ORIGINAL = ORIGINALS[0]


@functools.cache
def mark_copy(buyer_index=BUYER_INDEX):
    return add_radiance_mark(ORIGINAL.load(), ORIGINAL.sha256, SEEDS.take(np.array([buyer_index])))


def find_buyers(detections):
    (detection,) = detections
    assert detection.status is Status.REGISTERED and detection.original.sha256 == ORIGINAL.sha256
    return {score.seed_index for score in score_seeds(detection.votes, ORIGINAL.sha256, SEEDS) if score.z > THRESHOLD_Z}


def raise_unreadable_file_error():
    raise UnreadableFileError("statue.ply has moved")


def test_screenshot_yields_the_camera_and_the_buyer():
    (detection,) = detect_in_images([take_screenshot(mark_copy())], [ORIGINAL])
    assert find_buyers([detection]) == {BUYER_INDEX}
    np.testing.assert_allclose(detection.camera.position, get_screenshot_camera().position, atol=0.1)
    assert np.abs(detection.suspect_image - detection.original_image.astype(int)).mean() < 1


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_edited_screenshot_over_another_scene_is_traced(is_mirrored):
    camera = get_screenshot_camera(3, 480)
    rgba, background = (
        render(mark_copy(), camera),
        take_screenshot(generate_textured_scene(9), size=900)[200:680, 200:680],
    )
    colors = (rgba[..., :3] + (1 - rgba[..., 3:]) * background / 255)[60:, :-90] ** 1.3 * [1.1, 0.9, 0.8] + 0.03
    image = apply_jpeg_round_trip(np.rint(255 * colors.clip(0, 1)).astype(np.uint8))
    (detection,) = detect_in_images([image[:, ::-1] if is_mirrored else image], [ORIGINAL])
    assert find_buyers([detection]) == {BUYER_INDEX}
    assert (np.linalg.det(detection.camera.rotation) < 0) == is_mirrored


def test_small_viewport_in_an_8k_image_is_traced():
    image = np.full((4320, 7680, 3), 255, np.uint8)
    image[3000:4000, 500:1500] = take_screenshot(mark_copy(), size=1000)
    assert find_buyers(detect_in_images([image], [ORIGINAL])) == {BUYER_INDEX}


def test_unmarked_render_is_registered_and_matches_no_buyer():
    assert find_buyers(detect_in_images([take_screenshot(ORIGINAL.load())], [ORIGINAL])) == set()


@pytest.mark.parametrize("shape", [(16, 16), (16, 4000), (300, 300)])
def test_blank_and_noisy_images_yield_no_detection(shape):
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    assert detect_in_images([noise, np.zeros_like(noise)], [ORIGINAL]) == []


def test_unrelated_image_and_scene_yield_no_detection():
    assert detect_in_images([take_screenshot(generate_textured_scene(9))], [ORIGINAL]) == []
    assert detect_in_scene(generate_textured_scene(9), [ORIGINAL]) == []


@pytest.mark.parametrize("rows", [[], [0], [0] * 200])
def test_degenerate_scene_yields_no_detection(rows):
    assert detect_in_scene(mark_copy().take(np.array(rows, int)), [ORIGINAL]) == []


def test_matching_features_without_an_alignment_are_reported():
    detect_in_images([], [ORIGINAL])
    other_scene = replace(ORIGINAL, load=ORIGINALS[1].load)
    detections = detect_in_images([take_screenshot(mark_copy(), 1)], [other_scene])
    assert [detection.status for detection in detections] == [Status.UNREGISTERED]


def test_only_the_matching_original_is_loaded_from_an_indexed_catalog():
    detect_in_images([], ORIGINALS)
    catalog = [*(replace(original, load=raise_unreadable_file_error) for original in ORIGINALS[1:]), ORIGINAL]
    assert find_buyers(detect_in_images([take_screenshot(mark_copy())], catalog)) == {BUYER_INDEX}


@pytest.mark.parametrize("sha256", [ORIGINAL.sha256, "ff" * 32])
def test_unreadable_original_is_reported_with_and_without_an_index(sha256):
    detect_in_images([], [ORIGINAL])
    (detection,) = detect_in_images([take_screenshot(mark_copy())], [Original(sha256, raise_unreadable_file_error)])
    assert (detection.status, detection.error) == (Status.UNAVAILABLE, "statue.ply has moved")


def test_truncated_index_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_: tmp_path)
    small_original = Original("ee" * 32, functools.partial(generate_textured_scene, 0, 200))
    detect_in_images([], [small_original])
    (path,) = tmp_path.rglob("*.npz")
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[: size // 2])
    assert detect_in_images([], [small_original]) == [] and path.stat().st_size == size


def test_user_cameras_index_a_view_that_automatic_cameras_miss():
    camera = Camera.look_at(np.array([300.0, 0, 3.2]), np.array([300.0, 0, 0]), np.eye(3)[1], 320)
    distant_splats = Similarity(np.eye(3), 1, np.array([300.0, 0, 0])).transform_splats(
        generate_textured_scene(4, 1500)
    )
    scene = concatenate_splats([generate_textured_scene(0, 8000), distant_splats])
    image = composite_to_uint8(render(scene, camera))
    (detection,) = detect_in_images([image], [Original("dd" * 32, lambda: scene, [camera])])
    np.testing.assert_allclose(detection.camera.position, camera.position, atol=0.2)


def test_votes_of_video_frames_are_accumulated(tmp_path):
    frames = [take_screenshot(mark_copy(), view_index) for view_index in range(4)] + [np.zeros((320, 320, 3), np.uint8)]
    write_video(tmp_path / "clip.mp4", frames, 1, crf="28")
    (detection,) = detect_in_images(read_video(tmp_path / "clip.mp4").frames, [ORIGINAL])
    assert detection.view_count == 4
    assert find_buyers([detection]) == {BUYER_INDEX}


def test_mirrored_part_in_a_host_scene_is_traced():
    cropped_copy = mark_copy().take(mark_copy().means[:, 0] > -0.4)
    similarity = Similarity(-Rotation.random(random_state=0).as_matrix(), 0.5, np.array([2.0, 0, 0]))
    host_scene = generate_textured_scene(9)
    (detection,) = detect_in_scene(
        concatenate_splats([host_scene, similarity.transform_splats(cropped_copy)]), [ORIGINAL]
    )
    assert find_buyers([detection]) == {BUYER_INDEX}
    assert detection.rows.min() >= len(host_scene) and len(detection.rows) > 0.95 * len(cropped_copy)


@pytest.mark.filterwarnings("error")
def test_scene_with_extreme_rows_is_traced():
    rng = np.random.default_rng(0)
    means, sh_dc = mark_copy().means.astype(np.float64), mark_copy().sh_dc.copy()
    means.flat[rng.integers(means.size, size=40)] = rng.choice([np.nan, np.inf, 1e308, -1e38, 1e20], 40)
    sh_dc.flat[rng.integers(sh_dc.size, size=20)] = rng.choice([np.nan, 3e38, -3e38], 20)
    assert find_buyers(detect_in_scene(replace(mark_copy(), means=means, sh_dc=sh_dc), [ORIGINAL])) == {BUYER_INDEX}


def test_average_of_copies_identifies_only_its_buyers():
    buyer_indices = {1, 2, 3}
    averaged_copy = replace(
        mark_copy(), sh_dc=np.mean([mark_copy(buyer_index).sh_dc for buyer_index in buyer_indices], axis=0)
    )
    distant_splats = Similarity(np.eye(3), 40, np.full(3, 5e6)).transform_splats(averaged_copy)
    assert find_buyers(detect_in_scene(distant_splats, [ORIGINAL])) == buyer_indices


def test_copy_with_a_much_stronger_field_from_another_key_is_traced():
    copy = mark_copy()
    offsets = add_radiance_mark(copy, "ff" * 32, derive_seeds(Key(bytes(32)), [0])).sh_dc - copy.sh_dc
    assert find_buyers(detect_in_scene(replace(copy, sh_dc=copy.sh_dc + 7 * offsets), [ORIGINAL])) == {BUYER_INDEX}


def test_scene_of_new_gaussians_with_the_same_appearance_is_traced():
    resampled_splats = attacks.split_gaussians(mark_copy(), 1.0, np.random.default_rng(0))
    suspect = attacks.apply_random_transform(resampled_splats, np.random.default_rng(1))
    assert find_buyers(detect_in_scene(suspect, [ORIGINAL])) == {BUYER_INDEX}


@pytest.mark.parametrize("is_scene", [False, True])
def test_votes_are_computed_without_deriving_any_sign(monkeypatch, is_scene):
    suspect = mark_copy() if is_scene else [take_screenshot(mark_copy())]

    def fail_on_key_derivation(*arguments):
        pytest.fail("detection derived keyed bits")

    with monkeypatch.context() as patch:
        for owner, name in ((signs, "Cipher"), (Seeds, "derive_blocks"), (Key, "derive_bytes")):
            patch.setattr(owner, name, fail_on_key_derivation)
        detections = (detect_in_scene if is_scene else detect_in_images)(suspect, [ORIGINAL])
    assert find_buyers(detections) == {BUYER_INDEX}
    other_scores = [score.z for score in score_seeds(detections[0].votes[:1], ORIGINAL.sha256, SEEDS)[1:]]
    assert abs(np.mean(other_scores)) < 0.35 and 0.75 < np.std(other_scores) < 1.25


def test_mirrored_features_match_those_of_the_mirrored_image():
    image = take_screenshot(ORIGINAL.load())
    expected = extract_features(cv2.flip(image, 1), 100, 320)
    actual = extract_features(image, 100, 320).flip_horizontally()
    nearest_features = expected.take_rows(compute_similarities(actual, expected).argmax(axis=1))
    assert np.median(np.abs(actual.positions + 320 - nearest_features.positions)) < 0.5
    assert np.median(np.abs(actual.axes / nearest_features.axes - 1)) < 0.1

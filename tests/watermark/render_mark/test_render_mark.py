import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from nerfstudio_protect.cli import main
from nerfstudio_protect.demo.sample_scene import generate_sample_cameras, generate_sample_splats
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.render import composite_to_uint8, render
from nerfstudio_protect.utils.images import apply_jpeg_round_trip, read_image
from nerfstudio_protect.watermark.embedding import embed
from nerfstudio_protect.watermark.keys import create_key
from nerfstudio_protect.watermark.refined_scheme import RefinedScheme
from nerfstudio_protect.watermark.render_mark.detection import find_render_marks
from nerfstudio_protect.watermark.render_mark.histogram import compute_bin_weights, compute_log10_p, derive_bin_signs
from tests.watermark.scenes import KEY, PAYLOAD

SCENE = generate_sample_splats(5000)
CAMERAS = generate_sample_cameras(10, 480)


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    """The key of a directory that contains a render-marked copy and a screenshot of it, but not the original."""
    directory = tmp_path_factory.mktemp("render-mark")
    key = create_key(directory / "studio.key", KEY.secret)
    write_splats(SCENE, directory / "scene.ply")
    embed(
        directory / "scene.ply",
        directory / "copy.ply",
        key,
        "ACME",
        scheme=RefinedScheme(render_mark=True, step_scale=0.25),
    )
    Image.fromarray(composite_to_uint8(render(read_splats(directory / "copy.ply"), CAMERAS[4]))).save(
        directory / "screenshot.jpg", quality=75
    )
    (directory / "scene.ply").unlink()
    return key


def run_verify(key, name, *options):
    return main(["verify", str(key.path.parent / name), "--key", str(key.path), *map(str, options)])


def test_held_out_views_are_detected_at_38_db(key):
    copy, known_payloads = read_splats(key.path.parent / "copy.ply"), {key: [key.derive_payload("ACME")]}
    pairs = [(render(SCENE, camera), render(copy, camera)) for camera in CAMERAS]
    assert (
        sum(
            bool(find_render_marks(apply_jpeg_round_trip(composite_to_uint8(marked_image, 0.2)), known_payloads))
            for _, marked_image in pairs
        )
        >= 9
    )
    assert not any(
        find_render_marks(apply_jpeg_round_trip(composite_to_uint8(unmarked_image, 0.2)), known_payloads)
        for unmarked_image, _ in pairs
    )
    assert (
        np.mean(
            [
                np.square(marked_image - unmarked_image)[unmarked_image[..., 3] > 0.5, :3].mean()
                for unmarked_image, marked_image in pairs
            ]
        )
        < 10**-3.8
    )
    assert run_verify(key, "copy.ply") == 0


def test_verify_reports_only_the_buyer_without_the_original(key, capsys, tmp_path):
    assert run_verify(key, "screenshot.jpg", "--json", "--report", tmp_path / "report.html") == 0
    (match,) = json.loads(capsys.readouterr().out)["matches"]
    assert (match["message"], match["gaussians"], match["bounds"]) == ("ACME", 0, None)
    assert match["log10_p"] < -6
    assert match["layer"] == "render"
    assert "ACME" in (tmp_path / "report.html").read_text()
    assert run_verify(key, "screenshot.jpg", "--payload", f"{key.derive_payload('ACME') ^ 1:016x}", "--json") == 2
    assert "ACME" not in capsys.readouterr().out


def test_p_value_is_corrected_for_the_payload_count(key):
    image, payload = read_image(key.path.parent / "screenshot.jpg"), key.derive_payload("ACME")
    (single_match,), (corrected_match,) = (
        find_render_marks(image, {key: [payload, *range(count)]}) for count in (0, 9)
    )
    assert corrected_match.log10_p == pytest.approx(single_match.log10_p + 1)


def test_invalid_images_and_options_are_errors(key, capsys, tmp_path):
    (tmp_path / "cut.jpg").write_bytes((key.path.parent / "screenshot.jpg").read_bytes()[:2000])
    Image.new("RGB", (3, 900)).save(tmp_path / "thin.png")
    assert [run_verify(key, tmp_path / name) for name in ("cut.jpg", "thin.png", "missing.webp")] == [2, 2, 2]
    assert run_verify(key, "screenshot.jpg", "--mask", tmp_path / "mask.npy") == 2
    key_without_ledger = create_key(tmp_path / "new.key")
    (tmp_path / "new.key.ledger").unlink()
    assert run_verify(key_without_ledger, key.path.parent / "screenshot.jpg") == 2
    assert len(capsys.readouterr().err.splitlines()) == 5


@pytest.mark.parametrize("size", [(16, 16), (17, 12_000), (2600, 2000)])
def test_blank_images_of_any_shape_give_no_match(size):
    assert find_render_marks(np.full((*size, 3), 90, np.uint8), {KEY: [PAYLOAD]}, false_positive_rate=0.5) == []


def test_alpha_and_color_profiles_are_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("RGBA", (20, 20), (55, 155, 255, 128)).save(tmp_path / "clear.png", icc_profile=profile)
    np.testing.assert_allclose(read_image(tmp_path / "clear.png")[0, 0], [155, 205, 255], atol=1)


def test_null_z_scores_are_standardized(key):
    weights = compute_bin_weights(torch.tensor(read_image(key.path.parent / "screenshot.jpg")) / 255)
    scores = np.array([weights @ derive_bin_signs(key, payload) for payload in range(300)])
    assert abs(scores.mean()) < 0.2
    assert 0.85 < scores.std() < 1.15


@given(st.lists(st.floats(0.1, 1), min_size=1, max_size=10))
def test_tail_bound_holds_for_every_sign_pattern(weights):
    scores = np.array(list(itertools.product([-1, 1], repeat=len(weights)))) @ weights / np.linalg.norm(weights)
    for score in np.unique(scores):
        assert np.log10(np.mean(scores >= score)) <= compute_log10_p(score)

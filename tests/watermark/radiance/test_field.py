import hashlib
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from nerfstudio_protect.splats.render import render
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.radiance.field import FieldLayout, RadianceField, add_radiance_mark
from nerfstudio_protect.watermark.radiance.scoring import MAX_EXACT_SCORES, score_seeds
from nerfstudio_protect.watermark.radiance.signs import TABLE_SIZE, iter_sign_bytes, unpack_signs
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.watermark.radiance.helpers import generate_textured_scene, get_screenshot_camera

KEY = Key(bytes(range(32)))
SHA256 = "ab" * 32
SEED = derive_seeds(KEY, [5])
SCENE = generate_textured_scene()


def evaluate_field(splats=SCENE, sha256=SHA256, seed=SEED):
    return RadianceField(splats, sha256, seed).evaluate(splats.means, splats.colors)


def evaluate_reference_field(point, color):
    """Evaluate the field of `SCENE` at one point as the format's documentation defines it, without vectorization."""
    digest = bytes.fromhex(SHA256)
    aes_key = SEED.derive_blocks("radiance signs", np.arange(2), digest).tobytes()
    stream = Cipher(algorithms.AES(aes_key), modes.CTR(bytes(16))).encryptor().update(bytes(3 * 2**14))
    multipliers = [
        int(word) % 2**17 | 1 for word in np.frombuffer(hashlib.sha256(b"radiance nodes" + digest).digest(), "<u4", 4)
    ]
    median_index = len(SCENE) // 2
    center = np.sort(SCENE.means, axis=0)[median_index].astype(float)
    radius = np.sort(np.linalg.norm(SCENE.means - center, axis=1))[median_index]
    scale = math.exp(np.sort(SCENE.log_scales.max(axis=1))[median_index])
    octaves = min(max(math.log2(radius / 8 / (4 * scale)), 3), 6)
    growth = max(1, np.linalg.norm(point - center) / (1.5 * radius))
    offset = np.zeros(3)
    for level, (power, luma) in enumerate([(0.17, 0.35), (0.35, 0.45), (0.32, 0.6), (0.16, 0.7)]):
        step = round(level * octaves / 3)
        exponent = round(math.log2(growth * radius / 8)) - step
        blending_power = 1 / (1 + 4.5 * scale / 2.0 ** (round(math.log2(radius / 8)) - step)) + 0.07
        amplitude = 10 ** (-53 / 20) * math.sqrt(power / (8 / 27 * blending_power))
        for corner in np.ndindex(2, 2, 2):
            node = np.floor(point / 2.0**exponent) + corner
            entry = int(np.dot(multipliers, [*node, exponent])) % 2**17
            bits = (stream[(channel * 2**17 + entry) // 8] >> (7 - entry % 8) & 1 for channel in range(3))
            signs = 2.0 * np.fromiter(bits, int) - 1
            rgb = math.sqrt(3 * luma) * signs.mean() + math.sqrt(1.5 * (1 - luma)) * (signs - signs.mean())
            offset += amplitude * np.prod(1 - np.abs(point / 2.0**exponent - node)) * rgb
    return offset * (0.6 + 0.4 * np.clip(min(color.mean(), 1 - color.mean()) / 0.12, 0, 1))


def test_field_matches_its_specification():
    rng = np.random.default_rng(0)
    points, colors = (
        rng.normal(size=(40, 3)) * np.geomspace(0.1, 100, 40)[:, None],
        rng.uniform(-0.2, 1.2, (40, 1)).repeat(3, 1),
    )
    expected = list(map(evaluate_reference_field, points, colors))
    np.testing.assert_allclose(RadianceField(SCENE, SHA256, SEED).evaluate(points, colors), expected, atol=1e-7)


def test_row_order_does_not_change_the_field():
    order = np.random.default_rng(0).permutation(len(SCENE))
    np.testing.assert_array_equal(evaluate_field(SCENE.take(order)), evaluate_field()[order])


def test_rounding_errors_in_the_original_change_the_field_within_tolerance():
    perturbed_scene = replace(SCENE, means=np.nextafter(SCENE.means, 9), log_scales=np.nextafter(SCENE.log_scales, 9))
    np.testing.assert_allclose(evaluate_field(perturbed_scene), evaluate_field(), atol=1e-6)


@pytest.mark.parametrize(
    "overrides", [{"sha256": "ac" * 32}, {"seed": derive_seeds(KEY, [6])}, {"seed": derive_seeds(Key(bytes(32)), [5])}]
)
def test_other_originals_payloads_and_keys_produce_uncorrelated_fields(overrides):
    assert abs(np.corrcoef(evaluate_field().ravel(), evaluate_field(**overrides).ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("count", [2000, 50_000])
def test_rendered_change_is_near_53_db(count):
    scene, camera = generate_textured_scene(0, count), get_screenshot_camera()
    image = render(scene, camera)
    difference = (render(add_radiance_mark(scene, SHA256, SEED), camera) - image)[image[..., 3] > 0.5][:, :3]
    assert -10 * np.log10(np.square(difference).mean()) == pytest.approx(53, abs=1.5)


def test_non_finite_rows_are_unchanged_and_other_rows_stay_finite():
    means = SCENE.means.copy()
    means[:4, 0] = np.nan, np.inf, 3e38, -3e38
    marked_scene = add_radiance_mark(replace(SCENE, means=means), SHA256, SEED)
    np.testing.assert_array_equal(marked_scene.sh_dc[:2], SCENE.sh_dc[:2])
    assert np.abs(marked_scene.sh_dc - SCENE.sh_dc).max() < 0.1


@pytest.mark.parametrize("rows", [[], [0], [0] * 10])
def test_degenerate_scenes_get_a_finite_field(rows):
    assert np.isfinite(add_radiance_mark(SCENE.take(np.array(rows, int)), SHA256, SEED).sh_dc).all()


def test_votes_are_the_adjoint_of_the_field():
    gradients = np.random.default_rng(0).normal(size=(len(SCENE), 3))
    votes = FieldLayout(SCENE, SHA256).accumulate_votes(SCENE.means, SCENE.colors, gradients)
    signs = unpack_signs(next(iter_sign_bytes(SEED, SHA256)))
    assert np.vdot(votes, signs) == pytest.approx(np.vdot(gradients, evaluate_field()), rel=1e-4)


def test_embedding_imports_neither_torch_nor_numba():
    script = (
        "import sys, nerfstudio_protect.watermark.radiance.field; sys.exit(bool({'torch', 'numba'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_screening_keeps_seeds_at_the_threshold_and_scores_them_exactly():
    seeds = derive_seeds(KEY, range(3000))
    marked_seeds = seeds.take(np.array([11, 2999]))
    signs = sum(map(unpack_signs, iter_sign_bytes(marked_seeds, SHA256)))
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=(3, TABLE_SIZE))
    votes = weights * (rng.normal(size=(2, *weights.shape)) + np.multiply.outer([0, 0.02], signs))
    scores = score_seeds(votes, SHA256, seeds)
    assert len(scores) == MAX_EXACT_SCORES
    assert {score.seed_index for score in scores[:2]} == {11, 2999}
    assert [score.z for score in scores[:2]] == [score.z for score in score_seeds(votes, SHA256, marked_seeds)]
    assert scores[0].log10_p == pytest.approx(math.log10(2 * math.exp(-(scores[0].z ** 2) / 2)))


@pytest.mark.parametrize("nonzero_count", [0, 1, 9, 3 * TABLE_SIZE])
def test_p_values_of_unrelated_seeds_are_conservative(nonzero_count):
    votes = (np.arange(3 * TABLE_SIZE) < nonzero_count).reshape(1, 3, -1).astype(float)
    log10_p = np.array([score.log10_p for score in score_seeds(votes, SHA256, derive_seeds(KEY, range(256)))])
    assert (log10_p <= -1).mean() <= 0.1 and log10_p.min() > -4

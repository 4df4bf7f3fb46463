from dataclasses import replace

import numpy as np
import pytest

from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.scene import concatenate_splats
from nerfstudio_protect.watermark.keyed.finding import find_marks, find_seeded_mark
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.watermark.scenes import KEY, OTHER_KEY, PAYLOAD, find_payloads, generate_splats, take_part


def compute_iou(rows, expected_rows):
    return len(np.intersect1d(rows, expected_rows)) / len(np.union1d(rows, expected_rows))


def move_centroid(splats, position):
    return replace(splats, means=splats.means - splats.means.mean(axis=0) + np.float32(position))


def test_whole_scene_is_decoded_and_segmented(marked):
    (match,) = find_marks(marked, {KEY: []})
    assert (match.payload, match.exact, match.format_version) == (PAYLOAD, True, 2)
    assert len(match.rows) > 0.99 * len(marked)


@pytest.mark.parametrize("is_scattered", [False, True])
def test_part_is_segmented_from_its_host_with_the_key_and_with_the_seed(marked, is_scattered, rng):
    part = marked.take(slice(1000)) if is_scattered else take_part(marked, 1000)
    order = rng.permutation(101_000)
    suspect = concatenate_splats([part, generate_splats(100_000, seed=1)]).take(order)
    (key_match,) = find_marks(suspect, {KEY: []})
    seed_match = find_seeded_mark(suspect, derive_seeds(KEY, [PAYLOAD]), PAYLOAD, 1e-30)
    for match in (key_match, seed_match):
        assert match.payload == PAYLOAD
        assert compute_iou(match.rows, np.flatnonzero(order < 1000)) > 0.8


@pytest.mark.parametrize("sigma", [0, 0.015])
def test_bounds_exclude_the_host(marked, sigma, rng):
    part = attacks.add_noise(take_part(marked, 2000), sigma, rng)
    part = attacks.apply_similarity_transform(part, attacks.Rotation.identity(), 0.2, np.zeros(3))
    (match,) = find_marks(concatenate_splats([part, generate_splats(200_000, seed=1)]), {KEY: []})
    np.testing.assert_allclose(match.bounds, [part.means.min(axis=0), part.means.max(axis=0)], atol=0.1)


def test_each_key_and_payload_has_one_match_with_its_rows(original):
    marks = [(KEY, 1), (KEY, 2), (OTHER_KEY, 1), (KEY, 3), (KEY, 1)]
    parts = [
        move_centroid(mark_splats(take_part(original, 1500, index), *mark), [index, 0, 0])
        for index, mark in enumerate(marks)
    ]
    suspect = concatenate_splats([*parts, generate_splats(20_000, seed=1)])
    matches = find_marks(suspect, {KEY: [], OTHER_KEY: []})
    assert len(matches) == 4
    for match in matches:
        expected_rows = np.flatnonzero(np.repeat([mark == (match.key, match.payload) for mark in marks], 1500))
        seed_match = find_seeded_mark(suspect, derive_seeds(match.key, [match.payload]), match.payload)
        assert compute_iou(match.rows, expected_rows) > 0.8
        assert compute_iou(seed_match.rows, expected_rows) > 0.7


def test_small_part_is_detected_within_a_whole_copy_of_another_payload(original, marked):
    part = mark_splats(take_part(original, 800), KEY, 7)
    assert find_payloads(concatenate_splats([marked, part])) == {PAYLOAD, 7}


@pytest.mark.parametrize(("spacing", "is_shuffled"), [(0, False), (0.5, True)])
def test_ten_packed_parts_of_ten_payloads_are_decoded(original, spacing, is_shuffled, rng):
    parts = [
        move_centroid(mark_splats(take_part(original, 600, payload), KEY, payload), spacing * np.array(position))
        for payload, position in zip(range(10), np.ndindex(2, 2, 3), strict=False)
    ]
    suspect = concatenate_splats(parts)
    assert find_payloads(suspect.take(rng.permutation(6000)) if is_shuffled else suspect) == set(range(10))


def test_parts_of_one_copy_with_different_noise_form_one_match(rng):
    marked = mark_splats(generate_splats(200_000), KEY, PAYLOAD)
    part = attacks.add_noise(take_part(marked, 3000), 0.015, rng)
    (match,) = find_marks(concatenate_splats([marked, replace(part, means=part.means + 5)]), {KEY: []})
    assert np.sum(match.rows >= len(marked)) > 2700

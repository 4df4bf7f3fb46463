import math
from dataclasses import replace

import numpy as np
import pytest

from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.scene import concatenate_splats
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.keys import Key
from tests.watermark.scenes import KEY, PAYLOAD, generate_splats, take_part

PART_FACTORIES = {
    "128 Gaussians": lambda splats, rng: take_part(splats, 128),
    "scattered": lambda splats, rng: replace(part := splats.take(slice(300)), means=3 * part.means),
    "weak noise": lambda splats, rng: attacks.add_noise(take_part(splats, 1000), 0.015, rng),
    "color grade": lambda splats, rng: attacks.apply_color_grade(take_part(splats, 1000), np.full(3, 0.9), np.zeros(3)),
    "strong noise": lambda splats, rng: attacks.add_noise(take_part(splats, 6000), 0.1, rng),
}


def test_key_ring_has_the_matches_of_each_key_alone(original, rng):
    keys = [Key(bytes([index] * 32)) for index in range(len(PART_FACTORIES) + 2)]
    parts = [
        create_part(mark_splats(original.take(slice(12_000)), key, PAYLOAD), rng)
        for key, create_part in zip(keys, PART_FACTORIES.values(), strict=False)
    ]
    parts = [replace(part, means=0.3 * part.means + index / 4 - 0.5) for index, part in enumerate(parts)]
    suspect = concatenate_splats([*parts, generate_splats(100_000, seed=1)])
    known = {key: [PAYLOAD, 1, 2] for key in keys}
    expected = {key: match for key in keys for match in find_marks(suspect, {key: known[key]})}
    matches = {match.key: match for match in find_marks(suspect, known)}
    assert matches.keys() == expected.keys() == set(keys[: len(PART_FACTORIES)])
    for key, match in matches.items():
        assert match.log10_p == pytest.approx(expected[key].log10_p + math.log10(len(keys)))
        np.testing.assert_array_equal(match.rows, expected[key].rows)


@pytest.mark.parametrize("name", ["128 Gaussians", "weak noise", "strong noise"])
def test_payload_is_identified_among_100_000(marked, name, rng):
    payloads = rng.integers(0, 2**64, 100_000, np.uint64)
    payloads[[500, 70_000]] = PAYLOAD
    (match,) = find_marks(PART_FACTORIES[name](marked, rng), {KEY: payloads}, blind=False)
    assert match.payload == PAYLOAD

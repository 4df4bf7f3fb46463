import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerfstudio_protect.watermark.keyed.codebook import compute_parity
from nerfstudio_protect.watermark.keyed.decoding import decode_payload
from nerfstudio_protect.watermark.keyed.shortlist import create_parity_score_function

UINT64_VALUES = st.integers(0, 2**64 - 1)


@given(UINT64_VALUES)
def test_parity_equals_the_bit_count_modulo_two(word):
    assert compute_parity(np.array([word], np.uint64))[0] == word.bit_count() % 2


@given(UINT64_VALUES, st.integers(0, 1000), st.sampled_from([0, 0.03]))
def test_payload_is_decoded_from_equations_with_errors(payload, seed, error_rate):
    rng = np.random.default_rng(seed)
    masks = rng.integers(0, 2**64, 300, np.uint64)
    parities = compute_parity(masks & np.uint64(payload)) ^ (rng.random(300) < error_rate)
    assert decode_payload(masks, parities, rng.uniform(0.5, 1, 300)) == payload


@pytest.mark.parametrize("equation_count", [0, 1, 64, 200])
def test_table_scores_equal_the_negated_number_of_violations(equation_count):
    rng = np.random.default_rng(0)
    masks, payloads = rng.integers(0, 2**64, equation_count, np.uint64), rng.integers(0, 2**64, 50, np.uint64)
    parities = rng.random(equation_count) < 0.5
    scores = create_parity_score_function(masks, parities, np.ones(equation_count))(payloads)
    np.testing.assert_array_equal(scores, -(compute_parity(masks & payloads[:, None]) != parities).sum(axis=1))

import math
from dataclasses import replace

import numpy as np
import pytest

from nerfstudio_protect.splats import attacks
from nerfstudio_protect.watermark.keyed import marking
from nerfstudio_protect.watermark.keyed.codebook import compute_codebook
from nerfstudio_protect.watermark.keyed.finding import find_marks, find_seeded_mark
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.watermark.scenes import KEY, OTHER_KEY, PAYLOAD, find_payloads, generate_splats, take_part


def test_original_and_other_key_have_no_match(original, marked):
    assert find_payloads(original, [PAYLOAD]) == find_payloads(marked, [PAYLOAD], OTHER_KEY) == set()


def test_seed_matches_only_its_copy_and_public_key(original, marked):
    seed = derive_seeds(KEY, [PAYLOAD])
    match = find_seeded_mark(marked, seed, PAYLOAD, 1e-30)
    assert (match.key, match.payload, match.format_version) == (None, PAYLOAD, 2)
    assert find_seeded_mark(original, seed, PAYLOAD) is None
    for other_seed in (derive_seeds(KEY, [PAYLOAD ^ 1]), replace(seed, public_key=OTHER_KEY.public_key)):
        assert find_seeded_mark(take_part(marked, 4096), other_seed, PAYLOAD) is None


def test_format_1_is_detected_with_the_key_but_not_with_the_seed(monkeypatch):
    monkeypatch.setattr(marking, "compute_codebook", lambda key, payload: compute_codebook(key, payload, 1))
    marked = mark_splats(generate_splats(2000), KEY, PAYLOAD)
    (match,) = find_marks(marked, {KEY: []})
    assert (match.payload, match.format_version) == (PAYLOAD, 1)
    assert find_seeded_mark(marked, derive_seeds(KEY, [PAYLOAD]), PAYLOAD) is None


@pytest.mark.parametrize("colluders", [(1, 2), (1, 2, 4)])
@pytest.mark.parametrize("strategy", ["mean", "median", "interleaving", "common rows"])
def test_collusion_never_matches_another_payload(original, colluders, strategy, rng):
    """The data cells common to three copies are also codewords of the XOR of their payloads, which is 7."""
    original = original.take(slice(None if strategy == "common rows" else 6000))
    copies = [mark_splats(original, KEY, payload) for payload in colluders]
    copy_indices, rows = rng.integers(len(colluders), size=len(original)), np.arange(len(original))
    stacks = {field: np.stack([getattr(copy, field) for copy in copies]) for field in attacks.CARRIER_FIELDS}
    if strategy == "common rows":
        suspect = copies[0].take(np.ptp(stacks["sh_dc"], axis=0).max(axis=1) < 1e-5)
    else:
        combine_copies = (
            (lambda stack, axis: stack[copy_indices, rows]) if strategy == "interleaving" else getattr(np, strategy)
        )
        suspect = replace(original, **{field: combine_copies(stack, axis=0) for field, stack in stacks.items()})
    assert find_payloads(suspect, range(1000)) == set(colluders)
    assert find_seeded_mark(suspect, derive_seeds(KEY, [7]), 7) is None


@pytest.mark.parametrize("distinct_count", [1, 12, 400])
def test_false_positive_rate_holds_for_repeated_gaussians(marked, distinct_count):
    suspect = marked.take(np.arange(400) % distinct_count)
    ledgers = [{KEY: [PAYLOAD ^ 1 << bit]} for bit in range(32)] + [{Key(bytes([n] * 32)): [1]} for n in range(32)]
    results = [find_marks(suspect, ledger, blind=False, false_positive_rate=0.1) for ledger in ledgers]
    results += [find_seeded_mark(suspect, derive_seeds(KEY, [payload]), payload, 0.1) for payload in range(32)]
    assert sum(map(bool, results)) <= 0.1 * len(results)


def test_p_value_is_corrected_for_every_key_and_tested_payload(marked):
    suspect = take_part(marked, 128)
    (single_match,) = find_marks(suspect, {KEY: [PAYLOAD]}, blind=False)
    (corrected_match,) = find_marks(suspect, {KEY: [PAYLOAD, *range(49)], OTHER_KEY: []}, blind=False)
    assert corrected_match.log10_p == pytest.approx(single_match.log10_p + math.log10(2 * 50))

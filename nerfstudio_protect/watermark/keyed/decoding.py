"""Information-set decoding of an unknown payload from parity equations with errors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.keyed.codebook import compute_parity
from nerfstudio_protect.watermark.significance import select_significant

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, UInt64

PAYLOAD_BIT_COUNT = 64
EQUATIONS_PER_ATTEMPT = PAYLOAD_BIT_COUNT + 12
"""Number of random equations per system. A system is rank-deficient with probability 1 / 4,000."""
MAX_EQUATION_COUNT = 512
ATTEMPT_COUNTS = (8, 256)
"""Attempts in each round. The first round decodes equations with few errors, and the second runs only if it fails."""
MAX_ROUND_COUNT = len(ATTEMPT_COUNTS)
SINGLE_ROW_WEIGHT = 1.3
"""Approximate weight of a cell that contains one Gaussian at its center."""
EARLY_STOP_LOG10_P = -22.0
"""A fit with this p-value is significant among 2 ** 64 payloads."""


def decode_payload(
    masks: UInt64[np.ndarray, " n"],
    parities: Bool[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
    round_count: int = MAX_ROUND_COUNT,
) -> int | None:
    """Estimate the payload that satisfies the most equations `parity(masks & payload) == parities`.

    Args:
        masks: Payload bits in each equation.
        parities: Right-hand sides.
        weights: Positive reliability of each equation.
        round_count: Maximum number of rounds of ATTEMPT_COUNTS to run.

    Returns:
        An unverified candidate, or None if `round_count` is 0 or there are fewer equations than payload bits.
    """
    if not round_count or len(weights) < PAYLOAD_BIT_COUNT:
        return None
    reliable_indices = np.argsort(-weights, kind="stable")[:MAX_EQUATION_COUNT]
    masks, parities, weights = masks[reliable_indices], parities[reliable_indices], weights[reliable_indices]
    rng = np.random.default_rng(0)
    for attempt_count in ATTEMPT_COUNTS[:round_count]:
        # Gumbel top-k sampling, at temperatures that increase from 0.
        noise = np.linspace(0, 1, attempt_count)[:, None] * rng.gumbel(size=(attempt_count, len(weights)))
        # Every second attempt limits the weights, so that it can omit a cell of many identical unmarked Gaussians.
        max_weights = np.resize([np.inf, SINGLE_ROW_WEIGHT], (attempt_count, 1))
        equation_indices = np.argsort(noise + 4 * np.log(np.minimum(weights, max_weights)), axis=1)[:, ::-1][
            :, :EQUATIONS_PER_ATTEMPT
        ]
        payloads = _solve_systems(masks[equation_indices], parities[equation_indices])
        is_satisfied = compute_parity(masks & payloads[:, None]) == parities
        best_index = (is_satisfied @ weights).argmax()
        if select_significant(weights, is_satisfied[best_index, None], 0.0, EARLY_STOP_LOG10_P):
            break
    return int(payloads[best_index])


def _solve_systems(
    masks: UInt64[np.ndarray, "systems n"], parities: Bool[np.ndarray, "systems n"]
) -> UInt64[np.ndarray, " systems"]:
    """Run Gauss-Jordan elimination over GF(2) in place. Each system pivots on its first eligible equation."""
    system_indices = np.arange(len(masks))
    is_unused = np.ones_like(parities)
    pivots = []
    for bit in range(PAYLOAD_BIT_COUNT):
        has_bit = (masks & np.uint64(1 << bit)) != 0
        pivot = (has_bit & is_unused).argmax(axis=1)
        is_unused[system_indices, pivot] = has_bit[system_indices, pivot] = False
        masks ^= has_bit * masks[system_indices, pivot, None]
        parities ^= has_bit & parities[system_indices, pivot, None]
        pivots.append(pivot)
    bits = parities[system_indices[:, None], np.transpose(pivots)].astype(np.uint64)
    return (bits << np.arange(PAYLOAD_BIT_COUNT, dtype=np.uint64)).sum(axis=1)

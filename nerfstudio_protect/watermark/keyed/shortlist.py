"""Selection of the best candidates among many known payloads, at a fraction of the cost of testing them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, UInt64

PAYLOAD_BATCH_SIZE = 1024
WORD_BIT_COUNT = 64

type ScoreFunction = Callable[[UInt64[np.ndarray, " payloads"]], Float[np.ndarray, " payloads"]]


def select_shortlist(
    payloads: UInt64[np.ndarray, " payloads"],
    create_score_function: Callable[[int], ScoreFunction],
    stages: Sequence[tuple[int, int]],
) -> UInt64[np.ndarray, " selected"]:
    """Reduce `payloads` by successive elimination.

    Args:
        payloads: The candidates.
        create_score_function: Returns a function that scores payloads on a given number of votes. Higher is better.
        stages: For each stage, the number of votes to score and the number of payloads to keep.
    """
    for vote_count, keep_count in stages:
        if len(payloads) > keep_count:
            compute_scores = create_score_function(vote_count)
            batches = np.array_split(payloads, 1 + len(payloads) // PAYLOAD_BATCH_SIZE)
            scores = np.concatenate([compute_scores(batch) for batch in batches])
            payloads = payloads[np.argpartition(-scores, keep_count)[:keep_count]]
    return payloads


def create_parity_score_function(
    masks: UInt64[np.ndarray, " n"], parities: Bool[np.ndarray, " n"], weights: Float[np.ndarray, " n"]
) -> ScoreFunction:
    """Return a function that scores payloads by the negated weight of the parity equations that they violate.

    The syndrome is linear in the payload, so it is the XOR of one table entry per payload byte. The equations must be
    sorted by weight, because each word of WORD_BIT_COUNT equations has one mean weight.
    """
    padding = (0, -len(masks) % WORD_BIT_COUNT)
    mask_bits = np.unpackbits(np.pad(masks, padding).view(np.uint8).reshape(-1, 8), axis=1, bitorder="little")
    columns = np.packbits(mask_bits.T.copy(), axis=1).view(np.uint64)
    tables = np.zeros((8, 256, columns.shape[1]), np.uint64)
    tables[0, 0] = np.packbits(np.pad(parities, padding)).view(np.uint64)
    for bit in range(8):
        tables[:, 1 << bit : 2 << bit] = tables[:, : 1 << bit] ^ columns[bit::8, None]
    word_weights = np.pad(weights, padding, "edge").reshape(-1, WORD_BIT_COUNT).mean(axis=1, dtype=np.float32)

    def compute_scores(payloads: UInt64[np.ndarray, " payloads"]) -> Float[np.ndarray, " payloads"]:
        payload_bytes = payloads.view(np.uint8).reshape(-1, 8).T
        syndromes = tables[0].take(payload_bytes[0], axis=0)
        for table, indices in zip(tables[1:], payload_bytes[1:], strict=True):
            syndromes ^= table.take(indices, axis=0)
        return np.bitwise_count(syndromes) @ -word_weights

    return compute_scores

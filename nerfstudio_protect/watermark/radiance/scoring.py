"""Scores of seeds against votes, with a proven false-positive bound.

Votes are computed from the suspect and the original alone. Unless the suspect is derived from the copy of a seed, that
seed's signs are independent of the votes and uniform. Hoeffding's inequality then bounds the probability that
z = sum(vote * sign) / norm(votes) reaches t by exp(-t^2 / 2), for any suspect.
"""

import math
from itertools import batched
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nerfstudio_protect.watermark.radiance.signs import iter_sign_bytes, unpack_signs
from nerfstudio_protect.watermark.seeds import Seeds

VoteSets = Float[np.ndarray, "sets 3 table_size"]
"""Alternative votes from one suspect. Each set counts as one test."""

MAX_EXACT_SCORES = 256
_SCREENING_BATCH_SIZE = 8


class SeedScore(NamedTuple):
    """The z-score and p-value bound of one seed."""

    seed_index: int
    """Index into the `seeds` argument of `score_seeds`."""
    z: float
    log10_p: float
    """Upper bound for this seed, over all vote sets. The caller corrects for the number of seeds and originals."""


def normalize_votes(votes: Float[np.ndarray, "3 table_size"]) -> Float[np.ndarray, "3 table_size"]:
    """Scale `votes` to a norm of 1, unless all are 0."""
    return votes / (np.linalg.norm(votes) or 1.0)


def score_seeds(votes: VoteSets, original_sha256: str, seeds: Seeds) -> list[SeedScore]:
    """Correlate `votes` with the signs of each seed.

    Args:
        votes: The votes of a `Detection`.
        original_sha256: Hexadecimal SHA-256 of the original that the votes were computed against.
        seeds: The candidates. If there are more than `MAX_EXACT_SCORES`, an approximate score selects that many.

    Returns:
        Exact scores in descending order of z, which is the maximum over the vote sets.
    """
    indices = np.arange(len(seeds))
    if len(seeds) > MAX_EXACT_SCORES:
        indices = np.argsort(-_approximate_scores(votes, original_sha256, seeds))[:MAX_EXACT_SCORES]
    unit_votes = np.array([normalize_votes(vote_set).ravel() for vote_set in votes], np.float32)
    scores = []
    for index, sign_bytes in zip(indices.tolist(), iter_sign_bytes(seeds.take(indices), original_sha256), strict=True):
        z = float((unit_votes @ unpack_signs(sign_bytes).ravel()).max())
        log10_p = math.log10(len(votes)) - max(z, 0.0) ** 2 / (2 * math.log(10))
        scores.append(SeedScore(index, z, min(log10_p, 0.0)))
    return sorted(scores, key=lambda score: -score.z)


def _approximate_scores(votes: VoteSets, original_sha256: str, seeds: Seeds) -> Float[np.ndarray, " seeds"]:
    """Return the z-score of each seed with the votes rounded to -1, 0 or 1, which takes only bit operations."""
    magnitudes = np.abs(votes).reshape(len(votes), -1)
    sorted_magnitudes = np.sort(magnitudes)[:, ::-1]
    # These counts of nonzero votes maximize the correlation of the rounded votes with the exact ones.
    cutoff_indices = np.argmax(
        np.cumsum(sorted_magnitudes, axis=1) / np.sqrt(np.arange(1, sorted_magnitudes.shape[1] + 1)),
        axis=1,
        keepdims=True,
    )
    masks = (
        votes.reshape(magnitudes.shape) > 0,
        magnitudes >= np.take_along_axis(sorted_magnitudes, cutoff_indices, axis=1),
    )
    positive_bits, nonzero_bits = (np.packbits(mask, axis=1).view(np.uint64) for mask in masks)
    mismatch_counts = []
    for batch in batched(iter_sign_bytes(seeds, original_sha256), _SCREENING_BATCH_SIZE):
        words = np.frombuffer(b"".join(batch), np.uint64).reshape(len(batch), 1, -1) ^ positive_bits
        words &= nonzero_bits
        mismatch_counts.append(np.bitwise_count(words).sum(axis=2, dtype=np.uint32))
    nonzero_counts = masks[1].sum(axis=1)
    return ((nonzero_counts - 2.0 * np.concatenate(mismatch_counts)) / np.sqrt(nonzero_counts)).max(axis=1)

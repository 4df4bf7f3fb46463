"""Screening of a key ring, so that only keys with some evidence get a lattice search of the whole scene.

Screening can only remove keys. Every match comes from a full search that is corrected for all keys in the ring.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.carriers import COLOR, LOG_RATIO_MID_MIN, SHAPE, is_disc
from nerfstudio_protect.watermark.keyed.cell_detectors import KeyDetector
from nerfstudio_protect.watermark.keyed.lattice import QUANTIZATION_STEPS, Lattice
from nerfstudio_protect.watermark.keyed.lattice_search import LatticeSearch
from nerfstudio_protect.watermark.keyed.noise_model import BLOCK_SIZE
from nerfstudio_protect.watermark.keyed.sorted_scene import SortedScene
from nerfstudio_protect.watermark.keys import Key

if TYPE_CHECKING:
    from jaxtyping import Float, Integer, UInt8, UInt64

SCREENING_LOG10_P = -3.0
BLOCKS_PER_CRITERION = 96
CRITERION_COUNT = 4
PHASE_LEVEL_COUNT = 256


class KeyScreen:
    """All lattices have the same steps, so the carriers are reduced once to 8-bit phases within a step."""

    def __init__(self, scene: SortedScene) -> None:
        self.scene = scene
        self._phases = _quantize_phases(scene.carriers / QUANTIZATION_STEPS)
        # The saturated carrier of a disc must not favor any key.
        disc_rows = np.flatnonzero(is_disc(scene.carriers))
        self._phases[LOG_RATIO_MID_MIN, disc_rows] = np.random.default_rng(0).integers(
            PHASE_LEVEL_COUNT, size=len(disc_rows)
        )

    def has_evidence(self, key: Key, known_payloads: UInt64[np.ndarray, " payloads"], blind: bool) -> bool:
        """Return whether the rows nearest to the lattice of `key` have a detection at SCREENING_LOG10_P."""
        detector = KeyDetector(key, known_payloads, blind, 1, SCREENING_LOG10_P)
        return LatticeSearch(self.scene.take(self._select_rows(detector.lattice)), detector).has_evidence()

    def _select_rows(self, lattice: Lattice) -> Integer[np.ndarray, " rows"]:
        """Return the blocks with the lowest errors in shape, in color, in both, and in their best single row."""
        block_count = len(self.scene) // BLOCK_SIZE
        if block_count <= CRITERION_COUNT * BLOCKS_PER_CRITERION:
            return np.arange(len(self.scene))
        phases = self._phases[:, : block_count * BLOCK_SIZE] - _quantize_phases(lattice.offsets)[:, None]
        errors = np.abs(phases.view(np.int8)).view(np.uint8).reshape(6, block_count, BLOCK_SIZE)
        shape_errors, color_errors = (errors[carriers].sum(axis=0, dtype=np.uint16) for carriers in (SHAPE, COLOR))
        shape_sums, color_sums = shape_errors.sum(axis=1, dtype=np.uint16), color_errors.sum(axis=1, dtype=np.uint16)
        criteria = np.stack(
            [shape_sums, color_sums, shape_sums + color_sums, (shape_errors + color_errors).min(axis=1)]
        )
        blocks = np.unique(np.argpartition(criteria, BLOCKS_PER_CRITERION)[:, :BLOCKS_PER_CRITERION])
        return (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()


def _quantize_phases(coordinates: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Return the fractional part of `coordinates`, in units of `1 / PHASE_LEVEL_COUNT`."""
    return np.rint(coordinates * PHASE_LEVEL_COUNT).astype(np.int32).astype(np.uint8)

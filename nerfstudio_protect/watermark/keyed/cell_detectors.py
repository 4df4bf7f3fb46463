"""Hypothesis tests on a set of distinct lattice cells, with the key or with one disclosed seed.

The cells and their weights are chosen without reading a proof bit. The proof bits of a payload that the suspect does
not derive from are therefore uniform, also in another buyer's copy or in a combination of other buyers' copies.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from nerfstudio_protect.watermark.keyed.codebook import (
    FORMAT_VERSION,
    FORMAT_VERSIONS,
    derive_cell_code,
    derive_proof_bits,
    derive_proof_table,
    get_codeword_mask,
)
from nerfstudio_protect.watermark.keyed.decoding import SINGLE_ROW_WEIGHT, decode_payload
from nerfstudio_protect.watermark.keyed.lattice import Lattice
from nerfstudio_protect.watermark.keyed.shortlist import create_parity_score_function, select_shortlist
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.seeds import Seeds
from nerfstudio_protect.watermark.significance import AlphaSpending, compute_min_z_score, select_significant

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer, UInt64

MAX_PROOF_CELL_COUNT = 1024
MAX_SEED_CELL_COUNT = 4096
"""A seed does not distinguish proof cells from data cells, so it needs more cells for the same p-value."""
SHORTLIST_STAGES = ((256, 4096), (1024, 64))


@dataclass(frozen=True)
class Detection:
    """A payload that passed a test."""

    payload: int
    log10_p: float
    format_version: int | None
    """None for the spread-spectrum layer, which is the same in both formats."""


class CellDetector(Protocol):
    """A sequence of tests whose false-positive rates have a bounded sum."""

    lattice: Lattice
    codebook_coverage: float
    """Fraction of the cells for which `get_codeword_mask` is correct. For the others it is random."""

    def detect_payloads(
        self, cells: Integer[np.ndarray, " n"], weights: Float[np.ndarray, " n"], round_count: int
    ) -> list[Detection]:
        """Test distinct `cells`, sorted by descending weight. `round_count` is passed to `decode_payload`."""

    def get_codeword_mask(self, detection: Detection, cells: Integer[np.ndarray, "2 n"]) -> Bool[np.ndarray, "2 n"]:
        """Return whether each of `cells` is a codeword of `detection`."""


class KeyDetector:
    """Tests a decoded payload and the known payloads of one key, in both formats."""

    codebook_coverage = 1.0

    def __init__(
        self,
        key: Key,
        known_payloads: UInt64[np.ndarray, " payloads"],
        blind: bool,
        family_count: int,
        max_log10_p: float,
    ) -> None:
        """Blind and known-payload tests each use `1 / family_count` of the rate `10 ** max_log10_p`."""
        self.key, self.known_payloads, self.blind, self.max_log10_p = key, known_payloads, blind, max_log10_p
        self.lattice = Lattice.from_key(key)
        self._blind_spending, self._known_spending = AlphaSpending(family_count), AlphaSpending(family_count)

    def detect_payloads(
        self, cells: Integer[np.ndarray, " n"], weights: Float[np.ndarray, " n"], round_count: int
    ) -> list[Detection]:
        code = derive_cell_code(self.key, cells)
        proof_indices, is_data_cell = np.flatnonzero(code.is_proof)[:MAX_PROOF_CELL_COUNT], ~code.is_proof
        if np.sqrt(len(proof_indices)) < compute_min_z_score(self.max_log10_p):
            return []
        equations = code.masks[is_data_cell], code.parities[is_data_cell], weights[is_data_cell]
        decoded_payload = decode_payload(*equations, round_count) if self.blind else None
        # The shortlist depends only on data cells, so the correction counts the shortlist and not all known payloads.
        shortlist = select_shortlist(
            self.known_payloads,
            lambda count: create_parity_score_function(*(array[:count] for array in equations)),
            SHORTLIST_STAGES,
        )
        candidates = np.array([] if decoded_payload is None else [decoded_payload], np.uint64)
        return [
            *self._test_payloads(candidates, self._blind_spending, cells[proof_indices], weights[proof_indices]),
            *self._test_payloads(shortlist, self._known_spending, cells[proof_indices], weights[proof_indices]),
        ]

    def get_codeword_mask(self, detection: Detection, cells: Integer[np.ndarray, "2 n"]) -> Bool[np.ndarray, "2 n"]:
        assert detection.format_version is not None
        return get_codeword_mask(self.key, detection.payload, cells, detection.format_version)

    def _test_payloads(
        self,
        payloads: UInt64[np.ndarray, " payloads"],
        alpha_spending: AlphaSpending,
        proof_cells: Integer[np.ndarray, " n"],
        weights: Float[np.ndarray, " n"],
    ) -> list[Detection]:
        if not len(payloads):
            return []
        correction = alpha_spending.next_log10_correction(len(payloads) * len(FORMAT_VERSIONS))
        return [
            Detection(int(payloads[index]), log10_p, format_version)
            for format_version in FORMAT_VERSIONS
            for index, log10_p in select_significant(
                weights,
                derive_proof_bits(self.key, payloads, proof_cells, format_version),
                correction,
                self.max_log10_p,
            )
        ]


class SeedDetector:
    """Tests one seed's proof bits on all cells. In a marked copy, all proof cells and half the data cells agree."""

    codebook_coverage = 0.5

    def __init__(self, seed: Seeds, payload: int, max_log10_p: float) -> None:
        self.payload, self.max_log10_p = payload, max_log10_p
        self.lattice = Lattice(seed.lattice_offsets)
        self._proof_table = derive_proof_table(seed)
        self._spending = AlphaSpending(1)

    def detect_payloads(
        self, cells: Integer[np.ndarray, " n"], weights: Float[np.ndarray, " n"], round_count: int
    ) -> list[Detection]:
        votes = self._proof_table[None, cells[:MAX_SEED_CELL_COUNT]]
        # Half of the cells vote at random however many Gaussians they contain, so no cell should outweigh the others.
        weights = np.minimum(weights[:MAX_SEED_CELL_COUNT], SINGLE_ROW_WEIGHT)
        correction = self._spending.next_log10_correction(1)
        significant_results = select_significant(weights, votes, correction, self.max_log10_p)
        return [Detection(self.payload, log10_p, FORMAT_VERSION) for _, log10_p in significant_results]

    def get_codeword_mask(self, detection: Detection, cells: Integer[np.ndarray, "2 n"]) -> Bool[np.ndarray, "2 n"]:
        return self._proof_table[cells]

"""The search of one lattice in a scene: select regions, test their cells, and segment each detected payload."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.carriers import OPACITY, Carriers
from nerfstudio_protect.watermark.keyed.alignment import compute_alignment
from nerfstudio_protect.watermark.keyed.cell_detectors import CellDetector, Detection
from nerfstudio_protect.watermark.keyed.decoding import MAX_ROUND_COUNT
from nerfstudio_protect.watermark.keyed.lattice import COLOR_SUBSPACE, SHAPE_SUBSPACE, Quantization
from nerfstudio_protect.watermark.keyed.noise_model import (
    BLOCK_SIZE,
    PRIOR_MIXTURE,
    compute_likelihood_ratios,
    fit_mixture,
    fit_payload_mixture,
)
from nerfstudio_protect.watermark.keyed.opacity_curves import OpacityCurve, estimate_opacity_curve
from nerfstudio_protect.watermark.keyed.regions import (
    MAX_REGION_ROW_COUNT,
    Rows,
    classify_marked_rows,
    iter_interval_regions,
    iter_neighborhood_regions,
    segment_marked_rows,
    select_sparse_region,
)
from nerfstudio_protect.watermark.keyed.sorted_scene import SortedScene

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer

MIN_REGION_ROW_COUNT = 32
MIN_REGION_ALIGNMENT = 2.5
"""The z-score from `compute_alignment` that a subset of the marked rows needs to be tested."""
MIN_STRONG_ALIGNMENT = 10.0
"""Minimum z-score for an exhaustive test of a subset, and for a search of the pending rows in other orders."""
MORTON_EXHAUSTIVE_REGION_COUNT, FILE_ORDER_EXHAUSTIVE_REGION_COUNT, NEIGHBORHOOD_EXHAUSTIVE_REGION_COUNT = 14, 2, 16
"""Regions per pass that are tested exhaustively, in addition to the whole scene."""
MAX_OUTLIER_CELL_COUNT = 8
"""Number of top weights that are clipped, since a few cells can contain many identical unmarked Gaussians."""


@dataclass(frozen=True)
class Finding:
    """A detection and its location."""

    detection: Detection
    source_rows: Rows
    """Rows of the file, in ascending order."""
    is_segmented: bool
    """Whether `source_rows` was segmented per Gaussian. If False, it is the region that was tested."""


@dataclass(frozen=True)
class _Region:
    rows: Rows
    is_exhaustive: bool
    """Whether to test more rows, each subspace alone, and an estimate of the opacity curve."""
    round_count: int
    """Passed to `decode_payload`. It also limits the hypotheses, since it is lower for regions with less evidence."""

    @property
    def sample_rows(self) -> Rows:
        return _subsample_rows(self.rows, MAX_REGION_ROW_COUNT if self.is_exhaustive else MAX_REGION_ROW_COUNT // 4)


class LatticeSearch:
    """The state of one detector's search. Rows of detected payloads are excluded from later regions."""

    def __init__(self, scene: SortedScene, detector: CellDetector, findings: dict[int, Finding] | None = None) -> None:
        """`findings` is the result of a search to continue. It is modified in place."""
        self.scene, self.detector = scene, detector
        self._quantization = detector.lattice.quantize_carriers(scene.carriers)
        self._ratios = compute_likelihood_ratios(self._quantization, PRIOR_MIXTURE)[0]
        self._is_marked = classify_marked_rows(self._ratios)
        self._is_pending = np.ones(len(scene), bool)
        self._tested_region_ids: set[tuple[bytes, int]] = set()
        self._findings = {} if findings is None else findings

    def find_payloads(self) -> list[Finding]:
        """Return one finding for each detected payload."""
        self._search_until_converged(self._iter_morton_regions)
        if self._has_unresolved_rows():
            # Overlapping pieces of different copies are still separate in the file, unless its rows were reordered.
            rows = self._get_pending_marked_rows()
            rows = rows[np.argsort(self.scene.source_rows[rows])]
            search = LatticeSearch(self.scene.take(rows), self.detector, self._findings)
            search._search_until_converged(
                partial(search._iter_regions, iter_interval_regions, FILE_ORDER_EXHAUSTIVE_REGION_COUNT)
            )
            self._is_pending[rows] = search._is_pending
        if self._has_unresolved_rows():
            # The unmarked rows of marked blocks would only dilute the neighborhoods.
            self._is_marked &= self._ratios.prod(axis=0) > 1
            iter_rows = partial(iter_neighborhood_regions, self.scene.means)
            self._search_until_converged(partial(self._iter_regions, iter_rows, NEIGHBORHOOD_EXHAUSTIVE_REGION_COUNT))
        return list(self._findings.values())

    def has_evidence(self) -> bool:
        """Return whether `find_payloads` has a detection in its first pass, or would search other row orders."""
        return any(self._test_region(region) for region in self._iter_morton_regions()) or self._has_unresolved_rows()

    def _search_until_converged(self, iter_regions: Callable[[], Iterable[_Region]]) -> None:
        previous_count = -1
        while len(self._findings) > previous_count:
            previous_count = len(self._findings)
            for region in iter_regions():
                for detection, opacity_curve in self._test_region(region):
                    self._record_finding(detection, region.rows, opacity_curve)

    def _get_pending_marked_rows(self) -> Rows:
        return np.flatnonzero(self._is_marked & self._is_pending)

    def _has_unresolved_rows(self) -> bool:
        return self._compute_alignment(self._get_pending_marked_rows()) > MIN_STRONG_ALIGNMENT

    def _iter_morton_regions(self) -> Iterator[_Region]:
        rows = self._get_pending_marked_rows()
        is_aligned = self._compute_alignment(rows) > MIN_REGION_ALIGNMENT
        yield _Region(rows, is_exhaustive=True, round_count=MAX_ROUND_COUNT if is_aligned else 1)
        rows, is_decodable = select_sparse_region(self._ratios, self._is_pending)
        yield _Region(rows, is_exhaustive=True, round_count=MAX_ROUND_COUNT if is_decodable else 0)
        yield from self._iter_regions(iter_interval_regions, MORTON_EXHAUSTIVE_REGION_COUNT)

    def _iter_regions(
        self, iter_rows: Callable[[Rows, Bool[np.ndarray, " n"]], Iterable[Rows]], exhaustive_region_count: int
    ) -> Iterator[_Region]:
        """Yield the subsets of the pending marked rows that `iter_rows` selects, if they are on this lattice."""
        for rows in iter_rows(self._get_pending_marked_rows(), self._is_pending):
            alignment = self._compute_alignment(rows)
            if alignment > MIN_STRONG_ALIGNMENT and exhaustive_region_count:
                exhaustive_region_count -= 1
                yield _Region(rows, is_exhaustive=True, round_count=MAX_ROUND_COUNT)
            elif alignment > MIN_REGION_ALIGNMENT:
                yield _Region(rows, is_exhaustive=False, round_count=1)

    def _test_region(self, region: _Region) -> list[tuple[Detection, OpacityCurve | None]]:
        """Return the best detection of each payload, under the first hypothesis that has any."""
        region_id = region.sample_rows.tobytes(), region.round_count
        if len(region.rows) < MIN_REGION_ROW_COUNT or region_id in self._tested_region_ids:
            return []
        self._tested_region_ids.add(region_id)
        for cells, reliabilities, opacity_curve in self._iter_hypotheses(region):
            detections = self.detector.detect_payloads(
                *_merge_duplicate_cells(cells, reliabilities), region.round_count
            )
            # A payload can recur in a piece with other noise. Segmentation reads all rows, so repeats are limited.
            best_detections = {
                detection.payload: (detection, opacity_curve)
                for detection in sorted(detections, key=lambda detection: -detection.log10_p)
                if region.is_exhaustive or detection.payload not in self._findings
            }
            if best_detections:
                return list(best_detections.values())
        return []

    def _iter_hypotheses(
        self, region: _Region
    ) -> Iterator[tuple[Integer[np.ndarray, " cells"], Float[np.ndarray, " cells"], OpacityCurve | None]]:
        """Yield the cells of `region` and their reliabilities, under each hypothesis about what an edit left intact."""
        rows = region.sample_rows
        quantization = self._quantization.take(rows)
        ratios, reliabilities = compute_likelihood_ratios(quantization, fit_mixture(quantization))
        # The region may include host rows, which rarely have a high ratio in both subspaces.
        reliabilities /= 1 + 2 / (ratios[0] * ratios[1])
        yield quantization.cells.ravel(), reliabilities.ravel(), None
        if not region.is_exhaustive or not region.round_count:
            return
        # An edit can move all rows to other cells of one subspace without changing their quantization errors.
        for subspace in (COLOR_SUBSPACE, SHAPE_SUBSPACE):
            yield quantization.cells[subspace], reliabilities[subspace], None
        if region.round_count < MAX_ROUND_COUNT:
            return
        opacities = self.scene.carriers[OPACITY, rows]
        if curve := estimate_opacity_curve(opacities, self.detector.lattice):
            cells = self._quantize_inverted(self.scene.carriers[:, rows], curve).cells
            is_invertible = curve.get_invertible_mask(opacities)
            yield cells[SHAPE_SUBSPACE, is_invertible], reliabilities[SHAPE_SUBSPACE, is_invertible], curve

    def _compute_alignment(self, rows: Rows) -> float:
        """Return the alignment of the blocks that contain `rows`, since `rows` itself was selected for low errors."""
        blocks = np.unique(_subsample_rows(rows, MAX_REGION_ROW_COUNT) // BLOCK_SIZE)
        blocks = _subsample_rows(blocks, MAX_REGION_ROW_COUNT // BLOCK_SIZE)
        sample_rows = np.minimum(blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE), len(self.scene) - 1).ravel()
        sample_rows = sample_rows[self._is_pending[sample_rows]]
        coordinates = self.detector.lattice.compute_coordinates(self.scene.carriers[:, sample_rows])
        return compute_alignment(coordinates, self._quantization.cells[:, sample_rows])

    def _quantize_inverted(self, carriers: Carriers, curve: OpacityCurve) -> Quantization:
        inverted_carriers = carriers.copy()
        inverted_carriers[OPACITY] = np.where(
            curve.get_invertible_mask(carriers[OPACITY]), curve.invert_opacities(carriers[OPACITY]), 1
        )
        return self.detector.lattice.quantize_carriers(inverted_carriers)

    def _record_finding(self, detection: Detection, region: Rows, curve: OpacityCurve | None) -> None:
        quantization = self._quantize_inverted(self.scene.carriers, curve) if curve else self._quantization
        is_codeword = self.detector.get_codeword_mask(detection, quantization.cells)
        sample_rows = _subsample_rows(region, MAX_REGION_ROW_COUNT)
        mixture = fit_payload_mixture(quantization.take(sample_rows), is_codeword[:, sample_rows])
        member_rows = segment_marked_rows(quantization, is_codeword, self.detector.codebook_coverage, mixture)
        rows = member_rows if len(member_rows) else region
        self._is_pending[rows] = False
        finding = Finding(detection, np.sort(self.scene.source_rows[rows]), is_segmented=bool(len(member_rows)))
        previous_finding = self._findings.setdefault(detection.payload, finding)
        if previous_finding is not finding and finding.is_segmented:
            source_rows = np.flatnonzero(
                np.bincount(np.concatenate([previous_finding.source_rows, finding.source_rows]))
            )
            self._findings[detection.payload] = Finding(
                previous_finding.detection, source_rows, previous_finding.is_segmented
            )


def _subsample_rows(rows: Rows, max_count: int) -> Rows:
    return rows[:: 1 + len(rows) // max_count]


def _merge_duplicate_cells(
    cells: Integer[np.ndarray, " n"], reliabilities: Float[np.ndarray, " n"]
) -> tuple[Integer[np.ndarray, " distinct"], Float[np.ndarray, " distinct"]]:
    """Return the distinct `cells` and their weights, by descending weight. Only distinct cells vote independently."""
    cells, inverse_indices = np.unique(cells, return_inverse=True)
    weights = np.log1p(np.bincount(inverse_indices, -np.log1p(-0.95 * reliabilities))) + 1e-9
    order = np.argsort(-weights, kind="stable")
    max_weight = weights[order[:MAX_OUTLIER_CELL_COUNT]].min(initial=np.inf)
    return cells[order], np.minimum(weights[order], max_weight)

"""The Splats type, in the conventions of the original 3DGS PLY."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Shaped, UInt8

SH_C0 = 0.28209479177387814
"""The degree 0 spherical harmonic. The base color is 0.5 + SH_C0 * sh_dc."""

SH_COEFFICIENT_COUNTS = (0, 3, 8, 15, 24)
"""Number of `sh_rest` coefficients per channel, indexed by SH degree."""

FLAT_LOG_RATIO = 12.0
"""Difference between the smaller log-scale of a 2DGS disc and its third one, wherever three axes are required."""

FIELDS = ("means", "log_scales", "quats", "opacity_logits", "sh_dc", "sh_rest")
"""Names of the required array fields of Splats."""


@dataclass(frozen=True, eq=False)
class Splats:
    """Gaussians, one per row. Arrays may be read-only views of a file, so make changes with `dataclasses.replace`."""

    means: Float[np.ndarray, "n 3"]
    """Positions as float32, or as float64 if the file's coordinates need it."""
    log_scales: Float[np.ndarray, "n axes"]
    """Three axes, or two for 2DGS."""
    quats: Float[np.ndarray, "n 4"]
    """Quaternions in the order w, x, y, z, not necessarily normalized."""
    opacity_logits: Float[np.ndarray, " n"]
    """Logits of the opacities, which may be infinite."""
    sh_dc: Float[np.ndarray, "n 3"]
    sh_rest: Float[np.ndarray, "n coefficients 3"]
    """0, 3, 8, 15 or 24 coefficients."""
    _: KW_ONLY
    source: object = None
    """The reader's record of the file, from which the writer of the same format copies all unchanged data."""
    antialiased: bool = False
    """Whether the scene was trained with the Mip-Splatting screen-space filter."""
    opacity_gains: Float[np.ndarray, " n"] | None = None
    """Factors of at least 1 on `opacities`, for merged Gaussians whose opacity exceeds 1. None means all ones."""
    lod_levels: UInt8[np.ndarray, " n"] | None = None
    """Level of detail of each row, where 0 is the finest. None means that the scene has one level."""

    def __len__(self) -> int:
        return len(self.means)

    @property
    def colors(self) -> Float[np.ndarray, "n 3"]:
        """Base colors, not clipped to [0, 1]."""
        return 0.5 + SH_C0 * self.sh_dc

    @property
    def opacities(self) -> Float[np.ndarray, " n"]:
        """Opacities in [0, 1]."""
        return 0.5 + 0.5 * np.tanh(0.5 * self.opacity_logits)

    @property
    def unclamped_opacities(self) -> Float[np.ndarray, " n"]:
        """`opacities` multiplied by `opacity_gains`."""
        return self.opacities if self.opacity_gains is None else self.opacities * self.opacity_gains

    @property
    def has_opacity_above_one(self) -> bool:
        """Whether any of `unclamped_opacities` exceeds 1 by more than the error of 8-bit quantization."""
        return self.opacity_gains is not None and bool((self.unclamped_opacities > 1.01).any())

    @property
    def sh_degree(self) -> int:
        """The highest degree in `sh_rest`, or 0 if it is empty."""
        return SH_COEFFICIENT_COUNTS.index(self.sh_rest.shape[1])

    @property
    def is_2dgs(self) -> bool:
        """Whether every Gaussian is a disc with two axes."""
        return self.log_scales.shape[1] == 2

    @property
    def log_scales_3d(self) -> Float[np.ndarray, "n 3"]:
        """Log-scales with three axes, also for 2DGS."""
        if not self.is_2dgs:
            return self.log_scales
        return np.column_stack([self.log_scales, np.minimum(*self.log_scales.T) - FLAT_LOG_RATIO])

    def get_finite_mask(self) -> Bool[np.ndarray, " n"]:
        """Return True for each row whose mean, scales, rotation and base color are finite and opacity is not NaN."""
        is_finite = ~np.isnan(self.opacity_logits)
        for column in (*self.means.T, *self.log_scales.T, *self.quats.T, *self.sh_dc.T):
            is_finite &= np.isfinite(column)
        return is_finite

    def get_finest_mask(self) -> Bool[np.ndarray, " n"]:
        """Return True for each row of the finest level of detail that is present."""
        if self.lod_levels is None:
            return np.ones(len(self), bool)
        return self.lod_levels == self.lod_levels.min(initial=255)

    def select_finest_level(self) -> Splats:
        """Return the Gaussians to render: the finest level of detail, or `self` if there are no levels."""
        return self if self.lod_levels is None else replace(self.take(self.get_finest_mask()), lod_levels=None)

    def take(self, rows: Shaped[np.ndarray, " rows"] | slice) -> Splats:
        """Return the rows that an index array, mask or slice selects, without `source`."""
        arrays = {field: getattr(self, field) for field in (*FIELDS, "opacity_gains", "lod_levels")}
        selected_arrays = {field: array[rows] for field, array in arrays.items() if array is not None}
        return Splats(**selected_arrays, antialiased=self.antialiased)

    def drop_sh_rest(self) -> Splats:
        """Return the same Gaussians at SH degree 0, without copying the other arrays."""
        return replace(self, sh_rest=self.sh_rest[:, :0])


def colors_to_sh_dc(colors: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Convert base colors in [0, 1] to float32 SH DC coefficients."""
    return ((colors - 0.5) / SH_C0).astype(np.float32)


def opacities_to_logits(opacities: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Convert opacities to float32 logits, which are finite also for opacities of 0 and 1."""
    clipped_opacities = np.clip(opacities.astype(np.float64), 1e-6, 1 - 1e-6)
    return np.log(clipped_opacities / (1 - clipped_opacities)).astype(np.float32)


def opacities_to_gains(opacities: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"] | None:
    """Convert unclamped opacities to `Splats.opacity_gains`, which is None if no opacity exceeds 1."""
    return np.fmax(opacities, 1, dtype=np.float32) if (opacities > 1).any() else None


def concatenate_splats(scenes: Sequence[Splats]) -> Splats:
    """Concatenate the rows of `scenes`.

    Args:
        scenes: One or more scenes in the same coordinate frame.

    Returns:
        A scene at the highest SH degree among them. It is 2DGS or antialiased only if all of them are.
    """
    is_2dgs = all(scene.is_2dgs for scene in scenes)
    sh_rest = np.zeros(
        (sum(map(len, scenes)), max(scene.sh_rest.shape[1] for scene in scenes), 3),
        np.result_type(*(scene.sh_rest.dtype for scene in scenes)),
    )
    start = 0
    for scene in scenes:
        sh_rest[start : start + len(scene), : scene.sh_rest.shape[1]] = scene.sh_rest
        start += len(scene)
    return Splats(
        np.concatenate([scene.means for scene in scenes]),
        np.concatenate([scene.log_scales if is_2dgs else scene.log_scales_3d for scene in scenes]),
        np.concatenate([scene.quats for scene in scenes]),
        np.concatenate([scene.opacity_logits for scene in scenes]),
        np.concatenate([scene.sh_dc for scene in scenes]),
        sh_rest,
        antialiased=all(scene.antialiased for scene in scenes),
        opacity_gains=_concatenate_optional_field(scenes, "opacity_gains", np.float32(1)),
        lod_levels=_concatenate_optional_field(scenes, "lod_levels", np.uint8(0)),
    )


def _concatenate_optional_field(scenes: Sequence[Splats], field: str, default: np.generic) -> np.ndarray | None:
    arrays = [getattr(scene, field) for scene in scenes]
    if all(array is None for array in arrays):
        return None
    return np.concatenate(
        [np.full(len(scene), default) if array is None else array for scene, array in zip(scenes, arrays, strict=True)]
    )

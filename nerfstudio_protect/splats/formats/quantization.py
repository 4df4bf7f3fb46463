"""Encodings that several formats share, and checks that a scene is representable in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.errors import EmbeddingError
from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.scene import FLAT_LOG_RATIO, Splats, colors_to_sh_dc, opacities_to_logits
from nerfstudio_protect.splats.similarity import MAX_FLOAT32_OFFSET_RATIO

if TYPE_CHECKING:
    from jaxtyping import Float, Integer, UInt8, UInt32

MAX_MAGNITUDE = 30.0
"""Bound on quantized log-scales and SH coefficients, so that one outlier does not widen a quantization range."""
MAX_DISTORTED_FRACTION = 0.1
"""The fraction of Gaussians that a format may distort beyond a tolerance."""

OPACITY_LOGIT_TABLE = opacities_to_logits(np.arange(256) / 255)
"""The logit of each 8-bit opacity."""
SH_DC_TABLE = colors_to_sh_dc(np.arange(256) / 255)
"""The SH DC coefficient of each 8-bit color."""

_OTHER_COMPONENTS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])


def quantize(fractions: Float[np.ndarray, "*shape"], max_code: int | np.ndarray = 255) -> UInt32[np.ndarray, "*shape"]:
    """Round `fractions` in [0, 1] to codes from 0 to `max_code`. Other values are clipped, and NaN gives 0."""
    return np.rint(np.fmin(np.fmax(fractions, 0), 1) * max_code).astype(np.uint32)


def quantize_to_bytes(fractions: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Apply `quantize` with 256 codes, one chunk of rows at a time."""
    codes = np.empty(fractions.shape, np.uint8)
    for rows in iter_chunks(len(fractions)):
        codes[rows] = quantize(fractions[rows])
    return codes


def pack_bits(codes: Integer[np.ndarray, "n fields"], bit_widths: Sequence[int]) -> UInt32[np.ndarray, " n"]:
    """Pack each row of `codes` into one word, with the first column in the most significant of `bit_widths`."""
    words = np.zeros(len(codes), np.uint32)
    for column, bit_width in zip(codes.T, bit_widths, strict=True):
        words = words << bit_width | column.astype(np.uint32)
    return words


def unpack_bits(words: UInt32[np.ndarray, " n"], bit_widths: Sequence[int]) -> UInt32[np.ndarray, "n fields"]:
    """Invert `pack_bits`."""
    return np.column_stack(
        [words >> sum(bit_widths[index + 1 :]) & (1 << bit_width) - 1 for index, bit_width in enumerate(bit_widths)]
    )


def normalize_quats(quats: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 4"]:
    """Return unit quaternions. Zero and non-finite quaternions become the identity."""
    norms = np.sqrt(np.einsum("ij,ij->i", quats, quats, dtype=np.float64))[:, None]
    return np.where((norms > 0) & np.isfinite(norms), quats / norms, [1, 0, 0, 0]).astype(np.float32)


def encode_smallest_three(
    unit_quats: Float[np.ndarray, "n 4"],
) -> tuple[Integer[np.ndarray, " n"], Float[np.ndarray, "n 3"]]:
    """Return the index of the largest component, and the others scaled to [-1, 1] with that component positive."""
    largest_indices = np.abs(unit_quats).argmax(axis=1)
    signs = np.sign(np.take_along_axis(unit_quats, largest_indices[:, None], axis=1))
    return largest_indices, np.take_along_axis(unit_quats, _OTHER_COMPONENTS[largest_indices], axis=1) * signs * 2**0.5


def decode_smallest_three(
    largest_indices: Integer[np.ndarray, " n"], components: Float[np.ndarray, "n 3"]
) -> Float[np.ndarray, "n 4"]:
    """Invert `encode_smallest_three`."""
    quats = np.empty((len(largest_indices), 4), np.float32)
    for rows in iter_chunks(len(largest_indices)):
        other_components = components[rows] * 0.5**0.5
        quats[rows] = np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", other_components, other_components), 0))[:, None]
        np.put_along_axis(quats[rows], _OTHER_COMPONENTS[largest_indices[rows]], other_components, axis=1)
    return quats


def decode_discs(log_scales: Float[np.ndarray, "n 3"], has_2dgs_flag: bool = False) -> Float[np.ndarray, "n axes"]:
    """Recognize 2DGS discs in stored log-scales with three axes.

    Args:
        log_scales: Editors and converters store a disc's third axis as minus infinity.
        has_2dgs_flag: Whether the file declares 2DGS. Quantized formats then store a finite but thin third axis.

    Returns:
        Two axes if every row is a disc. Otherwise three, with a finite third axis in the rows that are discs.
    """
    first_axis, second_axis, third_axis = log_scales.T
    if has_2dgs_flag and np.mean(third_axis > np.minimum(first_axis, second_axis)) <= MAX_DISTORTED_FRACTION:
        return log_scales[:, :2]
    is_disc = third_axis == -np.inf
    if not is_disc.any():
        return log_scales
    if not np.isfinite(third_axis).any():
        return log_scales[:, :2]
    return np.column_stack(
        [first_axis, second_axis, np.where(is_disc, np.minimum(first_axis, second_axis) - FLAT_LOG_RATIO, third_axis)]
    )


def select_position_dtype(low: Float[np.ndarray, " 3"], high: Float[np.ndarray, " 3"]) -> type:
    """Return float32, or float64 if the box from `low` to `high` is too far from the origin for float32."""
    return np.float64 if np.abs([low, high]).max() > MAX_FLOAT32_OFFSET_RATIO * np.max(high - low) > 0 else np.float32


def clip_magnitudes(values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Clip `values` to MAX_MAGNITUDE and replace NaN with 0. They are copied only if that changes them."""
    if not values.size or (values.min() >= -MAX_MAGNITUDE and values.max() <= MAX_MAGNITUDE):
        return values
    return np.nan_to_num(np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE), copy=False)


def sanitize_splats(splats: Splats) -> Splats:
    """Return `splats` with three axes and finite values. A row that contains NaN becomes fully transparent.

    `sh_rest` is not modified, because it is large and most writes copy its stored bytes.

    Raises:
        EmbeddingError: No row is finite.
    """
    arrays = [splats.means, splats.log_scales_3d, splats.quats, splats.sh_dc]
    logits = splats.opacity_logits
    if not splats.get_finite_mask().all():
        # Viewers still render a Gaussian that has an axis of length zero.
        arrays[1] = np.maximum(arrays[1], -MAX_MAGNITUDE)
        is_valid = ~np.isnan(logits) & np.all([np.isfinite(array).all(axis=1) for array in arrays], axis=0)
        if not is_valid.any():
            raise EmbeddingError("the scene has no Gaussian with finite values")
        # Forward filling does not widen any quantization range.
        fill_rows = np.maximum.accumulate(np.where(is_valid, np.arange(len(is_valid)), is_valid.argmax()))
        arrays = [np.where(np.isfinite(array), array, array[fill_rows]) for array in arrays]
        logits = np.where(is_valid, logits, -np.inf)
    means, log_scales, quats, sh_dc = arrays
    log_scales, sh_dc = clip_magnitudes(log_scales), clip_magnitudes(sh_dc)
    return Splats(means, log_scales, quats, logits, sh_dc, splats.sh_rest, opacity_gains=splats.opacity_gains)


def check_positions(splats: Splats, stored_means: Float[np.ndarray, "n 3"], format_name: str) -> None:
    """Raise EmbeddingError if `stored_means` as float32 displace too many Gaussians by more than their longest axis."""
    displaced_count = 0
    for rows in iter_chunks(len(splats)):
        errors = np.linalg.norm(stored_means[rows].astype(np.float32) - splats.means[rows], axis=1)
        displaced_count += int(np.count_nonzero(errors > np.exp(splats.log_scales[rows].max(axis=1))))
    if displaced_count > MAX_DISTORTED_FRACTION * len(splats):
        raise EmbeddingError(
            f"{format_name} has insufficient position precision for these coordinates, and would displace "
            f"{displaced_count:,} Gaussians by more than their longest axis; write a .ply"
        )

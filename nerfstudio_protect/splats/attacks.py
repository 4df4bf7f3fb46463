"""Attacks on a watermarked splat: the distortions of the NGS-Marker paper, and a color grade."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Integer
from scipy.spatial.transform import Rotation

from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc, concatenate_splats

CARRIER_FIELDS = ("log_scales", "sh_dc", "opacity_logits")
SPLIT_SCALE_DIVISOR = 1.6
"""The factor by which 3DGS densification divides the scales of a split Gaussian."""


def find_nearest_rows(splats: Splats, row: int, row_count: int) -> Integer[np.ndarray, " row_count"]:
    """Return the indices of the `row_count` Gaussians whose means are nearest to the mean of `row`."""
    squared_distances = sum(np.square(column - column[row]) for column in splats.means.T)
    return np.argpartition(squared_distances, min(row_count, len(splats)) - 1)[:row_count]


def apply_similarity_transform(
    splats: Splats, rotation: Rotation, scale: float, translation: Float[np.ndarray, "3"]
) -> Splats:
    """Return `splats` after `rotation`, `scale` and `translation`. `sh_rest` is not rotated."""
    return replace(
        splats,
        means=(scale * rotation.apply(np.array(splats.means)) + translation).astype(splats.means.dtype),
        quats=(rotation * _get_rotations(splats)).as_quat(scalar_first=True).astype(np.float32),
        log_scales=splats.log_scales + np.float32(np.log(scale)),
    )


def apply_random_transform(splats: Splats, rng: np.random.Generator) -> Splats:
    """Return `splats` after a uniform random rotation, a scale in [0.5, 2] and a standard normal translation."""
    return apply_similarity_transform(
        splats, Rotation.from_quat(rng.normal(size=4)), 2 ** rng.uniform(-1, 1), rng.normal(size=3)
    )


def add_noise(
    splats: Splats, sigma: float, rng: np.random.Generator, fields: tuple[str, ...] = CARRIER_FIELDS
) -> Splats:
    """Return `splats` with Gaussian noise of standard deviation `sigma` added to the arrays in `fields`."""
    arrays = {field: getattr(splats, field) for field in fields}
    noisy_arrays = {
        field: array + sigma * rng.standard_normal(array.shape, np.float32) for field, array in arrays.items()
    }
    return replace(splats, **noisy_arrays)


def split_gaussians(splats: Splats, fraction: float, rng: np.random.Generator) -> Splats:
    """Return `splats` with a random `fraction` of the Gaussians split in two, as in 3DGS densification."""
    is_split = rng.random(len(splats)) < fraction
    children = splats.take(np.repeat(np.flatnonzero(is_split), 2))
    if not len(children):
        return splats
    offsets = _get_rotations(children).apply(np.exp(children.log_scales_3d) * rng.normal(size=(len(children), 3)))
    means = (children.means + offsets).astype(splats.means.dtype)
    log_scales = children.log_scales - np.float32(np.log(SPLIT_SCALE_DIVISOR))
    return concatenate_splats([splats.take(~is_split), replace(children, means=means, log_scales=log_scales)])


def drop_gaussians(splats: Splats, fraction: float, rng: np.random.Generator) -> Splats:
    """Return `splats` without a random `fraction` of the Gaussians, and with the others shuffled."""
    return splats.take(rng.permutation(len(splats))[round(fraction * len(splats)) :])


def apply_color_grade(splats: Splats, gains: Float[np.ndarray, "3"], offsets: Float[np.ndarray, "3"]) -> Splats:
    """Return `splats` with each color channel multiplied by its entry of `gains` and shifted by that of `offsets`."""
    sh_dc = colors_to_sh_dc(splats.colors * gains + offsets)
    return replace(splats, sh_dc=sh_dc, sh_rest=splats.sh_rest * gains.astype(np.float32))


def _get_rotations(splats: Splats) -> Rotation:
    return Rotation.from_quat(np.array(splats.quats), scalar_first=True)

"""Bounds on a perturbation as a function of the sensitivity in [0, 1], including the paper's ablations."""

import torch
from torch import Tensor

from nerfstudio_protect.aegis.recipe import Recipe

COLOR_SCALE = 0.5
"""Maximum color change in the ablations that bound color."""


def soft_clamp(value: Tensor, bound: Tensor) -> Tensor:
    """Limit `value` smoothly to (-`bound`, `bound`), as in equation 2 of the paper."""
    bound = bound.clamp(min=1e-8)
    return bound * torch.tanh(value / bound)


def compute_perturbation_bound(sensitivity: Tensor, recipe: Recipe, training: bool) -> Tensor:
    """Return the relative bound in [0, 1] that `recipe.bound` selects for each `sensitivity`."""
    if recipe.bound == "fixed":
        return torch.full_like(sensitivity, recipe.fixed_bound)
    if recipe.bound == "random" and not training:
        return torch.rand_like(sensitivity)
    return sensitivity if recipe.bound == "complement" and not training else 1 - sensitivity


def apply_bounds(
    color_delta: Tensor, density_delta: Tensor, bound: Tensor, density_scale: Tensor | float, recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """Clamp the perturbations that `recipe.bounded` names.

    Args:
        color_delta: Unbounded color perturbation.
        density_delta: Unbounded density perturbation.
        bound: Relative bound from `compute_perturbation_bound`.
        density_scale: Maximum density perturbation, which applies where `bound` is 1.
        recipe: Selects the bounded quantities and the clamp function.

    Returns:
        The color and density perturbations.
    """

    def clamp_delta(value: Tensor, limit: Tensor) -> Tensor:
        return soft_clamp(value, limit) if recipe.clamp == "soft" else value.clamp(-limit, limit)

    return (
        clamp_delta(color_delta, bound * COLOR_SCALE) if recipe.bounded in ("colour", "both") else color_delta,
        clamp_delta(density_delta, bound * density_scale) if recipe.bounded in ("density", "both") else density_delta,
    )

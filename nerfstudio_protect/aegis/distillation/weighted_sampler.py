"""Weighted sampling from millions of items. `torch.multinomial` would recompute their cumulative sum on every call."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


class WeightedSampler:
    """Samples indices with replacement, with probabilities proportional to `weights`, on the device of `weights`."""

    def __init__(self, weights: Float[Tensor, " items"]) -> None:
        self._cumulative_weights = weights.double().cumsum(dim=0)

    def sample_indices(self, count: int) -> Int[Tensor, " count"]:
        """Return `count` independent samples."""
        cumulative_weights = self._cumulative_weights
        thresholds = cumulative_weights.new_empty(count).uniform_() * cumulative_weights[-1]
        return torch.searchsorted(cumulative_weights, thresholds)

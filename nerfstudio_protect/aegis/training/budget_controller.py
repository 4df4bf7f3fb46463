"""Feedback control that keeps a perturbation at the quality budget during training, with no user-set loss weight."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from nerfstudio_protect.aegis.budget import Budget, extract_chroma
from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation

MAX_CHROMA_FRACTION = 0.3
"""Maximum fraction of the squared error that may be chroma, whatever the chroma budget."""
CHROMA_PEAK_TO_RMS = 2.0
"""Bound on a point's chroma perturbation, as a multiple of the chroma budget's root mean square."""
MIN_UPDATE_RATE = 0.05


class BudgetController(nn.Module):
    """Sets the gains of a perturbation, and the weight of the naturalness loss, without host synchronization.

    The weight is the budget's Lagrange multiplier: it cancels the component of the protection loss's gradient that
    only enlarges the perturbation. Buffer names are checkpoint keys.
    """

    tint_weight: Float[Tensor, ""]
    """Weight of the chroma error in the naturalness loss."""
    benefit: Float[Tensor, ""]
    """Moving average of the first-order decrease in the protection loss if the perturbation were doubled."""
    cost: Float[Tensor, ""]
    """Moving average of the unweighted naturalness loss."""
    steps: Float[Tensor, ""]

    def __init__(self) -> None:
        super().__init__()
        for name, value in {"tint_weight": 10.0, "benefit": 0.0, "cost": 0.0, "steps": 0.0}.items():
            self.register_buffer(name, torch.tensor(value))

    def compute_naturalness_loss(
        self, delta: Float[Tensor, "*pixels 3"], gradient: Float[Tensor, "*pixels 3"]
    ) -> Float[Tensor, ""]:
        """Return the weighted naturalness loss, and update the moving averages.

        Args:
            delta: Protected pixels minus clean pixels.
            gradient: Gradient of the protection loss with respect to those pixels.
        """
        cost = delta.square().mean() + self.tint_weight.clone() * extract_chroma(delta).square().mean()
        with torch.no_grad():
            rate = self._get_update_rate()
            self.benefit.lerp_(-(gradient * delta).sum(), rate)
            self.cost.lerp_(cost, rate)
        return cost * (self.benefit.clamp(min=0) / (2 * self.cost + 1e-12))

    @torch.no_grad()
    def update_gains(
        self, perturbation: SurfacePerturbation, budget: Budget, delta: Float[Tensor, "*pixels 3"], coverage: float
    ) -> None:
        """Move the gains of `perturbation` toward the values that meet `budget`.

        Args:
            perturbation: Its gain buffers are modified.
            budget: The bounds to meet.
            delta: Protected pixels minus clean pixels, over whole frames.
            coverage: Fraction of all training pixels that the scene covers.
        """
        max_mse = min(budget.max_mse, budget.max_object_mse * coverage)
        max_chroma_mse = min(budget.max_chroma_mse * coverage, max_mse * MAX_CHROMA_FRACTION)
        mse_ratio = delta.square().mean() / max_mse
        chroma_ratio = extract_chroma(delta).square().mean() / max_chroma_mse / mse_ratio.clamp(min=1e-6)
        perturbation.gain.div_((1 + self._get_update_rate() * (mse_ratio - 1)).clamp(0.01, 100).sqrt()).clamp_(max=1e3)
        self.tint_weight.mul_((chroma_ratio / 0.9).clamp(0.25, 4) ** 0.03).clamp_(0.5, 200)
        perturbation.tint_gain.copy_((1 + self.tint_weight) ** -0.5)
        perturbation.tint_bound.fill_(CHROMA_PEAK_TO_RMS * budget.max_chroma_mse**0.5)
        self.steps += 1

    def _get_update_rate(self) -> Float[Tensor, ""]:
        return (1 / (1 + self.steps / 4)).clamp(min=MIN_UPDATE_RATE)

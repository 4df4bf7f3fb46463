"""Progressive embedding: optimize Gaussians until a frozen extractor decodes every patch, under a rendering loss.

Each step is the same for every extractor, for finished files and during training:

1. `Guide.project_gaussians` returns the Gaussians to render.
2. One optimizer step reduces the sum of the rendering loss and `Guide.compute_loss`.
3. `Guide.apply_constraints` projects the parameters in place, so that they contain the watermark between steps.

`tune` runs this loop. nerfstudio's trainer has its own loop, in which the model makes the same three calls.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from jaxtyping import Float
from scipy.spatial import KDTree
from torch import Tensor

from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.utils.lr_schedule import create_lr_scheduler

LossFn = Callable[[Gaussians[Tensor]], Float[Tensor, ""]]

WARMUP_STEPS = 15


class Guide:
    """An extractor's contribution to progressive embedding: a loss, constraints, or both. The base has neither."""

    def project_gaussians(self, gaussians: Gaussians[Tensor]) -> Gaussians[Tensor]:
        """Return the differentiable projection of `gaussians` onto the constraints."""
        return gaussians

    def compute_loss(self, gaussians: Gaussians[Tensor]) -> Float[Tensor, ""]:
        """Return the extractor's message loss for `gaussians`."""
        return gaussians.means.new_zeros(())

    @torch.no_grad()
    def apply_constraints(self, gaussians: Gaussians[Tensor]) -> None:
        """Apply `project_gaussians` to `gaussians` in place."""
        for tensor, projected_tensor in zip(gaussians, self.project_gaussians(gaussians), strict=True):
            if projected_tensor is not tensor:
                tensor.copy_(projected_tensor)


class PatchGuide(Guide):
    """The guide of any differentiable extractor: its loss on random k-nearest-neighbor patches.

    Args:
        means: Positions of the Gaussians, which must not change during optimization.
        message_loss_fn: The extractor's loss for one patch.
        size: Number of Gaussians in a patch.
        patches: Number of patches per step.
        seed: Seed for sampling the patch centers.
    """

    def __init__(
        self, means: Float[Tensor, "n 3"], message_loss_fn: LossFn, size: int, patches: int = 1, seed: int = 0
    ) -> None:
        self.tree = KDTree(means.numpy(force=True).astype(np.float64))
        self.message_loss_fn = message_loss_fn
        self.patch_size, self.patch_count = min(size, len(means)), patches
        self.rng = np.random.default_rng(seed)

    def compute_loss(self, gaussians: Gaussians[Tensor]) -> Float[Tensor, ""]:
        """Return the mean of `message_loss_fn` over newly sampled patches."""
        _, neighbors = self.tree.query(self.rng.choice(self.tree.data, self.patch_count), self.patch_size)
        rows = torch.as_tensor(neighbors, device=gaussians.means.device).reshape(self.patch_count, self.patch_size)
        patches = zip(*(tensor[rows] for tensor in gaussians), strict=True)
        return torch.stack([self.message_loss_fn(Gaussians(*patch)) for patch in patches]).mean()


def create_optimizer_step(
    gaussians: Gaussians[Tensor], learning_rates: dict[str, float], step_count: int, epsilon: float
) -> Callable[[], None]:
    """Return a function that takes one Adam step on the fields in `learning_rates`, with warm-up and linear decay."""
    parameter_groups = [{"params": [getattr(gaussians, name)], "lr": rate} for name, rate in learning_rates.items()]
    optimizer = torch.optim.Adam(parameter_groups, betas=(0.9, 0.99), eps=epsilon, fused=True)
    scheduler = create_lr_scheduler(optimizer, step_count, WARMUP_STEPS, "linear")

    def step_optimizer() -> None:
        optimizer.step()
        scheduler.step()

    return step_optimizer


def tune(
    gaussians: Gaussians[Tensor], guide: Guide, render_losses: Iterable[LossFn], step_optimizer: Callable[[], object]
) -> None:
    """Run progressive embedding on `gaussians`, in place.

    Args:
        gaussians: The scene. The tensors to optimize require gradients.
        guide: The extractor's loss and constraints.
        render_losses: One rendering loss function per step.
        step_optimizer: Applies the accumulated gradients.
    """
    for compute_render_loss in render_losses:
        for tensor in gaussians:
            tensor.grad = None
        projected_gaussians = guide.project_gaussians(gaussians)
        (compute_render_loss(projected_gaussians) + guide.compute_loss(projected_gaussians)).backward()
        step_optimizer()
        guide.apply_constraints(gaussians)

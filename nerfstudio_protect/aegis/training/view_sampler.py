"""Selection of the training views of each step."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from nerfstudio_protect.aegis.rays import ImageFloat

MAX_VIEWS_PER_STEP = 8
DEVICE_BYTES_PER_VIEW = 3 * 2**30
MARGIN_OFFSET = 1.5
"""A view's sampling weight is halfway to its minimum when its margin is this far below zero."""
MIN_VIEW_WEIGHT = 0.15
"""Sampling weight of a misclassified view. It is positive because transfer to other models needs larger margins."""


def get_views_per_step(device: torch.device) -> int:
    """Return the batch size for `device`: 1 on a CPU, where batching saves no time, and by memory on CUDA."""
    if device.type != "cuda":
        return 1
    total_memory = torch.cuda.get_device_properties(device).total_memory
    return max(1, min(MAX_VIEWS_PER_STEP, total_memory // DEVICE_BYTES_PER_VIEW))


class ViewSampler:
    """Samples batches of equally sized views, and prefers those on which one target is still correct."""

    def __init__(self, images: Sequence[ImageFloat], batch_size: int) -> None:
        self._batch_size = batch_size
        self._sizes = torch.tensor([image.shape[:2] for image in images])
        self._device_margins = torch.full((len(images),), torch.inf, device=images[0].device)
        self._host_margins = torch.full((len(images),), torch.inf, pin_memory=images[0].is_cuda)

    def sample_batch(self) -> tuple[list[int], Int[Tensor, " batch"]]:
        """Return the view indices of a batch, as a list and as a tensor on the images' device."""
        weights = MIN_VIEW_WEIGHT + torch.sigmoid(self._host_margins + MARGIN_OFFSET).nan_to_num(1)
        has_same_size = (self._sizes == self._sizes[torch.multinomial(weights, 1)]).all(dim=1)
        indices = torch.multinomial(weights * has_same_size, self._batch_size, replacement=True)
        return indices.tolist(), indices.to(self._device_margins.device, non_blocking=True)

    def record_margins(self, view_indices: Int[Tensor, " batch"], margins: Float[Tensor, " batch"]) -> None:
        """Store the target's margins. The host copy is asynchronous, so `sample_batch` may lag by a few steps."""
        self._device_margins.index_copy_(0, view_indices, margins.detach().float())
        self._host_margins.copy_(self._device_margins, non_blocking=True)

"""Model construction without a download.

Upstream: models/nerfacto.py:252 and every other model construct LPIPS, which downloads AlexNet and adds it to the
checkpoint.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn

_LOCK = threading.RLock()


class LazyLpips(nn.Module):
    """Replacement for torchmetrics' LPIPS that has no parameters, and loads VGG on the first call."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def forward(self, first: Float[Tensor, "1 3 h w"], second: Float[Tensor, "1 3 h w"]) -> Float[Tensor, ""]:
        from nerfstudio_protect.utils.metrics import compute_lpips

        return torch.tensor(compute_lpips(first[0].permute(1, 2, 0), second[0].permute(1, 2, 0)))

    def _load_from_state_dict(self, *_: object, **__: object) -> None:
        """Ignore the AlexNet weights of an upstream checkpoint, so that the other weights load with `strict=True`."""


@contextmanager
def defer_lpips() -> Iterator[None]:
    """Construct nerfstudio's models with `LazyLpips` inside the block. A lock serializes concurrent blocks."""
    from torchmetrics.image import lpip

    name = "LearnedPerceptualImagePatchSimilarity"
    with _LOCK:
        original_class = getattr(lpip, name)
        setattr(lpip, name, LazyLpips)
        try:
            yield
        finally:
            setattr(lpip, name, original_class)

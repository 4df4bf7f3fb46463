"""The keyed extractor as a guide for progressive embedding.

The extractor decodes each Gaussian independently, so its optimum is every carrier at the center of a codeword cell.
Marking reaches that in one step. The guide keeps the carriers there while the other parameters are optimized.
"""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Integer
from scipy.special import logit
from torch import Tensor

from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.carriers import read_carriers
from nerfstudio_protect.watermark.keyed.codebook import compute_codebook
from nerfstudio_protect.watermark.keyed.lattice import Lattice
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.progressive import Guide

MIN_MARKED_CONFIDENCE = 0.98
"""Lower bound on the confidence of a carrier that marking has quantized, which allows for float32 rounding."""


def compute_cell_confidence(splats: Splats, key: Key, payload: int | None = None) -> Float[np.ndarray, "2 n"]:
    """Return a confidence per Gaussian for shape and for color: 1 at a cell center, falling to 0 at half a step.

    If `payload` is given, cells that are not its codewords have confidence 0.
    """
    is_finite = splats.get_finite_mask()
    quantization = Lattice.from_key(key).quantize_carriers(read_carriers(splats.drop_sh_rest().take(is_finite)))
    is_codeword = True if payload is None else compute_codebook(key, payload)[quantization.cells]
    confidence = np.zeros((2, len(splats)), np.float32)
    confidence[:, is_finite] = is_codeword * (1 - 2 * np.sqrt(quantization.squared_errors)).clip(min=0)
    return confidence


@torch.no_grad()
def copy_carriers(
    gaussians: Gaussians[Tensor], marked: Splats, rows: Integer[np.ndarray, " rows"] | slice = slice(None)
) -> None:
    """Copy the scales, opacities and base colors at `rows` from `marked` into `gaussians`."""
    sources = marked.log_scales_3d, marked.opacity_logits, marked.sh_dc
    for tensor, source in zip((gaussians.log_scales, gaussians.opacity_logits, gaussians.sh_dc), sources, strict=True):
        tensor[rows] = tensor.new_tensor(source[rows])


class LatticeGuide(Guide):
    """Fixes the axis ratios and base colors that lie at cell centers, and confines those opacities to their cells.

    Args:
        marked: The scene after marking, in either format.
        key: The key that it was marked with.
        device: Device of the tensors to be constrained.
    """

    def __init__(self, marked: Splats, key: Key, device: torch.device | str) -> None:
        masks = compute_cell_confidence(marked, key) > MIN_MARKED_CONFIDENCE
        min_logits, max_logits = map(logit, Lattice.from_key(key).get_opacity_range(marked.opacities))
        min_logits, max_logits = np.where(masks[0], min_logits, -np.inf), np.where(masks[0], max_logits, np.inf)
        self.is_shape_fixed, self.is_color_fixed = torch.tensor(masks[..., None], device=device)
        self.log_scales, self.sh_dc, self.min_logits, self.max_logits = (
            torch.tensor(array, dtype=torch.float32, device=device)
            for array in (marked.log_scales_3d, marked.sh_dc, min_logits, max_logits)
        )

    def project_gaussians(self, gaussians: Gaussians[Tensor]) -> Gaussians[Tensor]:
        """Return `gaussians` with the marked carriers restored. Uniform scaling of a Gaussian remains free."""
        rescaled_log_scales = self.log_scales + (gaussians.log_scales - self.log_scales).mean(dim=1, keepdim=True)
        return replace(
            gaussians,
            log_scales=torch.where(self.is_shape_fixed, rescaled_log_scales, gaussians.log_scales),
            opacity_logits=gaussians.opacity_logits.clamp(self.min_logits, self.max_logits),
            sh_dc=torch.where(self.is_color_fixed, self.sh_dc, gaussians.sh_dc),
        )

"""Embedding of the render mark: base colors are optimized until JPEG-compressed renders have a high z-score."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.render import Camera
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.images import apply_jpeg_round_trip
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.progressive import Guide, create_optimizer_step, tune
from nerfstudio_protect.watermark.refinement.reference_scene import ReferenceScene, View
from nerfstudio_protect.watermark.render_mark.histogram import compute_bin_weights, derive_bin_signs

STEP_COUNT = 500
LEARNING_RATE = 0.012
TARGET_PSNR = 38.6
"""Distortion budget over covered pixels, in dB. The sum with the other layers must stay above 38 dB."""
TARGET_Z_SCORE = 10.0
"""Margin of the squared hinge loss: views that reach this z-score contribute no gradient."""
IMAGE_SIZE_RANGE = 352, 576
CALIBRATION_VIEW_COUNT = 32


class _RenderMarkObjective:
    """The detection loss plus the distortion, whose Lagrange multiplier is adapted until the budget is met."""

    def __init__(self, reference: ReferenceScene, key: Key, payload: int) -> None:
        self.reference = reference
        self.signs = derive_bin_signs(key, payload).to(reference.device)
        self.lagrange_multiplier = 2.0

    def sample_view(self) -> View:
        return self.reference.sample_view(self.reference.rng.uniform(*IMAGE_SIZE_RANGE) / self.reference.image_size)

    def compute_distortion(self, view: View, rgba: Float[Tensor, "height width 4"]) -> Float[Tensor, ""]:
        """Return the mean squared error of `rgba` over covered pixels, relative to the budget."""
        original = view.render(self.reference.original)
        mse = (rgba - original).square().sum() / (3 * original[..., 3].sum() + 1)
        return mse * 10 ** (TARGET_PSNR / 10)

    def __call__(self, gaussians: Gaussians[Tensor]) -> Float[Tensor, ""]:
        view = self.sample_view()
        rgba = view.render(gaussians)
        distortion = self.compute_distortion(view, rgba)
        image = (rgba[..., :3] + (1 - rgba[..., 3:]) * self.reference.rng.random()).clamp(0, 1)
        compressed_image = image.new_tensor(apply_jpeg_round_trip((255 * image).round().byte().numpy(force=True))) / 255
        z_score = compute_bin_weights(image + (compressed_image - image).detach()) @ self.signs
        multiplier = self.lagrange_multiplier * math.exp(0.05 * min(distortion.item() - 1, 2))
        self.lagrange_multiplier = min(max(multiplier, 1), 50)
        return self.lagrange_multiplier * distortion + (TARGET_Z_SCORE - z_score).clamp(min=0).square() / 8


def embed_render_mark(
    splats: Splats, key: Key, payload: int, step_count: int = STEP_COUNT, cameras: Sequence[Camera] = ()
) -> Splats:
    """Return `splats` with the render mark of `payload` in its base colors. The native mark is embedded afterwards."""
    reference = ReferenceScene(splats, cameras)
    gaussians = reference.create_parameters({"sh_dc"})
    objective = _RenderMarkObjective(reference, key, payload)
    step_optimizer = create_optimizer_step(gaussians, {"sh_dc": LEARNING_RATE}, step_count, 1e-9)
    tune(gaussians, Guide(), track_progress([objective] * step_count, "Embedding the render mark"), step_optimizer)
    with torch.no_grad():
        views = [objective.sample_view() for _ in range(CALIBRATION_VIEW_COUNT)]
        distortion = sum(objective.compute_distortion(view, view.render(gaussians)).item() for view in views) / len(
            views
        )
        gaussians.sh_dc.lerp_(reference.original.sh_dc, 1 - 1 / math.sqrt(max(distortion, 1)))
    return reference.apply_parameters(gaussians)

"""Progressive embedding against the frozen extractor."""

import math
from dataclasses import dataclass

from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.learned.networks import Extractor, Phases
from nerfstudio_protect.watermark.learned.patches import PATCH_SIZE, distort_patch
from nerfstudio_protect.watermark.progressive import PatchGuide, create_optimizer_step, tune
from nerfstudio_protect.watermark.refinement.reference_scene import ReferenceScene


@dataclass(frozen=True)
class EmbeddingSchedule:
    """Optimization settings for one kind of message."""

    epoch_count: int
    """Mean number of patches that contain a given Gaussian."""
    min_step_count: int
    learning_rate: float
    message_weight: float
    """Weight of the message loss, relative to the squared error of one pixel."""


BIT_SCHEDULE, IMAGE_SCHEDULE = EmbeddingSchedule(16, 48, 0.01, 5e-4), EmbeddingSchedule(24, 96, 0.012, 2e-3)
CARRIER_FIELDS = ("log_scales", "sh_dc")
MAX_PATCHES_PER_STEP = 8
ADAM_EPSILON = 1e-6
LOGIT_MARGINS = [[3.0], [8.0]]
"""Hinge margins for the extractor's input logits and output logits."""
IMAGE_LOSS_WEIGHT = 1e-2
IMAGE_CODE_RMS = 0.03
"""Target RMS of the mean sine features. Their sampling noise in one patch is 0.008."""


def embed_message(
    splats: Splats,
    extractor: Extractor,
    phases: Phases,
    message: Bool[Tensor, " bits"],
    image_code: Float[Tensor, "512"] | None = None,
) -> Splats:
    """Optimize the scales and base colors of `splats` until every patch decodes to `message` and `image_code`."""
    schedule = BIT_SCHEDULE if image_code is None else IMAGE_SCHEDULE
    reference = ReferenceScene(splats)
    gaussians = reference.create_parameters(CARRIER_FIELDS)
    pixel_count = reference.image_size**2
    signs = 2 * message.to(phases) - 1

    def compute_message_loss(patch: Gaussians[Tensor]) -> Float[Tensor, ""]:
        logits = extractor.compute_logits(distort_patch(patch, reference.rng), phases)
        loss = schedule.message_weight * functional.softplus(logits.new_tensor(LOGIT_MARGINS) - signs * logits).mean()
        if image_code is not None:
            loss += (
                IMAGE_LOSS_WEIGHT
                * (extractor.compute_image_code(patch, phases) / IMAGE_CODE_RMS - image_code).square().mean()
            )
        return pixel_count * loss

    patch_count = schedule.epoch_count * len(reference.rows) / PATCH_SIZE
    patches_per_step = min(math.ceil(patch_count / schedule.min_step_count), MAX_PATCHES_PER_STEP)
    step_count = max(schedule.min_step_count, math.ceil(patch_count / patches_per_step))
    step_optimizer = create_optimizer_step(
        gaussians, dict.fromkeys(CARRIER_FIELDS, schedule.learning_rate), step_count, ADAM_EPSILON
    )
    guide = PatchGuide(gaussians.means, compute_message_loss, PATCH_SIZE, patches_per_step)
    tune(
        gaussians,
        guide,
        track_progress(reference.iter_render_losses(step_count), "Marking", step_count),
        step_optimizer,
    )
    return reference.apply_parameters(gaussians)

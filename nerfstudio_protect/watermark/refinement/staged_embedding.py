"""Progressive embedding of the keyed watermark, in stages, against renders of the unmarked scene.

The most visible Gaussians are marked first. After each stage, the rendering loss is minimized over the remaining free
parameters: the unmarked Gaussians, and the size, rotation and higher SH of the marked ones. Positions are fixed,
because any displacement can change the blending order, which has no gradient.
"""

from collections.abc import Sequence
from itertools import islice, pairwise

import numpy as np
import torch
from jaxtyping import Float, Integer

from nerfstudio_protect.splats.morton import compute_morton_order
from nerfstudio_protect.splats.render import Camera
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.progressive import create_optimizer_step, tune
from nerfstudio_protect.watermark.refinement.lattice_guide import LatticeGuide, copy_carriers
from nerfstudio_protect.watermark.refinement.reference_scene import ReferenceScene

STEP_COUNT = 1000
STAGE_FRACTIONS = (0, 0.2, 0.35, 0.5, 0.7, 1)
"""Cumulative fraction of the Gaussians, in order of decreasing sensitivity, that is marked after each stage."""
LAST_STAGE_STEP_FRACTION = 0.3
LEARNING_RATES = {"log_scales": 2e-3, "opacity_logits": 1.2e-2, "sh_dc": 4e-3}
LOSSLESS_LEARNING_RATES = {"quats": 3e-4, "sh_rest": 2e-4}
"""Learning rates of the fields whose updates are smaller than the quantization step of the lossy formats."""
ADAM_EPSILON = 3e-4
"""Epsilon for errors summed over pixels. It suppresses updates of Gaussians that are barely visible."""
NEIGHBORHOOD_SIZE = 128
UNMARKED_FRACTION = 0.1
"""The most sensitive fraction of each neighborhood is not marked, in addition to the rows that `mark_splats` skips."""
SENSITIVITY_SAMPLE_COUNT = 48


def refine_splats(
    splats: Splats,
    key: Key,
    payload: int,
    step_count: int = STEP_COUNT,
    lossy: bool = False,
    cameras: Sequence[Camera] = (),
) -> Splats:
    """Return `splats` with the keyed watermark of `payload`. `lossy` is whether the output format quantizes values."""
    reference = ReferenceScene(splats, cameras)
    learning_rates = LEARNING_RATES if lossy else LEARNING_RATES | LOSSLESS_LEARNING_RATES
    gaussians = reference.create_parameters(learning_rates)
    step_optimizer = create_optimizer_step(gaussians, learning_rates, step_count, ADAM_EPSILON)
    render_losses = iter(track_progress(reference.iter_render_losses(step_count), "Refining", step_count))
    stages = _split_into_stages(reference)
    steps_per_stage = int(step_count * (1 - LAST_STAGE_STEP_FRACTION) / (len(stages) - 1))
    for rows in stages:
        copy_carriers(gaussians, mark_splats(reference.to_renderable_splats(gaussians), key, payload), rows)
        guide = LatticeGuide(reference.to_renderable_splats(gaussians), key, reference.device)
        tune(gaussians, guide, islice(render_losses, None if rows is stages[-1] else steps_per_stage), step_optimizer)
    return reference.apply_parameters(gaussians)


def _estimate_sensitivity(reference: ReferenceScene) -> Float[np.ndarray, " n"]:
    """Estimate the diagonal of JᵀJ with random projections, where J is the Jacobian of pixels by base colors."""
    gaussians = reference.create_parameters({"sh_dc"})
    sensitivity = torch.zeros_like(gaussians.opacity_logits)
    for _ in range(SENSITIVITY_SAMPLE_COUNT):
        colors = reference.sample_view(1.5).render(gaussians)[..., :3]
        noise = colors.new_tensor(reference.rng.standard_normal(colors.shape, np.float32))
        sensitivity += torch.autograd.grad(colors, gaussians.sh_dc, noise)[0].square().sum(dim=1)
    return sensitivity.numpy(force=True)


def _split_into_stages(reference: ReferenceScene) -> list[Integer[np.ndarray, " rows"]]:
    """Return the rows to mark in each stage."""
    sensitivity, morton_order = (
        _estimate_sensitivity(reference),
        compute_morton_order(reference.renderable_splats.means),
    )
    is_excluded = np.zeros(len(sensitivity), bool)
    for rows in np.array_split(morton_order, max(1, len(morton_order) // NEIGHBORHOOD_SIZE)):
        is_excluded[rows] = sensitivity[rows] > np.quantile(sensitivity[rows], 1 - UNMARKED_FRACTION)
    order = np.argsort(-sensitivity, kind="stable")
    stages = (order[round(start * len(order)) : round(end * len(order))] for start, end in pairwise(STAGE_FRACTIONS))
    return [rows[~is_excluded[rows]] for rows in stages]

"""Calibration of a trained perturbation's gain, so that real 8-bit renders meet the quality budget."""

import functools
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from torch import Tensor

from nerfstudio_protect.aegis.budget import Budget
from nerfstudio_protect.aegis.evaluation.comparison import MAX_EMPTY_OPACITY, Comparison, ReferenceRenders
from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.rays import MIN_COVERED_OPACITY, Renderer, render_rays, sample_random_rays, to_uint8
from nerfstudio_protect.errors import ProtectError

CALIBRATION_RAY_COUNT = 100_000
SAFETY_MARGIN_DB = 0.1
"""Part of the budget that is reserved for sampling error."""
MAX_GAIN_STEP_DB = 6
GAIN_TOLERANCE_DB = 0.5
MAX_ATTEMPTS = 8

Gain = Float[Tensor, ""]


def compute_headroom(comparison: Comparison, budget: Budget) -> float:
    """Return the decibels by which `comparison` exceeds the tightest bound of `budget`; negative if it violates one."""
    return min(
        comparison.psnr - budget.psnr,
        comparison.chroma_psnr - budget.chroma_psnr,
        comparison.object_psnr - budget.object_psnr,
    )


def fit_gain(gain: Gain, measure_headroom: Callable[[], float]) -> None:
    """Scale `gain` in place, up or down, until `measure_headroom` returns about `SAFETY_MARGIN_DB`."""
    for _ in range(3):
        headroom = measure_headroom() - SAFETY_MARGIN_DB
        _scale_gain(gain, min(headroom, MAX_GAIN_STEP_DB))
        if abs(headroom) < GAIN_TOLERANCE_DB:
            return


def enforce_budget(gains: Sequence[Gain], budget: Budget, compute_comparison: Callable[[], Comparison]) -> Comparison:
    """Reduce `gains` in place until the result of `compute_comparison` meets `budget`, and return that result.

    Raises:
        ProtectError: The error does not decrease with the gains.
    """
    for attempt in range(MAX_ATTEMPTS):
        comparison = compute_comparison()
        headroom = compute_headroom(comparison, budget)
        if headroom >= 0:
            return comparison
        for gain in gains:
            _scale_gain(gain, headroom - SAFETY_MARGIN_DB * 2**attempt)
    raise ProtectError(
        f"the renders are {-headroom:.1f} dB below the quality budget after {MAX_ATTEMPTS} gain reductions: "
        "the scene does not render deterministically"
    )


@torch.no_grad()
def calibrate_gains(
    scene: ProtectedScene, budget: Budget, camera_groups: Sequence[Cameras], reference: ReferenceRenders
) -> Comparison:
    """Set the gains of a NeRF's perturbations.

    Args:
        scene: Its gains are modified.
        budget: The bounds to meet.
        camera_groups: The budget is met on a random sample of rays from each group.
        reference: The budget is met on every pixel of these views.

    Returns:
        The comparison on the views of `reference`.
    """
    ray_samples = [_RaySample(scene, cameras) for cameras in camera_groups]

    def measure_headroom(renderer: Renderer, bounds: Budget) -> float:
        return min(compute_headroom(sample.compare_renders(renderer), bounds) for sample in ray_samples)

    if (volume := scene.volume) is not None:
        # Its error is discontinuous, so it is only reduced. Reducing `limit` costs less protection than `gain` does.
        render_volume = functools.partial(scene.render_transformed, transform=volume.transform_samples)
        for buffer in [volume.limit] * 2 + [volume.gain] * 12:
            headroom = measure_headroom(render_volume, scene.get_volume_budget(budget)) - SAFETY_MARGIN_DB
            if headroom >= 0:
                break
            _scale_gain(buffer, max(-MAX_GAIN_STEP_DB, min(headroom / 2, -1)))
    if scene.protection is not None:
        fit_gain(scene.protection.gain, functools.partial(measure_headroom, scene, budget))
    gains = [perturbation.gain for perturbation in scene.perturbations]
    return enforce_budget(gains, budget, functools.partial(reference.compare_renders, scene, skips_empty_pixels=True))


def _scale_gain(gain: Gain, decibels: float) -> None:
    gain.mul_(10 ** (decibels / 20))


class _RaySample:
    """Random rays of some cameras. Only those that hit the scene are rendered again, as empty space stays empty."""

    def __init__(self, scene: ProtectedScene, cameras: Cameras) -> None:
        self.device = scene.device
        ray_count = min(CALIBRATION_RAY_COUNT, int((cameras.height * cameras.width).sum()))
        rays = sample_random_rays(cameras, ray_count)
        colors, opacities = (tensor.cpu() for tensor in render_rays(scene.render_clean, rays, self.device))
        self.clean = to_uint8(colors)
        self.is_covered, self.is_hit = opacities > MIN_COVERED_OPACITY, opacities > MAX_EMPTY_OPACITY
        self.rays = rays[self.is_hit]

    def compare_renders(self, renderer: Renderer) -> Comparison:
        protected = self.clean.clone()
        protected[self.is_hit] = to_uint8(render_rays(renderer, self.rays, self.device)[0]).cpu()
        return Comparison([self.clean], [protected], [self.is_covered])

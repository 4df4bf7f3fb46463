"""Calibration of the detection threshold on unmarked patches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.splats.attacks import find_nearest_rows
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.learned.patches import PATCH_SIZE, sample_phases, to_patch_tensors
from nerfstudio_protect.watermark.learned.weights import Calibration, Networks

CALIBRATION_PATCH_COUNT = 3000
THRESHOLD_FACTOR = 2.0
"""Ratio of the threshold to the largest statistic of any unmarked patch."""


def compute_min_abs_logit(logits: Float[Tensor, "*patches bits"]) -> Float[Tensor, "*patches"]:
    """Return the detection statistic: the smallest logit magnitude, which is large only if every bit is confident."""
    return logits.abs().amin(dim=-1)


def calibrate_threshold(networks: Networks, scenes: Sequence[Splats]) -> Calibration:
    """Measure the statistic on unmarked patches of `scenes`, and derive the threshold from its maximum."""
    max_statistic = max(iter_unmarked_min_logits(networks, scenes, CALIBRATION_PATCH_COUNT, np.random.default_rng(0)))
    return Calibration(CALIBRATION_PATCH_COUNT, max_statistic, THRESHOLD_FACTOR * max_statistic)


@torch.no_grad()
def iter_unmarked_min_logits(
    networks: Networks, scenes: Sequence[Splats], patch_count: int, rng: np.random.Generator
) -> Iterator[float]:
    """Yield the statistic for random patches of all sizes, each under a new key.

    Every second patch repeats a few Gaussians, as uniform surfaces do.
    """
    for index in track_progress(range(patch_count), "Decoding unmarked patches"):
        scene = scenes[int(rng.integers(len(scenes)))]
        part = scene.take(find_nearest_rows(scene, int(rng.integers(len(scene))), PATCH_SIZE >> int(rng.integers(6))))
        if index % 2:
            part = replace(part.take(np.arange(len(part)) % int(len(part) ** rng.random())), means=part.means)
        phases = sample_phases(networks.design.waves, rng).to(networks.device)
        yield float(compute_min_abs_logit(networks.extractor(to_patch_tensors(part, networks.device), phases)))

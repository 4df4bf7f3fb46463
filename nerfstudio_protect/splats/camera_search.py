"""Greedy selection and evolutionary refinement of cameras, given a score for each Gaussian in each view."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from nerfstudio_protect.splats.render import Camera

ORBIT_SIGMA, PAN_SIGMA, DOLLY_SIGMA = 0.25, 0.08, 0.25
"""Standard deviations of a mutation: of two angles in radians, and of the logarithm of the distance."""

ScoreMatrix = Float[np.ndarray, "cameras gaussians"]
ViewEvaluation = tuple[Float[np.ndarray, " gaussians"], float]
"""The score of each Gaussian in a view, and the typical depth of the Gaussians with a nonzero score."""


def select_diverse_views(cameras: list[Camera], scores: ScoreMatrix, count: int) -> list[Camera]:
    """Greedily select the `count` of `cameras` with the largest row sums in `scores`.

    Gaussians that are visible in already selected views are down-weighted by a bounded factor.
    """
    max_scores = scores.max(axis=0) + np.float32(1e-30)
    view_counts = np.zeros_like(max_scores)
    selected_indices: list[int] = []
    for _ in range(count):
        total_scores = scores @ (1 / (1 + 4 * view_counts / count))
        total_scores[selected_indices] = -1
        selected_indices.append(int(total_scores.argmax()))
        view_counts += scores[selected_indices[-1]] / max_scores
    return [cameras[index] for index in selected_indices]


def evolve_views(
    cameras: list[Camera],
    evaluate: Callable[[Camera], ViewEvaluation],
    parent_count: int,
    generation_count: int,
    rng: np.random.Generator,
) -> tuple[list[Camera], ScoreMatrix]:
    """Return `cameras` and their descendants, with the scores of each.

    Each generation mutates the best `parent_count` views twice.
    """
    evaluations = {camera: evaluate(camera) for camera in cameras}

    def get_scores() -> ScoreMatrix:
        return np.array([scores for scores, _ in evaluations.values()])

    for _ in range(generation_count):
        for parent in 2 * select_diverse_views(list(evaluations), get_scores(), parent_count):
            child = _mutate_camera(parent, evaluations[parent][1], rng)
            evaluations[child] = evaluate(child)
    return list(evaluations), get_scores()


def _mutate_camera(camera: Camera, depth: float, rng: np.random.Generator) -> Camera:
    """Orbit, pan and dolly `camera` about the point at `depth` on its axis."""
    target = camera.position + depth * camera.rotation[2]
    # Rotations about the right and down axes keep the image approximately upright.
    orbit, pan = Rotation.from_rotvec(
        rng.normal(size=(2, 3)) * np.outer([ORBIT_SIGMA, PAN_SIGMA], [1, 1, 0])
    ).as_matrix()
    dolly = np.exp(rng.normal(0, DOLLY_SIGMA))
    rotation = orbit @ camera.rotation
    return replace(camera, position=target - dolly * depth * rotation[2], rotation=pan @ rotation)

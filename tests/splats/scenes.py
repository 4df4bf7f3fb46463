"""Generated scenes of randomly colored, isotropic Gaussians."""

import numpy as np

from nerfstudio_protect.splats.scene import Splats


def generate_isotropic_splats(means, scale, opacity_logit=3.0):
    count, rng = len(means), np.random.default_rng(0)
    geometry_arrays = (
        means,
        np.full((count, 3), np.log(scale)),
        rng.normal(size=(count, 4)),
        np.full(count, opacity_logit),
    )
    return Splats(*map(np.float32, (*geometry_arrays, rng.normal(size=(count, 3)), np.zeros((count, 0, 3)))))


def sample_cube_surface(count):
    """Return `count` uniform points on the faces of the cube [-1, 1]^3."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (count, 3))
    points[np.arange(count), rng.integers(3, size=count)] = rng.choice([-1, 1], count)
    return points

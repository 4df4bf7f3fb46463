"""A minimal 3DGS trainer in plain torch. It uses gsplat on CUDA and the CPU rasterizer elsewhere."""

from typing import NamedTuple

import numpy as np
import torch
from gsplat.strategy import DefaultStrategy
from scipy.spatial import KDTree

from nerfstudio_protect.splats.raster.differentiable import rasterise
from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.render import Camera, to_render_arrays
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGE_SIZE, STEP_COUNT, MAX_COUNT = (640, 7000, 150_000) if DEVICE == "cuda" else (320, 2000, 25_000)
INITIAL_COUNT = 12_000
LEARNING_RATES = {"means": 1e-3, "scales": 1e-2, "quats": 3e-3, "opacities": 5e-2, "sh_dc": 1e-2}
"""The rate of the means is in units of the scene's radius."""


class TrainingView(NamedTuple):
    camera: Camera
    rgba: torch.Tensor
    """Premultiplied, and quantized to 8 bits."""


def to_tensors(splats):
    return to_render_arrays(splats, np.zeros(3)).map(lambda array: torch.tensor(array, device=DEVICE))


def rasterize_view(gaussians, camera):
    return rasterise(gaussians, torch.tensor(camera.world_to_camera(), dtype=torch.float32), camera.intrinsics)


def render_training_views(splats, cameras):
    gaussians = to_tensors(splats)
    return [
        TrainingView(camera, (255 * rasterize_view(gaussians, camera).rgba.clip(0, 1)).round() / 255)
        for camera in cameras
    ]


def create_initial_splats(points):
    """Return gray, translucent, isotropic Gaussians at `points`."""
    count = len(points)
    spacing = KDTree(points).query(points, 4)[0][:, 1:].mean(axis=1, keepdims=True) + 1e-6
    shapes = points, np.log(0.5 * spacing).repeat(3, axis=1), np.tile([1, 0, 0, 0], (count, 1)), np.full(count, -2)
    colors = colors_to_sh_dc(np.full((count, 3), 0.5)), np.zeros((count, 0, 3), np.float32)
    return Splats(*(array.astype(np.float32) for array in shapes), *colors)


def train_from_random_start(views, rng):
    """Train a splat on `views`, initialized at random depths along random camera rays."""
    positions = np.array([camera.position for camera, _ in views])
    radius = np.linalg.norm(positions - positions.mean(axis=0), axis=1).mean()
    points = []
    for camera, rgba in views:
        pixels = np.argwhere(rgba[..., 3].numpy(force=True) > 0.5)[:, ::-1]
        pixels = rng.choice(pixels, INITIAL_COUNT // len(views)) + 0.5
        max_depth = 3.0 if rgba[..., 3].mean() > 0.9 else 1.3  # A room fills the image.
        points.append(camera.unproject(pixels, radius * rng.uniform(0.7, max_depth, len(pixels))))
    return train_splats(create_initial_splats(np.concatenate(points)), views, STEP_COUNT, 0.5 * radius, rng, MAX_COUNT)


def train_splats(initial, views, step_count, radius, rng, max_count=0):
    """Fit `initial` to `views` with an L1 loss over random backgrounds. Densify up to about `max_count` Gaussians."""
    torch.manual_seed(int(rng.integers(2**31)))
    *tensors, sh_rest = to_tensors(initial)
    parameters = torch.nn.ParameterDict(dict(zip(LEARNING_RATES, tensors, strict=True)))
    rates = LEARNING_RATES | {"means": LEARNING_RATES["means"] * radius * (1 if max_count else 0.05)}
    optimizers = {
        name: torch.optim.Adam([parameters[name]], rate, eps=1e-15, fused=True) for name, rate in rates.items()
    }
    last_densification_step = 0.6 * step_count if max_count else 0
    strategy = DefaultStrategy(
        prune_opa=0.02,
        grow_grad2d=4e-4,
        absgrad=True,
        refine_start_iter=200,
        refine_stop_iter=last_densification_step,
        reset_every=10**9,
    )
    state = strategy.initialize_state(radius)
    for step in range(1, step_count + 1):
        for name, optimizer in optimizers.items():
            decay = 0.01 ** (step / step_count) if name == "means" else min(1, 0.03 + 3 * (1 - step / step_count))
            optimizer.param_groups[0]["lr"] = rates[name] * decay
        camera, target = views[rng.integers(len(views))]
        if max_count:
            sh_rest = sh_rest.new_zeros(len(parameters["means"]), 0, 3)
        rgba, _, info = rasterize_view(Gaussians(*(parameters[name] for name in rates), sh_rest), camera)
        strategy.step_pre_backward(parameters, optimizers, state, step, info)
        error = rgba - target
        (error[..., :3] - error[..., 3:] * torch.rand(3, device=DEVICE)).abs().mean().backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        if len(parameters["means"]) > max_count:
            strategy.grow_grad2d = float("inf")
        strategy.step_post_backward(parameters, optimizers, state, step, info)
    arrays = [parameters[name].numpy(force=True) for name in rates]
    return Splats(*arrays, sh_rest.numpy(force=True))

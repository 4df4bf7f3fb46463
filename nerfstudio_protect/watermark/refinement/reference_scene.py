"""A finished scene as tensors, with random views in which a marked copy is compared with it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.splats.cameras import ViewSelector
from nerfstudio_protect.splats.raster.differentiable import rasterise
from nerfstudio_protect.splats.raster.types import Gaussians, Intrinsics
from nerfstudio_protect.splats.render import Camera, to_render_arrays
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.device import get_default_device
from nerfstudio_protect.watermark.progressive import LossFn

CAMERA_COUNT = 128
CLOSE_VIEW_COUNT = 32
MAX_ZOOM = 3.0
OPTIMIZED_FIELDS = ("log_scales", "quats", "opacity_logits", "sh_dc", "sh_rest")


@dataclass(frozen=True)
class View:
    """A camera whose pose is on the device of the scene."""

    world_to_camera: Float[Tensor, "4 4"]
    intrinsics: Intrinsics
    antialiased: bool

    def render(self, gaussians: Gaussians[Tensor]) -> Float[Tensor, "height width 4"]:
        """Return the premultiplied RGBA image of `gaussians`."""
        return rasterise(gaussians, self.world_to_camera, self.intrinsics, antialiased=self.antialiased).rgba


class ReferenceScene:
    """The renderable rows of `splats` on the default device, with `cameras` or else automatically selected views.

    The random seed differs from that of `pick_cameras`, so evaluation views are not training views.
    """

    def __init__(self, splats: Splats, cameras: Sequence[Camera] = ()) -> None:
        self.splats = splats
        self.rows = np.flatnonzero(splats.get_finite_mask() & splats.quats.any(axis=1))
        """Indices in `splats` of the rows of `renderable_splats` and `original`."""
        self.renderable_splats = splats.take(self.rows)
        self.image_size = int(np.clip(1.2 * np.sqrt(len(self.rows)), 256, 768))
        self.rng = np.random.default_rng([2, 0])
        selector = ViewSelector(self.renderable_splats, self.image_size)
        self.cameras = [camera.scale_resolution(self.image_size / min(camera.intrinsics[4:6])) for camera in cameras]
        if not cameras:
            self.cameras += selector.select_views(CAMERA_COUNT - CLOSE_VIEW_COUNT, self.rng)
            self.cameras += selector.select_close_views(CLOSE_VIEW_COUNT, self.rng)
        self._camera_queue: list[Camera] = []

        self.origin = selector.center
        self.device = torch.device(get_default_device())
        arrays = to_render_arrays(self.renderable_splats, self.origin)
        # The learning rate of the quaternions assumes unit norm.
        self.quat_norms = np.linalg.norm(arrays.quats.astype(np.float64), axis=1, keepdims=True)
        finite_sh_rest = np.nan_to_num(arrays.sh_rest, posinf=0, neginf=0)
        arrays = replace(arrays, quats=arrays.quats / self.quat_norms, sh_rest=finite_sh_rest)
        self.original = arrays.map(lambda array: torch.tensor(array, dtype=torch.float32, device=self.device))

    def sample_view(self, zoom: float = 1.0, crop_size: int | None = None) -> View:
        """Return the next camera of a shuffled epoch, scaled by `zoom`, with a random square crop of `crop_size`."""
        if not self._camera_queue:
            self._camera_queue = [self.cameras[index] for index in self.rng.permutation(len(self.cameras))]
        camera = self._camera_queue.pop().scale_resolution(zoom)
        intrinsics = camera.intrinsics
        size = min(crop_size or intrinsics.width, intrinsics.width, intrinsics.height)
        left, top = self.rng.uniform(0, [intrinsics.width - size + 1, intrinsics.height - size + 1])
        pose = torch.tensor(camera.world_to_camera(self.origin), dtype=torch.float32, device=self.device)
        cropped_intrinsics = intrinsics._replace(
            cx=intrinsics.cx - left, cy=intrinsics.cy - top, width=size, height=size
        )
        return View(pose, cropped_intrinsics, self.splats.antialiased)

    def iter_render_losses(self, step_count: int) -> Iterator[LossFn]:
        """Yield a rendering loss function for each step, on a random crop of a view."""
        for _ in range(step_count):
            yield partial(self._compute_render_loss, self.sample_view(MAX_ZOOM ** self.rng.random(), self.image_size))

    def _compute_render_loss(self, view: View, gaussians: Gaussians[Tensor]) -> Float[Tensor, ""]:
        """Return the summed squared error, averaged over a black and a white background."""
        difference = view.render(gaussians) - view.render(self.original)
        half_alpha = 0.5 * difference[..., 3:]
        return (difference[..., :3] - half_alpha).square().sum() + 3 * half_alpha.square().sum()

    def create_parameters(self, field_names: Collection[str]) -> Gaussians[Tensor]:
        """Return `original` with each field in `field_names` replaced by a copy that requires gradients."""
        copies = {name: getattr(self.original, name).clone().requires_grad_() for name in field_names}
        return replace(self.original, **copies)

    def to_renderable_splats(self, gaussians: Gaussians[Tensor]) -> Splats:
        """Convert `gaussians` to numpy, with as many scale axes as `splats` has."""
        splats = Splats(*gaussians.map(lambda tensor: tensor.numpy(force=True)))
        return replace(splats, log_scales=splats.log_scales[:, : self.splats.log_scales.shape[1]])

    def apply_parameters(self, gaussians: Gaussians[Tensor]) -> Splats:
        """Return `splats` with the optimized fields of `gaussians`. Other fields and rows are unchanged."""
        optimized_splats = self.to_renderable_splats(gaussians)
        sh_rest = np.where(
            np.isfinite(self.renderable_splats.sh_rest), optimized_splats.sh_rest, self.renderable_splats.sh_rest
        )
        optimized_splats = replace(optimized_splats, quats=optimized_splats.quats * self.quat_norms, sh_rest=sh_rest)
        changes: dict[str, Any] = {}
        for name in OPTIMIZED_FIELDS:
            if getattr(gaussians, name).requires_grad:
                changes[name] = np.array(getattr(self.splats, name))
                changes[name][self.rows] = getattr(optimized_splats, name)
        return replace(self.splats, **changes)


def map_lod_levels(splats: Splats, optimize_splats: Callable[[Splats], Splats]) -> Splats:
    """Apply `optimize_splats` to each level of detail of `splats`, because a renderer shows one level at a time."""
    if splats.lod_levels is None:
        return optimize_splats(splats)
    changes: dict[str, Any] = {name: np.array(getattr(splats, name)) for name in OPTIMIZED_FIELDS}
    for level in np.unique(splats.lod_levels):
        rows = np.flatnonzero(splats.lod_levels == level)
        optimized_splats = optimize_splats(replace(splats.take(rows), lod_levels=None))
        for name, array in changes.items():
            array[rows] = getattr(optimized_splats, name)
    return replace(splats, **changes)

"""Evaluation views and voxel grids of a protected NeRF and of its original."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.evaluation.box_overlay import draw_boxes
from nerfstudio_protect.aegis.evaluation.classification import EditedViews
from nerfstudio_protect.aegis.evaluation.comparison import MAX_EMPTY_OPACITY, Comparison, ReferenceRenders
from nerfstudio_protect.aegis.evaluation.detection import SAMPLINGS, DetectionScore, VoxelGridCache, score_detectors
from nerfstudio_protect.aegis.evaluation.scene_pair import Figures, ScenePair
from nerfstudio_protect.aegis.fields.field_sampler import FieldSampler
from nerfstudio_protect.aegis.rays import (
    MIN_COVERED_OPACITY,
    ImageUInt8,
    Renderer,
    downscale_camera,
    generate_camera_rays,
    get_evenly_spaced_indices,
    render_rays,
    sample_random_rays,
    to_uint8,
)
from nerfstudio_protect.aegis.voxels.grid import Boxes
from nerfstudio_protect.aegis.voxels.targets import Detector
from nerfstudio_protect.utils.progress import track_progress

MAX_RESIZED_CPU_RAYS = 500_000
"""On a CPU, `render_resized` renders as many views as have this many covered pixels in total, and at least one."""
PREVIEW_PIXELS = 20_000
SURFACE_RAY_COUNT = 200_000


@dataclass(frozen=True)
class NerfSource:
    """A radiance field, as rays and as points."""

    renderer: Renderer
    create_field_sampler: Callable[[], FieldSampler]


@dataclass
class NerfPair(ScenePair):
    """Renders at most `view_count` of `eval_cameras`."""

    original: NerfSource
    protected: NerfSource
    train_cameras: Cameras
    eval_cameras: Cameras
    view_count: int
    device: torch.device
    grid_box: Float[Tensor, "2 3"]
    ground_truth_boxes: Boxes | None
    sensitivity_renderer: Renderer | None = None

    @functools.cached_property
    def reference(self) -> ReferenceRenders:
        return ReferenceRenders(self.original.renderer, self.eval_cameras, self.device, self.view_count)

    @functools.cached_property
    def comparison(self) -> Comparison:
        return self.reference.compare_renders(self.protected.renderer)

    def render_zoomed(self, view_indices: Sequence[int], zoom: float) -> EditedViews:
        cameras = [copy.copy(self.reference.cameras[index]) for index in view_indices]
        for camera in cameras:
            camera.fx, camera.fy = zoom * camera.fx, zoom * camera.fy
        return self._render_views(view_indices, cameras, self._render_view)

    def render_resized(self, view_indices: Sequence[int], short_side: int) -> EditedViews:
        cameras = [copy.deepcopy(self.reference.cameras[index]) for index in view_indices]
        for camera in cameras:
            camera.rescale_output_resolution((short_side + 0.01) / int(min(camera.height, camera.width)))
        view_count = len(cameras)
        if self.device.type == "cpu":
            coverage = float(torch.cat([mask.flatten() for mask in self.comparison.coverage_masks]).float().mean())
            covered_count = max(1, coverage * int(cameras[0].height * cameras[0].width))
            view_count = max(1, int(MAX_RESIZED_CPU_RAYS / covered_count))
        subset = get_evenly_spaced_indices(len(cameras), view_count)
        return self._render_views(
            [view_indices[index] for index in subset], [cameras[index] for index in subset], self._render_sparse_view
        )

    def score_detectors(self, detectors: Sequence[Detector]) -> list[DetectionScore]:
        clean, protected = (
            VoxelGridCache(nerf.create_field_sampler(), self.grid_box, self._sample_surface_points(nerf.renderer))
            for nerf in (self.original, self.protected)
        )
        return score_detectors(detectors, clean, protected, self.ground_truth_boxes, SAMPLINGS)

    def render_figures(self, view_index: int, detections: Sequence[DetectionScore]) -> Figures:
        camera, figures = self.reference.cameras[view_index], {}
        if self.sensitivity_renderer is not None:
            figures["Sensitivity"] = self._render_view(self.sensitivity_renderer, camera).numpy()
        clean, protected = self.comparison.clean[view_index], self.comparison.protected[view_index]
        for score in detections:
            figures[f"{score.model}, before"] = draw_boxes(clean, camera, score.boxes, score.detections_before)
            figures[f"{score.model}, after"] = draw_boxes(protected, camera, score.boxes, score.detections_after)
        return figures

    def _render_views(
        self, view_indices: Sequence[int], cameras: Sequence[Cameras], render: Callable[[Renderer, Cameras], ImageUInt8]
    ) -> EditedViews:
        clean, protected = (
            [render(nerf.renderer, camera) for camera in track_progress(cameras, "Rendering edited views")]
            for nerf in (self.original, self.protected)
        )
        return EditedViews(view_indices, clean, protected)

    @torch.no_grad()
    def _render_view(self, renderer: Renderer, camera: Cameras) -> ImageUInt8:
        return to_uint8(render_rays(renderer, generate_camera_rays(camera), self.device)[0]).cpu()

    @torch.no_grad()
    def _render_sparse_view(self, renderer: Renderer, camera: Cameras) -> ImageUInt8:
        """Render a small preview, upscale it, and replace every pixel that is near a non-empty one."""
        rays = generate_camera_rays(camera)
        preview_rays = generate_camera_rays(downscale_camera(copy.deepcopy(camera), PREVIEW_PIXELS))
        colors, opacities = render_rays(renderer, preview_rays, self.device)
        dilated_opacities = functional.max_pool2d(opacities[None], 3, stride=1, padding=1)
        rgba = torch.cat([colors.permute(2, 0, 1), dilated_opacities])
        rgba = functional.interpolate(rgba[None], rays.shape, mode="bilinear")[0].flatten(1).T.cpu()
        image, pixel_indices = rgba[:, :3], (rgba[:, 3] > MAX_EMPTY_OPACITY).nonzero()[:, 0]
        for indices in track_progress(pixel_indices.split(PREVIEW_PIXELS), "Rendering pixels"):
            image[indices] = render_rays(renderer, rays.flatten()[indices], self.device)[0].cpu()
        return to_uint8(image).reshape(*rays.shape, 3)

    @torch.no_grad()
    def _sample_surface_points(self, renderer: Renderer) -> Float[Tensor, "points 3"]:
        """Unproject the rendered depth of random pixels of the training cameras."""

        def render_positions(rays: RayBundle) -> dict[str, Tensor]:
            outputs = renderer(rays)
            return outputs | {"rgb": rays.origins + rays.directions * outputs["depth"]}

        pixel_count = int((self.train_cameras.height * self.train_cameras.width).sum())
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            rays = sample_random_rays(self.train_cameras, min(SURFACE_RAY_COUNT, pixel_count))
        positions, opacities = render_rays(render_positions, rays, self.device)
        return positions[opacities > MIN_COVERED_OPACITY]

"""Pinhole cameras, and rendering of a scene on the CPU without torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from nerfstudio_protect.splats.raster.cpu import Frame
from nerfstudio_protect.splats.raster.types import Gaussians, Intrinsics
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.splats.similarity import Similarity
from nerfstudio_protect.utils.images import RGBImage

MAX_COORDINATE = 1e18
"""Squared distances between larger coordinates overflow float32."""

Point = Float[np.ndarray, " 3"]


@dataclass(frozen=True, eq=False)
class Camera:
    """A pinhole camera in the scene's frame."""

    position: Point
    rotation: Float[np.ndarray, "3 3"]
    """World-to-camera rotation. Its rows are the camera's right, down and forward axes.

    A determinant of -1 mirrors the image.
    """
    intrinsics: Intrinsics

    @staticmethod
    def look_at(position: Point, target: Point, up: Point, size: int, fov_degrees: float = 45.0) -> Camera:
        """Create a camera at `position` that faces `target`, with a square image of side length `size` in pixels."""
        position = np.asarray(position, np.float64)
        distance = float(np.linalg.norm(target - position))
        forward = (target - position) / distance
        right = np.cross(forward, up)
        if np.linalg.norm(right) < 1e-6:
            right = np.cross(forward, np.eye(3)[np.argmin(np.abs(forward))])
        right /= np.linalg.norm(right)
        focal_length = 0.5 * size / np.tan(np.radians(fov_degrees) / 2)
        intrinsics = Intrinsics(focal_length, focal_length, size / 2, size / 2, size, size, near=0.01 * distance)
        return Camera(position, np.stack([right, np.cross(forward, right), forward]), intrinsics)

    def scale_resolution(self, factor: float) -> Camera:
        """Return the same view with the image width and height multiplied by `factor`."""
        fx, fy, cx, cy, width, height = (factor * value for value in self.intrinsics[:6])
        size = max(round(width), 1), max(round(height), 1)
        return replace(self, intrinsics=Intrinsics(fx, fy, cx, cy, *size, self.intrinsics.near))

    def resize(self, size: int) -> Camera:
        """Return the same view with `size` pixels on the longer side."""
        return self.scale_resolution(size / max(self.intrinsics.width, self.intrinsics.height))

    def transform(self, similarity: Similarity) -> Camera:
        """Return the camera that renders the same image of a scene to which `similarity` was applied."""
        intrinsics = self.intrinsics._replace(near=self.intrinsics.near * similarity.scale)
        position = similarity.transform_field("means", self.position)
        return Camera(position, self.rotation @ similarity.orthogonal.T, intrinsics)

    def world_to_camera(self, origin: Point | float = 0.0) -> Float[np.ndarray, "4 4"]:
        """Return the transform to camera coordinates of points that are given relative to `origin`."""
        matrix = np.eye(4)
        matrix[:3] = np.column_stack([self.rotation, self.rotation @ (origin - self.position)])
        return matrix

    def project(self, points: Float[np.ndarray, "n 3"]) -> tuple[Float[np.ndarray, "n 2"], Float[np.ndarray, " n"]]:
        """Return the pixel coordinates and the depths of `points`. Pixel centers are at half-integers."""
        camera_points = (points - self.position) @ self.rotation.T
        fx, fy, cx, cy = self.intrinsics[:4]
        with np.errstate(divide="ignore", invalid="ignore"):
            return camera_points[:, :2] / camera_points[:, 2:] * (fx, fy) + (cx, cy), camera_points[:, 2]

    def unproject(self, pixels: Float[np.ndarray, "n 2"], depths: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n 3"]:
        """Return the points at `depths` along the rays of `pixels`. This is the inverse of `project`."""
        fx, fy, cx, cy = self.intrinsics[:4]
        camera_points = np.column_stack([(pixels - (cx, cy)) / (fx, fy) * depths[:, None], depths])
        return camera_points @ self.rotation + self.position


class Renderer:
    """Renders many views of one scene, and converts its arrays once.

    Args:
        splats: The scene.
        origin: A point near the scene or the cameras. See `to_render_arrays`.
    """

    def __init__(self, splats: Splats, origin: Point) -> None:
        self.splats, self.origin = splats, origin
        self.gaussians = to_render_arrays(splats, origin)

    def render_frame(self, camera: Camera) -> Frame:
        """Rasterize the scene from `camera`."""
        pose = camera.world_to_camera(self.origin)
        return Frame(self.gaussians, pose, camera.intrinsics, antialiased=self.splats.antialiased)


def get_renderable_mask(splats: Splats) -> Bool[np.ndarray, " n"]:
    """Return True for the finite rows of the finest level of detail whose coordinates are below `MAX_COORDINATE`."""
    x, y, z = np.abs(splats.means.T) < MAX_COORDINATE
    return splats.get_finite_mask() & splats.get_finest_mask() & x & y & z


def to_render_arrays(splats: Splats, origin: Point) -> Gaussians[np.ndarray]:
    """Convert `splats` to the rasterizer's float32 arrays, row for row.

    Rows outside `get_renderable_mask` become transparent. Means are relative to `origin`, because float32
    cannot project coordinates in the millions.
    """
    logits = np.where(get_renderable_mask(splats), splats.opacity_logits, -np.inf)
    arrays = Gaussians(splats.means - origin, splats.log_scales_3d, splats.quats, logits, splats.sh_dc, splats.sh_rest)
    with np.errstate(over="ignore"):
        return arrays.map(lambda array: np.require(array, np.float32, ["C", "A", "W"]))


def render_frame(splats: Splats, camera: Camera) -> Frame:
    """Rasterize `splats` from `camera`, and retain the state for the backward pass."""
    return Renderer(splats, camera.position).render_frame(camera)


def render(splats: Splats, camera: Camera) -> Float[np.ndarray, "height width 4"]:
    """Render a scene.

    Args:
        splats: The scene.
        camera: The view.

    Returns:
        Premultiplied RGB and alpha, clipped to [0, 1].
    """
    return render_frame(splats, camera).image[..., :4].clip(0, 1)


def get_depth(frame: Frame) -> Float[np.ndarray, "height width"]:
    """Return the alpha-normalized depth of `frame`, which is 0 where no Gaussian is rendered."""
    return frame.image[..., 4] / np.maximum(frame.image[..., 3], 1e-6)


def composite_to_uint8(rgba: Float[np.ndarray, "height width 4"], background: float = 1.0) -> RGBImage:
    """Composite premultiplied `rgba` over the gray level `background`, and quantize it to 8 bits."""
    return np.round(255 * (rgba[..., :3] + (1 - rgba[..., 3:]) * background).clip(0, 1)).astype(np.uint8)

"""Cameras for a scene: selected from the Gaussians alone, or read from a transforms.json file.

Exterior and interior candidates are rendered at low resolution and ranked by one score: the fine Gaussians that they
show as part of a surface. Views into translucent volume, of blurred back faces, or of empty space score low.
"""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.camera_search import ScoreMatrix, ViewEvaluation, evolve_views, select_diverse_views
from nerfstudio_protect.splats.render import Camera, Renderer, get_depth, get_renderable_mask
from nerfstudio_protect.splats.scene import Splats, opacities_to_logits
from nerfstudio_protect.splats.transforms_json import read_cameras

__all__ = ["Camera", "ViewSelector", "generate_sphere_directions", "pick_cameras", "read_cameras"]

PROXY_GAUSSIAN_COUNT = 30_000
PROXY_SIZE = 80
"""Image width and height at which candidates are scored."""
BLOCK_SIZE = 4
"""Side in pixels of the blocks over which the distribution of detail in a view is measured."""
MIN_CANDIDATE_COUNT = 12
EXTERIOR_FOV_DEGREES = 40.0
INTERIOR_FOV_DEGREES = 60.0
SURFACE_DEPTH_TOLERANCE = 0.02
"""Relative distance from the rendered depth within which a Gaussian is part of the surface."""
MIN_ANGULAR_SCALE = 7e-4
"""Standard deviation in radians below which a Gaussian is not resolved in a typical screenshot."""
OCCLUSION_EXPONENT = 16
"""Exterior scores are multiplied by this power of the fraction of the visible detail that any exterior view shows."""
EXTERIOR_WEIGHT = 2.0
"""Factor on exterior scores. It breaks the tie for a hollow surface, whose two sides score equally."""
MIN_DETAIL_AREA_FRACTION = 0.25
VOLUME_WEIGHT = 0.3
"""Score of unoccluded detail, relative to detail on a surface."""
EVOLUTION_PARENT_COUNT, GENERATION_COUNT = 5, 10
CLUSTER_FRACTIONS = 0.02, 0.2
"""Range of the fraction of the Gaussians that a local view frames."""
CLUSTER_DIRECTION_COUNT = 4
Y_DOWN = 0.0, -1.0, 0.0

UpVector = tuple[float, float, float]
Points = Float[np.ndarray, "count 3"]
AlphaImage = Float[np.ndarray, "height width"]
BlockTotals = Float[np.ndarray, " blocks"]
ViewRating = Callable[[AlphaImage, BlockTotals], float]


def generate_sphere_directions(count: int) -> Points:
    """Return `count` unit vectors of a Fibonacci lattice on the sphere, in descending order of z."""
    z = 1 - (2 * np.arange(count) + 1) / count
    azimuth = np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z])


class ViewSelector:
    """Ranks candidate cameras on a subsample of a scene.

    Args:
        splats: The scene.
        size: Image width and height of the selected cameras.
        up: World direction that is up in the images.

    Raises:
        InvalidArgumentError: `splats` has no finite Gaussian.
    """

    def __init__(self, splats: Splats, size: int, up: UpVector = Y_DOWN) -> None:
        rows = np.flatnonzero(get_renderable_mask(splats))
        if not len(rows):
            raise InvalidArgumentError(f"splats has no Gaussian with finite values among its {len(splats):,} rows")
        sample_size = min(len(rows), PROXY_GAUSSIAN_COUNT)
        sample = splats.drop_sh_rest().take(np.sort(np.random.default_rng(0).choice(rows, sample_size, replace=False)))
        is_opaque = sample.opacities >= 0.3 * np.quantile(sample.opacities, 0.99)
        self._points = sample.means[is_opaque].astype(np.float64)
        self._up, self._size = np.array(up, np.float64), size

        distances = np.linalg.norm(self._points - np.median(self._points, axis=0), axis=1)
        inliers = self._points[distances <= 2.5 * np.quantile(distances, 0.8)]
        self.center = np.quantile(inliers, [0.01, 0.99], axis=0).mean(axis=0)
        self._scales = np.exp(sample.log_scales.max(axis=1).clip(-60, 60).astype(np.float64))
        fine_scale = np.quantile(self._scales[is_opaque], 0.25)
        # Well-observed surfaces consist of small, opaque Gaussians. Floaters and backgrounds are large or translucent.
        self._detail = (sample.opacities + 1e-6) * (fine_scale / self._scales).clip(max=1) ** 2
        self._target_probabilities = self._detail[is_opaque] / self._detail[is_opaque].sum()
        self.radius = np.quantile(np.linalg.norm(inliers - self.center, axis=1), 0.99) + 2 * fine_scale
        self._core_radius = np.median(distances) + 2 * fine_scale

        # The subsample needs higher opacities to occlude as much as the scene.
        logits = opacities_to_logits(1 - (1 - sample.opacities) ** (len(rows) / sample_size))
        self._proxy = Renderer(replace(sample, opacity_logits=logits, antialiased=False), self.center)

    def select_views(self, count: int, rng: np.random.Generator) -> list[Camera]:
        """Return the best `count` exterior or interior views, best first."""
        exterior_cameras = self.generate_exterior_views(max(count + count // 4 + 2, MIN_CANDIDATE_COUNT), rng)
        interior_cameras = self._generate_interior_views(2 * count + 4 * MIN_CANDIDATE_COUNT, rng)
        interior_cameras += self._generate_close_views(count + MIN_CANDIDATE_COUNT, rng)
        exterior_detail, interior_detail = (
            self._measure_detail(exterior_cameras, _rate_exterior_view),
            self._measure_detail(interior_cameras, _rate_interior_view),
        )
        # A wall scores equally from both sides, so exterior views are penalized for the detail that they occlude.
        exterior_max = exterior_detail.max(axis=0)
        occluded_detail = (interior_detail.max(axis=0) - 2 * exterior_max).clip(min=0).sum()
        exterior_detail *= (1 - occluded_detail / (occluded_detail + exterior_max.sum() or 1.0)) ** OCCLUSION_EXPONENT
        exterior_detail *= EXTERIOR_WEIGHT
        selected_cameras = select_diverse_views(
            exterior_cameras + interior_cameras, np.concatenate([exterior_detail, interior_detail]), count
        )
        if all(map(self.is_exterior, selected_cameras)):
            return selected_cameras
        # A capture with little parallax has no sharp surfaces. Its training views maximize unoccluded detail.
        parent_count = max(EVOLUTION_PARENT_COUNT, count // 4)
        evolved_cameras, visibility = evolve_views(
            interior_cameras, self._measure_visibility, parent_count, GENERATION_COUNT, rng
        )
        interior_detail += visibility[: len(interior_cameras)]
        scores = np.concatenate([exterior_detail, interior_detail, visibility[len(interior_cameras) :]])
        return select_diverse_views(exterior_cameras + evolved_cameras, scores, count)

    def select_close_views(self, count: int, rng: np.random.Generator) -> list[Camera]:
        """Return the best `count` close-up views of the finest regions, best first."""
        cameras = self._generate_close_views(3 * count + MIN_CANDIDATE_COUNT, rng)
        return select_diverse_views(cameras, self._measure_detail(cameras), count)

    def select_local_views(self, count: int, rng: np.random.Generator) -> list[Camera]:
        """Return `count` views that each frame a random cluster of Gaussians, from the best of a few directions."""
        cameras = []
        for target in rng.choice(self._points, count, p=self._target_probabilities):
            distances = np.linalg.norm(self._points - target, axis=1)
            radius = np.quantile(distances, rng.uniform(*CLUSTER_FRACTIONS)) + 1e-3 * self._core_radius
            center = self._points[distances <= radius].mean(axis=0)
            directions = Rotation.random(random_state=rng).apply(generate_sphere_directions(CLUSTER_DIRECTION_COUNT))
            targets = np.broadcast_to(center, directions.shape)
            candidates = self._create_cameras(targets + 2 * radius * directions, targets, INTERIOR_FOV_DEGREES)
            is_member = np.linalg.norm(self._proxy.splats.means - center, axis=1) <= radius
            cameras.append(candidates[(self._measure_detail(candidates) @ is_member).argmax()])
        return cameras

    def is_exterior(self, camera: Camera) -> bool:
        """Return whether `camera` is as far from the scene as the views of `generate_exterior_views`."""
        return bool(np.linalg.norm(camera.position - self.center) > 3 * self.radius)

    def generate_exterior_views(self, count: int, rng: np.random.Generator) -> list[Camera]:
        """Return `count` views of the whole scene from evenly spaced directions, without ranking them."""
        distance = 1.06 * self.radius / np.sin(np.radians(EXTERIOR_FOV_DEGREES) / 2)
        directions = Rotation.random(random_state=rng).apply(generate_sphere_directions(count))
        targets = np.broadcast_to(self.center, directions.shape)
        return self._create_cameras(targets + distance * directions, targets, EXTERIOR_FOV_DEGREES)

    def _generate_interior_views(self, count: int, rng: np.random.Generator) -> list[Camera]:
        first_points, second_points, targets = rng.choice(self._points, (3, count))
        positions = (first_points + second_points + self.center) / 3 + rng.normal(
            0, 0.35 * self._core_radius, (count, 3)
        )
        return self._create_cameras(positions, targets, INTERIOR_FOV_DEGREES)

    def _generate_close_views(self, count: int, rng: np.random.Generator) -> list[Camera]:
        targets = rng.choice(self._points, count, p=self._target_probabilities)
        offsets = Rotation.random(count, random_state=rng).apply([0, 0, 1]) * rng.uniform(0.5, 2, (count, 1))
        return self._create_cameras(targets + self._core_radius * offsets, targets, INTERIOR_FOV_DEGREES)

    def _create_cameras(self, positions: Points, targets: Points, fov_degrees: float) -> list[Camera]:
        pairs = zip(positions, targets, strict=True)
        return [Camera.look_at(position, target, self._up, self._size, fov_degrees) for position, target in pairs]

    def _measure_visibility(self, camera: Camera) -> ViewEvaluation:
        """Score the unoccluded detail in a filled frame, whether or not it lies on a surface."""
        frame = self._proxy.render_frame(camera.resize(PROXY_SIZE))
        scores = frame.compute_visibility() * self._detail
        depth = scores @ camera.project(self._proxy.splats.means)[1] / (scores.sum() or 1.0)
        return (VOLUME_WEIGHT * frame.image[..., 3].mean() ** 12 * scores).astype(np.float32), depth

    def _measure_detail(self, cameras: list[Camera], rate_view: ViewRating = lambda *_: 1.0) -> ScoreMatrix:
        """Return the detail of each Gaussian that each of `cameras` shows, times the result of `rate_view`."""
        detail = np.zeros((len(cameras), len(self._detail)), np.float32)
        for index, camera in enumerate(camera.resize(PROXY_SIZE) for camera in cameras):
            frame = self._proxy.render_frame(camera)
            alpha = frame.image[..., 3]
            pixels, depths = camera.project(self._proxy.splats.means)
            x, y = pixels.T
            is_inside = (depths > camera.intrinsics.near) & (np.fmin(x, y) >= 0) & (np.fmax(x, y) < PROXY_SIZE)
            rows = np.flatnonzero(is_inside)
            x, y, depths = x[rows].astype(int), y[rows].astype(int), depths[rows]
            weights = self._detail[rows] * (self._scales[rows] / depths / MIN_ANGULAR_SCALE).clip(max=1) ** 2
            # Without the filter, an isolated Gaussian would match the depth that it renders itself.
            depth_errors = (cv2.medianBlur(get_depth(frame), 5)[y, x] / depths - 1) / SURFACE_DEPTH_TOLERANCE
            surface_weights = weights * alpha[y, x] * np.exp(-(depth_errors**2) / 2)
            total_weight = surface_weights.sum()
            # In a translucent volume, most visible Gaussians lie in front of the rendered depth.
            surface_fraction = total_weight / (total_weight + weights[depth_errors > 5].sum() or 1.0)
            block_totals = np.bincount(y // BLOCK_SIZE * PROXY_SIZE + x // BLOCK_SIZE, surface_weights)
            detail[index, rows] = surface_weights * surface_fraction**4 * rate_view(alpha, block_totals)
        return detail


def _rate_exterior_view(alpha: AlphaImage, block_totals: BlockTotals) -> float:
    """Penalize detail that occupies a small fraction of the covered pixels, as in a distant view of a room."""
    detail_area = BLOCK_SIZE**2 * block_totals.sum() ** 2 / (block_totals @ block_totals or 1.0)
    return min(1.0, detail_area / max(MIN_DETAIL_AREA_FRACTION * alpha.sum(), 1)) ** 2


def _rate_interior_view(alpha: AlphaImage, block_totals: BlockTotals) -> float:
    """Penalize transparent pixels, because an interior fills the frame."""
    return float(alpha.mean() ** 4)


def pick_cameras(splats: Splats, count: int, size: int, seed: int = 0, up: UpVector = Y_DOWN) -> list[Camera]:
    """Select the views that show the most detail of a scene.

    Args:
        splats: The scene: an object, a room or a landscape.
        count: Number of cameras.
        size: Image width and height in pixels.
        seed: Random seed for the candidate views.
        up: World direction that is up in the images. The default suits most PLY files; nerfstudio uses +z.

    Returns:
        The cameras, best first.

    Raises:
        InvalidArgumentError: `splats` has no finite Gaussian.
    """
    return ViewSelector(splats, size, up).select_views(count, np.random.default_rng([1, seed]))

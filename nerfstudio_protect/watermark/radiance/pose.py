"""Robust estimation of cameras and of similarity transforms from correspondences.

A rotation with determinant -1 represents a mirrored image or scene.
"""

from collections.abc import Iterator

import cv2
import numpy as np
from jaxtyping import Float
from scipy.optimize import least_squares

from nerfstudio_protect.splats.raster.types import Intrinsics
from nerfstudio_protect.splats.render import Camera
from nerfstudio_protect.splats.similarity import Similarity
from nerfstudio_protect.watermark.radiance.index import ViewMatch

Points = Float[np.ndarray, "n 3"]
Pixels = Float[np.ndarray, "n 2"]

DEFAULT_FOCAL_RATIO = 1.1
"""Focal length over the longer image side, for a field of view of about 50 degrees."""
NEAR_PLANE_FRACTION = 0.02
DAMPING_WEIGHTS = np.array([3, 3, 1, 1, 1, 1, 2, 6, 6, 60])
"""Cost of a unit change of each parameter of `fit_camera`, in units of the inlier tolerance."""


def estimate_cameras(match: ViewMatch, width: int, height: int) -> Iterator[Camera]:
    """Yield cameras for a query image of `width` by `height` pixels, starting from the view of `match`.

    Sparse matches weakly constrain the intrinsics. The first camera assumes those of a typical full-frame screenshot,
    and the second those of the view, which suit a crop or a small viewport.
    """
    view = match.camera
    source, target = (pixels @ (1, 1j) for pixels in (view.project(match.points)[0], match.pixels))
    centered_source = source - source.mean()
    transform = np.vdot(centered_source, target) / np.vdot(centered_source, centered_source)
    zoom = abs(transform)
    rotation = cv2.Rodrigues(np.array([0, 0, np.angle(transform)]))[0] @ view.rotation
    centroid = match.points.mean(axis=0)
    view_depth = view.rotation[2] @ (centroid - view.position)
    view_center = transform * (view.intrinsics.cx + 1j * view.intrinsics.cy - source.mean()) + target.mean()
    default_intrinsics = DEFAULT_FOCAL_RATIO * max(width, height), (width + 1j * height) / 2
    for focal_length, center in (default_intrinsics, (zoom * view.intrinsics.fx, view_center)):
        depth = view_depth * focal_length / (zoom * view.intrinsics.fx)
        ray = (target.mean() - center) / focal_length
        position = centroid - depth * np.array([ray.real, ray.imag, 1]) @ rotation
        intrinsics = Intrinsics(
            focal_length, focal_length, center.real, center.imag, width, height, NEAR_PLANE_FRACTION * depth
        )
        yield fit_sparse_matches(Camera(position, rotation, intrinsics), match.points, match.pixels, zoom)


def fit_sparse_matches(camera: Camera, points: Points, pixels: Pixels, pixel_size: float) -> Camera:
    """Fit `camera` to feature matches from a view whose pixels are `pixel_size` pixels of `camera` wide."""
    for tolerance in (6, 1.5):
        camera = fit_camera(camera, points, pixels, tolerance * pixel_size)
    return camera


def fit_camera(camera: Camera, points: Points, pixels: Pixels, tolerance: float) -> Camera:
    """Adjust the pose, focal lengths and principal point of `camera` so that it projects `points` to `pixels`.

    The loss is Cauchy's, with a scale of `tolerance` pixels. The parameters are nearly independent: the camera rotates
    about the centroid of `points`, and a change of focal length or principal point keeps the centroid's image.
    """
    centroid = np.median(points, axis=0)
    local_centroid = camera.rotation @ (centroid - camera.position)
    distance = np.linalg.norm(local_centroid)
    fx, fy, cx, cy, width, height, near = camera.intrinsics

    def create_camera(parameters: Float[np.ndarray, " 10"]) -> Camera:
        rotation_vector, shift, (log_depth, log_focal), center_shift, (log_aspect,) = np.split(parameters, [3, 5, 7, 9])
        focal_factor, aspect = np.exp(np.clip([log_focal, log_aspect], -5, 5))
        depth_factor = focal_factor * np.exp(np.clip(log_depth, -5, 5))
        rotation = cv2.Rodrigues(rotation_vector)[0] @ camera.rotation
        offset = np.append(local_centroid[:2] + distance * shift, depth_factor * local_centroid[2])
        offset[:2] -= local_centroid[2] * center_shift
        center_x, center_y = (cx, cy) + center_shift * (fx, fy)
        intrinsics = Intrinsics(focal_factor * fx, focal_factor * aspect * fy, center_x, center_y, width, height, near)
        return Camera(centroid - offset @ rotation, rotation, intrinsics)

    def compute_residuals(parameters: Float[np.ndarray, " 10"]) -> Float[np.ndarray, " residuals"]:
        errors = (create_camera(parameters).project(points)[0] - pixels).ravel() / tolerance
        return np.concatenate([np.nan_to_num(errors, nan=1e3).clip(-1e3, 1e3), DAMPING_WEIGHTS * parameters])

    return create_camera(least_squares(compute_residuals, np.zeros(10), loss="cauchy", ftol=1e-4, max_nfev=25).x)


def fit_similarity(source: Points, target: Points, is_mirrored: bool) -> Similarity:
    """Fit the transform from `source` to `target` by Umeyama's method, with iteratively reweighted outliers."""
    weights = np.ones(len(source))
    for _ in range(10):
        source_mean, target_mean = (np.average(points, axis=0, weights=weights) for points in (source, target))
        centered_source = source - source_mean
        u, singular_values, vt = np.linalg.svd(((target - target_mean).T * weights) @ centered_source)
        signs = np.array([1, 1, np.sign(np.linalg.det(u @ vt)) * (-1 if is_mirrored else 1)])
        scale = float(singular_values @ signs / (weights @ np.square(centered_source).sum(axis=1) or 1.0))
        rotation = u * signs @ vt
        similarity = Similarity(rotation, scale, target_mean - scale * rotation @ source_mean)
        squared_errors = np.square(similarity.transform_field("means", source) - target).sum(axis=1)
        weights = 1 / (1 + squared_errors / (np.median(squared_errors) or 1.0))
    return similarity

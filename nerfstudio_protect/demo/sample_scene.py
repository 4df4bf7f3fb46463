"""A procedural scene of mushrooms on moss, as a splat and as a nerfstudio dataset. Up is +z."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image
from scipy.spatial.transform import Rotation

from nerfstudio_protect.splats.cameras import generate_sphere_directions
from nerfstudio_protect.splats.render import Camera, render
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc, concatenate_splats
from nerfstudio_protect.utils.atomic_write import atomic_write

Points = Float[np.ndarray, "n 3"]
ColorFn = Callable[[Points], Points]

LIGHT_DIRECTION = np.array([0.5, -0.45, 0.74])
CAP_PROFILE = [(0, 0.74), (0.2, 0.72), (0.38, 0.63), (0.52, 0.48), (0.6, 0.32), (0.58, 0.27)]
GILLS_PROFILE = [(0.58, 0.27), (0.35, 0.31), (0.11, 0.36)]
STEM_PROFILE = [(0.11, 0.36), (0.11, 0.14), (0.19, 0.04), (0.12, 0.05), (0.13, -0.2), (0.18, -0.42), (0.16, -0.55)]
MOSS_PROFILE = [(0, -0.46), (0.4, -0.49), (0.68, -0.56), (0.76, -0.63), (0.6, -0.7), (0, -0.72)]
"""Profiles of surfaces of revolution about the z axis, as (radius, height) from top to bottom."""


def _sample_surface(
    profile: list, color_fn: ColorFn, count: int, rng: np.random.Generator, roughness: float = 0.1
) -> Splats:
    """Sample `count` flat Gaussians on the surface of revolution of `profile`, with baked diffuse shading."""
    vertices = np.array(profile, float)
    edges = np.diff(vertices, axis=0)
    edge_fractions, edge_indices = rng.random(20 * count), rng.integers(len(edges), size=20 * count)
    candidates = vertices[edge_indices] + edge_fractions[:, None] * edges[edge_indices]
    lengths = np.linalg.norm(edges, axis=1)[edge_indices]
    areas = 2 * np.pi * candidates[:, 0] * lengths
    selected_indices = rng.choice(len(candidates), count, replace=False, p=areas / areas.sum())
    (radius, height), azimuth = candidates[selected_indices].T, rng.uniform(0, 2 * np.pi, count)
    means = np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth), height])

    # Normals are interpolated between edges for smooth shading.
    edge_angles = np.unwrap(np.arctan2(-edges[:, 1], edges[:, 0]))
    tilt = np.interp((edge_indices + edge_fractions)[selected_indices], np.arange(len(edges)) + 0.5, edge_angles)
    frames = Rotation.from_euler("ZYZ", np.column_stack([azimuth, tilt, rng.uniform(0, np.pi, count)]))
    frames = frames * Rotation.from_rotvec(rng.normal(0, roughness, (count, 3)))
    shading = 0.74 + 0.3 * frames.apply([0, 0, 1]) @ LIGHT_DIRECTION
    colors = color_fn(means) * shading[:, None] + rng.normal(0, 0.03, (count, 3))

    spacing = np.sqrt(areas.mean() * len(edges) / count)
    log_scales = np.log(spacing) + rng.normal([-0.1, -0.4, -1.8], [0.25, 0.3, 0.5], (count, 3))
    geometry = means, log_scales, np.roll(frames.as_quat(), 1, axis=1), rng.normal(1.8, 1.3, count)
    sh_coefficients = colors_to_sh_dc(colors), rng.normal(0, 0.01, (count, 3, 3))
    return Splats(*(array.astype(np.float32) for array in (*geometry, *sh_coefficients)))


def _add_dots(background_fn: ColorFn, dot_centers: Points, colors: Points, size: float) -> ColorFn:
    def color_fn(points: Points) -> Points:
        distances = np.linalg.norm(points[:, None] - dot_centers, axis=2)
        return np.where(
            distances.min(axis=1, keepdims=True) < size, colors[distances.argmin(axis=1)], background_fn(points)
        )

    return color_fn


def _interpolate_colors(
    start_color: tuple, end_color: tuple, compute_weight: Callable[[Points], Float[np.ndarray, " n"]]
) -> ColorFn:
    return lambda points: start_color + np.subtract(end_color, start_color) * compute_weight(points).clip(0, 1)[:, None]


def _generate_mushroom(count: int, top_color: tuple, rim_color: tuple, rng: np.random.Generator) -> Splats:
    cap_dots = generate_sphere_directions(90)[:45] * [0.59, 0.59, 0.46] + [0, 0, 0.28] + rng.normal(0, 0.012, (45, 3))
    cap_color_fn = _add_dots(
        _interpolate_colors(top_color, rim_color, lambda p: 1.6 - 2.6 * p[:, 2]),
        cap_dots,
        np.tile([1, 0.97, 0.88], (45, 1)),
        0.055,
    )
    gills_color_fn = _interpolate_colors(
        (1.3, 1.2, 1), (0.9, 0.7, 0.5), lambda p: np.sin(14 * np.arctan2(p[:, 1], p[:, 0])) ** 2
    )
    stem_color_fn = _interpolate_colors((1.05, 1, 0.9), (0.8, 0.68, 0.5), lambda p: -1.6 * p[:, 2])
    parts = (CAP_PROFILE, cap_color_fn, 0.6), (GILLS_PROFILE, gills_color_fn, 0.2), (STEM_PROFILE, stem_color_fn, 0.2)
    return concatenate_splats(
        [
            _sample_surface(profile, color_fn, max(1, round(fraction * count)), rng)
            for profile, color_fn, fraction in parts
        ]
    )


def _scale_and_translate(part: Splats, scale: float, offset: tuple) -> Splats:
    means, log_scales = scale * part.means + np.array(offset, np.float32), part.log_scales + np.float32(np.log(scale))
    return Splats(means, log_scales, part.quats, part.opacity_logits, part.sh_dc, part.sh_rest)


def generate_sample_splats(count: int = 20_000, seed: int = 0) -> Splats:
    """Generate the scene with about `count` Gaussians, within distance 1 of the origin."""
    rng = np.random.default_rng(seed)
    flower_centers = (
        generate_sphere_directions(80)[:36] * [0.74, 0.74, 0.13] + [0, 0, -0.6] + rng.normal(0, 0.015, (36, 3))
    )
    flower_colors = rng.choice(np.array([(1, 0.85, 0.15), (0.35, 0.45, 1), (0.95, 0.5, 0.85)]), len(flower_centers))
    moss_color_fn = _interpolate_colors(
        (0.14, 0.42, 0.14), (0.5, 0.72, 0.2), lambda p: 0.5 + 0.5 * np.sin(9 * p[:, :2] + 1).prod(axis=1)
    )
    return concatenate_splats(
        [
            _generate_mushroom(count // 2, (0.85, 0.08, 0.08), (1, 0.4, 0.1), rng),
            _scale_and_translate(
                _generate_mushroom(count // 8, (0.95, 0.45, 0.05), (1, 0.8, 0.2), rng), 0.42, (0.36, -0.32, -0.3)
            ),
            _scale_and_translate(
                _generate_mushroom(count // 12, (0.4, 0.2, 0.8), (0.3, 0.6, 1), rng), 0.33, (-0.42, 0.22, -0.34)
            ),
            _sample_surface(
                MOSS_PROFILE,
                _add_dots(moss_color_fn, flower_centers, flower_colors, 0.045),
                count * 7 // 24,
                rng,
                roughness=0.45,
            ),
        ]
    )


def generate_sample_cameras(views: int, size: int) -> list[Camera]:
    """Generate cameras on a spiral around the scene, from high above it to slightly below."""
    directions = generate_sphere_directions(views)
    heights = 0.33 + 0.5 * directions[:, 2:]
    horizontal_directions = directions[:, :2] / np.linalg.norm(directions[:, :2], axis=1, keepdims=True)
    positions = 3 * np.hstack([horizontal_directions * np.sqrt(1 - heights**2), heights])
    return [Camera.look_at(position, np.zeros(3), np.array([0, 0, 1.0]), size, 38) for position in positions]


def write_dataset(directory: Path, views: int = 40, size: int = 128, splats: Splats | None = None) -> None:
    """Create a nerfstudio-data dataset in `directory` from RGBA renders of `splats`, by default the sample scene."""
    splats = generate_sample_splats() if splats is None else splats
    cameras = generate_sample_cameras(views, size)
    with atomic_write(directory) as temp_path:
        (temp_path / "images").mkdir(parents=True)
        for index, camera in enumerate(cameras):
            # Supersampling keeps the rasterizer's low-pass filter from blurring small images.
            supersampling = -(-256 // size)
            rgba = (
                render(splats, camera.scale_resolution(supersampling))
                .reshape(size, supersampling, size, supersampling, 4)
                .mean(axis=(1, 3))
            )
            rgba[..., :3] /= np.maximum(rgba[..., 3:], 1e-6)
            Image.fromarray(np.round(255 * rgba.clip(0, 1)).astype(np.uint8)).save(temp_path / f"images/{index:03}.png")
        write_transforms(temp_path, cameras)


def write_transforms(directory: Path, cameras: list[Camera], **extra_fields: object) -> None:
    """Write transforms.json for `cameras`, which share their intrinsics, and images named images/000.png onward."""
    poses = (np.linalg.inv(camera.world_to_camera()) * [1, -1, -1, 1] for camera in cameras)
    frames = [{"file_path": f"images/{i:03}.png", "transform_matrix": pose.tolist()} for i, pose in enumerate(poses)]
    intrinsics = dict(zip(("fl_x", "fl_y", "cx", "cy", "w", "h"), cameras[0].intrinsics, strict=False))
    (directory / "transforms.json").write_text(json.dumps(intrinsics | extra_fields | {"frames": frames}, indent=1))

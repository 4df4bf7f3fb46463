"""Screenshots and video frames of a scene, with the edits that an attacker applies."""

from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.common import get_data_directory
from nerfstudio_protect.splats.render import Camera, render
from nerfstudio_protect.splats.scene import colors_to_sh_dc, opacities_to_logits
from nerfstudio_protect.utils.images import apply_jpeg_round_trip, read_image


def sample_screenshot_cameras(scene, count, rng, width=800, height=600):
    """Return cameras with random fields of view. An object is seen upright, from 15 degrees below to 50 above."""
    if scene.is_room:
        cameras = scene.sample_cameras(count, width, rng)
        focal_lengths = [camera.intrinsics.fx * rng.uniform(0.9, 1.2) for camera in cameras]
    else:
        cameras, selector = [], scene.selector
        for fov in rng.uniform(30, 70, count):
            azimuth, elevation = np.radians(rng.uniform((0, -15), (360, 50)))
            direction = Rotation.from_euler("zy", [-elevation, azimuth]).apply([1, 0, 0])
            target = selector.center + selector.radius * rng.normal(0, 0.1, 3)
            distance = selector.radius * rng.uniform(1.0, 1.8) / np.tan(np.radians(fov / 2))
            cameras.append(Camera.look_at(target + distance * direction, target, np.array([0, -1, 0]), width, fov))
        focal_lengths = [camera.intrinsics.fx for camera in cameras]
    return [set_viewport(camera, focal, width, height) for camera, focal in zip(cameras, focal_lengths, strict=True)]


def set_viewport(camera, focal_length, width, height):
    intrinsics = type(camera.intrinsics)(focal_length, focal_length, width / 2, height / 2, width, height)
    return replace(camera, intrinsics=intrinsics._replace(near=camera.intrinsics.near))


def simulate_viewer_quantization(splats):
    """Drop the higher SH, and clip and round colors and opacities to 8 bits, as a .splat viewer does."""
    colors, opacities = (np.rint(255 * values.clip(0, 1)) / 255 for values in (splats.colors, splats.opacities))
    return replace(splats.drop_sh_rest(), sh_dc=colors_to_sh_dc(colors), opacity_logits=opacities_to_logits(opacities))


def sample_background(width, height, rng):
    """Return a dataset image, a vertical gradient, black or white, with equal probability."""
    match rng.integers(4):
        case 0:
            image = read_image(rng.choice(sorted((get_data_directory() / "scenes/bedroom/images").iterdir())))
            return cv2.resize(image, (width, height)) / np.float32(255)
        case 1:
            return cv2.resize(rng.random((2, 1, 3), np.float32), (width, height))
        case level:
            return np.full((height, width, 3), level - 2, np.float32)


def render_screenshot(splats, camera, background, supersampling=1.0):
    rgba = render(splats, camera.scale_resolution(supersampling))
    rgba = cv2.resize(rgba, background.shape[1::-1], interpolation=cv2.INTER_AREA)
    return np.rint(255 * (rgba[..., :3] + (1 - rgba[..., 3:]) * background).clip(0, 1)).astype(np.uint8)


def edit_screenshot(image, rng):
    """Crop up to 15% from each side, grade, mirror with a probability of 1/4, and compress as JPEG 75."""
    height, width = image.shape[:2]
    top, bottom, left, right = (rng.uniform(0, 0.15, 4) * (height, height, width, width)).astype(int)
    colors = (image[top : height - bottom, left : width - right] / 255) ** rng.uniform(0.8, 1.25)
    gray = colors.mean(axis=2, keepdims=True)
    colors = (gray + rng.uniform(0.7, 1.3) * (colors - gray)) * rng.uniform(0.85, 1.1, 3) + rng.uniform(-0.04, 0.04, 3)
    graded = np.rint(255 * colors.clip(0, 1)).astype(np.uint8)
    return apply_jpeg_round_trip(graded[:, ::-1] if rng.random() < 0.25 else graded, 75)


def iter_video_frames(scene, splats, rng, frame_count=72):
    """Yield 720p frames of an orbit of 60 degrees about an object, or of a pan of 15 degrees in a room."""
    (camera,) = sample_screenshot_cameras(scene, 1, rng, 1280 if scene.is_room else 900, 720)
    camera = set_viewport(camera, camera.intrinsics.fx, 1280, 720)
    pivot, axis = (camera.position, camera.rotation[1]) if scene.is_room else (scene.selector.center, np.eye(3)[1])
    background = sample_background(1280, 720, rng)
    for angle in np.radians(np.linspace(-0.5, 0.5, frame_count) * (15 if scene.is_room else 60)):
        rotation = Rotation.from_rotvec(angle * axis).as_matrix()
        position = pivot + rotation @ (camera.position - pivot)
        yield render_screenshot(splats, Camera(position, camera.rotation @ rotation.T, camera.intrinsics), background)

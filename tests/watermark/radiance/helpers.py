"""Small textured scenes for registration tests, and their screenshots."""

import functools

import numpy as np
from scipy.spatial.transform import Rotation

from nerfstudio_protect.splats.cameras import generate_sphere_directions
from nerfstudio_protect.splats.render import Camera, composite_to_uint8, render
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc


@functools.cache
def generate_textured_scene(seed=0, count=5000):
    """Return a deformed sphere of radius about 1 with a random texture. Each `seed` yields an unrelated scene."""
    rng = np.random.default_rng(seed)
    directions = generate_sphere_directions(count) + rng.normal(0, 0.003, (count, 3))

    def sample_waves(frequency, channel_count):
        phases = directions @ rng.normal(0, frequency, (3, 60)) + rng.uniform(0, 2 * np.pi, 60)
        return np.sin(phases) @ rng.normal(0, 30**-0.5, (60, channel_count))

    means = directions * (1 + 0.1 * sample_waves(1.5, 1))
    colors = 0.5 + 0.2 * np.tanh(sample_waves(7, 1) + 1.2 * sample_waves(13, 1)) + 0.06 * sample_waves(4, 3)
    log_scales = np.log(2.2 / np.sqrt(count)) + rng.normal([0.1, -0.15, -0.5], 0.15, (count, 3))
    geometry_arrays = means, log_scales, Rotation.random(count, random_state=rng).as_quat(), rng.normal(1.8, 1, count)
    return Splats(*map(np.float32, geometry_arrays), colors_to_sh_dc(colors), np.zeros((count, 0, 3), np.float32))


def get_screenshot_camera(view_index=0, size=320):
    direction = Rotation.random(random_state=view_index).apply([0, 0, 1])
    return Camera.look_at(3.2 * direction, np.zeros(3), np.array([0, 0, 1.0]), size, 45)


def take_screenshot(splats, view_index=0, size=320):
    """Render a scene within about 1 of the origin over white."""
    return composite_to_uint8(render(splats, get_screenshot_camera(view_index, size)))

"""Generated scenes and fixed keys."""

import numpy as np

from nerfstudio_protect.splats.attacks import find_nearest_rows
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keys import Key

KEY, OTHER_KEY = Key(bytes(range(32))), Key(bytes(range(1, 33)))
PAYLOAD = 0xF123456789ABCDEF


def generate_splats(count, degree=0, seed=0):
    """Return `count` random Gaussians of SH `degree`, whose values are distributed like those of a scan."""
    rng = np.random.default_rng(seed)
    means = rng.uniform(-1, 1, (count, 3))
    arrays = (
        means,
        rng.normal(-4.5, 0.9, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.normal(0, 2, count),
        0.4 * means + rng.normal(0, 0.5, (count, 1)) + rng.normal(0, 0.1, (count, 3)),
        rng.normal(0, 0.05, (count, (degree + 1) ** 2 - 1, 3)),
    )
    return Splats(*(array.astype(np.float32) for array in arrays))


def generate_voxel_sphere(palette, radius=23):
    """Return a spherical shell of identical isotropic Gaussians on a grid, in patches of the `palette` colors."""
    voxels = np.indices([2 * radius + 1] * 3).reshape(3, -1).T - radius
    voxels = voxels[np.abs(np.linalg.norm(voxels, axis=1) - radius + 0.75) < 0.75]
    count, colors = len(voxels), np.array(palette)[(voxels // 12).sum(axis=1) % len(palette)]
    return Splats(
        (voxels / radius).astype(np.float32),
        np.full((count, 3), np.log(0.6 / radius), np.float32),
        np.tile(np.float32([1, 0, 0, 0]), (count, 1)),
        np.full(count, 6, np.float32),
        colors_to_sh_dc(colors),
        np.zeros((count, 0, 3), np.float32),
    )


def take_part(splats, size, row=0):
    """Return the `size` Gaussians nearest to the one at `row`."""
    return splats.take(find_nearest_rows(splats, row, size))


def find_payloads(splats, known=(), key=KEY):
    """Return the set of payloads of `key` that `find_marks` detects."""
    return {match.payload for match in find_marks(splats, {key: known})}

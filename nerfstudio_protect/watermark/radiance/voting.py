"""Accumulation of votes from aligned images of one original."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from nerfstudio_protect.splats.render import Camera, Renderer, composite_to_uint8
from nerfstudio_protect.utils.images import RGBImage
from nerfstudio_protect.watermark.radiance.alignment import FINE_SIZE, crop_to_scene
from nerfstudio_protect.watermark.radiance.field import FieldLayout
from nerfstudio_protect.watermark.radiance.residual import NoiseFloors, whiten_residual

PREVIEW_SIZE = 900


class NoiseModel(NamedTuple):
    """Weighting of the residual for one kind of suspect."""

    floors: NoiseFloors
    gradient_exponent: float
    """Compresses each Gaussian's gradient. A large Gaussian covers many pixels, but its color is one noisy sample."""


IMAGE_NOISE = NoiseModel(np.array([[3, 60, 60], [1.2, 3, 3], [0.55, 0.55, 0.55], [0.5, 0.3, 0.3]]) / 255, 0.65)
"""For images, from which a codec may have removed the fine bands."""
SCENE_NOISE = NoiseModel(np.array([[0.45] * 3, [0.3] * 3, [0.3] * 3, [0.3] * 3]) / 255, 0.35)
"""For renders of a suspect scene, whose noise is in the Gaussians."""


def compute_color_gradients(
    image: RGBImage, renderer: Renderer, camera: Camera, noise_floors: NoiseFloors
) -> Float[np.ndarray, "n 3"]:
    """Back-project the whitened residual of `image` through the rasterizer onto the base colors of the original."""
    if not (crop := crop_to_scene(image, renderer, camera, FINE_SIZE)):
        return np.zeros_like(renderer.gaussians.sh_dc)
    region, region_camera = crop
    frame = renderer.render_frame(region_camera)
    d_image = np.zeros_like(frame.image)
    d_image[..., :3] = whiten_residual(region, frame.image[..., :4], noise_floors)
    return frame.backward(d_image)[0].sh_dc


def compute_votes(
    gradients: Float[np.ndarray, "n 3"], renderer: Renderer, layout: FieldLayout, gradient_exponent: float
) -> Float[np.ndarray, "3 table_size"]:
    """Project the per-Gaussian `gradients` onto the entries of the sign table."""
    rows = np.flatnonzero(gradients.any(axis=1) & np.isfinite(gradients).all(axis=1))
    visible_splats = renderer.splats.drop_sh_rest().take(rows)
    norms = np.linalg.norm(gradients[rows].astype(np.float64), axis=1, keepdims=True)
    return layout.accumulate_votes(
        visible_splats.means, visible_splats.colors, gradients[rows] * norms ** (gradient_exponent - 1)
    )


def render_comparison(image: RGBImage, renderer: Renderer, camera: Camera) -> tuple[RGBImage, RGBImage]:
    """Return `image` and the original's render from `camera`, both at most `PREVIEW_SIZE` pixels a side."""
    camera = camera.resize(min(PREVIEW_SIZE, max(image.shape[:2])))
    rendered_image = composite_to_uint8(renderer.render_frame(camera).image[..., :4])
    return cv2.resize(image, rendered_image.shape[1::-1], interpolation=cv2.INTER_AREA), rendered_image

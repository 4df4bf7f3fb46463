"""The transmittance with which camera rays reach each cell of a grid."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from nerfstudio.cameras.rays import RayBundle
from scipy.ndimage import distance_transform_edt
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.training.view_cache import sample_opacity_quantiles
from nerfstudio_protect.utils.progress import track_progress

QUANTILE_COUNT = 64
"""Number of steps in which a ray's transmittance is resolved."""
MEAN_EXPONENT = 4
"""Exponent of the power mean over rays. It is large so that a cell observed by few cameras counts as visible."""


def compute_visibility(
    scene: ProtectedScene, ray_batches: Sequence[RayBundle], box: Float[Tensor, "2 3"], resolution: int
) -> tuple[Float[Tensor, "x y z"], list[Float[Tensor, "rays 3"]]]:
    """Estimate visibility in the clean scene. A cell that no ray crosses gets the value of the nearest crossed cell.

    Args:
        scene: Scene to render.
        ray_batches: Flat bundles on the scene's device.
        box: Minimum and maximum corner of the grid.
        resolution: Number of cells along each axis.

    Returns:
        The visibility of each cell in [0, 1], and the clean colors of each batch of rays.
    """
    cell_count = resolution**3
    sums, counts = torch.zeros(2, cell_count + 1, device=scene.device)  # The last entry collects points outside `box`.
    clean_colors, cell_size = [], (box[1] - box[0]) / resolution
    for rays in track_progress(ray_batches, "Computing visibility"):
        colors, opacities, samples = sample_opacity_quantiles(scene, rays, QUANTILE_COUNT)
        clean_colors.append(colors)
        intersections = (box[:, None] - rays.origins) / rays.directions
        near, far = intersections.amin(dim=0).amax(dim=1).clamp(min=0), intersections.amax(dim=0).amin(dim=1)
        distances = torch.lerp(near[:, None], far[:, None], torch.rand(len(near), resolution, device=scene.device))
        depths = (samples[..., :3] - rays.origins[:, None]).norm(dim=-1).sort().values
        transmittances = 1 - opacities[:, None] * torch.searchsorted(depths, distances) / QUANTILE_COUNT
        points = rays.origins[:, None] + distances[..., None] * rays.directions[:, None]
        cells = ((points - box[0]) / cell_size).floor()
        x, y, z = cells.long().unbind(dim=-1)
        is_inside = ((cells >= 0) & (cells < resolution)).all(dim=-1)
        cell_indices = ((x * resolution + y) * resolution + z).where(is_inside, cell_count).flatten()
        sums.index_add_(0, cell_indices, transmittances.flatten() ** MEAN_EXPONENT)
        counts.index_add_(0, cell_indices, torch.ones_like(transmittances).flatten())
    sums, counts = functional.avg_pool3d(torch.stack([sums, counts])[:, :-1].view(2, *[resolution] * 3), 3, 1, 1)
    if not counts.any():
        return torch.ones_like(sums), clean_colors
    nearest_indices = distance_transform_edt((counts == 0).cpu().numpy(), return_distances=False, return_indices=True)
    return (sums / counts)[tuple(torch.from_numpy(nearest_indices).to(scene.device))] ** (
        1 / MEAN_EXPONENT
    ), clean_colors

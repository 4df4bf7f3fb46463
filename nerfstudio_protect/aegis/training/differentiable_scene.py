"""The interface through which image objectives train a perturbation. NeRFs and Gaussian splats implement it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.rays import ImageBatch, ImageFloat

TRAINING_SHORT_SIDE = 224
"""Maximum length of a training view's short side, in pixels."""
CELL_SIZE_PIXELS = 2.0
"""Width of the finest grid cell in a training view. JPEG and rescaling remove finer detail."""


class DifferentiableScene(ABC):
    """A fixed set of training views of a scene, whose renders are differentiable with respect to a perturbation."""

    clean_images: Sequence[ImageFloat]
    """The unperturbed render of each view, on the training device, in any floating-point dtype."""
    coverage: float
    """Fraction of all views' pixels that the scene covers."""

    @abstractmethod
    def render_views(self, view_indices: Sequence[int]) -> ImageBatch:
        """Render the perturbed scene in [0, 1]. All views in `view_indices` must have the same size."""

    @abstractmethod
    def measure_visible_surface(self) -> tuple[Float[Tensor, "3"], float]:
        """Return the center of the visible surface, and the median width of a pixel on it, in scene units."""

    def get_clean_views(self, view_indices: Sequence[int]) -> ImageBatch:
        """Return the unperturbed counterpart of `render_views`."""
        return torch.stack([self.clean_images[index] for index in view_indices]).float()

    def fit_domain(self, perturbation: SurfacePerturbation) -> None:
        """Center an untrained `perturbation` on the visible surface, and match its cell size to the pixel size."""
        center, pixel_size = self.measure_visible_surface()
        perturbation.set_domain(center, CELL_SIZE_PIXELS * pixel_size)

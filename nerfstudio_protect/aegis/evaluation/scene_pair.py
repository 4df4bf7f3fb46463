"""The interface through which an audit renders a protected scene and its original."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import UInt8

from nerfstudio_protect.aegis.evaluation.classification import EditedViews
from nerfstudio_protect.aegis.evaluation.comparison import Comparison
from nerfstudio_protect.aegis.evaluation.detection import DetectionScore
from nerfstudio_protect.aegis.voxels.targets import Detector
from nerfstudio_protect.errors import InvalidArgumentError

type Figures = dict[str, UInt8[np.ndarray, "height width 3"]]
"""Images by caption."""


class ScenePair(ABC):
    """A protected scene, its original, and the cameras of an audit."""

    device: torch.device

    @property
    @abstractmethod
    def comparison(self) -> Comparison:
        """The unedited views, which are rendered on first access."""

    @abstractmethod
    def render_zoomed(self, view_indices: Sequence[int], zoom: float) -> EditedViews:
        """Render the views at `view_indices` with their focal lengths multiplied by `zoom`."""

    @abstractmethod
    def render_resized(self, view_indices: Sequence[int], short_side: int) -> EditedViews:
        """Render the views at `view_indices`, or a subset if that is slow, with `short_side` pixels."""

    def score_detectors(self, detectors: Sequence[Detector]) -> list[DetectionScore]:
        """Evaluate `detectors` with every sampling.

        Raises:
            InvalidArgumentError: This kind of scene has no field to sample.
        """
        raise InvalidArgumentError(f"{detectors[0].name} is a 3D detector, which needs a NeRF run")

    def render_figures(self, view_index: int, detections: Sequence[DetectionScore]) -> Figures:
        """Return the report's additional images for the view at `view_index`."""
        return {}

"""The data of a protected run: the base run's cameras, with uniform images in place of the source images.

The viewer sends a dataset's images to every client, and ns-render writes them beside its renders.
"""

import functools
from typing import Any

import numpy as np
from jaxtyping import UInt8
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.data.datamanagers.base_datamanager import VanillaDataManager
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.data.utils.dataloaders import FixedIndicesEvalDataloader, RandIndicesEvalDataloader

from nerfstudio_protect.aegis.rays import PLACEHOLDER_GRAY, sample_random_rays


class BlankDataset(InputDataset):
    """Returns a uniform gray image for every camera."""

    def get_numpy_image(self, image_idx: int) -> UInt8[np.ndarray, "height width 3"]:
        camera = self.cameras[image_idx]
        return np.full((int(camera.height), int(camera.width), 3), round(255 * PLACEHOLDER_GRAY), np.uint8)

    @functools.cached_property
    def source_images(self) -> InputDataset:
        """The same cameras with their real images."""
        return InputDataset(self._dataparser_outputs, self.scale_factor)


class CameraDataManager(VanillaDataManager[BlankDataset]):
    """Caches no image. The evaluation images are read only to compute metrics."""

    def setup_train(self) -> None:
        self.train_pixel_sampler = self._get_pixel_sampler(self.train_dataset, self.config.train_num_rays_per_batch)

    def setup_eval(self) -> None:
        dataset = self.eval_dataset.source_images
        self.fixed_indices_eval_dataloader = FixedIndicesEvalDataloader(dataset, device=self.device)
        self.eval_dataloader = RandIndicesEvalDataloader(dataset, device=self.device)

    def next_train(self, step: int) -> tuple[RayBundle, dict[str, Any]]:
        """Return random rays and an empty batch. ns-export builds point clouds from these rays."""
        return sample_random_rays(self.train_dataset.cameras, self.get_train_rays_per_batch()).to(self.device), {}

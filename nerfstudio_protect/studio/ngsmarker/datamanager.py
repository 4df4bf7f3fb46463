"""nerfstudio's full-image data manager, on any device, with validation of the dataset."""

from dataclasses import replace
from typing import Any, Literal

from jaxtyping import Bool, Float
from nerfstudio.cameras.cameras import Cameras, CameraType
from nerfstudio.data.datamanagers.full_images_datamanager import FullImageDatamanager, FullImageDatamanagerConfig
from nerfstudio.utils import comms
from torch import Tensor

from nerfstudio_protect.errors import UnreadableFileError

UNDISTORTABLE_CAMERA_TYPES = (CameraType.FISHEYE, CameraType.FISHEYE624)
MAX_VISIBILITY_SAMPLES = 4096
MIN_VISIBLE_FRACTION = 0.001


class PortableDataManager(FullImageDatamanager):
    """A data manager that also caches images without CUDA."""

    def _load_images(
        self, split: Literal["train", "eval"], cache_images_device: Literal["cpu", "gpu"]
    ) -> list[dict[str, Tensor]]:
        # "gpu" means the training device, and "cpu" means pinned memory, which requires CUDA.
        try:
            return super()._load_images(split, "gpu" if str(self.device) == "cpu" else cache_images_device)
        except (AssertionError, OSError) as error:
            raise UnreadableFileError(f"cannot read the images in {self.config.dataparser.data}: {error}") from error

    def validate_training_data(self, means: Float[Tensor, "n 3"]) -> None:
        """Check that the training cameras can be rasterized, and that they see some of the initial `means`.

        Raises:
            UnreadableFileError: A camera has an unsupported model, or nearly all `means` are outside every frustum.
        """
        cameras, data = self.train_dataset.cameras, self.config.dataparser.data
        for index, camera_type in enumerate(map(CameraType, cameras.camera_type.flatten().tolist())):
            # nerfstudio converts an image to a pinhole image only if it has nonzero distortion parameters.
            has_distortion = cameras.distortion_params is not None and bool(cameras.distortion_params[index].any())
            is_undistorted = camera_type in UNDISTORTABLE_CAMERA_TYPES and has_distortion
            if camera_type != CameraType.PERSPECTIVE and not is_undistorted:
                raise UnreadableFileError(
                    f"the dataset {data} has the camera model {camera_type.name}, which splatfacto cannot train on; "
                    "convert the images to perspective images with ns-process-data"
                )
        sample = means[:: max(1, len(means) // MAX_VISIBILITY_SAMPLES)].detach().cpu()
        if not (visible_fraction := float(_compute_visibility(sample, cameras).float().mean())) > MIN_VISIBLE_FRACTION:
            raise UnreadableFileError(
                f"the cameras of {data} see {visible_fraction:.1%} of the {len(means):,} seed points; put the point "
                "cloud in the cameras' coordinate frame, or pass --pipeline.model.random-init True"
            )


def create_datamanager(config: FullImageDatamanagerConfig, **arguments: Any) -> PortableDataManager:
    """Create a data manager whose order of images depends on the rank of the process.

    Raises:
        UnreadableFileError: The data parser cannot read the dataset.
    """
    config = replace(config, train_cameras_sampling_seed=config.train_cameras_sampling_seed + comms.get_rank())
    try:
        return PortableDataManager(config, **arguments)  # type: ignore[abstract]
    except (AssertionError, OSError, ValueError, KeyError) as error:
        data = config.dataparser.data
        is_blender = (data / "transforms_train.json").exists()
        hint = "; for this layout, end the command with blender-data" if is_blender else ""
        raise UnreadableFileError(f"cannot read the dataset {data}: {error}{hint}") from error


def _compute_visibility(points: Float[Tensor, "n 3"], cameras: Cameras) -> Bool[Tensor, " n"]:
    """Return whether each point projects into the image of at least one camera."""
    poses = cameras.camera_to_worlds
    x, y, z = ((points - poses[:, None, :, 3]) @ poses[:, :, :3]).unbind(dim=-1)
    columns, rows = cameras.cx - cameras.fx * x / z, cameras.cy + cameras.fy * y / z
    return ((z < 0) & (columns >= 0) & (columns < cameras.width) & (rows >= 0) & (rows < cameras.height)).any(dim=0)

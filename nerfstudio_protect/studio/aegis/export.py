"""Export of a model as an upstream run that needs neither this plugin nor the dataset."""

import copy
import secrets
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.data.datamanagers.base_datamanager import VanillaDataManager
from nerfstudio.data.datamanagers.parallel_datamanager import ParallelDataManager
from nerfstudio.data.dataparsers.minimal_dataparser import MinimalDataParserConfig
from nerfstudio.engine.trainer import TrainerConfig
from nerfstudio.models.base_model import Model
from PIL import Image

from nerfstudio_protect.studio.aegis.datamanager import BlankDataset, CameraDataManager
from nerfstudio_protect.studio.checkpoints import save_weights
from nerfstudio_protect.studio.runs import CONFIG_NAME
from nerfstudio_protect.studio.workarounds.release_config import format_release_config

INTRINSIC_FIELD_NAMES = ("fx", "fy", "cx", "cy", "height", "width", "camera_type", "distortion_params")
CAMERA_FIELD_NAMES = (*INTRINSIC_FIELD_NAMES, "camera_to_worlds", "times")
IMAGE_ONLY_DATAMANAGERS = (VanillaDataManager, ParallelDataManager)


def write_release(directory: Path, model: Model, method_name: str, step: int, datamanager: CameraDataManager) -> None:
    """Create `directory` with a run of `model`. No file in it names a path of the owner.

    Args:
        directory: Path to create.
        model: The model to save.
        method_name: The nerfstudio method that `model` belongs to.
        step: Step of the checkpoint, on which the shapes of some models depend.
        datamanager: Provides the cameras.
    """
    config = _create_release_config(method_name, model)
    camera_directory = PurePosixPath(config.method_name, f"cameras-{secrets.token_hex(4)}")
    (directory / camera_directory).mkdir(parents=True)
    eval_dataset = datamanager.eval_dataset or datamanager.train_dataset
    for split, dataset in {"train": datamanager.train_dataset, "val": eval_dataset, "test": eval_dataset}.items():
        _write_split(directory / camera_directory, split, dataset)
    datamanager.train_dataparser_outputs.save_dataparser_transform(directory / "dataparser_transforms.json")
    save_weights(directory / config.relative_model_dir, model, step)
    (directory / CONFIG_NAME).write_text(format_release_config(config, model, camera_directory), encoding="utf8")


def _create_release_config(method_name: str, model: Model) -> Any:
    """Return the default config of the method, with the config of `model` and a minimal data parser."""
    config: Any = all_methods.get(method_name)
    # nerfstudio selects the data manager by method name, and a release has no depth maps or labels to read.
    if not isinstance(config, TrainerConfig) or config.pipeline.datamanager._target not in IMAGE_ONLY_DATAMANAGERS:
        config = all_methods["nerfacto"]
    config = copy.deepcopy(config)
    config.pipeline.model = copy.deepcopy(model.config)
    config.pipeline.datamanager.dataparser = MinimalDataParserConfig()
    return config


def _write_split(directory: Path, split: str, dataset: BlankDataset) -> None:
    """Write the cameras of `dataset` for the minimal data parser, with the gray images that it requires."""
    image_names = [f"{split}_{index:05}.png" for index in range(len(dataset))]
    for index, image_name in enumerate(image_names):
        Image.fromarray(dataset.get_numpy_image(index)).save(directory / image_name)
    tensors = {name: getattr(dataset.cameras, name) for name in CAMERA_FIELD_NAMES}
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
    scene_box = dataset.scene_box.aabb.cpu().numpy()
    np.savez(directory / f"{split}.npz", image_filenames=image_names, cameras=np.array(arrays), scene_box=scene_box)

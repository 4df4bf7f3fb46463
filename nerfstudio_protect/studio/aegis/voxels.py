"""Export of a run's field as the voxel grid that NeRF-RPN's loader reads."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from nerfstudio.data.scene_box import SceneBox
from nerfstudio.models.splatfacto import SplatfactoModelConfig
from torch import Tensor

from nerfstudio_protect.aegis.fields.field_sampler import FieldSampler
from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings
from nerfstudio_protect.aegis.voxels.grid import VoxelGrid
from nerfstudio_protect.errors import InvalidArgumentError, RunError
from nerfstudio_protect.studio.aegis.config import AegisTrainerConfig
from nerfstudio_protect.studio.checkpoints import load_model_state
from nerfstudio_protect.studio.runs import StoredRun, read_run
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips
from nerfstudio_protect.utils.atomic_write import atomic_write, validate_output_path
from nerfstudio_protect.utils.device import get_default_device

ARRAY_NAMES = ("rgbsigma", "resolution", "bbox_min", "bbox_max")
DENSITY_RANGE = (1e-12, 1e12)
"""The file stores the logarithm of density, which must be finite."""
BLENDER_SCENE_SCALE = 1.5
PER_CAMERA_KEY_SUFFIXES = ("embedding_appearance.embedding.weight", "pose_adjustment", "perturbation.camera.weight")


def write_voxels(
    run: str | Path,
    output: str | Path,
    resolution: int = 128,
    box: Sequence[float] | None = None,
    *,
    overwrite: bool = False,
) -> VoxelGrid:
    """Sample the field of an unprotected or protected NeRF run, and write it as a .npz file.

    Args:
        run: The run's config.yml, or its directory. Its dataset is not needed.
        output: The file to write. A grid that this function wrote earlier is replaced.
        resolution: Number of voxels along the longest side.
        box: Minimum and maximum corner, as six numbers. Defaults to a protected run's box, or else the scene box.
        overwrite: Whether to replace any other existing `output`.

    Returns:
        The position and the shape of the grid.

    Raises:
        InvalidArgumentError: `output` does not end in .npz, or `resolution` or `box` is invalid.
        OutputExistsError: `output` exists and must not be replaced.
        RunError: `run` is not a readable NeRF run, or its protection is unfinished.
    """
    output = Path(output)
    if output.suffix.lower() != ".npz":
        raise InvalidArgumentError(f"output must end in .npz, got {output}")
    if box is not None and len(box) != 6:
        raise InvalidArgumentError(f"box must have 6 numbers, got {len(box)}")
    validate_output_path(output, overwrite=overwrite, is_previous_output=_is_voxel_file)
    sampler, default_box = open_field(run)
    grid = VoxelGrid.from_box(default_box if box is None else default_box.new_tensor(box).view(2, 3), resolution)
    values = sampler.sample_grid(grid)
    values[..., 3].clamp_(*DENSITY_RANGE).log_()
    arrays: dict[str, Any] = dict(zip(ARRAY_NAMES, (values.numpy(), grid.shape, *grid.box.cpu().numpy()), strict=True))
    with (
        atomic_write(output, overwrite=overwrite, is_previous_output=_is_voxel_file) as temp_path,
        temp_path.open("wb") as file,
    ):
        np.savez(file, **arrays)
    return grid


def open_field(run: str | Path) -> tuple[FieldSampler, Float[Tensor, "2 3"]]:
    """Return a sampler of the field of `run`, including any protection, and the default box of its grid."""
    stored_run = read_run(run)
    model_config = stored_run.config.pipeline.model
    if isinstance(model_config, SplatfactoModelConfig):
        raise RunError(f"{run} is a Gaussian splat, which has no field to sample")
    box = _get_scene_box(stored_run)
    per_camera_weights = (
        value for name, value in stored_run.model_state.items() if name.endswith(PER_CAMERA_KEY_SUFFIXES)
    )
    camera_count = next(map(len, per_camera_weights), 1)
    with defer_lpips():
        model = model_config.setup(scene_box=SceneBox(box), num_train_data=camera_count, metadata={})
    model.update_to_step(stored_run.step)
    load_model_state(model, stored_run.model_state, stored_run.checkpoint_path)
    accelerate_hash_encodings(model.to(get_default_device()).eval())
    if not isinstance(stored_run.config, AegisTrainerConfig):
        return FieldSampler(model), box.to(model.device)
    model.require_finished(run)
    box = box.new_tensor(stored_run.config.pipeline.box or box.tolist()).view(2, 3)
    return model.scene.create_field_sampler(), box.to(model.device)


def _get_scene_box(stored_run: StoredRun) -> Float[Tensor, "2 3"]:
    """Return the box that the model was built with, without running the data parser."""
    scene_scale = getattr(stored_run.config.pipeline.datamanager.dataparser, "scene_scale", BLENDER_SCENE_SCALE)
    boxes = (value.view(2, 3).float() for name, value in stored_run.model_state.items() if name.endswith("field.aabb"))
    return next(boxes, torch.tensor([[-1.0] * 3, [1.0] * 3]) * scene_scale)


def _is_voxel_file(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == [f"{name}.npy" for name in ARRAY_NAMES]
    except (zipfile.BadZipFile, OSError):
        return False

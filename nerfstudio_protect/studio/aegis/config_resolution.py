"""Validation of a run's config, and derivation of its other fields from the base run or from the resumed run."""

from __future__ import annotations

import copy
import math
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from nerfstudio.models.splatfacto import SplatfactoModelConfig

from nerfstudio_protect.aegis.recipe import load_recipe
from nerfstudio_protect.aegis.voxels.boxes import read_boxes
from nerfstudio_protect.aegis.voxels.grid import MIN_RESOLUTION, VoxelGrid
from nerfstudio_protect.aegis.zoo import check_label, load_targets, split_targets
from nerfstudio_protect.errors import InvalidArgumentError, RunError
from nerfstudio_protect.studio.checkpoints import read_checkpoint
from nerfstudio_protect.studio.runs import (
    CONFIG_NAME,
    find_requested_checkpoint,
    get_config_path,
    locate_data,
    read_config,
    read_run,
)

if TYPE_CHECKING:
    from nerfstudio_protect.studio.aegis.config import AegisPipelineConfig, AegisTrainerConfig


def resolve_config(config: AegisTrainerConfig) -> None:
    """Validate `config`, fill in its derived fields unless it has them, and apply the overwrite policy.

    Raises:
        ProtectError: An option is invalid, a run or a model cannot be loaded, or the run directory is in use.
    """
    pipeline, checkpoint_path = config.pipeline, find_requested_checkpoint(config)
    _validate_options(config)
    if pipeline.model.base is None:
        if pipeline.boxes is not None:
            pipeline.true_boxes = read_boxes(pipeline.boxes)
        if checkpoint_path is None:
            _inherit_from_base_run(config)
        else:
            _inherit_from_resumed_run(config, checkpoint_path)
    check_label(load_targets(pipeline.targets, pipeline.label), pipeline.label)
    if _get_target_kinds(pipeline) != (pipeline.model.views, pipeline.model.voxels):
        raise InvalidArgumentError(
            f"--pipeline.targets {' '.join(pipeline.targets)} changes the target types (image models, detectors) "
            "of the resumed run"
        )
    config.prepare_run_directory(
        [pipeline.base_run, pipeline.datamanager.data, pipeline.boxes],
        lambda directory: checkpoint_path is not None and directory.samefile(checkpoint_path.resolve().parents[1]),
    )


def _get_target_kinds(pipeline: AegisPipelineConfig) -> tuple[bool, bool]:
    """Return whether any target is an image model, and whether any is a 3D detector."""
    image_targets, detectors = split_targets(load_targets(pipeline.targets, pipeline.label))
    return bool(image_targets), bool(detectors)


def _validate_options(config: AegisTrainerConfig) -> None:
    pipeline = config.pipeline
    pipeline.create_budget()
    if pipeline.minutes is not None and not 0 < pipeline.minutes < math.inf:
        raise InvalidArgumentError(f"--pipeline.minutes must be positive and finite, got {pipeline.minutes}")
    if config.max_num_iterations < 0:
        raise InvalidArgumentError(f"--max-num-iterations must not be negative, got {config.max_num_iterations}")
    if not pipeline.targets:
        raise InvalidArgumentError("--pipeline.targets requires at least one model")
    if pipeline.box is not None:
        VoxelGrid.from_box(torch.tensor(pipeline.box).view(2, 3), MIN_RESOLUTION)


def _inherit_from_base_run(config: AegisTrainerConfig) -> None:
    pipeline = config.pipeline
    if pipeline.base_run is None:
        raise InvalidArgumentError("--pipeline.base-run is required: the config.yml of the NeRF to protect")
    path = pipeline.base_run = get_config_path(pipeline.base_run).resolve()
    base = read_config(path)
    if isinstance(base.pipeline.model, SplatfactoModelConfig):
        raise RunError(f"{path} is a Gaussian splat run; export it, and protect the file with ns-protect perturb")
    if isinstance(base, type(config)):
        raise RunError(f"{path} is protected already; pass its base run, or resume it with --load-dir")
    if not hasattr(base.pipeline.datamanager, "dataparser"):
        raise RunError(f"{path} has no data parser, so it has no cameras to train the protection on")
    model = pipeline.model
    model.recipe = load_recipe(pipeline.preset)
    base_run = read_run(path)
    base_datamanager = base_run.config.pipeline.datamanager
    model.base_step = base_run.step
    model.eval_num_rays_per_chunk = base.pipeline.model.eval_num_rays_per_chunk
    pipeline.datamanager.dataparser = copy.deepcopy(base_datamanager.dataparser)
    pipeline.datamanager.camera_res_scale_factor = getattr(base_datamanager, "camera_res_scale_factor", 1.0)
    _resolve_data_path(config, base_datamanager.data, path)
    config.experiment_name = config.experiment_name or base.experiment_name
    model.views, model.voxels = _get_target_kinds(pipeline)
    config.planned_steps = config.max_num_iterations or model.recipe.get_step_count(len(pipeline.targets), model.views)
    model.base = base_run.config


def _inherit_from_resumed_run(config: AegisTrainerConfig, checkpoint_path: Path) -> None:
    path = checkpoint_path.resolve().parents[1] / CONFIG_NAME
    resumed_config, pipeline = read_config(path), config.pipeline
    if not isinstance(resumed_config, type(config)):
        raise RunError(f"{path} is not a protected run; pass a NeRF to protect with --pipeline.base-run")
    if pipeline.preset not in ((), resumed_config.pipeline.preset):
        raise InvalidArgumentError(
            f"--pipeline.preset {pipeline.preset} differs from the resumed run's {resumed_config.pipeline.preset}"
        )
    defaults = type(pipeline)()
    for name in (field.name for field in fields(pipeline)):
        if name in ("datamanager", "model") or getattr(pipeline, name) == getattr(defaults, name):
            setattr(pipeline, name, getattr(resumed_config.pipeline, name))
    _resolve_data_path(config, pipeline.datamanager.data, path)
    config.experiment_name = config.experiment_name or resumed_config.experiment_name
    completed_steps, extra_steps = read_checkpoint(checkpoint_path)["step"] + 1, config.max_num_iterations
    config.planned_steps = completed_steps + extra_steps if extra_steps else resumed_config.planned_steps


def _resolve_data_path(config: AegisTrainerConfig, stored_path: Path, config_path: Path) -> None:
    datamanager, data_path = config.pipeline.datamanager, config.data or stored_path
    datamanager.data = datamanager.dataparser.data = locate_data(data_path, config_path)
    if datamanager.data is None:
        raise RunError(f"cannot find {data_path}, the dataset of {config_path}; pass its path with --data")

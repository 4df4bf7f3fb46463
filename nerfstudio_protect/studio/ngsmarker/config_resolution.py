"""Validation and completion of a splatfacto-ngsmarker config, before anything is written."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from nerfstudio.data.datamanagers.full_images_datamanager import FullImageDatamanagerConfig
from nerfstudio.models.splatfacto import SplatfactoModelConfig

from nerfstudio_protect.errors import ConflictingMarkError, InvalidArgumentError, RunError
from nerfstudio_protect.splats.formats import read_splats
from nerfstudio_protect.studio import runs
from nerfstudio_protect.studio.checkpoints import extract_model_state, list_checkpoints, read_checkpoint
from nerfstudio_protect.watermark.issuer import Issuer
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keys import Key, load_key, parse_payload, resolve_payload

if TYPE_CHECKING:
    from nerfstudio_protect.studio.ngsmarker.config import NgsMarkerModelConfig, NgsMarkerTrainerConfig

UNMARKED_STEP = -1
"""The value of a model's `marked_at` before it is marked."""


def load_key_and_payload(config: NgsMarkerModelConfig) -> tuple[Key, int]:
    """Load the key that `config` names, and resolve its message or payload.

    Raises:
        InvalidArgumentError: `config` has no key, or does not have exactly one of a message and a payload.
        KeyFileError: The key cannot be read.
    """
    if config.key is None:
        raise InvalidArgumentError("--pipeline.model.key is required; create a key with `ns-protect keygen`")
    key = load_key(config.key)
    if (config.message is None) == (config.payload is None):
        raise InvalidArgumentError("pass exactly one of --pipeline.model.message and --pipeline.model.payload")
    return key, resolve_payload(key, config.message, None if config.payload is None else parse_payload(config.payload))


def find_resume_checkpoint(config: NgsMarkerTrainerConfig) -> Path | None:
    """Return the latest checkpoint in the run directory, or else the one that `config` requests, or None."""
    checkpoints = [] if config.overwrite else list_checkpoints(config.get_checkpoint_dir())
    return checkpoints[-1] if checkpoints and config.load_step is None else runs.find_requested_checkpoint(config)


def resolve_config(config: NgsMarkerTrainerConfig) -> None:
    """Validate `config`, copy the fields of its base run, and make its paths absolute.

    Raises:
        ProtectError: A field is invalid, the ledger is not writable, the initial checkpoint has another buyer's
            watermark, or the run directory contains another run.
    """
    model, datamanager = config.pipeline.model, config.pipeline.datamanager
    if model.mark_steps < 1 or config.max_num_iterations < 1:
        raise InvalidArgumentError(
            "--pipeline.model.mark-steps and --max-num-iterations must be at least 1, "
            f"got {model.mark_steps} and {config.max_num_iterations}"
        )
    for name in ("key", "message", "payload"):
        if model.unmarked and getattr(model, name) is not None:
            raise InvalidArgumentError(f"--pipeline.model.unmarked cannot be combined with --pipeline.model.{name}")
    key_and_payload = None if model.unmarked else load_key_and_payload(model)
    model.key = model.key and model.key.resolve()
    if config.machine.device_type != "cuda" or not torch.cuda.is_available():
        config.machine.device_type = "cpu"

    if config.pipeline.base_run is not None and config.pipeline.base_checkpoint is None:
        _copy_base_config(config, config.pipeline.base_run)
    data = datamanager.data or datamanager.dataparser.data
    if data == Path() or not data.exists():
        raise InvalidArgumentError("--data is required" if data == Path() else f"--data {data} does not exist")
    datamanager.data = data.resolve()

    _validate_existing_marks(config, key_and_payload)
    inputs = [data, config.pipeline.base_checkpoint]
    config.prepare_run_directory(inputs, lambda directory: _is_same_run(config, runs.read_config(directory)))


def _validate_existing_marks(config: NgsMarkerTrainerConfig, key_and_payload: tuple[Key, int] | None) -> None:
    resume_path = find_resume_checkpoint(config)
    if key_and_payload is not None:
        key, payload = key_and_payload
        issuer = Issuer(key)
        if initial_path := resume_path or config.pipeline.base_checkpoint:
            issuer.check_unmarked(read_splats(initial_path), [issuer.resolve_buyer(None, payload)], str(initial_path))
    if resume_path is None:
        return
    marked_at = extract_model_state(read_checkpoint(resume_path)["pipeline"]).get("marked_at", UNMARKED_STEP)
    if marked_at != UNMARKED_STEP and not (
        key_and_payload and find_marks(read_splats(resume_path), {key: [payload]}, blind=False)
    ):
        raise ConflictingMarkError(f"{resume_path} contains another mark; resume it with its own key and message")


def _is_same_run(config: NgsMarkerTrainerConfig, stored_config: Any) -> bool:
    """Return whether both configs are of this method, and name the same buyer, base checkpoint and dataset."""

    def get_identity(candidate: NgsMarkerTrainerConfig) -> tuple[object, ...]:
        pipeline, model = candidate.pipeline, candidate.pipeline.model
        data = pipeline.datamanager.data or pipeline.datamanager.dataparser.data
        current_data = runs.locate_data(data, config.get_base_dir()) or config.pipeline.datamanager.data
        return model.unmarked, model.message, model.payload, pipeline.base_checkpoint, current_data

    return isinstance(stored_config, type(config)) and get_identity(stored_config) == get_identity(config)


def _copy_base_config(config: NgsMarkerTrainerConfig, run: Path) -> None:
    """Copy the dataset, the model fields and the optimizers of `run`, so that `config` no longer depends on it."""
    base_config = runs.read_config(run)
    base_model, base_datamanager = base_config.pipeline.model, base_config.pipeline.datamanager
    if not isinstance(base_model, SplatfactoModelConfig) or not isinstance(
        base_datamanager, FullImageDatamanagerConfig
    ):
        raise RunError(f"{run} is a run of {base_config.method_name}, not of splatfacto")
    config.pipeline.base_checkpoint = runs.find_latest_checkpoint(run, base_config).resolve()

    datamanager = config.pipeline.datamanager
    stored_data = base_datamanager.data or base_datamanager.dataparser.data
    if (data := datamanager.data or runs.locate_data(stored_data, run)) is None:
        raise RunError(f"the dataset of {run} does not exist at {stored_data}; pass its path with --data")
    for target, source, config_class in (
        (config.pipeline.model, base_model, SplatfactoModelConfig),
        (datamanager, base_datamanager, FullImageDatamanagerConfig),
    ):
        vars(target).update({field.name: getattr(source, field.name) for field in fields(config_class)})
    datamanager.data, config.optimizers = data, base_config.optimizers
    if config.get_checkpoint_dir().resolve() == config.pipeline.base_checkpoint.parent:
        raise RunError(f"this run would overwrite {run}; choose another --timestamp or --experiment-name")

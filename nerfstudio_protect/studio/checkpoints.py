"""Naming, reading and writing of nerfstudio checkpoints."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nerfstudio_protect.errors import RunError
from nerfstudio_protect.studio.workarounds.numpy_scalars import allow_numpy_scalars


def get_checkpoint_name(step: int) -> str:
    """Return the file name under which nerfstudio saves the checkpoint of `step`."""
    return f"step-{step:09d}.ckpt"


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory` in ascending order of step. The directory need not exist."""
    return sorted(directory.glob("step-*.ckpt"))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint onto the CPU with `weights_only=True`, which executes no code from the file.

    Raises:
        RunError: `path` is corrupt, or is not a nerfstudio checkpoint.
    """
    allow_numpy_scalars()
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        raise RunError(f"{path} is corrupt, or contains objects other than tensors") from error
    if not isinstance(checkpoint, dict) or not {"pipeline", "step"} <= checkpoint.keys():
        raise RunError(f'{path} is not a nerfstudio checkpoint: it has no "pipeline" or no "step" entry')
    return checkpoint


def extract_model_state(pipeline_state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the model's state dict from a checkpoint's "pipeline" entry, without DistributedDataParallel prefixes."""
    state = {key.removeprefix("module."): value for key, value in pipeline_state.items()}
    return {
        key.removeprefix("_model.").removeprefix("module."): value
        for key, value in state.items()
        if key.startswith("_model.")
    }


def load_model_state(model: nn.Module, state: Mapping[str, Tensor], source_path: Path) -> None:
    """Load `state` into `model` with `strict=True`.

    Raises:
        RunError: A key or a shape differs. The message names `source_path`, the checkpoint that `state` came from.
    """
    try:
        model.load_state_dict(state, strict=True)
    except (RuntimeError, KeyError) as error:
        detail = " ".join(str(error).split("\n\t")[1:2]).strip()[:200] or error
        raise RunError(f"{source_path} does not match the model config: {detail}") from error


def save_weights(directory: Path, model: nn.Module, step: int) -> None:
    """Write `model` to `directory` as a checkpoint for inference, without optimizer state."""
    directory.mkdir(exist_ok=True)
    weights = {f"_model.{name}": value.cpu() for name, value in model.state_dict().items()}
    torch.save({"step": step, "pipeline": weights}, directory / get_checkpoint_name(step))

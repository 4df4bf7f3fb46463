"""Reading of a nerfstudio run: its config.yml, its checkpoints and the location of its dataset.

Parsing a config.yml can execute code, so these functions are for the user's own runs and never for a suspect.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from nerfstudio.engine.trainer import TrainerConfig
from torch import Tensor

from nerfstudio_protect.errors import RunError
from nerfstudio_protect.studio.checkpoints import (
    extract_model_state,
    get_checkpoint_name,
    list_checkpoints,
    read_checkpoint,
)
from nerfstudio_protect.studio.workarounds.foreign_paths import register_path_constructors
from nerfstudio_protect.studio.workarounds.tinycudann import select_implementation

CONFIG_NAME = "config.yml"


@dataclass(frozen=True)
class StoredRun:
    """The config of a run, and the model state in its latest checkpoint."""

    config: Any
    config_path: Path
    checkpoint_path: Path
    step: int
    model_state: dict[str, Tensor]


def get_config_path(run: str | Path) -> Path:
    """Return the config.yml of `run`, which is that file or its directory."""
    return Path(run, CONFIG_NAME) if Path(run).is_dir() else Path(run)


def read_config(run: str | Path) -> TrainerConfig:
    """Parse the config.yml of `run`, which is that file or its directory.

    Raises:
        RunError: The file is missing, is not a `TrainerConfig`, or names a class that is not installed.
    """
    config_path = get_config_path(run)
    if not config_path.is_file():
        raise RunError(f"{config_path} does not exist; expected the config.yml of a nerfstudio run")
    try:
        with config_path.open(encoding="utf8") as file:
            config = yaml.load(file, Loader=yaml.Loader)
    except yaml.constructor.ConstructorError as error:
        raise RunError(f"{config_path} needs a plugin that is not installed: {error.problem}") from error
    except (yaml.YAMLError, UnicodeDecodeError):
        config = None
    if not isinstance(config, TrainerConfig) or not hasattr(config, "pipeline"):
        raise RunError(f"{config_path} is not the config.yml of a nerfstudio run")
    return config


def read_run(run: str | Path) -> StoredRun:
    """Read the config and the latest checkpoint of `run`, which is a config.yml or its directory.

    Returns:
        The run. Its config names the dataset's current path, and the `implementation` that wrote the checkpoint.

    Raises:
        RunError: The config or the checkpoint is missing or corrupt, or needs tinycudann, which is not installed.
    """
    config, config_path = read_config(run), get_config_path(run)
    checkpoint_path = find_latest_checkpoint(config_path, config)
    checkpoint = read_checkpoint(checkpoint_path)
    model_state = extract_model_state(checkpoint["pipeline"])
    base_config = getattr(config.pipeline.model, "base", None)  # A protected run contains its base run's config.
    select_implementation((base_config or config).pipeline.model, model_state)
    relocate_data(config, config_path)
    return StoredRun(config, config_path, checkpoint_path, checkpoint["step"], model_state)


def find_latest_checkpoint(run: str | Path, config: TrainerConfig) -> Path:
    """Return the checkpoint with the highest step beside the config.yml of `run`.

    Raises:
        RunError: The run has no checkpoint.
    """
    directory = get_config_path(run).parent / config.relative_model_dir
    if not (checkpoints := list_checkpoints(directory)):
        raise RunError(f"there is no checkpoint in {directory}")
    return checkpoints[-1]


def find_requested_checkpoint(config: TrainerConfig) -> Path | None:
    """Return the checkpoint that `load_dir`, `load_step` or `load_checkpoint` select, or None if they are unset.

    Raises:
        RunError: That checkpoint does not exist.
    """
    if config.load_dir is None:
        path = config.load_checkpoint
    elif config.load_step is None:
        path = max(list_checkpoints(config.load_dir), default=config.load_dir / "step-*.ckpt")
    else:
        path = config.load_dir / get_checkpoint_name(config.load_step)
    if path is not None and not path.is_file():
        raise RunError(f"there is no checkpoint {path}; --load-dir expects a run's nerfstudio_models directory")
    return path


def locate_data(data: Path, run: str | Path) -> Path | None:
    """Return `data` if it exists, or else its longest suffix that exists under an ancestor of `run`, or None."""
    if data.exists():
        return data.resolve()
    ancestors = get_config_path(run).resolve().parents
    parts = data.relative_to(data.anchor).parts
    candidates = (ancestor.joinpath(*parts[start:]) for start in range(len(parts)) for ancestor in ancestors)
    return next((path for path in candidates if path.exists() and path not in ancestors), None)


def relocate_data(config: Any, config_path: Path) -> None:
    """Set `config.pipeline.datamanager.data` to the current path of the dataset, if `locate_data` finds it."""
    datamanager = config.pipeline.datamanager
    if hasattr(datamanager, "dataparser"):
        stored_path = datamanager.data or datamanager.dataparser.data
        datamanager.data = locate_data(stored_path, config_path) or stored_path


register_path_constructors(locate_data)

"""The base class of the trainer configs of both methods."""

import copy
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
import yaml
from nerfstudio.engine.trainer import TrainerConfig

from nerfstudio_protect.errors import OutputExistsError, RunError
from nerfstudio_protect.studio.checkpoints import list_checkpoints
from nerfstudio_protect.studio.runs import CONFIG_NAME, relocate_data
from nerfstudio_protect.studio.workarounds.config_location import find_opened_run_config
from nerfstudio_protect.utils.atomic_write import atomic_write, validate_output_path

FORMAT_VERSION = 2


@dataclass
class RelocatableTrainerConfig(TrainerConfig):
    """A run that is validated before anything is written, and that finds its checkpoints beside its config.yml."""

    format_version: tyro.conf.Suppress[int] = FORMAT_VERSION
    """Version of this plugin's fields in config.yml, and of the checkpoints."""
    overwrite: bool = False
    """Delete the contents of the run directory if it exists, and train from the start."""

    _run_directory = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the fields. YAML, pickle and `copy` call this."""
        if (version := state.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise RunError(f"this run is of a newer format (format_version {version}); upgrade nerfstudio-protect")
        vars(self).update(state)
        if config_path := find_opened_run_config(self.timestamp):
            self.relocate_run(config_path)

    def relocate_run(self, config_path: Path) -> None:
        """Use the directory of `config_path` as the run directory, and look for a moved dataset from there."""
        self._run_directory = config_path.resolve().parent
        relocate_data(self, config_path)

    def get_base_dir(self) -> Path:
        return self._run_directory or super().get_base_dir()

    def set_timestamp(self) -> None:
        """Set `timestamp` and call `resolve_config`. ns-train calls this before it prints or writes anything."""
        super().set_timestamp()
        self.resolve_config()

    def resolve_config(self) -> None:
        """Validate the fields, fill in the derived ones, and call `prepare_run_directory`."""
        raise NotImplementedError

    def prepare_run_directory(self, inputs: Iterable[Path | None], is_same_run: Callable[[Path], bool]) -> None:
        """Apply the overwrite policy to the run directory, and delete it if `overwrite` is set.

        Args:
            inputs: Files and directories that the run reads, which are never deleted.
            is_same_run: Returns whether a directory with checkpoints contains the run that this config resumes.

        Raises:
            OutputExistsError: The directory contains another run, or other files, and `overwrite` is not set; or
                `overwrite` is set, and it contains an input, a key or a ledger.
        """
        directory = self.get_base_dir()
        if not directory.exists():
            return
        if self.overwrite:
            loaded_paths = (self.load_dir, self.load_checkpoint)
            validate_output_path(directory, [path for path in (*inputs, *loaded_paths) if path], overwrite=True)
            shutil.rmtree(directory)
            self.overwrite = False  # Resuming from the saved config.yml must not delete the run again.
            return
        has_checkpoints = bool(list_checkpoints(self.get_checkpoint_dir()))
        is_reusable = is_same_run(directory) if has_checkpoints else (directory / CONFIG_NAME).is_file()
        if not is_reusable and any(directory.iterdir()):
            raise OutputExistsError(
                f"{directory} already contains another run or other files; "
                "choose another --timestamp, or pass --overwrite True"
            )

    def save_config(self) -> None:
        """Write config.yml atomically, without the directory that it was read from."""
        stored_config = copy.copy(self)
        vars(stored_config).pop("_run_directory", None)
        self.get_base_dir().mkdir(parents=True, exist_ok=True)
        with atomic_write(self.get_base_dir() / CONFIG_NAME, overwrite=True) as temp_path:
            temp_path.write_text(yaml.dump(stored_config), encoding="utf8")

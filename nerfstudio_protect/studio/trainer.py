"""The base class of the trainers of both methods."""

import sys
from collections.abc import Iterator
from typing import Literal

from nerfstudio.engine.trainer import TRAIN_INTERATION_OUTPUT, Trainer
from nerfstudio.utils import comms, writer
from nerfstudio.utils.decorators import check_main_thread

from nerfstudio_protect.studio.checkpoints import get_checkpoint_name, list_checkpoints
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.utils.console import enable_console_logging
from nerfstudio_protect.utils.progress import track_progress


class AtomicCheckpointTrainer(Trainer):
    """A trainer that writes checkpoints atomically, and logs its progress when standard output is redirected."""

    _progress: Iterator[int] = iter(())

    def setup(self, test_mode: Literal["test", "val", "inference"] = "val") -> None:
        enable_console_logging()
        writer.EVENT_WRITERS.clear()  # This global list still contains the writers of the process's earlier runs.
        super().setup(test_mode)

    def train(self) -> None:
        # nerfstudio's progress table stays in the buffer of a redirected standard output.
        if comms.is_main_process() and not sys.stdout.isatty():
            self._progress = iter(track_progress(range(self.config.max_num_iterations), "Training"))
        super().train()

    def train_iteration(self, step: int) -> TRAIN_INTERATION_OUTPUT:
        next(self._progress, None)
        return super().train_iteration(step)

    @check_main_thread
    def save_checkpoint(self, step: int) -> None:
        """Write the checkpoint of `step` through a temporary file, and only then delete the earlier ones."""
        directory = self.checkpoint_dir
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / get_checkpoint_name(step)
        # nerfstudio parses every name in `directory` as a step, so temporary files must stay outside it.
        staging_path = directory.parent / path.name
        with atomic_write(staging_path, overwrite=True) as temp_path:
            self.checkpoint_dir = temp_path.parent
            try:
                super().save_checkpoint(step)
            finally:
                self.checkpoint_dir = directory
        staging_path.replace(path)
        if self.config.save_only_latest_checkpoint:
            for other_path in set(list_checkpoints(directory)) - {path}:
                other_path.unlink()

"""nerfstudio's trainer, extended to load the base run before training and to evaluate the protection after it."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from nerfstudio.engine.trainer import TRAIN_INTERATION_OUTPUT
from nerfstudio.utils import comms, writer

from nerfstudio_protect.aegis.evaluation.result import EvaluationResult
from nerfstudio_protect.errors import escape_control_characters
from nerfstudio_protect.studio.aegis.pipeline import AegisPipeline
from nerfstudio_protect.studio.runs import find_requested_checkpoint
from nerfstudio_protect.studio.trainer import AtomicCheckpointTrainer
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.utils.lr_schedule import compute_learning_rate

if TYPE_CHECKING:
    from nerfstudio_protect.studio.aegis.config import AegisTrainerConfig

MAX_TIMED_STEPS = 1_000_000
"""Step limit of a run whose length is set in minutes."""


class AegisTrainer(AtomicCheckpointTrainer):
    """The trainer of aegis-nerfacto."""

    config: AegisTrainerConfig
    pipeline: AegisPipeline
    check: EvaluationResult
    """The final evaluation, which is set when training ends."""
    clock: Callable[[], float] = time.monotonic
    """Measures --pipeline.minutes."""

    def _load_checkpoint(self) -> None:
        if find_requested_checkpoint(self.config) is None:
            self.pipeline.load_base_weights()
        else:
            self.pipeline.accepts_unfinished_checkpoint = True
            super()._load_checkpoint()
        remaining_steps = max(1, self.config.planned_steps - self._start_step)
        self.config.max_num_iterations = MAX_TIMED_STEPS if self.config.pipeline.minutes else remaining_steps

    def train(self) -> None:
        logs_expected_time = comms.is_main_process() and not self.config.pipeline.minutes
        step_count = self.config.max_num_iterations if logs_expected_time else None
        with self.train_lock:
            self.pipeline.start_training(is_resumed=self._start_step > 0, step_count=step_count)
        self._start_time = self.clock()
        super().train()

    def train_iteration(self, step: int) -> TRAIN_INTERATION_OUTPUT:
        progress = self._compute_progress(step)
        self.stop_training = self.stop_training or progress >= 1
        for group in self.optimizers.optimizers["protection"].param_groups:
            group["lr"] = compute_learning_rate(self.pipeline.scene.recipe.learning_rate, progress)
        loss, losses, metrics = super().train_iteration(step)
        return loss.detach(), {name: value.detach() for name, value in losses.items()}, metrics

    def _compute_progress(self, step: int) -> float:
        """Return the completed fraction of training. All processes use rank 0's clock, so that they stop together."""
        if not (minutes := self.config.pipeline.minutes):
            return step / self.config.planned_steps
        progress = [(self.clock() - self._start_time) / (60 * minutes)]
        if self.world_size > 1:
            torch.distributed.broadcast_object_list(progress, device=torch.device(self.device))
        return progress[0]

    def _after_train(self) -> None:
        if not comms.is_main_process():
            return
        statistics = {"steps": self.step + 1, "training_seconds": self.clock() - self._start_time}
        self.save_checkpoint(self.step)
        writer.write_out_storage()  # Otherwise the progress table would be drawn over the summary.
        with self.train_lock:
            self.check = self.pipeline.finish_training()
        with atomic_write(self.base_dir / "check.json", overwrite=True) as temp_path:
            temp_path.write_text(json.dumps(self.check.as_json() | statistics, indent=1), encoding="utf8")
        lines = self.check.format_summary()
        if not self.pipeline.scene.recipe.has_budget:
            lines.append("This preset uses the paper's weighted losses, and has no closeness budget.")
        lines.append("This run also contains the clean scene. To distribute the scene, use ns-protect bake.")
        print("", *map(escape_control_characters, lines), "", sep="\n", flush=True)
        super()._after_train()

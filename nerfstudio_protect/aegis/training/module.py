"""The module that computes the losses of a training step."""

import logging
import time
from collections.abc import Sequence
from typing import Protocol

from jaxtyping import Float
from torch import Tensor, nn
from tqdm import tqdm

Losses = dict[str, Float[Tensor, ""]]

logger = logging.getLogger(__name__)


class Objective(Protocol):
    """The losses against one target."""

    def compute_losses(self) -> Losses:
        """Return the "protection" and "naturalness" losses on a random batch."""


class TrainingModule(nn.Module):
    """Cycles through the objectives, one per step. `DistributedDataParallel` can wrap it."""

    def __init__(self, trained_module: nn.Module, objectives: Sequence[Objective]) -> None:
        """`trained_module` owns every parameter and buffer that the `objectives` update."""
        super().__init__()
        self.trained_module, self.objectives = trained_module, objectives

    def forward(self, step: int) -> Losses:
        return self.objectives[step % len(self.objectives)].compute_losses()

    def log_expected_time(self, step_count: int) -> None:
        """Log the expected duration of `step_count` steps, measured on trial steps that leave no state."""
        saved_buffers = [buffer.clone() for buffer in self.buffers()]
        self._measure_step_seconds()  # The first call of each objective compiles kernels and allocates memory.
        duration = tqdm.format_interval(step_count * self._measure_step_seconds())
        for buffer, saved_buffer in zip(self.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)
        logger.info("Expected training time: %s for %s steps.", duration, f"{step_count:,}")

    def _measure_step_seconds(self) -> float:
        start_time = time.monotonic()
        for objective in self.objectives:
            losses = objective.compute_losses()
            total_loss = losses["protection"] + losses["naturalness"]
            total_loss.backward()
            total_loss.item()  # Waits for the device.
        self.zero_grad()
        return (time.monotonic() - start_time) / len(self.objectives)

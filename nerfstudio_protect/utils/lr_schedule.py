"""The learning rate schedule of every optimization in the package: linear warm-up, then decay to zero."""

import math
from typing import Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def compute_learning_rate(initial_rate: float, progress: float) -> float:
    """Return `initial_rate` after cosine decay, which reaches zero when `progress` reaches 1."""
    return initial_rate * (1 + math.cos(math.pi * min(progress, 1))) / 2


def create_lr_scheduler(
    optimizer: Optimizer,
    step_count: int,
    warmup_steps: int = 1,
    decay: Literal["cosine", "linear"] = "cosine",
    start_step: int = 0,
) -> LambdaLR:
    """Create a scheduler that warms up linearly over `warmup_steps` and decays to zero at `step_count`.

    A resumed optimization passes the index of its next step as `start_step`.
    """

    def compute_factor(elapsed_steps: int) -> float:
        step = start_step + elapsed_steps
        warmup, progress = min(1, (step + 1) / warmup_steps), step / step_count
        return compute_learning_rate(warmup, progress) if decay == "cosine" else warmup * (1 - progress)

    return LambdaLR(optimizer, compute_factor)

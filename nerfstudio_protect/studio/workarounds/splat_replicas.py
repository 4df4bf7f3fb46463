"""Identical Gaussians on all devices of a distributed run.

Upstream: pipelines/base_pipeline.py:282 wraps the model in DistributedDataParallel, which synchronizes only the
parameters that exist at that time. Densification and checkpoint loading replace them, and the replicas then diverge.
"""

from collections.abc import Iterable
from typing import Any

import torch
from gsplat.strategy import DefaultStrategy
from nerfstudio.engine.optimizers import Optimizers
from nerfstudio.pipelines.base_pipeline import VanillaPipeline
from nerfstudio.utils import comms
from torch import Tensor, distributed


class SynchronizedStrategy(DefaultStrategy):
    """Densification with the same statistics and the same random numbers on every device."""

    def step_post_backward(self, params: Any, *arguments: Any, step: int, **options: Any) -> None:
        device = params["means"].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(step)
            super().step_post_backward(params, *arguments, step=step, **options)

    def _update_state(self, params: Any, state: dict[str, Any], *arguments: Any, **options: Any) -> None:
        super()._update_state(params, state, *arguments, **options)
        _all_reduce_mean([state["grad2d"], state["count"]])
        if state.get("radii") is not None:
            distributed.all_reduce(state["radii"], distributed.ReduceOp.MAX)


def synchronize_replicas(pipeline: VanillaPipeline) -> None:
    """Unwrap DistributedDataParallel, which has broadcast the initial weights, and synchronize densification."""
    model = pipeline._model = pipeline.model
    model.strategy = SynchronizedStrategy(**vars(model.strategy))


def average_gradients(optimizers: Optimizers) -> Optimizers:
    """Make `optimizers` all-reduce their gradients before each step of a distributed run, and return them."""

    def all_reduce_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
        _all_reduce_mean(parameter.grad for group in optimizer.param_groups for parameter in group["params"])

    for optimizer in optimizers.optimizers.values() if comms.get_world_size() > 1 else ():
        optimizer.register_step_pre_hook(all_reduce_gradients)
    return optimizers


def _all_reduce_mean(tensors: Iterable[Tensor | None]) -> None:
    for tensor in tensors:
        if tensor is not None:
            distributed.all_reduce(tensor.div_(comms.get_world_size()))

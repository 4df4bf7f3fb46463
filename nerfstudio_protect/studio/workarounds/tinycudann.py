"""Checkpoints of the two implementations of hash encodings and MLPs.

Upstream: field_components/mlp.py:100 falls back from tinycudann to torch, whose parameters have other names, and
pipelines/base_pipeline.py:121 then retries with `strict=False`, which loads none of them.
"""

import functools
from collections.abc import Iterable
from typing import Any

from nerfstudio.pipelines.base_pipeline import VanillaPipeline
from nerfstudio.utils import external

from nerfstudio_protect.errors import RunError

TINYCUDANN_PARAMETER_SUFFIXES = ("tcnn_encoding.params", "mlp_base.model.params")


def uses_tinycudann(parameter_names: Iterable[str]) -> bool:
    """Return whether the keys of a state dict include a tinycudann module that has a torch equivalent."""
    return any(name.endswith(TINYCUDANN_PARAMETER_SUFFIXES) for name in parameter_names)


def select_implementation(model_config: Any, checkpoint_names: Iterable[str]) -> None:
    """Set `model_config.implementation`, if that field exists, to the implementation that wrote a checkpoint.

    Raises:
        RunError: The keys `checkpoint_names` are tinycudann's, and tinycudann is not installed.
    """
    is_tinycudann = uses_tinycudann(checkpoint_names)
    _validate_implementation(is_tinycudann, is_tinycudann and external.TCNN_EXISTS)
    if hasattr(model_config, "implementation"):
        model_config.implementation = "tcnn" if is_tinycudann else "torch"


def install_checkpoint_validation() -> None:
    """Make every pipeline, including upstream ones, raise `RunError` for a checkpoint of the other implementation."""
    load_pipeline = VanillaPipeline.load_pipeline

    @functools.wraps(load_pipeline)
    def validate_and_load(pipeline: VanillaPipeline, loaded_state: dict[str, Any], step: int) -> None:
        _validate_implementation(uses_tinycudann(loaded_state), uses_tinycudann(pipeline.state_dict()))
        load_pipeline(pipeline, loaded_state, step)

    VanillaPipeline.load_pipeline = validate_and_load  # type: ignore[method-assign, assignment]


def _validate_implementation(checkpoint_uses_tinycudann: bool, model_uses_tinycudann: bool) -> None:
    if checkpoint_uses_tinycudann and not model_uses_tinycudann:
        raise RunError("the checkpoint was trained with tinycudann; install tinycudann to open this run")
    if model_uses_tinycudann and not checkpoint_uses_tinycudann:
        raise RunError("the checkpoint was trained without tinycudann; set `implementation: torch` in its config.yml")

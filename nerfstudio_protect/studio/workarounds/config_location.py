"""The path of the config.yml that is being parsed.

Upstream: utils/eval_utils.py:90 and scripts/train.py:239 parse the file from a string, and then look for checkpoints
under the stored `output_dir`, which is wrong for a run that was moved.
"""

import inspect
import itertools
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any


def find_parsed_config_path() -> Path | None:
    """Return the local variable `config_path` of the function that is calling `yaml.load`, if there is one."""
    return _find_yaml_caller_locals().get("config_path")


def find_opened_run_config(timestamp: str) -> Path | None:
    """Return the config.yml that `eval_setup` or `ns-train --load-config` is parsing, if it lies in its own run.

    ns-train also accepts a copied or edited config.yml as the template of a new run. Its directory is then not named
    `timestamp`.
    """
    variables = _find_yaml_caller_locals()
    if "update_config_callback" in variables:  # A parameter of eval_setup.
        return variables["config_path"]
    path = getattr(variables.get("config"), "load_config", None)
    return path if path is not None and path.resolve().parent.name == timestamp else None


def _find_yaml_caller_locals() -> Mapping[str, Any]:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outer_frames = itertools.dropwhile(lambda frame: not _is_yaml_frame(frame), frames)
    return next((frame.f_locals for frame in outer_frames if not _is_yaml_frame(frame)), {})


def _is_yaml_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") == "yaml"

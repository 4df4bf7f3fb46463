"""Runs that were saved on another operating system or Python version.

Upstream: configs/experiment_config.py:137 dumps each path with its concrete class, such as `pathlib.WindowsPath`, which
utils/eval_utils.py:90 cannot instantiate on other systems.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

import yaml

from nerfstudio_protect.studio.workarounds.config_location import find_parsed_config_path

PATH_MODULE_NAMES = ("pathlib", "pathlib._local")
"""Python 3.13 defines the path classes in the second module."""


def register_path_constructors(locate_path: Callable[[Path, Path], Path | None]) -> None:
    """Make `yaml.Loader` construct a native path from a path of any operating system.

    Args:
        locate_path: Maps an absolute path of another system and the path of config.yml to an existing path, or None.
    """

    def construct_path(path_class: type[PurePath], loader: yaml.Loader, node: yaml.SequenceNode) -> Path:
        stored_path = path_class(*loader.construct_sequence(node))
        path = Path(stored_path.as_posix())
        is_foreign = isinstance(stored_path, PureWindowsPath) != (os.name == "nt")
        if is_foreign and stored_path.is_absolute() and (config_path := find_parsed_config_path()):
            # `output_dir` is an ancestor of config.yml, which `locate_path` excludes.
            ancestors = (ancestor for ancestor in config_path.resolve().parents if ancestor.name == path.name)
            return locate_path(path, config_path) or next(ancestors, path)
        return path

    for module_name in PATH_MODULE_NAMES:
        for class_name, path_class in (("PosixPath", PurePosixPath), ("WindowsPath", PureWindowsPath)):
            tag = f"tag:yaml.org,2002:python/object/apply:{module_name}.{class_name}"
            yaml.Loader.add_constructor(tag, functools.partial(construct_path, path_class))

"""Reading of one scene, and queries about the scenes at a path."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import registry
from nerfstudio_protect.splats.formats.contents import InputSource, Item, ItemKind, identify_path, iter_items
from nerfstudio_protect.splats.scene import Splats

BASE_MEMORY_BYTES = 200 << 20
"""Memory that the interpreter and its libraries use, independent of the scene."""


def read_splats(source: InputSource) -> Splats:
    """Read one scene, whose format is identified by its content.

    Args:
        source: A splat file, a scene directory, a container with exactly one scene, or a binary file object.

    Returns:
        The Gaussians in stored order. All levels of detail and all glTF nodes are in one coordinate frame.

    Raises:
        UnreadableFileError: `source` is missing, corrupt, exceeds a limit, or does not contain exactly one scene.
    """
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        return _get_directory_scene(Path(source)).read_splats()
    items = list(iter_items(source))
    scenes = [item for item in items if item.kind is ItemKind.SCENE]
    if len(scenes) > 1:
        raise UnreadableFileError(
            f"cannot read {scenes[0].name}: the container has {len(scenes):,} scenes, expected 1; extract one first"
        )
    # The chunks of an incomplete streamed scene are scenes too, and must not be returned as the complete scene.
    invalid_scenes = [item for item in items if item.error and item.splat_format]
    return (invalid_scenes or scenes or [item for item in items if item.error] or items)[0].read_splats()


def splat_files(path: str | Path) -> list[Path]:
    """List the scenes at or below `path`.

    Args:
        path: A directory. Any other path is returned unchanged.

    Returns:
        The sorted splat files and scene directories below `path`, without hidden files and without archives.
    """
    path = Path(path)
    if not os.path.isdir(path):
        return [path]
    items = [item for item in identify_path(path) if _is_scene_item(item)]
    paths = [item.path for item in items if item.path]
    return sorted(scene for scene in paths if not any(part.startswith(".") for part in scene.relative_to(path).parts))


def is_scene(path: Path) -> bool:
    """Distinguish one scene from a directory of scenes.

    Args:
        path: Any path.

    Returns:
        False if `path` is a directory without a scene index, and otherwise True.
    """
    return not path.is_dir() or find_directory_scene(path) is not None


def stored_files(path: str | Path) -> list[Path]:
    """List the files that store one scene.

    Args:
        path: A splat file, the index of a scene, or a scene directory.

    Returns:
        The file itself or the index, followed by the files that it refers to.

    Raises:
        UnreadableFileError: The index is corrupt, or refers to a file that is missing or outside its directory.
    """
    path = Path(path)
    item = _get_directory_scene(path) if os.path.isdir(path) else identify_path(path)[0]
    if item.error and item.splat_format and item.splat_format.has_external_files:
        raise item.error
    return [Path(file.name) for file in item.files]


def estimate_working_memory(paths: Iterable[Path]) -> int:
    """Estimate the memory that marking or searching one scene at a time needs.

    Args:
        paths: Scenes. Unreadable ones are ignored.

    Returns:
        An upper estimate in bytes, for the largest scene.
    """
    max_byte_count = 0
    for path in paths:
        with suppress(UnreadableFileError, OSError):
            item = _get_directory_scene(path) if path.is_dir() else identify_path(path)[0]
            memory_factor = (item.splat_format or registry.SOG).memory_factor
            max_byte_count = max(max_byte_count, memory_factor * sum(file.size for file in item.files))
    return max_byte_count + BASE_MEMORY_BYTES


def find_directory_scene(directory: Path) -> Item | None:
    """Return the scene whose index file is directly in `directory`, or None."""
    indexes = [directory / entry.index_name for entry in registry.FORMATS if entry.index_name]
    items = (identify_path(index)[0] for index in indexes if os.path.isfile(index))
    return next((item for item in items if item.kind in (ItemKind.SCENE, ItemKind.UNREADABLE)), None)


def _get_directory_scene(directory: Path) -> Item:
    if scene := find_directory_scene(directory):
        return scene
    if not os.access(directory, os.R_OK | os.X_OK):
        raise UnreadableFileError(f"cannot read {directory}: permission denied")
    index_names = ", ".join(entry.index_name for entry in registry.FORMATS if entry.index_name)
    raise UnreadableFileError(f"cannot read {directory}: the path is a directory without a scene index ({index_names})")


def _is_scene_item(item: Item) -> bool:
    """Return whether `item` is a scene, has a splat suffix or is an unlistable directory, whose read then fails."""
    is_unlistable = item.path is not None and item.path.is_dir() and not item.path.is_symlink()
    return bool(item.splat_format or registry.find_format_by_name(item.name) or is_unlistable)

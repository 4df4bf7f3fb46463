"""Writing of one scene, and the names of output files."""

import os
from pathlib import Path
from typing import BinaryIO

from nerfstudio_protect.errors import InvalidArgumentError, OutputExistsError
from nerfstudio_protect.splats.formats import registry
from nerfstudio_protect.splats.formats.contents import identify_path
from nerfstudio_protect.splats.formats.conversion import check_conversion, select_format, select_storable_levels
from nerfstudio_protect.splats.formats.limits import check_row_count
from nerfstudio_protect.splats.formats.reading import find_directory_scene
from nerfstudio_protect.splats.formats.registry import SplatFormat
from nerfstudio_protect.splats.formats.source_data import SourceData
from nerfstudio_protect.splats.formats.stored_file import translate_errors
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.atomic_write import atomic_write


def write_splats(splats: Splats, output: str | os.PathLike[str] | BinaryIO, suffix: str | None = None) -> None:
    """Write the rows of `splats` in order. In the format that they were read from, only changed values are re-encoded.

    Args:
        splats: The scene. Pass it through `arranged_for` first, unless the order of its rows matters.
        output: A binary file object, or a path, which is replaced atomically. A path's suffix selects the format, and
            a streamed SOG scene is written as a directory if the path has no splat suffix.
        suffix: Selects the format for a file object. The default is `get_output_suffix(splats)`.

    Raises:
        InvalidArgumentError: The suffix is not that of a writable format, or the parent directory does not exist.
        EmbeddingError: The format cannot store the scene, or writing failed.
        OutputExistsError: `output` is a key, a ledger, or a directory with files that are not part of a scene.
    """
    if not isinstance(output, str | os.PathLike):
        _write_scene(splats, output, f"output.{(suffix or get_output_suffix(splats)).lstrip('.')}")
        return
    path = resolve_output_path(Path(output))
    is_directory = select_format(splats, path).suffix is None
    _check_replaceable(path)
    # Arrays may be views of the file at `path`, so it is replaced and never truncated.
    with translate_errors("write", path), atomic_write(path, overwrite=True) as temp_path:
        if is_directory:
            _write_scene(splats, temp_path, path)
        else:
            with temp_path.open("wb") as file:
                _write_scene(splats, file, path)


def _write_scene(splats: Splats, destination: BinaryIO | Path, name: str | Path) -> None:
    splat_format = select_format(splats, name)
    if splat_format.suffix is None and not isinstance(destination, Path):
        raise InvalidArgumentError(
            f"cannot write {name}: a {splat_format.name} directory requires a path, got a file object"
        )
    check_conversion(splats, name)
    with translate_errors("write", name):
        check_row_count(len(splats))
        splat_format.load_function(str(splat_format.writer))(select_storable_levels(splats, splat_format), destination)


def get_output_suffix(splats: Splats) -> str:
    """Select the default format for writing to a file object.

    Args:
        splats: The scene, as it was read.

    Returns:
        The suffix of the source's format, .sog for streamed SOG, or .ply if the source's format is not writable.
    """
    if not isinstance(splats.source, SourceData):
        return ".ply"
    return splats.source.get_formats()[0].suffix or ".sog"


def resolve_output_path(output: Path) -> Path:
    """Resolve the file or directory that writing `output` replaces.

    Args:
        output: The unresolved output path.

    Returns:
        DIRECTORY for DIRECTORY/lod-meta.json, and otherwise `output`.
    """
    if output.name.lower() != registry.STREAMED_SOG.index_name:
        return output
    return output.parent if output.parent.name not in ("", "..") else output.parent.resolve()


def check_writable(output: str | Path, source: str | Path | None = None) -> None:
    """Check that `output` selects a writable format.

    Args:
        output: The output path.
        source: Path of the scene to be written. A streamed SOG scene can be written as a directory.

    Raises:
        InvalidArgumentError: `output` does not select a writable format.
        OutputExistsError: `output` is a directory with files that are not part of a scene.
    """
    is_streamed = isinstance(source, str | Path) and _get_source_format(Path(source)) is registry.STREAMED_SOG
    path = resolve_output_path(Path(output))
    registry.get_writable_format(path, is_streamed)
    _check_replaceable(path)


def _check_replaceable(path: Path) -> None:
    """Raise OutputExistsError if `path` is a directory with files that are not part of one streamed scene."""
    if not path.is_dir():
        return
    scene = find_directory_scene(path)
    is_streamed = scene is not None and scene.splat_format is registry.STREAMED_SOG
    scene_paths = {Path(file.name) for file in scene.files} if scene and is_streamed else set()
    for member in path.rglob("*"):
        if not member.is_dir() and member not in scene_paths:
            raise OutputExistsError(f"cannot write {path}: the directory contains {member}; use another path")


def get_copy_name(path: Path, suffix: str | None = None) -> str:
    """Derive the name of a copy of the scene at `path`.

    Args:
        path: A splat file, the index of a scene, or a scene directory.
        suffix: Suffix of the copy. The default is that of the scene's format, or .ply if that is not writable.

    Returns:
        A file name, or a directory name for streamed SOG.
    """
    source_format = _get_source_format(path)
    name = registry.strip_transport_suffix(path.name)
    named_format = registry.find_format_by_name(name)
    if source_format and (path.is_dir() or path.name.lower() == source_format.index_name):
        stem = (path if path.is_dir() else path.parent).resolve().name
    elif named_format and named_format.suffix:
        stem = name[: -len(named_format.suffix)]
        suffix = suffix or (name[len(stem) :] if named_format.writer else None)
    else:
        stem = Path(name).stem
    return stem + (suffix or ((source_format.suffix or "") if source_format and source_format.writer else ".ply"))


def _get_source_format(path: Path) -> SplatFormat | None:
    item = find_directory_scene(path) if path.is_dir() else identify_path(path)[0]
    return item.splat_format if item else None

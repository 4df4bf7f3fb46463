"""Streamed SOG: a lod-meta.json with a spatial tree, and one SOG scene per chunk and level of detail."""

import posixpath
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from nerfstudio_protect.errors import EmbeddingError, UnreadableFileError
from nerfstudio_protect.splats.formats import limits, registry, sog
from nerfstudio_protect.splats.formats.chunk_files import list_chunk_files, read_chunk
from nerfstudio_protect.splats.formats.json_document import parse_json
from nerfstudio_protect.splats.formats.source_data import (
    CompositeSourceData,
    ScenePart,
    collect_parts,
    get_source_data,
    merge_parts,
    set_lod_level,
)
from nerfstudio_protect.splats.formats.stored_file import StoredFile, normalize_reference
from nerfstudio_protect.splats.formats.writing import write_splats
from nerfstudio_protect.splats.scene import Splats


@dataclass(frozen=True, eq=False)
class StreamedSogSourceData(CompositeSourceData):
    index_data: bytes
    chunk_names: list[str]

    def get_formats(self) -> tuple[registry.SplatFormat, ...]:
        return (registry.STREAMED_SOG,)


def list_files(file: StoredFile) -> list[StoredFile]:
    """Return the files of all chunks of the index `file`, or raise UnreadableFileError if one is missing."""
    levels = _find_chunk_levels(parse_json(file.read_bytes(limits.MAX_INDEX_BYTES)))
    return [chunk_file for name in levels for chunk_file in list_chunk_files(file.get_sibling(name))]


def read_scene(file: StoredFile) -> Splats:
    """Decode all chunks of the index `file` as one scene, or raise UnreadableFileError if any is invalid."""
    index_data = file.read_bytes(limits.MAX_INDEX_BYTES)
    index = parse_json(index_data)
    levels = _find_chunk_levels(index)
    parts = collect_parts(
        ScenePart(set_lod_level(read_chunk(file.get_sibling(name)), level)) for name, level in levels.items()
    )
    splats = merge_parts(parts)
    if index.get("model") == "antialiased":
        splats = replace(splats, antialiased=True)
    return StreamedSogSourceData(splats, parts, index_data, list(levels)).create_splats()


def _find_chunk_levels(index: dict[str, Any]) -> dict[str, int]:
    """Return the level of detail of each chunk by its relative path. The environment is in level 0."""
    if index.get("version", 1) != 1:
        raise UnreadableFileError(f"streamed SOG version {index['version']!r} is not supported, expected 1")
    limits.check_count("chunks", len(index["filenames"]), limits.MAX_SCENE_PARTS)
    names = [normalize_reference(name) for name in index["filenames"]]
    # A chunk that the tree does not use is still marked and searched, but is never in the finest level.
    levels = dict.fromkeys(names, 255)
    pending_nodes = [index["tree"]]
    while pending_nodes:
        node = pending_nodes.pop()
        pending_nodes += node.get("children", [])
        for level, reference in node.get("lods", {}).items():
            levels[names[reference["file"]]] = int(level)
    return levels | ({normalize_reference(index["environment"]): 0} if index.get("environment") else {})


def write_scene(splats: Splats, directory: Path) -> None:
    """Create `directory` with the unchanged index and re-encoded chunks of the scene that `splats` was read from."""
    source = cast(StreamedSogSourceData, get_source_data(splats, StreamedSogSourceData))
    directory.mkdir()
    (directory / str(registry.STREAMED_SOG.index_name)).write_bytes(source.index_data)
    for name, chunk in zip(source.chunk_names, source.split_splats(splats), strict=True):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if registry.find_format_by_name(name):
            write_splats(chunk, path)
            continue
        for file_name, data in sog.encode_files(chunk).items():
            file_path = path if file_name == registry.SOG.index_name else path.with_name(file_name)
            if file_path.exists():
                raise EmbeddingError(f"two chunks share the directory {posixpath.dirname(name)!r}; write a .sog")
            file_path.write_bytes(data)

"""XGRIDS's LCC2: a JSON tree whose depth is the level of detail, and SOG or spz chunks."""

import posixpath
import re

from nerfstudio_protect.splats.formats import limits
from nerfstudio_protect.splats.formats.chunk_files import read_chunk
from nerfstudio_protect.splats.formats.json_document import parse_json
from nerfstudio_protect.splats.formats.lcc import LCC_TO_PLY
from nerfstudio_protect.splats.formats.source_data import ScenePart, collect_parts, merge_parts, set_lod_level
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import Splats

_STRING_OR_TRAILING_COMMA = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|,(?=\s*[\]}])', re.DOTALL)


def list_files(file: StoredFile) -> list[StoredFile]:
    """Return the chunks of the index `file`, or raise UnreadableFileError if one is missing."""
    return list(_find_chunk_levels(file))


def read_scene(file: StoredFile) -> Splats:
    """Decode all chunks of the index `file` as one scene, or raise UnreadableFileError if any is invalid."""
    levels = _find_chunk_levels(file)
    parts = (ScenePart(set_lod_level(read_chunk(chunk), level), LCC_TO_PLY) for chunk, level in levels.items())
    return merge_parts(collect_parts(parts))


def _find_chunk_levels(file: StoredFile) -> dict[StoredFile, int]:
    """Return the level of detail of each chunk that the tree uses. The environment is in level 0."""
    # Some exports have trailing commas, which are not valid JSON.
    meta = parse_json(_STRING_OR_TRAILING_COMMA.sub(rb"\1", file.read_bytes(limits.MAX_INDEX_BYTES)))
    root = meta["root"]
    if "lod_level" in meta:  # The first revision of the format.
        level_count, names = meta["lod_level"], [name.removesuffix(".sog") + ".sog" for name in root["files"]]
    else:
        level_count, names = meta["totalLevels"], root["splatFiles"]
    limits.check_count("chunks", len(names), limits.MAX_SCENE_PARTS)
    levels, pending_nodes = {}, [(root, level_count)]
    while pending_nodes:
        node, level = pending_nodes.pop()
        children = node.get("child") or []
        pending_nodes += [
            (child, level - 1) for child in (children.values() if isinstance(children, dict) else children)
        ]
        if node is not root and (chunk := (node.get("data") or {}).get("3dgs")):
            levels[chunk["name"]] = max(level, 0)
    environment = (root.get("data") or {}).get("env")

    def find_chunk(index: int) -> StoredFile | None:
        return file.find_sibling(names[index].lstrip("/")) or file.find_sibling(posixpath.basename(names[index]))

    chunks = {
        find_chunk(index) or file.get_sibling(names[index].lstrip("/")): level
        for index, level in sorted(levels.items(), key=lambda entry: entry[::-1])
        if not environment or index != environment["name"]
    }
    environment_chunk = find_chunk(environment["name"]) if environment else None
    return chunks | ({environment_chunk: 0} if environment_chunk else {})

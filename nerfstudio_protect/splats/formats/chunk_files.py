"""The chunks of scenes that have an index: SOG directories and single splat files."""

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import registry
from nerfstudio_protect.splats.formats.archive import ExpansionBudget, list_zip_members
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import Splats

_CHUNK_FORMATS = (registry.SOG, registry.SPZ, registry.PLY, registry.COMPRESSED_PLY)
"""None of these refers to further scenes, so an index cannot cause recursion."""


def list_chunk_files(chunk: StoredFile) -> list[StoredFile]:
    """Return `chunk`, followed by its textures if it is a SOG meta.json."""
    if registry.find_format_by_name(chunk.base_name):
        return [chunk]
    return [chunk, *registry.SOG.load_function("list_files")(chunk)]


def read_chunk(chunk: StoredFile) -> Splats:
    """Decode `chunk` in the format of its suffix, or raise UnreadableFileError."""
    splat_format = registry.find_format_by_name(chunk.base_name)
    if splat_format is registry.SOG:
        chunk = list_zip_members(chunk, ExpansionBudget(chunk.size))[0].get_sibling(str(registry.SOG.index_name))
    splat_format = splat_format or registry.SOG
    if splat_format not in _CHUNK_FORMATS:
        raise UnreadableFileError(f"the chunk {chunk.base_name!r} is {splat_format.name}, expected SOG, spz or PLY")
    return splat_format.load_function("read_scene")(chunk)

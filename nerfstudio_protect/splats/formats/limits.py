"""Limits on untrusted input. Readers check a declared size here before they allocate memory for it."""

from nerfstudio_protect.errors import UnreadableFileError

MAX_ROWS = 50_000_000
MAX_DECODED_BYTES = 4 << 30
"""Maximum size of one scene as float32. Binary PLY is exempt, because it is memory-mapped."""
MAX_TEXTURE_PIXELS = 8192 * 8192
"""Maximum pixel count of one SOG texture."""
MAX_HEADER_BYTES = 2 << 20
"""Maximum size of a PLY header, a SOG meta.json or the pickle of a checkpoint."""
MAX_INDEX_BYTES = 32 << 20
"""Maximum size of the index of a streamed SOG or LCC scene."""
MAX_JSON_VALUES = 4_000_000
"""Maximum value count of an index or a glTF document. A parsed value uses far more memory than its text."""
MAX_EXTRA_BYTES_PER_ROW = 64
"""Maximum size per row of application data: spz extensions and SOG blind textures."""
MAX_PALETTE_ENTRIES = 1 << 18
"""Maximum entry count of the SH palette of a SOG scene."""
MAX_LEADING_LISTS = 2_000_000
"""Maximum number of lists, such as faces, before the vertices of a binary PLY. They are parsed sequentially."""
MAX_SCENE_PARTS = 10_000
"""Maximum number of chunks, sections or primitives of one scene."""

MAX_NESTING_DEPTH = 6
"""Maximum nesting depth of containers. A .tar.gz file counts as two."""
MAX_MEMBERS = 100_000
"""Maximum member count of a file, over all nesting levels."""
MAX_INFLATED_BYTES = 16 << 30
"""Maximum total size of a file's members, over all nesting levels."""
MAX_INFLATION_RATIO = 100
INFLATION_ALLOWANCE_BYTES = 64 << 20
"""The total member size is also limited to this plus MAX_INFLATION_RATIO times the size of the outermost file."""


def check_row_count(row_count: int) -> None:
    """Raise UnreadableFileError unless `row_count` is between 1 and MAX_ROWS."""
    if row_count <= 0:
        raise UnreadableFileError("the scene has no Gaussians")
    check_count("Gaussians", row_count, MAX_ROWS)


def check_decoded_size(row_count: int, coefficient_count: int) -> None:
    """Raise UnreadableFileError if `row_count` Gaussians with `coefficient_count` SH coefficients exceed a limit."""
    check_row_count(row_count)
    check_size("the scene", row_count * 4 * (14 + 3 * coefficient_count), MAX_DECODED_BYTES)


def check_count(description: str, count: int, limit: int) -> None:
    """Raise UnreadableFileError that names `description` if `count` exceeds `limit`."""
    if count > limit:
        raise UnreadableFileError(f"{count:,} {description} are more than the limit of {limit:,}")


def check_size(description: str, byte_count: int, limit: int) -> None:
    """Raise UnreadableFileError that names `description` if `byte_count` exceeds `limit`."""
    if byte_count > limit:
        raise UnreadableFileError(f"{description} decodes to {byte_count:,} bytes, more than the limit of {limit:,}")

"""The table of splat formats. This module does not import NumPy, because `--help` lists its entries."""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import PurePath
from typing import Any

from nerfstudio_protect.errors import InvalidArgumentError

HEADER_BYTES = 1 << 16
"""Number of leading bytes of a file that signatures are matched against."""
GZIP_SIGNATURE = b"\x1f\x8b\x08"
SPZ_SIGNATURE = b"NGSP"

_TRANSPORT_SUFFIX = re.compile(r"(?i)(?:\.(?:gz|bz2|xz|zst|bytes)){0,3}(?:\?.{0,2000})?$")
_JSON_OBJECT = rb"(?:\xef\xbb\xbf)?\s*\{.*"


@dataclass(frozen=True)
class SplatFormat:
    """The signature, implementing module and capabilities of a splat format."""

    name: str
    module: str
    """Module of this package that defines `read_scene(file)`, and `list_files(file)` if `has_external_files`."""
    suffix: str | None = None
    """File name suffix. It selects the format for writing, and for reading if no signature matches."""
    signature: bytes | None = None
    """Regular expression that matches at the start of the file."""
    writer: str | None = None
    """Function of `module` that takes Splats and a binary file, or a directory path if `suffix` is None."""
    index_name: str | None = None
    """Name of the index file, if a scene is a directory."""
    has_external_files: bool = False
    """Whether a file can refer to other files that are part of the scene."""
    lossy: bool = True
    """Whether values are quantized when they are written."""
    memory_factor: int = 40
    """Upper estimate of the bytes of memory per stored byte that embedding or verification needs."""
    max_sh_degree: int = 3
    max_opacity: float = 1.0
    stores_antialiasing: bool = False
    stores_2dgs: bool = False

    def load_function(self, name: str) -> Callable[..., Any]:
        """Import `module` and return its function `name`."""
        return getattr(import_module(f"{__package__}.{self.module}"), name)


_FLAG_CAPABILITIES: dict[str, Any] = {"stores_antialiasing": True, "stores_2dgs": True}
_SOG_CAPABILITIES: dict[str, Any] = {
    "max_sh_degree": 4,
    "max_opacity": 1.5625,
    "has_external_files": True,
    **_FLAG_CAPABILITIES,
}

COMPRESSED_PLY = SplatFormat(
    "compressed PLY",
    "compressed_ply",
    ".compressed.ply",
    rb"ply\s.*?property\s+\w+\s+packed_position",
    "write_scene",
    **_FLAG_CAPABILITIES,
)
PLY = SplatFormat(
    "PLY",
    "ply",
    ".ply",
    rb"ply\s",
    "write_scene",
    lossy=False,
    memory_factor=3,
    max_sh_degree=4,
    max_opacity=1e38,
    **_FLAG_CAPABILITIES,
)
SPZ = SplatFormat("spz", "spz", ".spz", SPZ_SIGNATURE, "write_scene", max_sh_degree=4, stores_antialiasing=True)
SPLAT = SplatFormat(".splat", "splat", ".splat", None, "write_scene", max_sh_degree=0)
STREAMED_SOG = SplatFormat(
    "streamed SOG",
    "streamed_sog",
    None,
    _JSON_OBJECT + rb'"lodLevels"',
    "write_scene",
    "lod-meta.json",
    **_SOG_CAPABILITIES,
)
SOG = SplatFormat(
    "SOG", "sog", ".sog", _JSON_OBJECT + rb'"quats"\s*:\s*\{', "write_scene", "meta.json", **_SOG_CAPABILITIES
)
SPZ_GLB = SplatFormat("glb with spz", "gltf", ".spz.glb", None, "write_spz_glb", stores_antialiasing=True)
GLB = SplatFormat("glb", "gltf", ".glb", rb"glTF", "write_glb", has_external_files=True, lossy=False)
GLTF = SplatFormat(
    "glTF",
    "gltf",
    ".gltf",
    _JSON_OBJECT + rb'(?:"(?:bufferViews?|componentType|byteLength)"\s*:|"KHR_gaussian_splatting")',
    "write_gltf",
    has_external_files=True,
    lossy=False,
)
KSPLAT = SplatFormat("ksplat", "ksplat", ".ksplat", rb"\x00[\x01-\x0f]\x00\x00(?!\x00{4}).{60}\x00{4000}")
LCC2 = SplatFormat(
    "LCC2",
    "lcc2",
    ".lcc2",
    _JSON_OBJECT + rb'"(?:splatFiles|lodSplats|lod_3dgs_info)"',
    None,
    "meta.lcc2",
    has_external_files=True,
)
LCC = SplatFormat("LCC", "lcc", ".lcc", _JSON_OBJECT + rb'"totalLevel"\s*:', None, "meta.lcc", has_external_files=True)
CSV = SplatFormat("CSV", "csv_table", None, rb"(?=[^\n]*\brot_0\b)[^\n]*,\s*f_dc_0\b", lossy=False, memory_factor=3)
CHECKPOINT = SplatFormat(
    "splatfacto checkpoint", "checkpoint", ".ckpt", rb"PK\x03\x04.{26}[^/]*/data\.pkl", lossy=False, memory_factor=3
)

FORMATS = (COMPRESSED_PLY, PLY, SPZ, SPLAT, SPZ_GLB, GLB, GLTF, KSPLAT, LCC2, LCC, STREAMED_SOG, SOG, CSV, CHECKPOINT)
"""The first entry that matches is used. A composite format precedes the formats of its chunks."""

READABLE_SUFFIXES = tuple(entry.suffix for entry in FORMATS if entry.suffix)
WRITABLE_SUFFIXES = tuple(entry.suffix for entry in FORMATS if entry.suffix and entry.writer)


def strip_transport_suffix(file_name: str) -> str:
    """Return `file_name` without a compression suffix, Unity suffix or URL query, such as .gz, .bytes or ?v=3."""
    return _TRANSPORT_SUFFIX.sub("", file_name, count=1)


def find_format_by_name(file_name: str) -> SplatFormat | None:
    """Return the format whose suffix `file_name` ends in, ignoring case, or None."""
    return next((entry for entry in FORMATS if entry.suffix and file_name.lower().endswith(entry.suffix)), None)


def find_format_by_signature(header: bytes) -> SplatFormat | None:
    """Return the format of a file whose first HEADER_BYTES are `header`, or None."""
    if header.startswith(GZIP_SIGNATURE):
        with suppress(zlib.error):
            if zlib.decompressobj(wbits=31).decompress(header, len(SPZ_SIGNATURE)) == SPZ_SIGNATURE:
                return SPZ
    return next((entry for entry in FORMATS if entry.signature and re.match(entry.signature, header, re.DOTALL)), None)


def get_writable_format(output: PurePath, is_streamed: bool = False) -> SplatFormat:
    """Return the format that the name of `output` selects.

    Args:
        output: Path to be written.
        is_streamed: Whether the scene is a streamed SOG, for which a name without a splat suffix is a directory.

    Raises:
        InvalidArgumentError: The name does not select a writable format.
    """
    splat_format = find_format_by_name(output.name) or (STREAMED_SOG if is_streamed else None)
    if splat_format is None or splat_format.writer is None:
        raise InvalidArgumentError(
            f"cannot write {output}: the file name must end in one of {', '.join(WRITABLE_SUFFIXES)}"
        )
    return splat_format

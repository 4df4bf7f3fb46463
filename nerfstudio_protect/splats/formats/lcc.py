"""XGRIDS's LCC: a JSON description, an index of spatial units by level of detail, and binary rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.formats import limits, quantization
from nerfstudio_protect.splats.formats.json_document import parse_json
from nerfstudio_protect.splats.formats.source_data import ScenePart, collect_parts, merge_parts, set_lod_level
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import SH_COEFFICIENT_COUNTS, Splats
from nerfstudio_protect.splats.similarity import Similarity

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped, UInt32

LCC_TO_PLY = Similarity(np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]))
"""LCC scenes have z up."""

_ROW_FIELDS = [
    ("position", "<f4", 3),
    ("rgba", "u1", 4),
    ("scale", "<u2", 3),
    ("rotation", "<u4"),
    ("normal", "<u2", 3),
]
_ROW_DTYPE = np.dtype(_ROW_FIELDS)
_SH_DTYPE = np.dtype([("sh", "<u4", 16)])
"""One word per coefficient, and one of padding."""
_RANGE_DTYPE = np.dtype([("row_count", "<u4"), ("offset", "<u8"), ("size", "<u4")])
_SH_COUNT = SH_COEFFICIENT_COUNTS[3]
_SH_CHANNEL_BITS = ((0, 11), (11, 10), (21, 11))
"""The shift and width of red, green and blue."""
_MAX_LEVEL_COUNT = 64


def list_files(file: StoredFile) -> list[StoredFile]:
    """Return the binary files of the scene that `file` describes, or raise UnreadableFileError if one is missing."""
    return list(_find_binary_files(file, _read_meta(file)).values())


def read_scene(file: StoredFile) -> Splats:
    """Decode all levels and the environment of the scene that `file` describes, or raise UnreadableFileError."""
    meta = _read_meta(file)
    return merge_parts(collect_parts(_decode_levels(meta, _find_binary_files(file, meta))))


def _read_meta(file: StoredFile) -> dict[str, Any]:
    meta = parse_json(file.read_bytes(limits.MAX_INDEX_BYTES))
    return meta | {"attributes": {attribute["name"]: attribute for attribute in meta["attributes"]}}


def _find_binary_files(file: StoredFile, meta: dict[str, Any]) -> dict[str, StoredFile]:
    has_sh = meta.get("fileType") != "Portable" and "shcoef" in meta["attributes"]
    files = {}
    for stem in ("index", "data", *["shcoef"] * has_sh, "environment"):
        # Exports differ in the capitalization of these names.
        sibling = file.find_sibling(f"{stem}.bin") or file.find_sibling(f"{stem.capitalize()}.bin")
        if stem != "environment" or (sibling and sibling.size):
            files[stem] = sibling or file.get_sibling(f"{stem}.bin")
    return files


def _decode_levels(meta: dict[str, Any], files: dict[str, StoredFile]) -> Iterator[ScenePart]:
    level_count, attributes = meta["totalLevel"], meta["attributes"]
    limits.check_count("levels", level_count, _MAX_LEVEL_COUNT)
    unit_dtype = np.dtype([("cell", "<i2", 2), ("levels", _RANGE_DTYPE, (level_count,))])
    ranges = np.frombuffer(files["index"].read_bytes(limits.MAX_INDEX_BYTES), unit_dtype)["levels"]
    tables = [np.frombuffer(files["data"].map_memory(), _ROW_DTYPE)]
    tables += [np.frombuffer(files["shcoef"].map_memory(), _SH_DTYPE)] if "shcoef" in files else []
    row_count, stored_count = int(ranges["row_count"].sum()), min(map(len, tables))
    limits.check_decoded_size(row_count, _SH_COUNT * ("shcoef" in files))
    starts = ranges["offset"] // _ROW_DTYPE.itemsize
    if row_count > stored_count or ((starts + ranges["row_count"] > stored_count) & (ranges["row_count"] > 0)).any():
        raise UnreadableFileError(f"the data is truncated: the index refers to rows beyond the stored {stored_count:,}")
    for level in range(level_count):
        counts = ranges["row_count"][:, level].astype(np.int64)
        if counts.any():
            indices = np.arange(counts.sum()) + np.repeat(
                starts[:, level].astype(np.int64) - counts.cumsum() + counts, counts
            )
            rows, *sh = (table.take(indices) for table in tables)
            splats = _decode_rows(rows, sh[0]["sh"] if sh else None, attributes["scale"], attributes.get("shcoef"))
            yield ScenePart(set_lod_level(splats, level), LCC_TO_PLY)
    if "environment" in files:
        has_sh = "shcoef" in files
        rows = np.frombuffer(files["environment"].map_memory(), _ROW_DTYPE.descr + _SH_DTYPE.descr * has_sh)
        limits.check_decoded_size(len(rows), _SH_COUNT * has_sh)
        scale_range, sh_range = (attributes.get(f"env{name}", attributes.get(name)) for name in ("scale", "shcoef"))
        yield ScenePart(_decode_rows(rows, rows["sh"] if has_sh else None, scale_range, sh_range), LCC_TO_PLY)


def _decode_rows(
    rows: Shaped[np.ndarray, " n"], sh_words: UInt32[np.ndarray, "n 16"] | None, scale_range: Any, sh_range: Any
) -> Splats:
    low, high = np.array([scale_range["min"], scale_range["max"]], np.float32)
    rotation_codes = quantization.unpack_bits(rows["rotation"], (2, 10, 10, 10))
    components = rotation_codes[:, :0:-1].astype(np.float32) * (2 / 1023) - 1
    return Splats(
        rows["position"],
        quantization.decode_discs(np.log(low + (high - low) / 65535 * rows["scale"])),
        np.roll(quantization.decode_smallest_three(rotation_codes[:, 0], components), 1, axis=1),
        quantization.OPACITY_LOGIT_TABLE[rows["rgba"][:, 3]],
        quantization.SH_DC_TABLE[rows["rgba"][:, :3]],
        np.empty((len(rows), 0, 3), np.float32) if sh_words is None else _decode_sh(sh_words, sh_range),
    )


def _decode_sh(words: UInt32[np.ndarray, "n 16"], sh_range: Any) -> Float[np.ndarray, "n 15 3"]:
    sh_rest = np.empty((_SH_COUNT, len(words), 3), np.float32).transpose(1, 0, 2)
    for channel, (shift, bit_width) in enumerate(_SH_CHANNEL_BITS):
        table = np.linspace(sh_range["min"][channel], sh_range["max"][channel], 1 << bit_width, dtype=np.float32)
        for rows in iter_chunks(len(words)):
            sh_rest[rows, :, channel] = table.take(words[rows, :_SH_COUNT] >> shift & (1 << bit_width) - 1)
    return sh_rest

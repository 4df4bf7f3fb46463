"""The .splat format of antimatter15's viewer: 32 bytes per Gaussian, without a header or higher SH."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.formats import quantization, registry
from nerfstudio_protect.splats.formats.limits import MAX_DECODED_BYTES, check_decoded_size
from nerfstudio_protect.splats.formats.source_data import SourceData, get_source_data
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import Splats

if TYPE_CHECKING:
    from jaxtyping import Shaped

_ROW_DTYPE = np.dtype(
    [("means", "<f4", 3), ("log_scales", "<f4", 3), ("sh_dc", "u1", 3), ("opacity_logits", "u1"), ("quats", "u1", 4)]
)
"""Each member is named after the Splats field that it encodes. Scales, colors and opacities are stored linearly."""
_MIN_IDENTIFIABLE_ROWS = 64
_MAX_INVALID_SCALE_FRACTION = 0.4


@dataclass(frozen=True, eq=False)
class SplatSourceData(SourceData):
    rows: Shaped[np.ndarray, " n"]

    def get_formats(self) -> tuple[registry.SplatFormat, ...]:
        return (registry.SPLAT,)


def has_splat_rows(header: bytes, file_size: int) -> bool:
    """Return whether `header` is rows with unit quaternions and valid scales, which substitutes for a signature."""
    if file_size % _ROW_DTYPE.itemsize or len(header) < _MIN_IDENTIFIABLE_ROWS * _ROW_DTYPE.itemsize:
        return False
    rows = np.frombuffer(header, _ROW_DTYPE, len(header) // _ROW_DTYPE.itemsize)
    is_unit = np.abs(np.linalg.norm(rows["quats"] / 128 - 1, axis=1) - 1) < 0.02
    return bool(np.mean(is_unit & (rows["log_scales"] >= 0).all(axis=1)) > 0.95)


def read_scene(file: StoredFile) -> Splats:
    """Decode `file`, or raise UnreadableFileError if it is not a .splat file."""
    row_count, remainder = divmod(file.size, _ROW_DTYPE.itemsize)
    if remainder:
        raise UnreadableFileError(
            "the file is truncated or not a .splat file: "
            f"the size {file.size:,} is not a multiple of {_ROW_DTYPE.itemsize}"
        )
    check_decoded_size(row_count, 0)
    rows = np.frombuffer(file.read_bytes(MAX_DECODED_BYTES), _ROW_DTYPE, row_count)
    log_scales = np.log(rows["log_scales"])
    if np.mean(~(log_scales < quantization.MAX_MAGNITUDE)) > _MAX_INVALID_SCALE_FRACTION:
        raise UnreadableFileError("the file is not a .splat file: the scales are negative, out of range or NaN")
    splats = Splats(
        rows["means"],
        quantization.decode_discs(log_scales),
        rows["quats"].astype(np.float32) / 128 - 1,
        quantization.OPACITY_LOGIT_TABLE[rows["opacity_logits"]],
        quantization.SH_DC_TABLE[rows["sh_dc"]],
        np.empty((row_count, 0, 3), np.float32),
    )
    return SplatSourceData(splats, rows).create_splats()


def write_scene(splats: Splats, file: BinaryIO) -> None:
    """Encode `splats` to `file`, or raise EmbeddingError if their positions need more than float32."""
    source, sanitized_splats = get_source_data(splats, SplatSourceData), quantization.sanitize_splats(splats)
    quantization.check_positions(sanitized_splats, sanitized_splats.means, registry.SPLAT.name)
    changed_masks = {
        field: source.find_changed_rows(splats, field) for field in ("means", "log_scales", "quats") if source
    }
    for rows in iter_chunks(len(splats)):
        chunk = sanitized_splats.take(rows)
        block = np.empty(len(chunk), _ROW_DTYPE)
        block["means"] = chunk.means
        block["log_scales"] = np.exp(chunk.log_scales)
        block["sh_dc"] = quantization.quantize(chunk.colors)
        block["opacity_logits"] = quantization.quantize(chunk.opacities)
        block["quats"] = quantization.quantize((quantization.normalize_quats(chunk.quats) + 1) * (128 / 255))
        if source:
            for field, is_changed in changed_masks.items():
                np.copyto(block[field], source.rows[field][rows], where=~is_changed[rows, None])
        file.write(block.data)

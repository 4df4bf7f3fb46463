"""The .ksplat format of GaussianSplats3D: sections of fixed-size rows, at one of three compression levels."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import limits, quantization
from nerfstudio_protect.splats.formats.source_data import ScenePart, collect_parts, merge_parts
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import SH_COEFFICIENT_COUNTS, Splats

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped

_HEADER = struct.Struct("<BBxxI8xIH14xff4052x")
"""Major and minor version, section count, row count, compression level, and the range of 8-bit SH coefficients."""
_SECTION_HEADER = struct.Struct("<IIIIfHxxI4xIIH982x")
_DEFAULT_SH_MAGNITUDE = 1.5
_DEFAULT_POSITION_RANGE = 32767
_DTYPES_BY_LEVEL = (("<f4", "<f4", "<f4"), ("<u2", "<f2", "<f2"), ("<u2", "<f2", "u1"))
"""The dtypes of positions, of scales and rotations, and of SH coefficients."""


class _SectionHeader(NamedTuple):
    row_count: int
    row_capacity: int
    bucket_capacity: int
    bucket_count: int
    block_size: float
    bucket_byte_count: int
    position_range: int
    full_bucket_count: int
    partial_bucket_count: int
    sh_degree: int


def read_scene(file: StoredFile) -> Splats:
    """Decode `file`, or raise UnreadableFileError if it is not a .ksplat file."""
    data = file.map_memory()
    major, minor, section_count, row_count, level, min_sh, max_sh = _HEADER.unpack_from(data)
    if major != 0 or minor < 1 or level >= len(_DTYPES_BY_LEVEL):
        raise UnreadableFileError(f"ksplat version {major}.{minor} at compression level {level} is not supported")
    limits.check_row_count(row_count)
    limits.check_count("sections", section_count, limits.MAX_SCENE_PARTS)
    sh_table = np.linspace(min_sh or -_DEFAULT_SH_MAGNITUDE, max_sh or _DEFAULT_SH_MAGNITUDE, 256, dtype=np.float32)
    splats = merge_parts(collect_parts(_decode_sections(data, section_count, level, sh_table)))
    if len(splats) != row_count:
        raise UnreadableFileError(f"the sections have {len(splats):,} Gaussians, expected {row_count:,}")
    return splats


def _decode_sections(
    data: mmap.mmap, section_count: int, level: int, sh_table: Float[np.ndarray, " 256"]
) -> Iterator[ScenePart]:
    position_dtype, float_dtype, sh_dtype = _DTYPES_BY_LEVEL[level]
    bucket_offset = _HEADER.size + section_count * _SECTION_HEADER.size
    for index in range(section_count):
        section = _SectionHeader(*_SECTION_HEADER.unpack_from(data, _HEADER.size + index * _SECTION_HEADER.size))
        coefficient_count = SH_COEFFICIENT_COUNTS[section.sh_degree]
        fields = [("position", position_dtype, 3), ("scale", float_dtype, 3), ("rotation", float_dtype, 4)]
        dtype = np.dtype([*fields, ("rgba", "u1", 4), ("sh", sh_dtype, (3 * coefficient_count,))])
        row_offset = bucket_offset + 4 * section.partial_bucket_count + section.bucket_count * section.bucket_byte_count
        if section.row_count:
            limits.check_decoded_size(section.row_count, coefficient_count)
            if section.row_count > section.row_capacity or row_offset + section.row_count * dtype.itemsize > len(data):
                raise UnreadableFileError(f"section {index} is truncated: expected {section.row_count:,} Gaussians")
            rows = np.frombuffer(data, dtype, section.row_count, row_offset)
            means = _decode_means(data, bucket_offset, section, rows["position"]) if level else rows["position"]
            yield ScenePart(_decode_rows(rows, means, section.sh_degree, sh_table))
        bucket_offset = row_offset + section.row_capacity * dtype.itemsize


def _decode_means(
    data: mmap.mmap, offset: int, section: _SectionHeader, codes: Shaped[np.ndarray, "n 3"]
) -> Float[np.ndarray, "n 3"]:
    """Decode positions that are relative to the centers of buckets: first the full buckets, then the partial ones."""
    partial_sizes = np.frombuffer(data, "<u4", section.partial_bucket_count, offset)
    centers = np.frombuffer(data, "<f4", 3 * section.bucket_count, offset + partial_sizes.nbytes).reshape(-1, 3)
    sizes = np.append(np.full(min(section.full_bucket_count, len(centers)), section.bucket_capacity), partial_sizes)
    row_counts = np.diff(np.minimum(np.cumsum(sizes), len(codes)), prepend=0)
    position_range = section.position_range or _DEFAULT_POSITION_RANGE
    offsets = (codes.astype(np.float32) - position_range) * (section.block_size / 2 / position_range)
    return offsets + centers[: len(row_counts)].repeat(row_counts, axis=0)


def _decode_rows(
    rows: Shaped[np.ndarray, " n"], means: Float[np.ndarray, "n 3"], sh_degree: int, sh_table: Float[np.ndarray, " 256"]
) -> Splats:
    # Coefficients are grouped by band, and are channel-major within each band.
    bands = [np.arange(3 * (2 * band + 1)).reshape(3, -1).T + 3 * (band**2 - 1) for band in range(1, sh_degree + 1)]
    sh = rows["sh"].take(np.vstack([np.empty((0, 3), int), *bands]), axis=1)
    return Splats(
        means,
        quantization.decode_discs(np.log(rows["scale"], dtype=np.float32)),
        rows["rotation"].astype(np.float32),
        quantization.OPACITY_LOGIT_TABLE[rows["rgba"][:, 3]],
        quantization.SH_DC_TABLE[rows["rgba"][:, :3]],
        sh_table[sh] if sh.dtype == np.uint8 else sh.astype(np.float32, copy=False),
    )

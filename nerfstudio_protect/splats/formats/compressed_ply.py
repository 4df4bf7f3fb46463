"""PlayCanvas's compressed PLY: four 32-bit words per Gaussian, relative to the bounds of each chunk of 256."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.formats import quantization, registry
from nerfstudio_protect.splats.formats.limits import check_decoded_size
from nerfstudio_protect.splats.formats.ply_container import (
    PlyFile,
    count_sh_coefficients,
    format_header,
    format_render_mode,
    get_columns,
    get_sh_property_names,
)
from nerfstudio_protect.splats.formats.source_data import SourceData, get_source_data
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer, Shaped, UInt32

_ROWS_PER_CHUNK = 256
_WORD_NAMES = ["packed_position", "packed_rotation", "packed_scale", "packed_color"]
_ROTATION_BIT_WIDTHS = (2, 10, 10, 10)
_SH_TABLE = np.concatenate([[-4], (np.arange(1, 255) + 0.5) / 32 - 4, [4]]).astype(np.float32)
_UNIT_BOUNDS = np.array([0, 0, 0, 1, 1, 1], np.float32)

type ChunkBounds = Float[np.ndarray, "chunks 6"]


@dataclass(frozen=True)
class _PackedVector:
    """Three values in the most significant bits of one word, as fractions of their chunk's bounds."""

    word_index: int
    bit_widths: tuple[int, int, int]
    axis_names: tuple[str, str, str]

    @property
    def bound_names(self) -> list[str]:
        return [f"{bound}_{axis}" for bound in ("min", "max") for axis in self.axis_names]

    @property
    def max_codes(self) -> Integer[np.ndarray, " 3"]:
        return (1 << np.array(self.bit_widths)) - 1

    def decode_words(
        self, words: UInt32[np.ndarray, "n 4"], bounds: ChunkBounds, dtype: type = np.float32
    ) -> Float[np.ndarray, "n 3"]:
        values: np.ndarray = np.empty((len(words), 3), dtype)
        for rows in iter_chunks(len(words)):
            low, high = _get_row_bounds(bounds, rows)
            codes = quantization.unpack_bits(words[rows, self.word_index] >> 32 - sum(self.bit_widths), self.bit_widths)
            fractions = codes / self.max_codes
            values[rows] = low * (1 - fractions) + high * fractions
        return values

    def encode_values(self, values: Float[np.ndarray, "n 3"], bounds: ChunkBounds) -> UInt32[np.ndarray, " n"]:
        words = np.empty(len(values), np.uint32)
        for rows in iter_chunks(len(values)):
            low, high = _get_row_bounds(bounds, rows)
            codes = quantization.quantize((values[rows] - low) / (high - low), self.max_codes)
            words[rows] = quantization.pack_bits(codes, self.bit_widths)
        return words << 32 - sum(self.bit_widths)


_VECTORS = {
    "means": _PackedVector(0, (11, 10, 11), ("x", "y", "z")),
    "log_scales": _PackedVector(2, (11, 10, 11), ("scale_x", "scale_y", "scale_z")),
    "sh_dc": _PackedVector(3, (8, 8, 8), ("r", "g", "b")),
}


def _get_row_bounds(bounds: ChunkBounds, rows: slice) -> list[Float[np.ndarray, "rows 3"]]:
    return np.hsplit(bounds.take(np.arange(rows.start, rows.stop) // _ROWS_PER_CHUNK, axis=0).astype(np.float64), 2)


@dataclass(frozen=True, eq=False)
class CompressedPlySourceData(SourceData):
    words: UInt32[np.ndarray, "n 4"]
    bounds: dict[str, ChunkBounds]
    """Chunk bounds by field. The older chunk layout has none for `sh_dc`, and stores colors in [0, 1]."""
    sh_codes: Shaped[np.ndarray, "n values"]
    comments: list[bytes]
    has_compressed_suffix: bool
    """Whether the source name ends in .compressed.ply. If False, a .ply output is also compressed."""

    def get_formats(self) -> tuple[registry.SplatFormat, ...]:
        return (registry.COMPRESSED_PLY,) if self.has_compressed_suffix else (registry.COMPRESSED_PLY, registry.PLY)


def read_scene(file: StoredFile) -> Splats:
    """Decode `file`, or raise UnreadableFileError if it is not a compressed PLY file."""
    ply = PlyFile(file.map_memory())
    sh_element = ply.find_element("sh")
    coefficient_count = count_sh_coefficients(name for name, _ in sh_element.properties) if sh_element else 0
    vertices, chunks = ply.read_table("vertex").rows, ply.read_table("chunk").rows
    row_count = len(vertices)
    check_decoded_size(row_count, coefficient_count)
    sh_rows = ply.read_table("sh").rows if coefficient_count else vertices
    sh_codes = get_columns(sh_rows, get_sh_property_names(coefficient_count), np.uint8)
    if len(chunks) != -(-row_count // _ROWS_PER_CHUNK) or len(sh_codes) != row_count:
        raise UnreadableFileError(
            f"{len(chunks):,} chunks and {len(sh_codes):,} SH rows do not match {row_count:,} Gaussians"
        )
    words = get_columns(vertices, _WORD_NAMES, np.uint32)
    bounds = {
        field: get_columns(chunks, vector.bound_names, np.float32)
        for field, vector in _VECTORS.items()
        if field != "sh_dc" or "min_r" in (chunks.dtype.names or ())
    }
    low, high = bounds["means"][:, :3].min(axis=0), bounds["means"][:, 3:].max(axis=0)
    rotation_codes = quantization.unpack_bits(words[:, 1], _ROTATION_BIT_WIDTHS)
    colors = _VECTORS["sh_dc"].decode_words(words, bounds.get("sh_dc", np.tile(_UNIT_BOUNDS, (len(chunks), 1))))
    log_scales, render_mode = _VECTORS["log_scales"].decode_words(words, bounds["log_scales"]), ply.get_render_mode()
    splats = Splats(
        _VECTORS["means"].decode_words(words, bounds["means"], quantization.select_position_dtype(low, high)),
        quantization.decode_discs(log_scales, render_mode == "2dgs"),
        quantization.decode_smallest_three(
            rotation_codes[:, 0], rotation_codes[:, 1:].astype(np.float32) * (2 / 1023) - 1
        ),
        quantization.OPACITY_LOGIT_TABLE[words[:, 3] & 255],
        colors_to_sh_dc(colors),
        _SH_TABLE[sh_codes].reshape(row_count, 3, coefficient_count).transpose(0, 2, 1),
        antialiased=render_mode == "mip",
    )
    has_compressed_suffix = registry.find_format_by_name(file.base_name) is registry.COMPRESSED_PLY
    return CompressedPlySourceData(splats, words, bounds, sh_codes, ply.comments, has_compressed_suffix).create_splats()


def write_scene(splats: Splats, file: BinaryIO) -> None:
    """Encode `splats` to `file`, or raise EmbeddingError if the chunks are too coarse for their positions."""
    source = get_source_data(splats, CompressedPlySourceData)
    sanitized_splats, row_count = quantization.sanitize_splats(splats), len(splats)
    chunk_starts = np.arange(0, row_count, _ROWS_PER_CHUNK)
    if source:
        words = np.array(source.words, "<u4", order="C")
        bounds = {field: field_bounds.copy() for field, field_bounds in source.bounds.items()}
    else:
        words, bounds = np.zeros((row_count, 4), "<u4"), {field: np.zeros((len(chunk_starts), 6)) for field in _VECTORS}

    def find_changed_rows(field: str) -> Bool[np.ndarray, " n"]:
        return source.find_changed_rows(splats, field) if source else np.ones(row_count, bool)

    for field, vector in _VECTORS.items():
        is_chunk_changed = np.logical_or.reduceat(find_changed_rows(field), chunk_starts)
        if not is_chunk_changed.any():
            continue
        values = sanitized_splats.colors if field == "sh_dc" else getattr(sanitized_splats, field)
        if field in bounds:
            extrema = [np.minimum.reduceat(values, chunk_starts), np.maximum.reduceat(values, chunk_starts)]
            bounds[field][is_chunk_changed] = np.hstack(extrema).astype("<f4")[is_chunk_changed]
        encoded_words = vector.encode_values(values, bounds.get(field, np.tile(_UNIT_BOUNDS, (len(chunk_starts), 1))))
        np.copyto(
            words[:, vector.word_index], encoded_words, where=is_chunk_changed.repeat(_ROWS_PER_CHUNK)[:row_count]
        )
        if field == "means":
            stored_means = vector.decode_words(words, bounds[field])
            quantization.check_positions(sanitized_splats, stored_means, registry.COMPRESSED_PLY.name)
    words[:, 3] = words[:, 3] >> 8 << 8 | quantization.quantize_to_bytes(sanitized_splats.opacities)
    if (is_rotated := find_changed_rows("quats")).any():
        words[is_rotated, 1] = _encode_quats(sanitized_splats.quats[is_rotated])

    comments = source.comments if source else format_render_mode(splats, has_third_axis=True)
    file.write(_format_header(splats, bounds, comments))
    file.write(np.hstack(list(bounds.values())).astype("<f4").tobytes())
    file.write(words.data)
    if source and not find_changed_rows("sh_rest").any():
        file.write(np.ascontiguousarray(source.sh_codes).reshape(-1).data)
    else:
        for rows in iter_chunks(row_count):
            values = quantization.clip_magnitudes(splats.sh_rest[rows]).transpose(0, 2, 1)
            file.write(np.clip(values * 32 + 128, 0, 255).astype(np.uint8).tobytes())


def _encode_quats(quats: Float[np.ndarray, "n 4"]) -> UInt32[np.ndarray, " n"]:
    largest_indices, components = quantization.encode_smallest_three(quantization.normalize_quats(quats))
    codes = np.column_stack([largest_indices, quantization.quantize(components / 2 + 0.5, 1023)])
    return quantization.pack_bits(codes, _ROTATION_BIT_WIDTHS)


def _format_header(splats: Splats, bounds: dict[str, ChunkBounds], comments: list[bytes]) -> bytes:
    chunk_dtype = np.dtype([(name, "<f4") for field in bounds for name in _VECTORS[field].bound_names])
    elements = {
        "chunk": (len(bounds["means"]), chunk_dtype),
        "vertex": (len(splats), np.dtype([(name, "<u4") for name in _WORD_NAMES])),
    }
    if splats.sh_degree:
        sh_names = get_sh_property_names(splats.sh_rest.shape[1])
        elements["sh"] = (len(splats), np.dtype([(name, "u1") for name in sh_names]))
    return format_header(elements, comments)

"""Niantic's spz: six byte streams, in one gzip stream up to version 3 and in zstd frames in version 4."""

from __future__ import annotations

import gzip
import struct
from dataclasses import dataclass, replace
from io import BytesIO
from typing import IO, TYPE_CHECKING, BinaryIO, cast

import numpy as np
import zstandard

from nerfstudio_protect.errors import EmbeddingError, UnreadableFileError
from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.formats import limits, quantization, registry
from nerfstudio_protect.splats.formats.source_data import (
    CompositeSourceData,
    ScenePart,
    SourceData,
    get_source_data,
    merge_parts,
)
from nerfstudio_protect.splats.formats.stored_file import COPY_BLOCK_BYTES, StoredFile
from nerfstudio_protect.splats.scene import SH_COEFFICIENT_COUNTS, Splats, opacities_to_gains, opacities_to_logits
from nerfstudio_protect.splats.similarity import Similarity

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

_HEADER = struct.Struct("<4sIIBBBB")
"""Magic, version, row count, SH degree, fractional bits, flags, and in version 4 the stream count."""
_TABLE_OFFSET = struct.Struct("<I12x")
"""The remainder of a version 4 header."""
_TABLE_ENTRY = struct.Struct("<QQ")
_ANTIALIASED_FLAG, _EXTENSIONS_FLAG = 0x1, 0x2
_LOD_TREE_FLAG = 0x80
"""Spark's level-of-detail tree: opacities range up to 2, and child counts and indices follow the streams."""
_LOD_TREE_BYTES_PER_ROW = 6

_COORDINATE_SYSTEM_RECORD = struct.Struct("<III")
_COORDINATE_SYSTEM_EXTENSION = 0xADBE0003
_COORDINATE_SYSTEMS = "RUB LDB RDB LUB RUB LDF RDF LUF RUF LFD RFD LFU RFU LBD RBD LBU RBU".split()  # noqa: SIM905
"""The directions of x, y and z, by the value of the extension."""
_PLY_COORDINATE_SYSTEM = "RDF"
_DIRECTIONS = dict(zip("RDFLUB", np.vstack([np.eye(3), -np.eye(3)]), strict=True))

_COLOR_SCALE = 0.15
_LOG_SCALE_TABLE = np.arange(256, dtype=np.float32) / 16 - 10
_ROTATION_BIT_WIDTHS = (2, 10, 10, 10)
_MAX_POSITION_CODE = (1 << 23) - 1


@dataclass(frozen=True)
class _SpzHeader:
    version: int
    row_count: int
    sh_degree: int
    fractional_bits: int
    flags: int
    extensions: bytes = b""
    """The records between the header and the stream table of version 4."""
    trailer: bytes = b""
    """The bytes after the streams: a level-of-detail tree and extension data."""

    @property
    def stream_widths(self) -> dict[str, int]:
        """Bytes per Gaussian in each stream, in stored order."""
        return {
            "means": 6 if self.version == 1 else 9,
            "opacity_logits": 1,
            "sh_dc": 3,
            "log_scales": 3,
            "quats": 3 if self.version < 3 else 4,
        } | ({"sh_rest": 3 * SH_COEFFICIENT_COUNTS[self.sh_degree]} if self.sh_degree else {})

    @property
    def max_extra_bytes(self) -> int:
        return limits.MAX_HEADER_BYTES + limits.MAX_EXTRA_BYTES_PER_ROW * self.row_count

    @property
    def tree_size(self) -> int:
        return _LOD_TREE_BYTES_PER_ROW * self.row_count if self.flags & _LOD_TREE_FLAG else 0

    @property
    def max_opacity(self) -> int:
        return 2 if self.flags & _LOD_TREE_FLAG else 1

    def pack_fields(self) -> bytes:
        stream_count = len(self.stream_widths) if self.version == 4 else 0
        values = self.version, self.row_count, self.sh_degree, self.fractional_bits, self.flags, stream_count
        return _HEADER.pack(registry.SPZ_SIGNATURE, *values)


type FieldStreams = dict[str, UInt8[np.ndarray, "n width"]]


@dataclass(frozen=True, eq=False)
class SpzSourceData(SourceData):
    header: _SpzHeader
    streams: FieldStreams

    def get_formats(self) -> tuple[registry.SplatFormat, ...]:
        return (registry.SPZ,)


class _ReorientedSourceData(CompositeSourceData):
    """The source of a file that declares a coordinate system other than that of PLY."""

    def get_formats(self) -> tuple[registry.SplatFormat, ...]:
        return (registry.SPZ,)


def read_scene(file: StoredFile) -> Splats:
    """Decode `file` into the axes of PLY, or raise UnreadableFileError if it is not an spz file.

    A file that declares no coordinate system is not converted, as in splat-transform and by default in Niantic's
    library. Such files exist in both conventions.
    """
    with file.open_stream() as stream:
        splats = decode_stream(stream, file.size)
    coordinate_system = _find_coordinate_system(cast(SpzSourceData, splats.source).header)
    if coordinate_system == _PLY_COORDINATE_SYSTEM:
        return splats
    parts = [ScenePart(splats, Similarity(np.column_stack([_DIRECTIONS[letter] for letter in coordinate_system])))]
    return _ReorientedSourceData(merge_parts(parts), parts).create_splats()


def decode_stream(stream: IO[bytes], size: int) -> Splats:
    """Decode the seekable `stream` of `size` bytes in its stored axes, or raise UnreadableFileError."""
    is_gzip = stream.read(len(registry.GZIP_SIGNATURE)) == registry.GZIP_SIGNATURE
    stream.seek(0)
    stream = cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_gzip else stream
    header = _read_header(stream)
    if header.version == 4:
        header, streams = _read_zstd_streams(stream, header)
    else:
        streams = {field: _read_rows(stream, header.row_count, width) for field, width in header.stream_widths.items()}
    # Reading to the end also makes gzip verify its checksum.
    max_trailer_size = max(header.max_extra_bytes, size)
    trailer = _read_at_most(stream, max_trailer_size + 1)
    if len(trailer) > max_trailer_size:
        raise UnreadableFileError(f"the trailing data exceeds the limit of {max_trailer_size:,} bytes")
    if len(trailer) < header.tree_size:
        raise UnreadableFileError(f"the level-of-detail tree is truncated: expected {header.tree_size:,} bytes")
    header = replace(header, trailer=bytes(trailer)) if header.flags & ~_ANTIALIASED_FLAG else header

    sh_rest = streams.get("sh_rest", np.empty((header.row_count, 0), np.uint8)).astype(np.float32)
    sh_rest -= 128
    sh_rest /= 128
    opacity_table, opacity_codes = np.arange(256) / 255 * header.max_opacity, streams["opacity_logits"][:, 0]
    splats = Splats(
        _decode_means(streams["means"], header),
        _LOG_SCALE_TABLE[streams["log_scales"]],
        _decode_quats(streams["quats"]),
        opacities_to_logits(opacity_table)[opacity_codes],
        ((np.arange(256, dtype=np.float32) / 255 - 0.5) / _COLOR_SCALE)[streams["sh_dc"]],
        sh_rest.reshape(header.row_count, SH_COEFFICIENT_COUNTS[header.sh_degree], 3),
        antialiased=bool(header.flags & _ANTIALIASED_FLAG),
    )
    if header.tree_size:
        has_children = np.frombuffer(header.trailer, "<u2", header.row_count) > 0
        opacity_gains = opacities_to_gains(opacity_table[opacity_codes])
        splats = replace(splats, lod_levels=has_children.astype(np.uint8), opacity_gains=opacity_gains)
    return SpzSourceData(splats, header, streams).create_splats()


def _read_header(stream: IO[bytes]) -> _SpzHeader:
    magic, version, row_count, sh_degree, fractional_bits, flags, _ = _HEADER.unpack(_read_exact(stream, _HEADER.size))
    if magic != registry.SPZ_SIGNATURE:
        raise UnreadableFileError(f"the file is not an spz file: the magic number is {magic!r}, expected NGSP")
    if not 1 <= version <= 4:
        raise UnreadableFileError(f"spz version {version} is not supported, expected 1 to 4")
    if sh_degree >= len(SH_COEFFICIENT_COUNTS) or fractional_bits > 31:
        raise UnreadableFileError(f"the header is corrupt: SH degree {sh_degree}, {fractional_bits} fractional bits")
    limits.check_decoded_size(row_count, SH_COEFFICIENT_COUNTS[sh_degree])
    return _SpzHeader(version, row_count, sh_degree, fractional_bits, flags)


def _read_at_most(stream: IO[bytes], size: int) -> bytearray:
    """Read in blocks, so that memory is allocated for the bytes that exist and not for a declared `size`."""
    data = bytearray()
    while len(data) < size and (block := stream.read(min(size - len(data), COPY_BLOCK_BYTES))):
        data += block
    return data


def _read_exact(stream: IO[bytes], size: int) -> bytearray:
    data = _read_at_most(stream, size)
    if len(data) < size:
        raise UnreadableFileError(f"the file is truncated: expected {size:,} more bytes, got {len(data):,}")
    return data


def _read_rows(stream: IO[bytes], row_count: int, width: int) -> UInt8[np.ndarray, "row_count width"]:
    return np.frombuffer(_read_exact(stream, row_count * width), np.uint8).reshape(row_count, width)


def _read_zstd_streams(stream: IO[bytes], header: _SpzHeader) -> tuple[_SpzHeader, FieldStreams]:
    (table_offset,) = _TABLE_OFFSET.unpack(_read_exact(stream, _TABLE_OFFSET.size))
    extensions_size = table_offset - _HEADER.size - _TABLE_OFFSET.size
    limits.check_size("the header", extensions_size, header.max_extra_bytes)
    extensions = bytes(_read_exact(stream, extensions_size))
    table = _TABLE_ENTRY.iter_unpack(_read_exact(stream, _TABLE_ENTRY.size * len(header.stream_widths)))
    streams = {}
    for (field, width), (compressed_size, size) in zip(header.stream_widths.items(), table, strict=True):
        if size != header.row_count * width or compressed_size > size + header.max_extra_bytes:
            raise UnreadableFileError(
                f"the size of stream {field!r}, {size:,} bytes or {compressed_size:,} compressed, does not match "
                f"{header.row_count:,} Gaussians of {width} bytes"
            )
        frame = zstandard.ZstdDecompressor().stream_reader(BytesIO(_read_exact(stream, compressed_size)))
        streams[field] = _read_rows(frame, header.row_count, width)
        if frame.read(1):
            raise UnreadableFileError(f"a decompressed stream exceeds its declared size of {size:,} bytes")
    return replace(header, extensions=extensions if header.flags & _EXTENSIONS_FLAG else b""), streams


def _find_coordinate_system(header: _SpzHeader) -> str:
    records = header.extensions if header.version == 4 else header.trailer[header.tree_size :]
    coordinate_system, offset = _PLY_COORDINATE_SYSTEM, 0
    # Each record is a type, a length and a value. The search is bounded, because records can be empty.
    for _ in range(limits.MAX_HEADER_BYTES // 8 if header.flags & _EXTENSIONS_FLAG else 0):
        if offset + _COORDINATE_SYSTEM_RECORD.size > len(records):
            break
        record_type, length, value = _COORDINATE_SYSTEM_RECORD.unpack_from(records, offset)
        if record_type == _COORDINATE_SYSTEM_EXTENSION:
            if value >= len(_COORDINATE_SYSTEMS):
                raise UnreadableFileError(f"coordinate system {value} is not supported, expected 0 to 16")
            coordinate_system = _COORDINATE_SYSTEMS[value]
        offset += 8 + length
    return coordinate_system


def _decode_means(stream: UInt8[np.ndarray, "n width"], header: _SpzHeader) -> Float[np.ndarray, "n 3"]:
    if header.version == 1:
        return stream.view("<f2").astype(np.float32)
    words = np.zeros((len(stream), 3, 4), np.uint8)
    words[:, :, 1:] = stream.reshape(-1, 3, 3)
    return words.view("<i4")[:, :, 0].astype(np.float32) * 2.0 ** (-8 - header.fractional_bits)


def _decode_quats(stream: UInt8[np.ndarray, "n width"]) -> Float[np.ndarray, "n 4"]:
    if stream.shape[1] == 3:
        xyz = stream.astype(np.float32) / 127.5 - 1
        return np.column_stack([np.sqrt(np.maximum(1 - (xyz * xyz).sum(axis=1), 0)), xyz])
    codes = quantization.unpack_bits(stream.view("<u4")[:, 0], _ROTATION_BIT_WIDTHS)
    magnitudes = np.arange(512, dtype=np.float32) / 511
    xyzw = quantization.decode_smallest_three(codes[:, 0], np.append(magnitudes, -magnitudes)[codes[:, 1:]])
    return np.roll(xyzw, 1, axis=1)


def write_scene(splats: Splats, file: BinaryIO) -> None:
    """Encode `splats` to `file`, or raise EmbeddingError if their positions or scales are out of range.

    A new file is version 4. It stores the axes of PLY and declares them with the coordinate system extension, so it
    has the same pose in readers that convert from the declared axes and in readers that never convert.
    """
    if reoriented_source := get_source_data(splats, _ReorientedSourceData):
        (splats,) = reoriented_source.split_splats(splats)
    value = _COORDINATE_SYSTEMS.index(_PLY_COORDINATE_SYSTEM)
    encode_stream(splats, file, 4, _COORDINATE_SYSTEM_RECORD.pack(_COORDINATE_SYSTEM_EXTENSION, 4, value))


def encode_stream(splats: Splats, file: BinaryIO, version: int, extensions: bytes = b"") -> None:
    """Encode `splats` to `file` in their own axes. `version` and `extensions` apply unless they were read from spz."""
    source = get_source_data(splats, SpzSourceData)
    sanitized_splats = quantization.sanitize_splats(splats)
    flags = _ANTIALIASED_FLAG * splats.antialiased | _EXTENSIONS_FLAG * bool(extensions)
    header = source.header if source else _SpzHeader(version, len(splats), splats.sh_degree, 16, flags, extensions)
    if source is None or source.find_changed_rows(splats, "means").any():
        header = replace(
            header, fractional_bits=_select_fractional_bits(sanitized_splats.means, header.fractional_bits)
        )
    if source is None:
        _check_scales(sanitized_splats)
    streams = {}
    for field, width in header.stream_widths.items():
        streams[field] = source.streams[field].copy() if source else np.empty((len(splats), width), np.uint8)
        # Opacity also changes where a row contains NaN, and all positions change with the fractional bits.
        if source is None or field == "opacity_logits" or (field == "means" and header != source.header):
            is_changed = np.ones(len(splats), bool)
        else:
            is_changed = source.find_changed_rows(splats, field)
        for rows in iter_chunks(len(splats)):
            if is_changed[rows].any():
                encoded_values = _encode_field(sanitized_splats.take(rows), field, header)
                np.copyto(streams[field][rows], encoded_values, casting="unsafe", where=is_changed[rows, None])
    quantization.check_positions(sanitized_splats, _decode_means(streams["means"], header), registry.SPZ.name)
    _write_streams(header, streams, file)


def _write_streams(header: _SpzHeader, streams: FieldStreams, file: BinaryIO) -> None:
    buffers = [stream.ravel().data for stream in streams.values()]
    if header.version < 4:
        with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) as gzip_file:
            gzip_file.writelines([header.pack_fields(), *buffers, header.trailer])
        return
    frames = [zstandard.ZstdCompressor().compress(buffer) for buffer in buffers]
    table_offset = _TABLE_OFFSET.pack(_HEADER.size + _TABLE_OFFSET.size + len(header.extensions))
    table = [_TABLE_ENTRY.pack(len(frame), len(buffer)) for frame, buffer in zip(frames, buffers, strict=True)]
    file.writelines([header.pack_fields(), table_offset, header.extensions, *table, *frames, header.trailer])


def _select_fractional_bits(means: Float[np.ndarray, "n 3"], max_bits: int) -> int:
    """Return the largest number of fractional bits, up to `max_bits`, at which `means` do not overflow."""
    max_coordinate = max(float(means.max()), -float(means.min()))
    for bits in range(max_bits, -1, -1):
        if max_coordinate * 2**bits <= _MAX_POSITION_CODE:
            return bits
    raise EmbeddingError(f"spz cannot store a coordinate of {max_coordinate:,.0f}; write a .ply")


def _check_scales(splats: Splats) -> None:
    """Reject a scene whose longest axes would be clamped. Every writer clamps thin axes, which is not visible."""
    max_log_scales = np.maximum.reduce(list(splats.log_scales.T))
    clamped_count = np.count_nonzero(
        (max_log_scales < _LOG_SCALE_TABLE[0] - 0.5) | (max_log_scales > _LOG_SCALE_TABLE[-1] + 0.5)
    )
    if clamped_count > quantization.MAX_DISTORTED_FRACTION * len(splats):
        raise EmbeddingError(
            f"{clamped_count:,} Gaussians have scales outside the range of spz; rescale the scene or write a .ply"
        )


def _encode_field(splats: Splats, field: str, header: _SpzHeader) -> np.ndarray:
    match field:
        case "means" if header.version == 1:
            return splats.means.astype("<f2", order="C").view(np.uint8)
        case "means":
            fixed_point = np.rint(splats.means * 2.0**header.fractional_bits).astype("<i4", order="C")
            return fixed_point.view(np.uint8).reshape(-1, 3, 4)[:, :, :3].reshape(-1, 9)
        case "opacity_logits":
            return quantization.quantize(splats.unclamped_opacities / header.max_opacity)[:, None]
        case "sh_dc":
            return quantization.quantize(splats.sh_dc * _COLOR_SCALE + 0.5)
        case "log_scales":
            return quantization.quantize((splats.log_scales - _LOG_SCALE_TABLE[0]) * (16 / 255))
        case "quats":
            return _encode_quats(quantization.normalize_quats(splats.quats), header.version)
        case _:
            sh_rest = quantization.clip_magnitudes(splats.sh_rest)
            return quantization.quantize((sh_rest + 1) * (128 / 255)).reshape(len(splats), -1)


def _encode_quats(unit_quats: Float[np.ndarray, "n 4"], version: int) -> np.ndarray:
    if version < 3:
        return quantization.quantize(unit_quats[:, 1:] * np.copysign(0.5, unit_quats[:, :1]) + 0.5)
    largest_indices, components = quantization.encode_smallest_three(np.roll(unit_quats, -1, axis=1))
    codes = np.column_stack([largest_indices, quantization.quantize(np.abs(components), 511) + 512 * (components < 0)])
    return quantization.pack_bits(codes, _ROTATION_BIT_WIDTHS).astype("<u4")[:, None].view(np.uint8)

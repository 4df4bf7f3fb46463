"""The PLY of the original 3DGS code, and its variants."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.formats import compressed_ply, registry
from nerfstudio_protect.splats.formats.ply_container import ElementTable, PlyFile, format_header, format_render_mode
from nerfstudio_protect.splats.formats.ply_layout import (
    VertexLayout,
    create_layout,
    detect_activations,
    find_layout,
    flatten_field,
)
from nerfstudio_protect.splats.formats.source_data import SourceData, find_differences, get_source_data
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import FLAT_LOG_RATIO, Splats

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped


@dataclass(frozen=True, eq=False)
class PlySourceData(SourceData):
    ply: PlyFile
    vertices: ElementTable
    layout: VertexLayout

    def get_formats(self) -> tuple[registry.SplatFormat, ...]:
        return (registry.PLY,)


def read_scene(file: StoredFile) -> Splats:
    """Decode `file`, or raise UnreadableFileError if it is not a PLY file of Gaussians."""
    ply = PlyFile(file.map_memory())
    dtypes, face_element = dict(ply.get_element("vertex").properties), ply.find_element("face")
    if "packed_position" in dtypes:  # Its comments are too long for the signature to match.
        return compressed_ply.read_scene(file)
    layout = find_layout(dtypes, has_faces=face_element is not None and face_element.row_count > 0)
    vertices, render_mode = ply.read_table("vertex"), ply.get_render_mode()
    layout = detect_activations(layout, vertices.rows)
    splats = layout.decode_rows(vertices.rows, render_mode == "2dgs")
    splats = replace(splats, antialiased=render_mode == "mip" and not splats.is_2dgs)
    return PlySourceData(splats, ply, vertices, layout).create_splats()


def write_scene(splats: Splats, file: BinaryIO) -> None:
    """Encode `splats` to `file`, in the encoding of their source if that is a PLY file."""
    source = get_source_data(splats, PlySourceData)
    if source is None:
        _write_new_file(splats, file)
    else:
        _rewrite_file(splats, source, file)


def _needs_float64(means: Float[np.ndarray, "n 3"]) -> bool:
    return means.itemsize > 4 and any(
        find_differences(means[rows], means[rows].astype(np.float32)).any() for rows in iter_chunks(len(means))
    )


def _write_new_file(splats: Splats, file: BinaryIO) -> None:
    layout = create_layout(splats.log_scales.shape[1], splats.sh_rest.shape[1], splats.has_opacity_above_one)
    dtype_codes = dict.fromkeys(layout.names, "<f4") | ({"means": "<f8"} if _needs_float64(splats.means) else {})
    row_dtype = np.dtype([(name, dtype_codes[field]) for field, names in layout.names.items() for name in names])
    grouped_dtype = np.dtype([(field, dtype_codes[field], (len(names),)) for field, names in layout.names.items()])
    file.write(format_header({"vertex": (len(splats), row_dtype)}, format_render_mode(splats, has_third_axis=False)))
    for rows in iter_chunks(len(splats)):
        chunk = splats.take(rows)
        block = np.empty(len(chunk), grouped_dtype)
        for field in layout.names:
            block[field] = layout.encode_field(chunk, field)
        file.write(block.data)


def _rewrite_file(splats: Splats, source: PlySourceData, file: BinaryIO) -> None:
    """Copy the source file, and replace only the values that differ from those that were read."""
    ply, vertices, layout = source.ply, source.vertices, source.layout
    if len(layout.names["log_scales"]) == 1 and np.ptp(splats.log_scales, axis=1).any():
        layout = layout.add_anisotropy()
    needs_float64 = splats.means is not source.original.means and _needs_float64(splats.means)
    header, dtype = _extend_header(source, layout, needs_float64)
    file.write(header)
    file.write(memoryview(ply.data)[len(ply.header) : vertices.start])
    line_chunks = ply.iter_lines("vertex") if ply.is_ascii else None
    changed_fields = [field for field in layout.names if getattr(splats, field) is not getattr(source.original, field)]
    for rows in iter_chunks(len(splats)):
        stored_rows, new_splats, old_splats = vertices.rows[rows], splats.take(rows), source.original.take(rows)
        if dtype == stored_rows.dtype:
            block = stored_rows.view(np.uint8).copy().view(dtype)
        else:
            block = _extend_rows(stored_rows, dtype, layout, old_splats)
        for field in changed_fields:
            _update_field(layout.reinterpret_rows(block), layout, field, new_splats, old_splats)
        file.write(
            _format_ascii_rows(next(line_chunks), block, stored_rows) if line_chunks else block.view(np.uint8).data
        )
    file.write(memoryview(ply.data)[vertices.end :])
    ply.release_pages()


def _extend_header(source: PlySourceData, layout: VertexLayout, needs_float64: bool) -> tuple[bytes, np.dtype]:
    """Return the header and row dtype, with the properties that `layout` adds and with double positions if needed."""
    header, vertex = source.ply.header, source.ply.get_element("vertex")
    declaration, dtypes = header[vertex.header_start : vertex.header_end], dict(vertex.properties)
    byte_order = dtypes[layout.names["log_scales"][0]].str[0]
    for name in layout.names["means"] if needs_float64 else []:
        pattern = rb"(?m)^([ \t]*property[ \t]+)\w+([ \t]+%b\s)" % name.encode()
        declaration, dtypes[name] = re.sub(pattern, rb"\1double\2", declaration, count=1), np.dtype(f"{byte_order}f8")
    for name in layout.names["log_scales"] + layout.names["quats"]:
        if name not in dtypes:
            declaration += f"property float {name}".encode() + _get_line_ending(header)
            dtypes[name] = np.dtype(f"{byte_order}f4")
    return header[: vertex.header_start] + declaration + header[vertex.header_end :], np.dtype(list(dtypes.items()))


def _extend_rows(
    stored_rows: Shaped[np.ndarray, " n"], dtype: np.dtype, layout: VertexLayout, original: Splats
) -> Shaped[np.ndarray, " n"]:
    """Convert `stored_rows` to `dtype`, and fill the added properties from `original`."""
    block, stored_names = np.empty(len(stored_rows), dtype), list(stored_rows.dtype.names or ())
    layout.reinterpret_rows(block)[stored_names] = layout.reinterpret_rows(stored_rows)
    for field in ("log_scales", "quats"):
        for name, column in zip(layout.names[field], layout.encode_field(original, field).T, strict=False):
            if name not in stored_names:
                block[name] = column
    return block


def _update_field(
    block: Shaped[np.ndarray, " n"], layout: VertexLayout, field: str, new_splats: Splats, old_splats: Splats
) -> None:
    is_changed = find_differences(flatten_field(new_splats, field), flatten_field(old_splats, field))
    names = layout.names[field]
    if field == "log_scales" and len(names) == 3 and not new_splats.is_2dgs:
        # A disc keeps its third axis of length zero for as long as it is flat.
        is_stored_disc = block[names[2]] == (0 if layout.has_linear_scales else -np.inf)
        is_flat = new_splats.log_scales[:, 2] < np.minimum(*new_splats.log_scales.T[:2]) - FLAT_LOG_RATIO / 2
        is_changed[:, 2] &= ~(is_stored_disc & is_flat)
    for name, column, mask in zip(names, layout.encode_field(new_splats, field).T, is_changed.T, strict=False):
        np.copyto(block[name], column, casting="unsafe", where=mask)


def _format_ascii_rows(
    lines: list[bytes], new_rows: Shaped[np.ndarray, " n"], old_rows: Shaped[np.ndarray, " n"]
) -> bytes:
    """Format `new_rows`. Values that are the same in `old_rows` keep their digits from `lines`."""
    old_tokens = np.array(b" ".join(lines).split(), object).reshape(len(lines), -1)
    tokens = np.pad(old_tokens, ((0, 0), (0, len(new_rows[0]) - len(old_rows[0]))))
    for index, name in enumerate(new_rows.dtype.names or ()):
        changed_rows = find_differences(new_rows[name], old_rows[name]) if index < len(old_rows[0]) else slice(None)
        tokens[changed_rows, index] = new_rows[name][changed_rows].astype("S32")
    line_ending = _get_line_ending(lines[0])
    return line_ending.join(map(b" ".join, tokens.tolist())) + line_ending


def _get_line_ending(text: bytes) -> bytes:
    return b"\r\n" if text.endswith(b"\r\n") else b"\n"

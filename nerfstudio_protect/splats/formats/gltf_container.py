"""The glTF 2.0 container, as JSON or as binary glb: the document, its buffers, accessors and node transforms.

The document stays parsed JSON, so that every property and extension is written back, whether or not it is known.
"""

from __future__ import annotations

import base64
import binascii
import copy
import json
import mimetypes
import struct
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import unquote

import numpy as np

from nerfstudio_protect.errors import EmbeddingError, UnreadableFileError
from nerfstudio_protect.splats.formats.json_document import parse_json
from nerfstudio_protect.splats.formats.limits import MAX_DECODED_BYTES, MAX_SCENE_PARTS, check_count
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.similarity import quats_to_matrices

if TYPE_CHECKING:
    from jaxtyping import Float, Shaped

COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}

_GLB_HEADER = struct.Struct("<4sII")
_CHUNK_HEADER = struct.Struct("<I4s")
_GLB_MAGIC, _JSON_CHUNK, _BINARY_CHUNK = b"glTF", b"JSON", b"BIN\0"
_ALIGNMENT = 4

JsonObject = dict[str, Any]


@dataclass
class GltfAsset:
    document: JsonObject
    buffers: list[memoryview | None]
    """None for a buffer without data, which compression extensions use as a placeholder."""
    unknown_chunks: bytes = b""
    """The glb chunks of extensions, with their headers."""

    def clone_writable(self) -> "GltfAsset":
        """Return a copy with a separate document and writable buffers."""
        buffers = [None if buffer is None else memoryview(bytearray(buffer)) for buffer in self.buffers]
        return GltfAsset(copy.deepcopy(self.document), buffers, self.unknown_chunks)

    def get_view_data(self, view_index: int) -> memoryview:
        """Return the bytes of a buffer view, or raise UnreadableFileError if its buffer does not contain them."""
        view = self.document["bufferViews"][view_index]
        buffer, start, length = self.buffers[view["buffer"]], view.get("byteOffset", 0), view["byteLength"]
        if buffer is None:
            raise UnreadableFileError(f"buffer view {view_index} uses an unsupported compression; decompress it first")
        if not 0 <= start <= start + length <= len(buffer):
            raise UnreadableFileError(f"buffer view {view_index} is truncated: its buffer has {len(buffer):,} bytes")
        return buffer[start : start + length]

    def read_accessor(self, accessor_index: int) -> Float[np.ndarray, "n components"]:
        """Return the values of an accessor as float32, which is a view of its buffer if they are stored as such."""
        stored_values, max_code = self._get_accessor_array(accessor_index)
        return (
            np.maximum(stored_values / np.float32(max_code), -1)
            if max_code
            else stored_values.astype(np.float32, copy=False)
        )

    def write_accessor(self, accessor_index: int, values: Float[np.ndarray, "n k"], mask: np.ndarray | bool) -> None:
        """Store `values` in the first components of an accessor where `mask` is True, and update its bounds."""
        stored_values, max_code = self._get_accessor_array(accessor_index)
        if stored_values.dtype.kind != "f":
            values = np.clip(
                np.rint(values * (max_code or 1)), np.iinfo(stored_values.dtype).min, np.iinfo(stored_values.dtype).max
            )
        np.copyto(stored_values[:, : values.shape[1]], values, casting="unsafe", where=mask)
        accessor = self.document["accessors"][accessor_index]
        if "min" in accessor or "max" in accessor:
            accessor.update(compute_bounds(stored_values))

    def replace_view_data(self, view_index: int, data: bytes) -> None:
        """Replace the bytes of a buffer view with `data`, and move the views that follow it in its buffer."""
        old_length = len(self.get_view_data(view_index))
        target_view = self.document["bufferViews"][view_index]
        buffer_index, start = target_view["buffer"], target_view.get("byteOffset", 0)
        buffer = self.buffers[buffer_index] or memoryview(b"")
        padded_data = data + bytes((old_length - len(data)) % _ALIGNMENT)
        self.buffers[buffer_index] = memoryview(
            bytearray().join([buffer[:start], padded_data, buffer[start + old_length :]])
        )
        for view in self.document["bufferViews"]:
            # The extensions for meshopt compression have a buffer and an offset of their own.
            for byte_range in (view, *view.get("extensions", {}).values()):
                if byte_range.get("buffer") == buffer_index and byte_range.get("byteOffset", 0) > start:
                    byte_range["byteOffset"] += len(padded_data) - old_length
        target_view["byteLength"] = len(data)

    def _get_accessor_array(self, accessor_index: int) -> tuple[Shaped[np.ndarray, "n components"], int | None]:
        """Return a view of the stored values, and the code that represents 1 if they are normalized integers."""
        accessor = self.document["accessors"][accessor_index]
        if "sparse" in accessor or "bufferView" not in accessor:
            raise UnreadableFileError(f"accessor {accessor_index} is sparse or compressed, which is not supported")
        dtype = np.dtype(COMPONENT_DTYPES[accessor["componentType"]])
        shape = accessor["count"], COMPONENT_COUNTS[accessor["type"]]
        data, offset = self.get_view_data(accessor["bufferView"]), accessor.get("byteOffset", 0)
        row_size = shape[1] * dtype.itemsize
        stride = self.document["bufferViews"][accessor["bufferView"]].get("byteStride", row_size)
        if stride < row_size or offset < 0 or offset + (shape[0] - 1) * stride + row_size > len(data):
            raise UnreadableFileError(
                f"accessor {accessor_index} is truncated: {shape[0]:,} rows exceed its {len(data):,} bytes"
            )
        array: np.ndarray = np.ndarray(shape, dtype, data, offset, (stride, dtype.itemsize))
        return array, np.iinfo(dtype).max if accessor.get("normalized") and dtype.kind != "f" else None


@dataclass(frozen=True)
class MeshInstance:
    """A node that refers to a mesh."""

    world_matrix: Float[np.ndarray, "4 4"]
    is_in_default_scene: bool


def compute_bounds(values: Shaped[np.ndarray, "n components"]) -> JsonObject:
    """Return the `min` and `max` properties of an accessor that contains `values`."""
    return {
        "min": [np.nan_to_num(np.nanmin(column)).item() for column in values.T],
        "max": [np.nan_to_num(np.nanmax(column)).item() for column in values.T],
    }


def find_mesh_instances(document: JsonObject) -> dict[int, list[MeshInstance]]:
    """Return the instances of each mesh by its index, starting with those in the default scene."""
    nodes, scenes = document.get("nodes", []), document.get("scenes")
    children = {child for node in nodes for child in node.get("children", [])}
    root_nodes = [index for index in range(len(nodes)) if index not in children]
    scene_roots = scenes[document.get("scene", 0)].get("nodes", []) if scenes else root_nodes
    instances: dict[int, list[MeshInstance]] = {}
    visited_indices = set()
    for root_indices in (scene_roots, root_nodes):
        pending_nodes = deque((index, np.eye(4)) for index in root_indices)
        while pending_nodes:
            index, parent_matrix = pending_nodes.popleft()
            if index not in visited_indices:
                visited_indices.add(index)
                matrix = parent_matrix @ _compute_local_matrix(nodes[index])
                pending_nodes.extend((child, matrix) for child in nodes[index].get("children", []))
                if "mesh" in nodes[index]:
                    instance = MeshInstance(matrix, root_indices is scene_roots)
                    instances.setdefault(nodes[index]["mesh"], []).append(instance)
    return instances


def _compute_local_matrix(node: JsonObject) -> Float[np.ndarray, "4 4"]:
    if "matrix" in node:
        return np.array(node["matrix"], np.float64).reshape(4, 4).T
    matrix = np.eye(4)
    if "rotation" in node:
        matrix[:3, :3] = quats_to_matrices(np.roll(node["rotation"], 1)[None] / np.linalg.norm(node["rotation"]))[0]
    matrix[:3, :3] *= node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def list_external_buffers(file: StoredFile) -> list[StoredFile]:
    """Return the buffer files that `file` refers to, or raise UnreadableFileError if one is missing or invalid."""
    uris = [buffer.get("uri") for buffer in _parse_file(file).document.get("buffers", [])]
    return [file.get_sibling(unquote(uri)) for uri in uris if uri and not uri.startswith("data:")]


def read_asset(file: StoredFile) -> GltfAsset:
    """Parse the glTF or glb `file` and load its buffers, or raise UnreadableFileError."""
    asset = _parse_file(file)
    declarations = asset.document.get("buffers", [])
    check_count("buffers", len(declarations), MAX_SCENE_PARTS)
    asset.buffers += [None] * (len(declarations) - len(asset.buffers))
    for index, declaration in enumerate(declarations):
        if (uri := declaration.pop("uri", None)) and uri.startswith("data:"):
            asset.buffers[index] = memoryview(binascii.a2b_base64(uri.partition(",")[2]))
        elif uri:
            asset.buffers[index] = memoryview(file.get_sibling(unquote(uri)).map_memory())
    return asset


def _parse_file(file: StoredFile) -> GltfAsset:
    data = memoryview(file.map_memory())
    if data[:4] != _GLB_MAGIC:
        return GltfAsset(parse_json(data), [])
    _, version, length = _GLB_HEADER.unpack_from(data)
    if version != 2:
        raise UnreadableFileError(f"glb version {version} is not supported, expected 2")
    if length > len(data):
        raise UnreadableFileError(f"the file is truncated: expected {length:,} bytes, got {len(data):,}")
    chunks, offset = {}, _GLB_HEADER.size
    for expected_type in (_JSON_CHUNK, _BINARY_CHUNK):
        if data[offset + 4 : offset + _CHUNK_HEADER.size] == expected_type:
            start = offset + _CHUNK_HEADER.size
            offset = start + _CHUNK_HEADER.unpack_from(data, offset)[0]
            chunks[expected_type] = data[start:offset]
    buffers: list[memoryview | None] = [chunks[_BINARY_CHUNK]] if _BINARY_CHUNK in chunks else []
    return GltfAsset(parse_json(chunks[_JSON_CHUNK]), buffers, bytes(data[offset:length]))


def inline_images(asset: GltfAsset, file: StoredFile) -> None:
    """Replace the relative image URIs of `asset`, which was read from `file`, so that a copy is self-contained.

    Raises:
        UnreadableFileError: An image is missing, or is outside the directory of `file`.
    """
    for image in asset.document.get("images", []):
        if ":" not in image.get("uri", ":"):
            data = file.get_sibling(unquote(image["uri"])).read_bytes(MAX_DECODED_BYTES)
            image["uri"] = _format_data_uri(data, image.get("mimeType") or mimetypes.guess_type(image["uri"])[0])


def write_asset(asset: GltfAsset, file: BinaryIO, is_binary: bool) -> None:
    """Write `asset` to `file` as glb if `is_binary`, and otherwise as JSON with data URIs. It modifies the document."""
    binary_chunk = asset.buffers[0] if is_binary else None
    for declaration, buffer in zip(asset.document["buffers"], asset.buffers, strict=True):
        if buffer is not None:
            declaration["byteLength"] = len(buffer)
            if buffer is not binary_chunk:
                declaration["uri"] = _format_data_uri(buffer)
    text = json.dumps(asset.document, separators=(",", ":")).encode()
    if not is_binary:
        file.write(text)
        return
    blocks: list[bytes | memoryview] = []
    for chunk_type, data, padding_byte in ((_JSON_CHUNK, text, b" "), (_BINARY_CHUNK, binary_chunk, b"\0")):
        if data is not None:
            padding = padding_byte * (-len(data) % _ALIGNMENT)
            blocks += [_pack_length(len(data) + len(padding)) + chunk_type, data, padding]
    length = _GLB_HEADER.size + sum(map(len, blocks)) + len(asset.unknown_chunks)
    file.writelines([_GLB_MAGIC, _pack_length(2), _pack_length(length), *blocks, asset.unknown_chunks])


def _pack_length(length: int) -> bytes:
    if length >= 1 << 32:
        raise EmbeddingError(f"glb stores less than 4 GiB, got {length:,} bytes; write a .spz.glb or a .ply")
    return length.to_bytes(4, "little")


def _format_data_uri(data: bytes | memoryview, media_type: str | None = None) -> str:
    return f"data:{media_type or 'application/octet-stream'};base64,{base64.b64encode(data).decode()}"

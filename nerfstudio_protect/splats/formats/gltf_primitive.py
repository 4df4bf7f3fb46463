"""One KHR_gaussian_splatting primitive, in its own frame: plain accessors, or an spz stream in a buffer view."""

from collections.abc import Callable
from io import BytesIO

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import quantization, spz
from nerfstudio_protect.splats.formats.gltf_container import GltfAsset, JsonObject, compute_bounds
from nerfstudio_protect.splats.formats.limits import check_decoded_size
from nerfstudio_protect.splats.formats.source_data import find_differences
from nerfstudio_protect.splats.formats.stored_file import open_buffer
from nerfstudio_protect.splats.scene import (
    SH_COEFFICIENT_COUNTS,
    Splats,
    colors_to_sh_dc,
    opacities_to_gains,
    opacities_to_logits,
)

EXTENSION = "KHR_gaussian_splatting"
SPZ_EXTENSION = "KHR_gaussian_splatting_compression_spz_2"
_DRAFT_SPZ_EXTENSION = "KHR_spz_gaussian_splats_compression"
"""The predecessor of both, which 3D Tiles from 2025 use."""
_SPZ_VERSION = 3
"""The newest file version that release 2 of Niantic's library, which SPZ_EXTENSION names, can decode."""

_POSITION, _COLOR = "POSITION", "COLOR_0"
_ROTATION, _SCALE, _OPACITY, _SH_DC, *_SH_REST = (
    f"{EXTENSION}:{name}"
    for name in (
        "ROTATION",
        "SCALE",
        "OPACITY",
        *(f"SH_DEGREE_{degree}_COEF_{index}" for degree in range(5) for index in range(2 * degree + 1)),
    )
)
_FLOAT, _UNSIGNED_BYTE, _POINTS_MODE, _ARRAY_BUFFER = 5126, 5121, 0, 34962


def is_gaussian_primitive(primitive: JsonObject) -> bool:
    """Return whether `primitive` contains Gaussians."""
    return bool({EXTENSION, _DRAFT_SPZ_EXTENSION} & set(primitive.get("extensions", {})))


def find_spz_view(primitive: JsonObject) -> int | None:
    """Return the index of the buffer view with the spz stream of `primitive`, or None if it is not compressed."""
    extensions = primitive["extensions"] | primitive["extensions"].get(EXTENSION, {}).get("extensions", {})
    compression = extensions.get(SPZ_EXTENSION) or extensions.get(_DRAFT_SPZ_EXTENSION)
    return compression["bufferView"] if compression else None


def get_stored_size(asset: GltfAsset, primitive: JsonObject) -> int:
    """Return a lower bound on the bytes of buffer that `primitive` occupies."""
    if (view_index := find_spz_view(primitive)) is not None:
        return len(asset.get_view_data(view_index))
    return 3 * asset.document["accessors"][primitive["attributes"][_POSITION]]["count"]


def decode_primitive(asset: GltfAsset, primitive: JsonObject) -> Splats:
    """Decode the Gaussians of `primitive`, or raise UnreadableFileError if an attribute is missing or malformed."""
    if (view_index := find_spz_view(primitive)) is not None:
        data = asset.get_view_data(view_index)
        return spz.decode_stream(open_buffer(data), len(data))
    attributes = _get_attributes(primitive)
    row_count = asset.document["accessors"][attributes[_POSITION]]["count"]
    sh_count = sum(name in attributes for name in _SH_REST)
    if sh_count not in SH_COEFFICIENT_COUNTS:
        raise UnreadableFileError(f"a primitive has {sh_count} higher SH attributes, expected 0, 3, 8, 15 or 24")
    check_decoded_size(row_count, sh_count)

    def read_attribute(name: str, component_count: int) -> np.ndarray:
        if name not in attributes:
            raise UnreadableFileError(f"a primitive lacks the attribute {name}")
        values = asset.read_accessor(attributes[name])
        if values.shape != (row_count, component_count):
            raise UnreadableFileError(f"{name} has shape {values.shape}, expected {(row_count, component_count)}")
        return values

    means = read_attribute(_POSITION, 3)
    # Drafts of the extension store the base color and the opacity only in COLOR_0.
    sh_dc = read_attribute(_SH_DC, 3) if _SH_DC in attributes else colors_to_sh_dc(read_attribute(_COLOR, 4)[:, :3])
    opacities = read_attribute(_OPACITY, 1)[:, 0] if _OPACITY in attributes else read_attribute(_COLOR, 4)[:, 3]
    scales = read_attribute(_SCALE, 3)
    sh_rest = np.array([read_attribute(name, 3) for name in _SH_REST[:sh_count]], np.float32)
    return Splats(
        means,
        quantization.decode_discs(scales if _has_log_scales(scales) else np.log(scales)),
        read_attribute(_ROTATION, 4)[:, [3, 0, 1, 2]],
        opacities_to_logits(opacities),
        sh_dc,
        sh_rest.reshape(sh_count, row_count, 3).transpose(1, 0, 2),
        opacity_gains=opacities_to_gains(opacities),
    )


def _get_attributes(primitive: JsonObject) -> dict[str, int]:
    """Return the accessor indices by attribute name. Drafts use an underscore as the prefix."""
    attributes = primitive["attributes"]
    return {f"{EXTENSION}:{name[1:]}": index for name, index in attributes.items() if name[0] == "_"} | attributes


def _has_log_scales(scales: np.ndarray) -> bool:
    """Detect the drafts that store logarithms, since linear scales cannot be negative."""
    return bool(np.mean(scales[:4096] < 0) > 0.5)


def update_primitive(asset: GltfAsset, primitive: JsonObject, new_splats: Splats, old_splats: Splats | None) -> None:
    """Store the values of `new_splats` that differ from `old_splats` in `primitive`. Its buffers must be writable."""
    attributes = _get_attributes(primitive)
    if (view_index := find_spz_view(primitive)) is not None:
        stream = BytesIO()
        spz.encode_stream(new_splats, stream, _SPZ_VERSION)
        asset.replace_view_data(view_index, stream.getvalue())
        if old_splats is None or new_splats.means is not old_splats.means:
            stream.seek(0)
            means = spz.decode_stream(stream, len(stream.getvalue())).means
            asset.document["accessors"][attributes[_POSITION]].update(compute_bounds(means))
        return
    has_log_scales = _has_log_scales(asset.read_accessor(attributes[_SCALE]))
    encoders: dict[str, tuple[str, Callable[..., np.ndarray]]] = {
        _POSITION: ("means", lambda splats: splats.means),
        _ROTATION: ("quats", lambda splats: quantization.normalize_quats(splats.quats)[:, [1, 2, 3, 0]]),
        _SCALE: ("log_scales", lambda splats: splats.log_scales if has_log_scales else np.exp(splats.log_scales)),
        _OPACITY: ("opacity_logits", lambda splats: splats.unclamped_opacities[:, None]),
        _SH_DC: ("sh_dc", lambda splats: splats.sh_dc),
    }
    for index, name in enumerate(_SH_REST):
        encoders[name] = ("sh_rest", lambda splats, index=index: splats.sh_rest[:, index])
    for name, (field, encode) in encoders.items():
        if name in attributes and (old_splats is None or getattr(new_splats, field) is not getattr(old_splats, field)):
            values = encode(new_splats)
            asset.write_accessor(
                attributes[name], values, old_splats is None or find_differences(values, encode(old_splats))
            )
    if _COLOR in attributes:
        # The point cloud fallback must not keep the unmarked colors. Adding the delta preserves its color space.
        stored_colors = asset.read_accessor(attributes[_COLOR])
        color_deltas = (_compute_rgba(new_splats) - (0 if old_splats is None else _compute_rgba(old_splats)))[
            :, : stored_colors.shape[1]
        ]
        asset.write_accessor(attributes[_COLOR], np.clip(stored_colors + color_deltas, 0, 1), np.abs(color_deltas) > 0)


def _compute_rgba(splats: Splats) -> np.ndarray:
    return np.column_stack([splats.colors.clip(0, 1), splats.opacities])


def create_asset(splats: Splats, is_compressed: bool) -> GltfAsset:
    """Return an asset with one node and one primitive for the finite `splats`, as spz if `is_compressed`."""
    accessor_types = {
        _POSITION: "VEC3",
        _COLOR: "VEC4",
        _ROTATION: "VEC4",
        _SCALE: "VEC3",
        _OPACITY: "SCALAR",
        _SH_DC: "VEC3",
    }
    accessor_types |= dict.fromkeys(_SH_REST[: splats.sh_rest.shape[1]], "VEC3")
    accessors: list[JsonObject] = []
    views: list[JsonObject] = [{"buffer": 0, "byteLength": 0}] if is_compressed else []
    buffer_size = 0
    for name, accessor_type in accessor_types.items():
        encoding = (
            {"componentType": _UNSIGNED_BYTE, "normalized": True} if name == _COLOR else {"componentType": _FLOAT}
        )
        accessors.append({"type": accessor_type, "count": len(splats), **encoding})
        if not is_compressed:
            size = len(splats) * (4 if name in (_COLOR, _OPACITY) else 16 if name == _ROTATION else 12)
            accessors[-1]["bufferView"] = len(views)
            views.append({"buffer": 0, "byteOffset": buffer_size, "byteLength": size, "target": _ARRAY_BUFFER})
            buffer_size += size
    accessors[0]["min"] = None  # POSITION must have bounds, which update_primitive computes.
    extension: JsonObject = {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}
    primitive = {
        "attributes": {name: index for index, name in enumerate(accessor_types)},
        "mode": _POINTS_MODE,
        "extensions": {EXTENSION: extension},
    }
    document = {
        "asset": {"version": "2.0", "generator": "nerfstudio-protect"},
        "extensionsUsed": [EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{}],
    }
    if is_compressed:
        extension["extensions"] = {SPZ_EXTENSION: {"bufferView": 0}}
        document["extensionsUsed"] = document["extensionsRequired"] = [EXTENSION, SPZ_EXTENSION]
    asset = GltfAsset(document, [memoryview(bytearray(buffer_size))])
    update_primitive(asset, primitive, splats, None)
    return asset

"""glTF and glb assets with KHR_gaussian_splatting, as one scene of all their Gaussian primitives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import limits, quantization, registry
from nerfstudio_protect.splats.formats.gltf_container import (
    GltfAsset,
    JsonObject,
    MeshInstance,
    find_mesh_instances,
    inline_images,
    list_external_buffers,
    read_asset,
    write_asset,
)
from nerfstudio_protect.splats.formats.gltf_primitive import (
    EXTENSION,
    create_asset,
    decode_primitive,
    find_spz_view,
    get_stored_size,
    is_gaussian_primitive,
    update_primitive,
)
from nerfstudio_protect.splats.formats.source_data import (
    CompositeSourceData,
    ScenePart,
    collect_parts,
    get_source_data,
    merge_parts,
    set_lod_level,
)
from nerfstudio_protect.splats.formats.stored_file import StoredFile
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.splats.similarity import Similarity

_GLTF_TO_PLY = np.diag([-1.0, -1.0, 1.0, 1.0])
"""From left-up-front to right-down-front axes. It is its own inverse."""
_MAX_ANISOTROPY = 1.01
"""The largest ratio between the singular values of a node transform that counts as a uniform scale."""


@dataclass(frozen=True)
class _StoredGaussians:
    """A primitive, and the instances of all primitives that share its data."""

    primitive: JsonObject
    instances: list[MeshInstance]


@dataclass(frozen=True, eq=False)
class GltfSourceData(CompositeSourceData):
    asset: GltfAsset
    file: StoredFile
    gaussian_sets: list[_StoredGaussians]

    def get_formats(self) -> tuple[registry.SplatFormat, ...]:
        is_json = registry.find_format_by_name(self.file.base_name) is registry.GLTF
        formats = (registry.GLTF, registry.GLB) if is_json else (registry.GLB, registry.GLTF)
        is_compressed = all(find_spz_view(entry.primitive) is not None for entry in self.gaussian_sets)
        return (*formats, registry.SPZ_GLB) if is_compressed else formats

    def list_other_content(self) -> list[str]:
        document = self.asset.document
        primitives = [primitive for mesh in document["meshes"] for primitive in mesh["primitives"]]
        counts = {"mesh primitives": sum(not is_gaussian_primitive(primitive) for primitive in primitives)}
        counts |= {name: len(document.get(name, [])) for name in ("animations", "cameras")}
        return [f"the source's {name} ({count:,})" for name, count in counts.items() if count]

    def get_unconvertible_reason(self) -> str | None:
        for entry in self.gaussian_sets:
            extension = entry.primitive["extensions"].get(EXTENSION, {})
            if len(entry.instances) > 1 or "indices" in entry.primitive:
                return "Gaussians that are instanced or indexed"
            if entry.instances and not _is_similarity(entry.instances[0].world_matrix):
                return "a node transform that scales its axes differently"
            for name, default in (("kernel", "ellipse"), ("colorSpace", "srgb_rec709_display")):
                if extension.get(name, default) != default:
                    return f"the {name} {extension[name]!r}"
        return None


def list_files(file: StoredFile) -> list[StoredFile]:
    """Return the external buffers of `file`, or raise UnreadableFileError if one is missing."""
    return list_external_buffers(file)


def read_scene(file: StoredFile) -> Splats:
    """Decode all Gaussian primitives of `file` into the axes of PLY, with their node transforms applied.

    Each stored Gaussian is one row, in the pose of its first instance. Primitives outside the default scene, such as
    those of MSFT_lod, are level of detail 1.

    Raises:
        UnreadableFileError: `file` is invalid, or has no Gaussian primitive.
    """
    asset = read_asset(file)
    gaussian_sets = _find_gaussian_sets(asset.document)
    if not gaussian_sets:
        raise UnreadableFileError(
            f"the file is a mesh, not a Gaussian splat: no primitive has the {EXTENSION} extension"
        )
    # Overlapping primitives would decode to many times the size of the file.
    stored_size = sum(get_stored_size(asset, entry.primitive) for entry in gaussian_sets)
    limits.check_size("the primitive data", stored_size, sum(len(buffer or b"") for buffer in asset.buffers))
    parts = collect_parts(_decode_parts(asset, gaussian_sets))
    return GltfSourceData(merge_parts(parts), parts, asset, file, gaussian_sets).create_splats()


def _find_gaussian_sets(document: JsonObject) -> list[_StoredGaussians]:
    limits.check_count("nodes", len(document.get("nodes", [])), limits.MAX_MEMBERS)
    instances = find_mesh_instances(document)
    gaussian_sets: dict[object, _StoredGaussians] = {}
    for mesh_index, mesh in enumerate(document.get("meshes", [])):
        for primitive in filter(is_gaussian_primitive, mesh["primitives"]):
            view_index = find_spz_view(primitive)
            data_key = frozenset(primitive["attributes"].items()) if view_index is None else view_index
            entry = gaussian_sets.setdefault(data_key, _StoredGaussians(primitive, []))
            entry.instances.extend(instances.get(mesh_index, [])[:2])
            limits.check_count("Gaussian primitives", len(gaussian_sets), limits.MAX_SCENE_PARTS)
    return list(gaussian_sets.values())


def _decode_parts(asset: GltfAsset, gaussian_sets: list[_StoredGaussians]) -> Iterator[ScenePart]:
    for entry in gaussian_sets:
        splats = decode_primitive(asset, entry.primitive)
        if not any(instance.is_in_default_scene for instance in entry.instances):
            splats = set_lod_level(splats, 1)
        matrix = entry.instances[0].world_matrix if entry.instances else np.eye(4)
        # A node that is scaled to zero, for example until an animation starts, must still be decoded.
        if not np.isfinite(matrix).all() or not 1e-12 < np.linalg.norm(matrix[:3, :3]) < 1e12:
            matrix = np.eye(4)
        yield ScenePart(splats, Similarity.from_matrix(_GLTF_TO_PLY @ matrix))


def _is_similarity(matrix: np.ndarray) -> bool:
    return bool(np.isfinite(matrix).all() and np.linalg.cond(matrix[:3, :3]) <= _MAX_ANISOTROPY)


def write_glb(splats: Splats, file: BinaryIO) -> None:
    """Encode `splats` to `file` as glb, or raise EmbeddingError if their positions need more than float32."""
    write_asset(_encode_asset(splats, registry.GLB), file, is_binary=True)


def write_spz_glb(splats: Splats, file: BinaryIO) -> None:
    """Encode `splats` to `file` as glb with spz compression, or raise EmbeddingError if spz cannot store them."""
    write_asset(_encode_asset(splats, registry.SPZ_GLB), file, is_binary=True)


def write_gltf(splats: Splats, file: BinaryIO) -> None:
    """Encode `splats` to `file` as self-contained glTF, or raise EmbeddingError as `write_glb` does."""
    write_asset(_encode_asset(splats, registry.GLTF), file, is_binary=False)


def _encode_asset(splats: Splats, splat_format: registry.SplatFormat) -> GltfAsset:
    source = get_source_data(splats, GltfSourceData)
    if source is None or splat_format not in source.get_formats():
        sanitized_splats = quantization.sanitize_splats(splats)
        quantization.check_positions(sanitized_splats, sanitized_splats.means, splat_format.name)
        sh_rest = quantization.clip_magnitudes(splats.sh_rest)
        sanitized_splats = replace(
            sanitized_splats, sh_rest=sh_rest, antialiased=splats.antialiased, opacity_gains=None
        )
        local_splats = Similarity.from_matrix(_GLTF_TO_PLY).transform_splats(sanitized_splats)
        return create_asset(local_splats, is_compressed=splat_format is registry.SPZ_GLB)
    asset = source.asset.clone_writable()
    for entry, part, updated_splats in zip(
        source.gaussian_sets, source.parts, source.split_splats(splats), strict=True
    ):
        update_primitive(asset, entry.primitive, updated_splats, part.splats)
    inline_images(asset, source.file)
    return asset

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nerfstudio_protect.errors import EmbeddingError
from nerfstudio_protect.splats.attacks import apply_similarity_transform
from nerfstudio_protect.splats.formats import check_conversion, read_splats, stored_files, write_splats
from tests.formats.scenes import (
    TOLERANCES,
    assert_close,
    assert_equal,
    assert_unreadable,
    generate_scene,
    perturb_carriers,
    write_and_read,
)
from tests.formats.writers import encode_splats, join_glb, split_glb

SCENE = generate_scene(50, degree=0)
ATTRIBUTE_PREFIX = "KHR_gaussian_splatting:"
ROTATION = Rotation.from_rotvec([0.3, -1.0, 0.5])
TRIANGLE_BYTES = np.eye(3, dtype="<f4").tobytes()


def create_asset(suffixes):
    """Return a document and its buffer with one Gaussian node per suffix below a transformed root, and a triangle."""
    root = {"rotation": ROTATION.as_quat().tolist(), "scale": [2, 2, 2], "translation": [1, 2, 3], "children": []}
    document = {"asset": {"version": "2.0"}, "scenes": [{"nodes": [0]}], "nodes": [root], "meshes": []}
    document |= {"accessors": [], "bufferViews": [], "extensions": {"VENDOR_unknown": {"values": [1, None]}}}
    binary = b""
    for index, suffix in enumerate(suffixes):
        part, part_binary = split_glb(encode_splats(generate_scene(50, degree=index, seed=index), suffix))
        (primitive,) = part["meshes"][0]["primitives"]
        primitive["attributes"] = {name: i + len(document["accessors"]) for name, i in primitive["attributes"].items()}
        extension = primitive["extensions"]["KHR_gaussian_splatting"]
        for reference in (*part["accessors"], *extension.get("extensions", {}).values()):
            if "bufferView" in reference:
                reference["bufferView"] += len(document["bufferViews"])
        views = [view | {"byteOffset": view.get("byteOffset", 0) + len(binary)} for view in part["bufferViews"]]
        document["bufferViews"] += views
        document["accessors"] += part["accessors"]
        document["meshes"] += part["meshes"]
        root["children"].append(len(document["nodes"]))
        document["nodes"].append({"mesh": index, "translation": [index, 0, 0], "extras": {"id": index}})
        binary += part_binary
    triangle = {"attributes": {"POSITION": len(document["accessors"])}, "material": 0}
    document["meshes"].append({"primitives": [triangle]})
    accessor = {"bufferView": len(document["bufferViews"]), "componentType": 5126, "count": 3, "type": "VEC3"}
    document["accessors"].append(accessor)
    document["bufferViews"].append({"buffer": 0, "byteOffset": len(binary), "byteLength": len(TRIANGLE_BYTES)})
    document |= {"materials": [{"name": "steel"}], "buffers": [{"byteLength": len(binary + TRIANGLE_BYTES)}]}
    return document, binary + TRIANGLE_BYTES


def write_glb(path, document, binary):
    path.write_bytes(join_glb(document, binary))
    return path


def test_node_transforms_are_applied(tmp_path):
    splats = read_splats(write_glb(tmp_path / "a.glb", *create_asset([".glb"])))
    gltf_to_ply = Rotation.from_euler("z", 180, degrees=True)
    expected = apply_similarity_transform(SCENE, gltf_to_ply * ROTATION * gltf_to_ply, 2, gltf_to_ply.apply([1, 2, 3]))
    assert_close(splats, expected, TOLERANCES[".glb"])


@pytest.mark.parametrize("suffixes", [[".glb", ".glb"], [".spz.glb", ".spz.glb", ".glb"]])
def test_marking_preserves_nodes_meshes_materials_and_extensions(suffixes, tmp_path):
    document, binary = create_asset(suffixes)
    splats = read_splats(write_glb(tmp_path / "a.glb", document, binary))
    assert len(splats) == 50 * len(suffixes)
    assert check_conversion(splats, "b.glb") == []
    assert check_conversion(splats, "b.ply") == ["PLY cannot store the source's mesh primitives (1)"]
    marked_splats = perturb_carriers(splats)
    decoded_splats = write_and_read(marked_splats, tmp_path / "b.glb")
    assert_close(decoded_splats, marked_splats, TOLERANCES[suffixes[0]])
    assert_equal(decoded_splats, splats, ["means", "quats", "sh_rest"])
    new_document, new_binary = split_glb((tmp_path / "b.glb").read_bytes())
    offsets = [view["byteOffset"] for view in new_document["bufferViews"]]
    assert new_binary[offsets[-1] :] == TRIANGLE_BYTES
    assert not any(offset % 4 for offset in offsets)
    assert len(new_binary) < 1.05 * len(binary)
    assert new_document | {"bufferViews": 0, "buffers": 0} == document | {"bufferViews": 0, "buffers": 0}


def test_fallback_colors_are_marked_too(tmp_path):
    marked_splats = perturb_carriers(write_and_read(SCENE, tmp_path / "a.glb"))
    document, binary = split_glb(encode_splats(marked_splats, ".glb"))
    colors = np.frombuffer(binary, "u1", 200, document["bufferViews"][1]["byteOffset"]).reshape(50, 4) / 255
    np.testing.assert_allclose(
        colors, np.column_stack([marked_splats.colors, marked_splats.opacities]), atol=1.01 / 255
    )


def test_interleaved_quantized_and_draft_attributes_round_trip(tmp_path):
    rows = np.zeros(50, [("position", "<f4", 3), ("rotation", "<i2", 4), ("color", "u1", 4), ("scale", "<f4", 3)])
    rows["position"], rows["scale"] = SCENE.means * [-1, -1, 1], SCENE.log_scales
    rows["rotation"] = [0, 0, 32767, 0]
    rows["color"] = np.rint(np.column_stack([SCENE.colors, SCENE.opacities]) * 255)
    document, _ = split_glb(encode_splats(SCENE, ".glb"))
    layouts = [(0, 5126, "VEC3"), (12, 5122, "VEC4"), (20, 5121, "VEC4"), (24, 5126, "VEC3")]
    common_properties = {"bufferView": 0, "count": 50, "normalized": True}
    document["accessors"] = [
        common_properties | dict(zip(("byteOffset", "componentType", "type"), x, strict=True)) for x in layouts
    ]
    document["bufferViews"] = [{"buffer": 0, "byteLength": rows.nbytes, "byteStride": rows.itemsize}]
    document["meshes"][0]["primitives"][0]["attributes"] = {"POSITION": 0, "_ROTATION": 1, "COLOR_0": 2, "_SCALE": 3}
    splats = read_splats(write_glb(tmp_path / "a.glb", document, rows.tobytes()))
    assert_close(splats, replace(SCENE, quats=np.tile([1.0, 0, 0, 0], (50, 1))), TOLERANCES[".splat"])
    marked_splats = perturb_carriers(splats)
    assert_close(write_and_read(marked_splats, tmp_path / "b.glb"), marked_splats, TOLERANCES[".splat"])


def test_external_buffers_and_images_are_embedded_in_the_copy(tmp_path):
    document, binary = create_asset([".glb"])
    document["buffers"][0]["uri"], document["images"] = "data%20file.bin", [{"uri": "albedo.png"}]
    for name, data in {"a.gltf": json.dumps(document).encode(), "data file.bin": binary, "albedo.png": b"abc"}.items():
        (tmp_path / name).write_bytes(data)
    assert stored_files(tmp_path / "a.gltf") == [tmp_path / "a.gltf", tmp_path / "data file.bin"]
    splats = read_splats(tmp_path / "a.gltf")
    (tmp_path / "copies").mkdir()
    for name in ("b.glb", "b.gltf"):
        assert_equal(write_and_read(splats, tmp_path / "copies" / name), splats)
        assert b"data:image/png;base64,YWJj" in (tmp_path / "copies" / name).read_bytes()


@pytest.mark.parametrize("uri", ["../outside.bin", "%2e%2e/outside.bin", "{}/outside.bin", "file://{}/outside.bin"])
def test_buffer_outside_the_directory_is_rejected(uri, tmp_path):
    document, binary = create_asset([".glb"])
    document["buffers"][0]["uri"] = uri.format(tmp_path)
    (tmp_path / "outside.bin").write_bytes(binary)
    (tmp_path / "scene").mkdir()
    (tmp_path / "scene/a.gltf").write_text(json.dumps(document))
    assert_unreadable(tmp_path / "scene/a.gltf", "outside the scene's directory")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([{"mesh": 0}, {"mesh": 0, "translation": [1, 0, 0]}], "instanced"),
        ([{"mesh": 0, "scale": [1, 2, 1]}], "scales its axes differently"),
        ([{"mesh": 0, "scale": [0, 0, 0], "children": [0]}], "scales its axes differently"),
    ],
)
def test_asset_that_only_gltf_can_store_is_marked_but_not_converted(nodes, cause, tmp_path):
    document, binary = split_glb(encode_splats(SCENE, ".glb"))
    marked_splats = perturb_carriers(read_splats(write_glb(tmp_path / "a.glb", document | {"nodes": nodes}, binary)))
    assert len(marked_splats) == len(SCENE)
    assert_close(write_and_read(marked_splats, tmp_path / "b.glb"), marked_splats, TOLERANCES[".glb"])
    with pytest.raises(EmbeddingError, match=cause):
        write_splats(marked_splats, tmp_path / "b.ply")


def test_primitive_outside_the_default_scene_is_a_coarser_level(tmp_path):
    document, binary = create_asset([".glb", ".glb"])
    document["nodes"][0]["children"].pop()
    assert read_splats(write_glb(tmp_path / "a.glb", document, binary)).lod_levels.tolist() == [0] * 50 + [1] * 50


def test_invalid_assets_are_rejected(tmp_path):
    path, (document, binary) = tmp_path / "a.glb", create_asset([".glb"])
    assert_unreadable(write_glb(path, document | {"meshes": document["meshes"][1:]}, binary), "the file is a mesh")
    oversized_document = copy.deepcopy(document)
    oversized_document["accessors"][0]["count"] = 10**7
    assert_unreadable(write_glb(path, oversized_document, binary), "more than the limit")
    (primitive,) = document["meshes"][0]["primitives"]
    aliases = [primitive | {"attributes": primitive["attributes"] | {f"_ID{i}": 0}} for i in range(99)]
    assert_unreadable(write_glb(path, document | {"meshes": [{"primitives": aliases}]}, binary), "more than the limit")
    assert_unreadable(write_glb(path, document | {"extras": [[]] * 2_000_000}, binary), "JSON values are more than")
    del primitive["attributes"][ATTRIBUTE_PREFIX + "SCALE"]
    assert_unreadable(write_glb(path, document, binary), f"lacks the attribute {ATTRIBUTE_PREFIX}SCALE")

"""Identification by content, containers, and the limits on them."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
import zstandard

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import get_copy_name, limits, read_splats, splat_files
from nerfstudio_protect.splats.formats.contents import ItemKind, iter_items, list_paths
from tests.formats.scenes import SUFFIXES, assert_equal, assert_unreadable, encode_image, generate_scene, write_zip
from tests.formats.writers import encode_page, encode_splats, encode_tar, encode_unity_package, write_ksplat

SCENE = generate_scene(100)
PLY_BYTES = encode_splats(SCENE, ".ply")
SOG_BYTES = encode_splats(SCENE, ".sog")
PNG_BYTES = encode_image(np.random.default_rng(0).integers(256, size=(16, 16, 3)), "PNG")


def encode_zip(files):
    return write_zip(io.BytesIO(), files).getvalue()


def get_kinds(data, name):
    return {item.name: item.kind for item in iter_items(io.BytesIO(data), name)}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["scene.bytes", "scene.spz?v=3", "scene.ply", "scene.jpg"])
def test_format_is_identified_by_content(suffix, name, tmp_path):
    (tmp_path / name).write_bytes(encode_splats(SCENE, suffix))
    (tmp_path / f"reference{suffix}").write_bytes(encode_splats(SCENE, suffix))
    assert_equal(read_splats(tmp_path / name), read_splats(tmp_path / f"reference{suffix}"))


def test_ksplat_is_identified_by_content(tmp_path):
    assert len(read_splats(write_ksplat(tmp_path / "download", SCENE))) == len(SCENE)


@pytest.mark.parametrize("name", ["a.splat?v=3", "a.SPLAT.bytes"])
def test_short_splat_file_is_identified_by_its_suffix(name, tmp_path):
    (tmp_path / name).write_bytes(encode_splats(generate_scene(3), ".splat"))
    assert len(read_splats(tmp_path / name)) == 3


@pytest.mark.parametrize(
    ("encode", "member_name"),
    [
        (gzip.compress, ""),
        (bz2.compress, ""),
        (lzma.compress, ""),
        (zstandard.compress, ""),
        (lambda data: encode_zip({"Assets/a": data}), "/Assets/a"),
        (lambda data: encode_tar({"./Assets/a": data}), "/Assets/a"),
        (lambda data: encode_tar({"a.zip": encode_zip({"b": data})}, "gz"), "/a.zip/b"),
        (lambda data: encode_unity_package({"Assets/a.bytes": data}), "/Assets/a.bytes"),
        (lambda data: encode_page(PNG_BYTES, data), "/embedded-2"),
    ],
    ids=["gzip", "bzip2", "xz", "zstd", "zip", "tar", "nested", "unitypackage", "page"],
)
@pytest.mark.parametrize("data", [PLY_BYTES, SOG_BYTES], ids=["ply", "sog"])
def test_scene_in_a_container_has_its_name_content_and_hash(encode, member_name, data, tmp_path):
    path = tmp_path / "pack"
    path.write_bytes(encode(data))
    (item,) = [item for item in iter_items(path) if item.kind is not ItemKind.OTHER]
    assert item.name == f"{path}{member_name}"
    assert item.compute_sha256() == hashlib.sha256(data if member_name else path.read_bytes()).hexdigest()
    assert_equal(item.read_splats(), read_splats(io.BytesIO(data)))
    assert_equal(read_splats(path), item.read_splats())


@pytest.mark.parametrize("name", ["a.splat", "glTF/a.splat", "ply a.splat"])
def test_tar_archive_is_not_identified_as_its_first_member(name):
    data = encode_tar({name: encode_splats(generate_scene(3000), ".splat"), "b": PLY_BYTES})
    assert get_kinds(data, "pack") == {f"pack/{name}": ItemKind.SCENE, "pack/b": ItemKind.SCENE}


def test_each_member_has_a_kind_and_errors_do_not_end_the_iteration():
    members = {
        "model.fbx": (b"Kaydara FBX Binary", ItemKind.UNREADABLE),
        "model.obj": (b"v 0 0 0", ItemKind.UNREADABLE),
        "renamed.bin": (b"7z\xbc\xaf\x27\x1c", ItemKind.UNREADABLE),
        "truncated.zip": (encode_zip({"a.ply": PLY_BYTES})[:-30], ItemKind.UNREADABLE),
        "empty.spz": (b"", ItemKind.UNREADABLE),
        "error.sog": (b"<html>404</html>", ItemKind.UNREADABLE),
        "__MACOSX/._a.ply": (b"\x00\x05\x16\x07" + bytes(50), ItemKind.OTHER),
        "notes.txt": (b"text", ItemKind.OTHER),
        "log.gz": (gzip.compress(b"text"), ItemKind.OTHER),
        "meta.json": (b'{"title": "pack"}', ItemKind.OTHER),
        "report.html": (encode_page(PNG_BYTES), ItemKind.OTHER),
        "preview": (PNG_BYTES, ItemKind.IMAGE),
        "trailer": (b"\x00\x00\x00\x18ftypisom", ItemKind.VIDEO),
        ".hidden": (PLY_BYTES, ItemKind.SCENE),
    }
    data = encode_zip({name: content for name, (content, _) in members.items()})
    assert get_kinds(data, "pack.zip") == {f"pack.zip/{name}": kind for name, (_, kind) in members.items()}
    with next(item for item in iter_items(io.BytesIO(data)) if item.kind is ItemKind.IMAGE).open() as stream:
        stream.seek(1)
        assert stream.read() == PNG_BYTES[1:]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_no_member_is_shadowed_by_a_duplicate_name_or_a_sog_index(tmp_path):
    path = tmp_path / "a.sog"
    path.write_bytes(SOG_BYTES)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("extra.webp", PLY_BYTES)
        archive.writestr("extra.webp", b"\x00\x05\x16\x07")
    assert [item.name for item in iter_items(path) if item.kind is ItemKind.SCENE] == [f"{path}", f"{path}/extra.webp"]
    assert_unreadable(path, "2 scenes")


def test_member_names_and_links_do_not_access_the_file_system(tmp_path, monkeypatch):
    (tmp_path / "outside.ply").write_bytes(PLY_BYTES)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with tarfile.open("pack.tar", "w") as archive:
        link = tarfile.TarInfo("link.ply")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "outside.ply")
        archive.addfile(link)
    write_zip("pack.zip", {"../escaped.ply": PLY_BYTES, str(tmp_path / "absolute.ply"): PLY_BYTES})
    paths = sorted(tmp_path.rglob("*"))
    assert [len(item.read_splats()) for item in iter_items("pack.zip")] == [100, 100]
    assert [item.kind for item in iter_items("pack.tar")] == [ItemKind.OTHER]
    assert sorted(tmp_path.rglob("*")) == paths


def test_encrypted_member_is_unreadable():
    data = bytearray(encode_zip({"a.ply": PLY_BYTES}))
    data[data.rindex(b"PK\x01\x02") + 8] |= 1
    with pytest.raises(UnreadableFileError, match="encrypted"):
        read_splats(io.BytesIO(data))


def test_nesting_depth_is_limited():
    data = PLY_BYTES
    for _ in range(limits.MAX_NESTING_DEPTH):
        data = encode_zip({"a": data})
    assert_equal(read_splats(io.BytesIO(data)), SCENE)
    with pytest.raises(UnreadableFileError, match="nested deeper than the limit of 6"):
        read_splats(io.BytesIO(gzip.compress(data)))


@pytest.mark.parametrize("encode", [encode_zip, encode_tar, lambda files: encode_page(*files.values())])
def test_member_count_is_limited(encode, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEMBERS", 5)
    with pytest.raises(UnreadableFileError, match="6 members are more than the limit of 5"):
        read_splats(io.BytesIO(encode({str(index): PNG_BYTES for index in range(9)})))


@pytest.mark.parametrize(
    "encode",
    [
        gzip.compress,
        lambda data: encode_zip({"a.ply": data}),
        lambda data: encode_zip({str(index): gzip.compress(data[: len(data) // 8]) for index in range(8)}),
    ],
    ids=["gzip", "zip", "sum of nested members"],
)
def test_inflated_size_is_limited(encode, monkeypatch):
    monkeypatch.setattr(limits, "INFLATION_ALLOWANCE_BYTES", 1 << 20)
    with pytest.raises(UnreadableFileError, match="more than the limit of"):
        read_splats(io.BytesIO(encode(bytes(8 << 20))))


def test_directory_listing_contains_only_scenes(tmp_path):
    scenes = ["B.PLY", "a.compressed.ply", "deep/er/step-9.ckpt", "deep/x.Spz", "x.sog", "x.splat"]
    other_names = ["._B.PLY", ".partial-1/a.ply", "notes.txt", "dataset/meta.json", "dataset/a.webp", "pack.zip"]
    for name in [*scenes, *other_names, "corrupt/meta.json", "corrupt/means_l.webp", "renamed/meta.json"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "renamed/meta.json").write_text('{"means": {}, "quats": {}}')
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert splat_files(tmp_path) == sorted(tmp_path / name for name in [*scenes, "corrupt", "renamed"])
    assert list_paths(tmp_path) == sorted(path for path in tmp_path.rglob("*") if path.is_file())
    for name in ("renamed", "renamed/meta.json", "notes.txt", "missing.ply"):
        assert splat_files(tmp_path / name) == [tmp_path / name]


def test_link_to_another_directory_is_reported(tmp_path):
    (tmp_path / "uploads").mkdir()
    (tmp_path / "other").mkdir()
    (tmp_path / "uploads/link").symlink_to(tmp_path / "other")
    (path,) = list_paths(tmp_path / "uploads")
    (item,) = iter_items(tmp_path / "uploads")
    assert (path, item.kind) == (tmp_path / "uploads/link", ItemKind.UNREADABLE)


def test_paths_without_a_scene_are_rejected(tmp_path):
    assert_unreadable(tmp_path / "missing.ply", "no such file")
    assert_unreadable(tmp_path, "directory")
    (tmp_path / "a.txt").write_text("text")
    assert_unreadable(tmp_path / "a.txt", "not in a supported splat format")
    (tmp_path / "error.splat").write_text("Error 404: the file is not here." * 9)
    assert_unreadable(tmp_path / "error.splat", "not a .splat")
    os.mkfifo(tmp_path / "pipe.ply")
    assert_unreadable(tmp_path / "pipe.ply", "empty")


def test_copy_name_has_a_writable_suffix(tmp_path):
    (tmp_path / "a.bytes").write_bytes(encode_splats(SCENE, ".spz"))
    write_ksplat(tmp_path / "b.ksplat", SCENE)
    names = {"a.bytes": "a.spz", "b.ksplat": "b.ply", "c.ckpt": "c.ply", "d.Compressed.PLY": "d.Compressed.PLY"}
    assert {name: get_copy_name(tmp_path / name) for name in names} == names
    assert get_copy_name(tmp_path / "f.sog.gz") == "f.sog"
    assert get_copy_name(tmp_path / "e.spz.glb", ".sog") == "e.sog"


def test_registry_does_not_import_numpy():
    code = "import sys, nerfstudio_protect.splats.formats.registry; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

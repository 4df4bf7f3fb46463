"""`embed` for one copy, and the underlying issuing transaction."""

import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from plyfile import PlyData

from nerfstudio_protect import embed
from nerfstudio_protect.errors import ConflictingMarkError, InvalidArgumentError, LedgerError, UnreadableFileError
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.watermark.issuer import Issuer
from nerfstudio_protect.watermark.ledger import Ledger, compute_sha256
from nerfstudio_protect.watermark.ledger.integrity import check_ledger
from nerfstudio_protect.watermark.radiance.field import RadianceField
from nerfstudio_protect.watermark.schemes import KeyedScheme, confirm_mark
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.formats.writers import write_streamed_sog
from tests.watermark.ledger.helpers import FORMAT_1_DIRECTORY, append_buyers, copy_format_1_key
from tests.watermark.scenes import generate_splats

pytestmark = pytest.mark.usefixtures("key_workspace")

BUYER = "ACME, order 1042"
KEY_OPTIONS = ("--key", "studio.key")


@pytest.fixture
def sold_copy(key_workspace):
    return embed("scene.ply", "sold.ply", key_workspace, BUYER)


def read_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("suffix", [".ply", ".compressed.ply", ".spz", ".splat", ".sog", ".glb"])
def test_every_format_is_written_and_recorded(suffix, key_workspace, run_cli):
    path = Path(f"Café copy{suffix.upper()}")
    assert run_cli("embed", "scene.ply", "-o", path, *KEY_OPTIONS, "--payload", "FFFFFFFFFFFFFFFE")[0] == 0
    confirm_mark(read_splats(path), key_workspace, 0xFFFFFFFFFFFFFFFE, str(path))
    (entry,) = Ledger(key_workspace).entries()
    assert (entry.payload, entry.message, entry.output) == ("fffffffffffffffe", None, str(path.absolute()))
    assert (entry.source_sha256, entry.output_sha256) == (compute_sha256([Path("scene.ply")]), compute_sha256([path]))


@pytest.mark.parametrize(
    ("options", "layers", "expected_gain"), [((), ("native", "radiance"), 1), (("--no-radiance",), ("native",), 0)]
)
def test_radiance_layer_is_added_by_default(options, layers, expected_gain, key_workspace, run_cli):
    write_splats(original := generate_splats(30_000), "large.ply")
    run_cli("embed", "large.ply", "-o", "sold.ply", *KEY_OPTIONS, "--message", BUYER, *options)
    (entry,) = Ledger(key_workspace).entries()
    seed = derive_seeds(key_workspace, [int(entry.payload, 16)])
    field = RadianceField(original, entry.source_sha256, seed).evaluate(original.means, original.colors)
    gain = np.sum((read_splats("sold.ply").colors - original.colors) * field) / np.sum(field**2)
    assert (entry.layers, gain) == (layers, pytest.approx(expected_gain, abs=0.2))


@pytest.mark.parametrize("variant", [{"text": True}, {"byte_order": ">"}])
def test_ply_variant_gets_the_same_native_mark(variant, key_workspace):
    ply = PlyData.read("scene.ply")
    PlyData(ply.elements, **variant).write("variant.ply")
    for name in ("scene", "variant"):
        embed(f"{name}.ply", f"{name}-sold.ply", key_workspace, BUYER, radiance=False)
    np.testing.assert_array_equal(
        *(PlyData.read(f"{name}-sold.ply")["vertex"].data.tolist() for name in ("scene", "variant"))
    )


def test_cameras_option_is_passed_to_the_refined_scheme(run_cli, monkeypatch):
    camera_counts = []

    def mark_without_refinement(scheme, *arguments):
        camera_counts.append(len(scheme.cameras))
        return KeyedScheme().mark_splats(*arguments)

    monkeypatch.setattr(
        "nerfstudio_protect.watermark.refined_scheme.RefinedScheme.mark_splats", mark_without_refinement
    )
    frames = [{"transform_matrix": np.eye(4).tolist()}] * 3
    Path("transforms.json").write_text(json.dumps({"w": 64, "h": 64, "fl_x": 50, "fl_y": 50, "frames": frames}))
    options = ("--message", "a", "--refine", "--cameras", "transforms.json")
    assert (run_cli("embed", "scene.ply", "-o", "out.ply", *KEY_OPTIONS, *options)[0], camera_counts) == (0, [3])


def test_non_finite_rows_are_counted(run_cli):
    splats = generate_splats(1000)
    splats.means[:3] = np.nan
    write_splats(splats, "non-finite.ply")
    assert (
        "\n3 Gaussians have" in run_cli("embed", "non-finite.ply", "-o", "out.ply", *KEY_OPTIONS, "--message", "a")[1]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sold.ply -o out.ply --message Other", BUYER),
        ("scene.ply -o ./scene.ply --message a --overwrite", "it is an input"),
        ("scene.ply -o link.ply --message a --overwrite", "it is an input"),
        ("scene.ply -o key.ply --message a --overwrite", "a key or a ledger"),
        ("scene.ply -o tiny.ply --message a", "--overwrite"),
        ("scene.ply -o sold.ply --message Other", "--overwrite"),
        ("scene.ply -o out.obj --message a", "out.obj"),
        ("scene.ply -o no/out.ply --message a", "does not exist"),
        ("missing.ply -o out.ply --message a", "cannot read missing.ply"),
        ("tiny.ply -o out.ply --message a", "too few"),
        ("scene.ply -o out.ply --message a --key lost.key", "lost.key"),
        ("scene.ply -o out.ply --message a --key scene.ply", "not a key"),
        ("scene.ply -o out.ply --payload 12", "16 hexadecimal"),
        ("scene.ply -o out.ply --message=", "empty"),
        ("scene.ply -o out.ply --message a --cameras transforms.json", "requires --refine"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_change_no_file(arguments, cause, sold_copy, run_cli):
    write_splats(generate_splats(10), "tiny.ply")
    shutil.copy("studio.key", "key.ply")
    Path("link.ply").symlink_to("scene.ply")
    files_before = read_files()
    exit_status, stdout, stderr = run_cli("embed", *KEY_OPTIONS, *arguments.split())
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr
    assert read_files() == files_before


def test_only_the_same_buyers_copy_of_the_same_original_is_replaced(sold_copy, key_workspace, run_cli):
    options = ("-o", "sold.ply", *KEY_OPTIONS, "--message", BUYER)
    assert run_cli("embed", "scene.ply", *options)[0] == 0
    assert len(Ledger(key_workspace).entries()) == 1
    assert run_cli("embed", "scene.ply", *options, "--no-radiance")[0] == 0
    assert compute_sha256([Path("sold.ply")]) != sold_copy.sha256

    write_splats(generate_splats(2000, seed=1), "other.ply")
    assert run_cli("embed", "other.ply", *options)[0] == 2
    assert run_cli("embed", "other.ply", *options, "--overwrite")[0] == 0
    assert len(read_splats("sold.ply")) == 2000


def test_output_name_is_escaped(run_cli):
    stdout = run_cli("embed", "scene.ply", "-o", "a\x1b[8m\n.ply", *KEY_OPTIONS, "--message", "a")[1]
    assert "\x1b" not in stdout + run_cli("ledger", "studio.key")[1]
    assert stdout.count("\n") == 1


@pytest.mark.parametrize("output_format", [None, "spz", ".sog"])
def test_file_object_receives_the_same_bytes_as_a_path(output_format, key_workspace):
    file = io.BytesIO()
    copy = embed("scene.ply", file, key_workspace, BUYER, format=output_format)
    path = Path("copy." + (output_format or "ply").lstrip("."))
    (entry,) = Ledger(key_workspace).entries()
    embed("scene.ply", path, key_workspace, BUYER)
    assert file.getvalue() == path.read_bytes()
    assert (copy.path, entry.output, entry.output_sha256) == (None, "", compute_sha256([path]))


def test_format_argument_is_rejected_for_a_path(key_workspace):
    with pytest.raises(InvalidArgumentError, match="file object"):
        embed("scene.ply", "out.ply", key_workspace, BUYER, format="spz")


def test_no_copy_exists_unless_its_entry_was_committed(key_workspace, monkeypatch):
    def fail_to_append(*_):
        raise LedgerError("disk is full")

    monkeypatch.setattr(Ledger, "append", fail_to_append)
    files_before, file = read_files(), io.BytesIO()
    for output in ("out.ply", file):
        with pytest.raises(LedgerError, match="disk is full"):
            embed("scene.ply", output, key_workspace, BUYER)
    assert (read_files(), file.getvalue()) == (files_before, b"")


@pytest.mark.parametrize("other_buyer_count", [0, 5000])
def test_converted_copy_is_not_marked_for_another_buyer(other_buyer_count, sold_copy, key_workspace, run_cli):
    append_buyers(key_workspace, range(other_buyer_count))
    write_splats(read_splats("sold.ply"), "converted.spz")
    for output in ("again.ply", "again.spz"):
        embed("converted.spz", output, key_workspace, BUYER)
    assert BUYER in run_cli("embed", "converted.spz", "-o", "out.ply", *KEY_OPTIONS, "--message", "Other")[2]
    assert not Path("out.ply").exists()


def test_converted_learned_copy_is_not_marked_for_another_buyer(run_cli):
    key = copy_format_1_key()
    write_splats(read_splats(FORMAT_1_DIRECTORY / "learned.spz"), "converted.ply")
    exit_status, _, stderr = run_cli(
        "embed", "converted.ply", "-o", "out.ply", "--key", "old.key", "--message", "Other"
    )
    assert exit_status == 2
    assert 'learned mark for "Zoë"' in stderr
    assert embed("scene.ply", "out.ply", key, "Other").path.exists()


def test_original_that_was_issued_to_two_buyers_is_not_searched_again(sold_copy, key_workspace, monkeypatch):
    embed("scene.ply", "second.ply", key_workspace, "second")
    monkeypatch.delattr(KeyedScheme, "find_marks")
    assert embed("scene.ply", "third.ply", key_workspace, "third").path.exists()
    with pytest.raises(ConflictingMarkError, match="second"):
        embed("second.ply", "fourth.ply", key_workspace, "fourth")


def test_reserved_copy_of_a_saved_original_is_listed_once(key_workspace):
    issuer, splats, output = Issuer(key_workspace), read_splats("scene.ply"), Path("release")
    original, buyer = issuer.save_original(splats), issuer.resolve_buyer(BUYER)
    assert issuer.save_original(splats) == issuer.get_saved_original(original.sha256) == original
    assert list(issuer.ledger.originals_directory.iterdir()) == [original.path]
    for _ in range(2):
        issuer.reserve_entry(original, buyer, output)
    assert [(entry.message, entry.output_sha256) for entry in issuer.ledger.entries()] == [(BUYER, None)]

    with issuer.commit_copy(original, buyer, output, ("radiance",)) as temp_path:
        temp_path.mkdir()
        (temp_path / "config.yml").write_text("method_name: nerfacto")
    assert [entry.output_sha256 for entry in issuer.ledger.entries()] == [compute_sha256([output / "config.yml"])]
    assert (check_ledger(issuer.ledger).entry_count, issuer.is_copy(original, buyer, output)) == (2, True)
    (output / "notes.txt").write_text("the user's data")
    assert not issuer.is_copy(original, buyer, output)

    original.path.write_bytes(b"changed")
    with pytest.raises(UnreadableFileError, match="has changed"):
        issuer.get_saved_original(original.sha256)


def test_embed_imports_neither_torch_nor_nerfstudio():
    program = """
import sys
from nerfstudio_protect.cli import main
assert main("embed scene.ply -o out.sog --key studio.key --message a".split()) == 0
print(sorted({"torch", "nerfstudio", "numba", "requests"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize("output_options", [("-o", "out.splat"), ("-o", "sold", "--format", "splat", "--workers", 1)])
def test_format_omissions_are_reported_once(output_options, run_cli):
    Path("buyers.csv").write_text("buyer\na\nb\n")
    buyer_options = ("--buyers", "buyers.csv") if "sold" in output_options else ("--message", "a")
    exit_status, _, stderr = run_cli("embed", "scene.ply", *KEY_OPTIONS, *output_options, *buyer_options)
    assert (exit_status, stderr.count("\n")) == (0, 1)
    assert "cannot store the view-dependent colors" in stderr


def test_copy_that_reads_back_differently_is_not_issued(key_workspace, run_cli, monkeypatch):
    def write_mirrored(splats, path):
        write_splats(replace(splats, means=-splats.means), path)

    monkeypatch.setattr("nerfstudio_protect.watermark.issuer.write_splats", write_mirrored)
    files_before = read_files()
    assert (
        "would change the position" in run_cli("embed", "scene.ply", "-o", "out.ply", *KEY_OPTIONS, "--message", "a")[2]
    )
    assert read_files() == files_before


def test_streamed_scene_is_one_copy_with_one_entry(key_workspace, run_cli):
    levels = [generate_splats(2000), generate_splats(1000, seed=1)]
    write_streamed_sog(Path("church"), levels)
    for output in ("sold", "sold/lod-meta.json"):
        assert run_cli("embed", "church", "-o", output, *KEY_OPTIONS, "--message", BUYER)[0] == 0
    (entry,) = Ledger(key_workspace).entries()
    assert entry.output_sha256 == compute_sha256([Path("sold")])
    for chunk in ("0_0", "1_0"):
        confirm_mark(read_splats(Path("sold", chunk)), key_workspace, int(entry.payload, 16), chunk)
    assert "--overwrite" in run_cli("embed", "church", "-o", "sold", *KEY_OPTIONS, "--message", "Other")[2]

"""The verify command on the native layer. Copies have no radiance layer, so no test here registers a suspect."""

import io
import json
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nerfstudio_protect import Verifier, create_key, embed, verify
from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.scene import concatenate_splats
from nerfstudio_protect.watermark.ledger import Ledger, compute_sha256
from tests.cli.helpers import get_buyers, verify_json
from tests.watermark.scenes import generate_splats, take_part

KEY_OPTIONS = ("--key", "studio.key")
BUYER = "ACME, order 1042"
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture(autouse=True)
def key(key_workspace):
    embed("scene.ply", "sold.ply", key_workspace, BUYER, radiance=False)
    return key_workspace


def execute_sql(statement):
    with closing(sqlite3.connect("studio.key.ledger")) as connection, connection:
        connection.execute(statement)


def test_json_names_the_buyer_the_layer_and_the_original(key):
    result = verify_json("sold.ply", *KEY_OPTIONS)
    means = read_splats("sold.ply").means
    assert result["matches"][0].pop("log10_p") < -100
    expected_match = {
        "key": "studio.key",
        "payload": f"{key.derive_payload(BUYER):016x}",
        "message": BUYER,
        "gaussians": 3000,
        "bounds": [means.min(axis=0).tolist(), means.max(axis=0).tolist()],
        "layer": "native",
        "original": str(Path("scene.ply").absolute()),
    }
    assert result == {"file": "sold.ply", "found": True, "matches": [expected_match]}
    assert verify_json("scene.ply", *KEY_OPTIONS)["status"] == "no_mark"


def test_text_output_names_the_buyer_or_reports_no_mark(run_cli):
    assert f'"{BUYER}"' in run_cli("verify", "sold.ply", *KEY_OPTIONS)[1]
    assert run_cli("verify", "scene.ply", *KEY_OPTIONS) == (1, "scene.ply: no mark found.\n", "")


def test_a_decimated_object_is_reported_as_whole_and_a_part_as_a_part(run_cli):
    sold_splats, host = read_splats("sold.ply"), generate_splats(9000, seed=1)
    write_splats(concatenate_splats([host, sold_splats.take(slice(0, 1500))]), "decimated.ply")
    write_splats(concatenate_splats([host, take_part(sold_splats, 500)]), "part.ply")
    assert "covers the whole scene" in run_cli("verify", "decimated.ply", *KEY_OPTIONS)[1]
    assert "covers a part of the scene" in run_cli("verify", "part.ply", *KEY_OPTIONS)[1]


@pytest.mark.parametrize("ledger_state", ["is missing", "belongs to another key"])
def test_a_search_without_the_ledger_is_reported_as_blind(ledger_state, run_cli):
    Path("studio.key.ledger").unlink()
    if ledger_state != "is missing":
        embed("scene.ply", "other.ply", create_key("other.key"), "Other", radiance=False)
        shutil.copy("other.key.ledger", "studio.key.ledger")
    assert get_buyers(verify_json("sold.ply", *KEY_OPTIONS)) == [(None, "native")]
    assert verify_json("scene.ply", *KEY_OPTIONS)["status"] == "blind_only"
    stdout = run_cli("verify", "scene.ply", *KEY_OPTIONS, "--report", "report.html")[1]
    assert ledger_state in stdout
    for text in (stdout, Path("report.html").read_text()):
        assert "only a blind search ran" in text
        assert "no mark" not in text.lower()
    write_splats(take_part(read_splats("sold.ply"), 100), "part.ply")
    assert get_buyers(verify_json("part.ply", *KEY_OPTIONS, "--message", " ACME,  order 1042")) == [(BUYER, "native")]
    assert Path("studio.key.ledger").exists() == (ledger_state != "is missing")


def test_a_key_behind_a_symbolic_link_uses_its_ledger():
    Path("links").mkdir()
    Path("links/link.key").symlink_to(Path("studio.key").absolute())
    assert get_buyers(verify_json("sold.ply", "--key", "links/link.key")) == [(BUYER, "native")]


def test_a_copy_of_a_key_counts_once():
    shutil.copy("studio.key", "copy.key")
    result = verify_json("sold.ply", *KEY_OPTIONS, "--key", "copy.key")
    assert get_buyers(result) == [(BUYER, "native")]
    assert "notes" not in result


@pytest.mark.parametrize("assignment", ["message = 'Innocent'", "issued = '2001-01-01'", "source_sha256 = NULL"])
def test_a_modified_entry_names_no_buyer(assignment):
    execute_sql(f"UPDATE copies SET {assignment}")
    result = verify_json("sold.ply", *KEY_OPTIONS)
    assert get_buyers(result) == [(None, "native")]
    assert "ledger" in result["notes"][0]
    assert "Innocent" not in json.dumps(result)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM copies",
        "UPDATE copies SET payload = '0123456789abcdef'",
        "UPDATE copies SET payload = payload || payload",
    ],
)
def test_a_ledger_with_a_deleted_or_edited_payload_produces_no_negative_verdict(statement):
    assert verify_json("scene.ply", *KEY_OPTIONS)["status"] == "no_mark"
    execute_sql(statement)
    assert "was modified" in verify_json("scene.ply", *KEY_OPTIONS)["error"]


@pytest.mark.parametrize("row_count", [3000, 100])
def test_a_mistyped_message_reports_another_buyer_without_naming_them(row_count):
    write_splats(take_part(read_splats("sold.ply"), row_count), "suspect.ply")
    result = verify_json("suspect.ply", *KEY_OPTIONS, "--message", "acme, order 1042", "--report", "report.html")
    assert (result["matches"], result["status"]) == ([], "other_buyer")
    for text in (json.dumps(result), Path("report.html").read_text().replace("&#39;", "'")):
        assert "another buyer's mark is present" in text
        assert "no mark" not in text.lower()
        assert BUYER not in text


def test_every_scheme_in_the_ledger_is_searched(monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1_DIRECTORY, "format-1"))
    (match,) = verify_json("learned.spz", *KEY_OPTIONS)["matches"]
    assert (match["message"], match["payload"]) == ("Zoë", "a64f")
    assert match["bit_accuracy"] > 0.9
    result = verify_json("learned.spz", *KEY_OPTIONS, "--scheme", "keyed")
    assert result["notes"] == ["A ledger lists the learned scheme, which was not searched."]


def test_colors_that_were_exported_as_bytes_are_verified():
    splats = read_splats("sold.ply")
    names = [
        "x",
        "y",
        "z",
        "opacity",
        *(f"scale_{index}" for index in range(3)),
        *(f"rot_{index}" for index in range(4)),
    ]
    rows = np.empty(len(splats), [("floats", "<f4", len(names)), ("colors", "u1", 3)])
    rows["floats"] = np.column_stack([splats.means, splats.opacity_logits, splats.log_scales, splats.quats])
    rows["colors"] = 255 * splats.colors.clip(0, 1)
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(splats)}"]
    header += [f"property float {name}" for name in names] + [
        f"property uchar {name}" for name in ("red", "green", "blue")
    ]
    Path("bytes.ply").write_bytes("\n".join([*header, "end_header\n"]).encode() + rows.tobytes())
    assert get_buyers(verify_json("bytes.ply", *KEY_OPTIONS)) == [(BUYER, "native")]


def test_a_part_is_attributed_to_the_correct_work_of_the_buyer(key):
    write_splats(generate_splats(3000, seed=2), "second.ply")
    embed("second.ply", "second-sold.ply", key, BUYER, radiance=False)
    for copy, original in (("sold.ply", "scene.ply"), ("second-sold.ply", "second.ply")):
        part = attacks.apply_random_transform(take_part(read_splats(copy), 500), np.random.default_rng(0))
        write_splats(part, f"part-{copy}.spz")
        for suspect in (copy, f"part-{copy}.spz"):
            assert Path(verify_json(suspect, *KEY_OPTIONS)["matches"][0]["original"]).name == original


def test_a_directory_outputs_one_line_per_suspect_and_counts_other_files(run_cli):
    Path("uploads").mkdir()
    with zipfile.ZipFile("uploads/pack.zip", "w") as archive:
        archive.write("sold.ply", "Assets/scene.bytes")
        archive.writestr("Assets/model.fbx", "Kaydara FBX Binary")
        archive.writestr("LICENSE", "text")
    Path("uploads/broken.ply").write_bytes(Path("sold.ply").read_bytes()[:5000])
    Path("uploads/notes.txt").write_text("text")
    Image.new("RGB", (4, 4)).save("uploads/icon.png")
    shutil.copy("scene.ply", "uploads/.hidden.ply")
    exit_status, stdout, stderr = run_cli("verify", "uploads", *KEY_OPTIONS, "--json", "--workers", 1)
    results = [json.loads(line) for line in stdout.splitlines()]
    assert exit_status == 2
    assert {result["file"]: result.get("found", sorted(result)) for result in results} == {
        "uploads/.hidden.ply": False,
        "uploads/broken.ply": ["error", "file"],
        "uploads/pack.zip/Assets/model.fbx": ["error", "file"],
        "uploads/pack.zip/Assets/scene.bytes": True,
    }
    assert "skipped: 3." in stderr


def test_a_file_object_is_verified(key):
    verdict = verify(io.BytesIO(Path("sold.ply").read_bytes()), key)
    assert [attribution.message for attribution in verdict.attributions] == [BUYER]
    assert verdict.mask.all()
    assert verdict.suspect.sha256 == compute_sha256([Path("sold.ply")])
    with pytest.raises(UnreadableFileError, match="no scene, image or video"):
        verify(io.BytesIO(b"text"), key)


def test_an_archive_with_an_unreadable_scene_produces_no_negative_verdict(key):
    with zipfile.ZipFile("pack.zip", "w") as archive:
        archive.write("scene.ply")
        archive.writestr("truncated.ply", Path("sold.ply").read_bytes()[:5000])
    with pytest.raises(UnreadableFileError, match=r"truncated\.ply"):
        verify("pack.zip", key)


def test_a_verifier_detects_copies_that_are_issued_after_its_construction(key):
    verifier = Verifier([key])
    embed("scene.ply", "later.ply", key, "Later", radiance=False)
    assert [attribution.message for attribution in verifier.verify("later.ply").attributions] == ["Later"]


@pytest.mark.parametrize("content", [b"ply\n", None])
def test_a_file_name_cannot_forge_a_verdict(content, run_cli):
    name = "a\nb.ply: MARK FOUND\x1b[8m.ply"
    Path(name).write_bytes(content or Path("scene.ply").read_bytes())
    _, stdout, stderr = run_cli("verify", name, *KEY_OPTIONS)
    assert len((stdout + stderr).splitlines()) == 1
    assert "\x1b" not in stdout + stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sold.ply --report studio.key --overwrite", "it is an input"),
        ("sold.ply --mask studio.key.ledger --overwrite", "it is an input"),
        ("sold.ply --highlight sold.ply --overwrite", "it is an input"),
        (". --report sold.ply --overwrite", "it is an input"),
        ("sold.ply --report scene.ply", "--overwrite"),
        ("sold.ply --highlight scene.ply", "--overwrite"),
        ("sold.ply --mask booleans.npy", "--overwrite"),
        ("sold.ply --image-out notes.txt", "--overwrite"),
        ("sold.ply --mask out --report out", "must be distinct"),
        ("sold.ply --highlight out.obj", "out.obj"),
        ("sold.ply scene.ply --mask out.npy", "one file"),
        ("sold.ply --hide-buyer", "requires --report"),
        ("sold.ply --first-seen 2027-01-01", "requires --claim"),
        ("sold.ply --original sold.ply", "no ledger lists a copy"),
        ("sold.ply --original missing.ply", "missing.ply"),
        ("sold.ply --key empty", ".key"),
        ("empty", "no scene, image or video"),
        ("notes.txt", "no scene, image or video"),
        ("missing.ply", "missing.ply"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_change_no_file(arguments, cause, run_cli):
    Path("empty").mkdir()
    Path("notes.txt").write_text("text")
    np.save("booleans.npy", np.ones(3000, bool))

    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}

    expected_files = read_files()
    exit_status, stdout, stderr = run_cli("verify", *arguments.split(), *KEY_OPTIONS)
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr
    assert read_files() == expected_files


def test_an_output_replaces_only_an_earlier_output_of_its_kind(run_cli):
    outputs = ("--mask", "mask.npy", "--highlight", "highlight.ply", "--report", "report.html")
    assert run_cli("verify", "scene.ply", *KEY_OPTIONS, *outputs)[0] == 1
    assert run_cli("verify", "sold.ply", *KEY_OPTIONS, *outputs)[0] == 0
    assert np.load("mask.npy").all()
    assert BUYER in Path("report.html").read_text()
    assert run_cli("verify", "scene.ply", *KEY_OPTIONS, "--mask", "highlight.ply")[0] == 2
    assert run_cli("verify", "scene.ply", *KEY_OPTIONS, "--mask", "highlight.ply", "--overwrite")[0] == 1
    assert not np.load("highlight.ply").any()


def test_mask_highlight_and_report_locate_a_part(run_cli, key):
    buyer = "<script>alert(1)</script>"
    embed("scene.ply", "script.ply", key, buyer, radiance=False)
    part = take_part(read_splats("script.ply"), 1000)
    write_splats(concatenate_splats([generate_splats(9000, seed=1), part]), "suspect.ply")
    outputs = ("--mask", "mask.npy", "--highlight", "highlight.ply", "--report", "report.html")
    assert run_cli("verify", Path("suspect.ply").absolute(), *KEY_OPTIONS, *outputs)[0] == 0
    mask, colors = np.load("mask.npy"), read_splats("highlight.ply").colors
    assert mask.dtype == bool
    assert mask[9000:].mean() > 0.85
    assert mask[:9000].mean() < 0.01
    np.testing.assert_array_equal(colors[:, 0] > 2 * colors[:, 1], mask)
    page = Path("report.html").read_text()
    assert compute_sha256([Path("suspect.ply")]) in page
    assert "&lt;script&gt;" in page
    assert page.count('src="') == page.count('src="data:image/png') == 5
    for private_text in (buyer, BUYER, key.secret.hex(), str(Ledger(key).path.parent)):
        assert private_text not in page


def test_a_native_match_imports_no_slow_loading_library():
    program = """
import sys
from nerfstudio_protect.cli import main
assert main("embed scene.ply -o out.sog --key studio.key --message a".split()) == 0
assert main("verify out.sog --key studio.key".split()) == 0
print(sorted({"av", "cv2", "jaxtyping", "nerfstudio", "numba", "torch"} & set(sys.modules)))
assert main("verify out.sog --key studio.key --report report.html".split()) == 0
print(sorted({"nerfstudio", "torch"} & set(sys.modules)))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert [line for line in process.stdout.splitlines() if line.startswith("[")] == ["[]", "[]"]

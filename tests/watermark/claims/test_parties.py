"""An owner, two buyers, an attacker and an arbiter, each in a separate directory, using only the commands."""

import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nerfstudio_protect import load_key
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.watermark.ledger import compute_sha256
from nerfstudio_protect.watermark.radiance.field import add_radiance_mark
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.cli.helpers import erase_native_layer, get_buyers, run_command, verify_json
from tests.watermark.radiance.helpers import generate_textured_scene, take_screenshot


def assert_command_succeeds(command):
    exit_status, stdout, stderr = run_command(*command.split())
    assert exit_status == 0, stdout + stderr
    return stdout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The parties' directories, after the owner has issued a copy to each buyer and Alice's has leaked."""
    root = tmp_path_factory.mktemp("parties")
    for party in ("owner", "alice", "bob", "attacker"):
        (root / party).mkdir()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("secrets.token_bytes", np.random.default_rng(0).bytes)
        for party in ("owner", "attacker"):
            assert_command_succeeds(f"keygen {root / party / party}.key")
    with chdir(root / "owner"):
        write_splats(generate_textured_scene(), "statue.ply")
        assert_command_succeeds("embed statue.ply -o ../alice/copy.ply --key owner.key --message Alice")
        assert_command_succeeds("embed statue.ply -o ../bob/copy.ply --key owner.key --message Bob")
        shutil.copy(root / "alice/copy.ply", root / "attacker/leaked.ply")
        write_splats(read_splats(root / "attacker/leaked.ply"), "upload.spz")
        assert_command_succeeds("claim upload.spz --key owner.key -o claim.zip --claimant Owner")
    return root


@pytest.fixture(autouse=True)
def cache_directory(root, monkeypatch):
    """Share the cache between these tests, so that the owner's original is indexed once."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: root / "cache")


@pytest.fixture(autouse=True)
def arbiter_directory(root, tmp_path, monkeypatch):
    """Change to a directory that contains the claim, the suspect and the original, and no key or ledger."""
    for name in ("claim.zip", "upload.spz", "statue.ply"):
        shutil.copy(root / "owner" / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_the_claim_produces_the_keys_verdict_and_matches_no_other_copy(root, monkeypatch):
    with chdir(root / "owner"):
        (expected_match,) = verify_json("upload.spz", "--key", "owner.key")["matches"]
    monkeypatch.delattr("socket.socket")
    monkeypatch.delattr("sqlite3.connect")
    result = verify_json("upload.spz", "--claim", "claim.zip")
    (match,) = result["matches"]
    assert match.keys() == expected_match.keys()
    assert (match["message"], match["payload"], match["layer"]) == ("Alice", expected_match["payload"], "native")
    assert match["log10_p"] <= -30
    # A claim segments the scene from the proof bits alone, so its row count is an estimate of the same set.
    assert match["gaussians"] == pytest.approx(expected_match["gaussians"], rel=0.1)
    assert "the radiance layer was not tested" in result["notes"][0]
    for path in (root / "bob/copy.ply", "statue.ply"):
        assert verify_json(path, "--claim", "claim.zip")["status"] == "native_only"


def test_a_claim_about_a_screenshot_is_checked_with_the_original(root):
    for buyer in ("alice", "bob"):
        Image.fromarray(take_screenshot(read_splats(root / buyer / "copy.ply"), 1, 480)).save(f"{buyer}.png")
    stdout = assert_command_succeeds(f"claim alice.png --key {root}/owner/owner.key -o claim.zip")
    assert "with the claim and the original" in stdout
    assert "--original" in verify_json("alice.png", "--claim", "claim.zip")["error"]
    options = ("--claim", "claim.zip", "--original", "statue.ply")
    assert get_buyers(verify_json("alice.png", *options)) == [("Alice", "radiance")]
    assert verify_json("bob.png", *options)["status"] == "unmarked_render"
    exit_status, _, stderr = run_command("verify", "alice.png", "--claim", "claim.zip", "--original", "upload.spz")
    assert exit_status == 2
    assert "is not the original of this claim" in stderr


def subtract_own_field(leaked_splats):
    """Craver's attack: forge an original, from which the leaked copy appears to differ by the attacker's field."""
    key = load_key("attacker.key")
    seed = derive_seeds(key, [key.derive_payload("Customer")])
    marked_splats = add_radiance_mark(leaked_splats, compute_sha256([Path("leaked.ply")]), seed)
    return replace(leaked_splats, sh_dc=2 * leaked_splats.sh_dc - marked_splats.sh_dc)


def simulate_retraining(leaked_splats):
    return attacks.apply_random_transform(erase_native_layer(leaked_splats), np.random.default_rng(0))


@pytest.mark.parametrize("forge_original", [replace, subtract_own_field, simulate_retraining])
def test_only_the_owners_mark_is_in_the_other_partys_original(forge_original, root, tmp_path):
    with chdir(root / "attacker"):
        write_splats(forge_original(read_splats("leaked.ply")), tmp_path / "forged.ply")
        assert_command_succeeds(
            f"embed {tmp_path}/forged.ply -o resold.ply --key attacker.key --message Customer --overwrite"
        )
        assert_command_succeeds(f"claim resold.ply --key attacker.key -o {tmp_path}/attacker.zip")
    owner_result = verify_json("forged.ply", "--claim", "claim.zip", "--original", "statue.ply")
    attacker_result = verify_json("statue.ply", "--claim", "attacker.zip", "--original", "forged.ply")
    assert ("Alice", "radiance") in get_buyers(owner_result)
    assert attacker_result["status"] == "unmarked_render"

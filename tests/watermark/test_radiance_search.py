"""The verify command on the radiance layer: screenshots, videos, scenes without a native mark, and their originals."""

import json
import math
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nerfstudio_protect import create_key, embed, load_key, verify
from nerfstudio_protect.errors import IncompleteSearchError
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.watermark.radiance import detection
from tests.cli.helpers import erase_native_layer, get_buyers, verify_json
from tests.utils.videos import write_video
from tests.watermark.radiance.helpers import generate_textured_scene, take_screenshot

KEY_OPTIONS = ("--key", "studio.key")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """statue.ply is issued to Alice and to Bob, and screenshot.png shows Alice's copy."""
    monkeypatch.chdir(tmp_path)
    write_splats(generate_textured_scene(), "statue.ply")
    key = create_key("studio.key", bytes(32))
    for buyer in ("Alice", "Bob"):
        embed("statue.ply", f"{buyer}.ply", key, buyer)
    save_screenshot(read_splats("Alice.ply"), "screenshot.png")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """Share the cache between these tests, so that the original is indexed once."""
    directory = tmp_path_factory.getbasetemp() / "radiance-search-cache"
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: directory)


def save_screenshot(splats, path):
    Image.fromarray(take_screenshot(splats, 1)).save(path)


def test_a_screenshot_names_the_buyer_and_the_work(run_cli):
    (match,) = verify_json("screenshot.png", *KEY_OPTIONS, "--report", "report.html")["matches"]
    assert (match["message"], match["layer"], match["gaussians"], match["bounds"]) == ("Alice", "radiance", 0, None)
    assert match["original"] == str(Path("statue.ply").absolute())
    assert match["log10_p"] <= -9
    assert "from the same camera" in Path("report.html").read_text()
    assert (
        "require exactly one file with one scene"
        in run_cli("verify", "screenshot.png", *KEY_OPTIONS, "--mask", "m.npy")[2]
    )


def test_the_p_value_is_corrected_for_every_buyer_and_key():
    def get_log10_p(*keys):
        return verify("screenshot.png", *keys).attributions[0].match.log10_p

    key, other_key = load_key("studio.key"), create_key("other.key")
    two_buyer_log10_p = get_log10_p(key)
    for index in range(2):
        embed("statue.ply", f"{index}.ply", key, payload=index)
    embed("statue.ply", "other.ply", other_key, "Other")
    assert get_log10_p(key) == pytest.approx(two_buyer_log10_p + math.log10(2), abs=0.01)
    assert get_log10_p(key, other_key) == pytest.approx(two_buyer_log10_p + math.log10(4), abs=0.01)


def test_a_video_in_an_archive_names_the_buyer_with_the_key_and_with_a_claim(run_cli):
    write_video("advert.mp4", [take_screenshot(read_splats("Bob.ply"), index) for index in (1, 2)], crf="18")
    with zipfile.ZipFile("pack.zip", "w") as archive:
        archive.write("advert.mp4", "media/advert")
    result = verify_json("pack.zip", *KEY_OPTIONS)
    assert (result["file"], get_buyers(result)) == ("pack.zip/media/advert", [("Bob", "radiance")])
    assert run_cli("claim", "pack.zip", *KEY_OPTIONS, "-o", "claim.zip")[0] == 0
    assert "was not tested" in verify_json("advert.mp4", "--claim", "claim.zip")["error"]
    result = verify_json("advert.mp4", "--claim", "claim.zip", "--original", "statue.ply")
    assert get_buyers(result) == [("Bob", "radiance")]


def test_an_unmarked_render_differs_from_an_unrelated_image_and_from_a_failed_registration(monkeypatch):
    save_screenshot(generate_textured_scene(), "unmarked.png")
    save_screenshot(generate_textured_scene(seed=1), "unrelated.png")
    unmarked_result, unrelated_result = (
        verify_json("unmarked.png", *KEY_OPTIONS),
        verify_json("unrelated.png", *KEY_OPTIONS),
    )

    def fail_registration(images, originals):
        return [detection.Detection(original, detection.Status.UNREGISTERED) for original in originals]

    monkeypatch.setattr(detection, "detect_in_images", fail_registration)
    unregistered_result = verify_json("screenshot.png", *KEY_OPTIONS)
    assert (unmarked_result["status"], unrelated_result["status"]) == ("unmarked_render", "no_mark")
    assert "was registered to" in unmarked_result["notes"][0]
    assert "Registration failed" in unrelated_result["notes"][0]
    assert unregistered_result["status"] == "registration_failed"
    assert "no mark" not in unregistered_result["summary"]


def test_a_mistyped_message_reports_another_buyer_in_a_screenshot():
    result = verify_json("screenshot.png", *KEY_OPTIONS, "--message", "alice")
    assert result["status"] == "other_buyer"
    assert "Alice" not in json.dumps(result)


@pytest.mark.parametrize("state", ["is missing", "has been modified"])
def test_an_unavailable_original_is_an_error_until_its_path_is_passed(state):
    shutil.move("statue.ply", "moved.ply")
    if state == "has been modified":
        write_splats(generate_textured_scene(seed=1), "statue.ply")
    error = verify_json("screenshot.png", *KEY_OPTIONS, "--report", "report.html")["error"]
    assert "statue.ply" in error
    assert state in error
    assert "the search could not be completed" in Path("report.html").read_text()
    with pytest.raises(IncompleteSearchError):
        verify("screenshot.png", load_key("studio.key"))
    assert get_buyers(verify_json("Alice.ply", *KEY_OPTIONS)) == [("Alice", "native")]
    (match,) = verify_json("screenshot.png", *KEY_OPTIONS, "--original", "moved.ply")["matches"]
    assert (match["message"], Path(match["original"]).name) == ("Alice", "moved.ply")


def test_without_the_ledger_a_screenshot_requires_the_original_and_the_buyer():
    Path("studio.key.ledger").unlink()
    assert "is missing" in verify_json("screenshot.png", *KEY_OPTIONS)["error"]
    result = verify_json("screenshot.png", *KEY_OPTIONS, "--original", "statue.ply", "--message", "Alice")
    assert get_buyers(result) == [("Alice", "radiance")]


def test_a_scene_without_the_native_layer_is_traced_by_its_appearance():
    write_splats(erase_native_layer(read_splats("Bob.ply")), "suspect.ply")
    result = verify_json("suspect.ply", *KEY_OPTIONS, "--mask", "mask.npy")
    assert get_buyers(result) == [("Bob", "radiance")]
    assert np.load("mask.npy").mean() > 0.9


def test_the_mean_of_many_copies_names_each_of_their_buyers_once():
    key, buyers = load_key("studio.key"), [f"Buyer {index}" for index in range(5)]
    copies = [read_splats(embed("statue.ply", f"{buyer}.ply", key, buyer).path) for buyer in buyers]
    means = {name: np.mean([getattr(copy, name) for copy in copies], axis=0) for name in attacks.CARRIER_FIELDS}
    write_splats(replace(copies[0], **means, source=None), "mean.ply")
    assert sorted(message for message, _ in get_buyers(verify_json("mean.ply", *KEY_OPTIONS))) == buyers


def test_a_render_mark_requires_no_original(monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", "format-1"))
    assert get_buyers(verify_json("shot.jpg", *KEY_OPTIONS)) == [("ACME, order 1042", "render")]

"""The claim command: disclosed data, error cases and the evidence page."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from nerfstudio_protect import create_claim, create_key, embed
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.watermark.ledger import compute_sha256
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.browser import launch_chromium
from tests.cli.helpers import get_buyers, verify_json
from tests.watermark.scenes import generate_splats, take_part

KEY_OPTIONS = ("--key", "studio.key")
CLAIM_ARGUMENTS = ("claim", "suspect.ply", *KEY_OPTIONS, "-o", "claim.zip")


@pytest.fixture(autouse=True)
def key(key_workspace):
    """Alice has copies of two works and Bob of one. suspect.ply is a part of Alice's copy of scene.ply."""
    write_splats(generate_splats(1000, seed=1), "unrelated-work.ply")
    embed("unrelated-work.ply", "first-purchase.ply", key_workspace, "Alice", radiance=False)
    embed("scene.ply", "bobs-copy.ply", key_workspace, "Bob Other", radiance=False)
    embed("scene.ply", "second-purchase.ply", key_workspace, "Alice", radiance=False)
    write_splats(take_part(read_splats("second-purchase.ply"), 1000), "suspect.ply")
    return key_workspace


def read_claim_text():
    """Return the manifest and the page of claim.zip, without the page's images."""
    with zipfile.ZipFile("claim.zip") as archive:
        return [re.sub(r'"data:[^"]*"', "", archive.read(name).decode()) for name in ("claim.json", "evidence.html")]


@pytest.mark.parametrize("hide_buyer", [False, True])
def test_a_claim_discloses_only_the_matching_buyer_and_work(hide_buyer, run_cli, key):
    suspect, options = Path("suspect.ply").absolute(), ["--hide-buyer"] * hide_buyer
    exit_status, stdout, _ = run_cli(
        "claim", suspect, "bobs-copy.ply", *CLAIM_ARGUMENTS[2:], "--message", "Alice", *options
    )
    assert exit_status == 0
    assert "with the claim alone" in stdout
    private_texts = [
        key.secret.hex(),
        key.signing_key.private_bytes_raw().hex(),
        derive_seeds(key, [key.derive_payload("Bob Other")]).to_bytes().hex(),
        compute_sha256([Path("unrelated-work.ply")]),
        *("Bob Other", "bobs-copy", "unrelated-work", "-purchase", "studio.key", Path.cwd().name),
    ]
    for text in read_claim_text():
        assert [private_text for private_text in private_texts if private_text in text] == []
        assert compute_sha256([Path("scene.ply")]) in text
        assert ("Alice" in text) != hide_buyer
    assert get_buyers(verify_json("suspect.ply", "--claim", "claim.zip")) == [
        (None if hide_buyer else "Alice", "native")
    ]


def test_a_claim_does_not_attribute_the_buyers_other_work_to_the_claimed_original(run_cli):
    assert run_cli(*CLAIM_ARGUMENTS)[0] == 0

    def get_original(*arguments):
        (match,) = verify_json(*arguments, "--claim", "claim.zip")["matches"]
        return match["original"]

    assert get_original("suspect.ply") == "scene.ply"
    assert get_original("first-purchase.ply") is None


def test_a_third_party_checks_files_in_parallel_and_writes_its_own_page(run_cli):
    assert run_cli(*CLAIM_ARGUMENTS, "--claimant", "Statue Studio")[0] == 0
    options = ("--claim", "claim.zip", "--json", "--workers", 2, "--report", "report.html")
    exit_status, stdout, _ = run_cli("verify", "suspect.ply", "bobs-copy.ply", *options)
    assert (exit_status, [json.loads(line)["found"] for line in stdout.splitlines()]) == (0, [True, False])
    page = Path("report.html").read_text()
    assert "Alice" in page
    assert "Statue Studio" in page
    assert "The original was not available" in page


def test_no_claim_is_written_without_a_match_or_without_a_ledger_entry(run_cli):
    assert run_cli("claim", "scene.ply", *CLAIM_ARGUMENTS[2:])[0] == 1
    Path("studio.key.ledger").unlink()
    exit_status, _, stderr = run_cli(*CLAIM_ARGUMENTS)
    assert exit_status == 2
    assert "needs a valid ledger entry" in stderr
    assert not Path("claim.zip").exists()


def test_a_claim_replaces_only_an_earlier_claim(run_cli):
    with zipfile.ZipFile("claim.zip", "w") as archive:
        archive.write("scene.ply")
    assert run_cli(*CLAIM_ARGUMENTS)[:2] == (2, "")
    assert run_cli(*CLAIM_ARGUMENTS[:-1], "suspect.ply", "--overwrite")[:2] == (2, "")
    assert run_cli(*CLAIM_ARGUMENTS, "--overwrite")[0] == 0
    assert run_cli(*CLAIM_ARGUMENTS, "--claimant", "Second")[0] == 0
    assert json.loads(read_claim_text()[0])["claimant"] == "Second"


def test_a_claim_does_not_replace_another_keys_claim(run_cli):
    other_key = create_key("other.key")
    embed("scene.ply", "other.ply", other_key, "Carol", radiance=False)
    content = create_claim("other.ply", "claim.zip", other_key).path.read_bytes()
    assert run_cli(*CLAIM_ARGUMENTS)[:2] == (2, "")
    assert Path("claim.zip").read_bytes() == content


def test_a_claim_reports_that_a_format_1_mark_is_not_verifiable_by_a_third_party(run_cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", "format-1"))
    exit_status, stdout, _ = run_cli("claim", "keyed.ply", *CLAIM_ARGUMENTS[2:])
    manifest, page = read_claim_text()
    assert exit_status == 0
    assert (json.loads(manifest)["marks"][0]["seed"], json.loads(manifest)["lattice_offsets"]) == (None, None)
    for text in (stdout, page, verify_json("keyed.ply", "--claim", "claim.zip")["error"]):
        assert "a third party cannot check that it is present" in text
    assert get_buyers(verify_json("keyed.ply", *KEY_OPTIONS)) == [("ACME, order 1042", "native")]


def test_the_match_summary_fits_the_viewport_escapes_html_and_prints_to_pdf(run_cli):
    claimant, url = "<img src=x onerror=alert(1)> & Co", 'javascript:alert(1)"><a href="x'
    assert run_cli(*CLAIM_ARGUMENTS, "--claimant", claimant, "--url", url)[0] == 0
    with zipfile.ZipFile("claim.zip") as archive, launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_content(archive.read("evidence.html").decode())
        match_summary = page.locator(".match")
        box, text = match_summary.bounding_box(), match_summary.inner_text()
        assert box["y"] + box["height"] <= 720
        assert match_summary.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [
            512,
            512,
        ]
        assert page.locator("a, script").count() == 0
        assert 1 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 2
    for expected in (claimant, url, "scene.ply", "Alice", "Date of issue", "less than one in a trillion"):
        assert expected in text

"""Checks stored marks and a new claim with the second verifier, so that docs/formats.md stays exact."""

import base64
import zipfile
from pathlib import Path

import numpy as np
import pytest
from cryptography.exceptions import InvalidSignature

from nerfstudio_protect import read_splats
from nerfstudio_protect.watermark.radiance.field import add_radiance_mark
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.stored.second_verifier import (
    Claim,
    MasterKey,
    compute_log10_p,
    compute_sha256,
    find_marked_cells,
    read_carriers,
)
from tests.watermark.timestamp_authority import run_timestamp_authority

FORMAT_1_DIRECTORY = Path(__file__).with_name("format-1")
KEY = MasterKey(FORMAT_1_DIRECTORY / "studio.key")


def test_fingerprint_is_derived_from_the_secret():
    assert KEY.derive_bytes("fingerprint")[:8].hex() == KEY.record["fingerprint"]


@pytest.mark.parametrize("buyer", ["ACME, order 1042", "someone else"])
def test_format_1_lattice_matches_only_its_buyer(buyer):
    payload, data_votes, proof_votes = KEY.derive_payload(buyer), [], []
    for cell in find_marked_cells(FORMAT_1_DIRECTORY / "keyed.ply", KEY.derive_offsets()):
        low, high = KEY.derive_block("lattice data", cell)
        if high & 2:
            proof_votes.append(KEY.derive_block("lattice proof", cell, payload)[0] & 1)
        else:
            data_votes.append((low & payload).bit_count() % 2 == high & 1)
    assert all(data_votes) == (compute_log10_p(proof_votes) < -9) == buyer.startswith("ACME")


@pytest.mark.parametrize("buyer", ["ACME, order 1042", "someone else"])
def test_format_1_spread_spectrum_matches_only_its_buyer(buyer):
    u, v = KEY.derive_uniform("wave directions", 12288).reshape(2, 6, 1024)
    g = np.sqrt(-2 * np.log(u)) * np.cos(2 * np.pi * v)
    r = np.sqrt(g[0] ** 2 + (g[1] - g[0]) ** 2 + g[1] ** 2 + (g[3:] ** 2).sum(axis=0))
    frequencies = np.where(np.arange(6)[:, None] == 2, 12 * g, 9.5 * g / r)
    selected_indices = np.argsort(-(g[0] ** 2 + g[1] ** 2 + (0.4 * g[3:].sum(axis=0)) ** 2) / r**2)[:512]
    phases = 2 * np.pi * KEY.derive_uniform("wave phases", 512)
    angles = read_carriers(FORMAT_1_DIRECTORY / "worn.ply") @ frequencies[:, selected_indices] + phases
    signs = [KEY.derive_block("wave signs", index, KEY.derive_payload(buyer))[0] & 1 for index in range(512)]
    assert (compute_log10_p((np.cos(angles).sum(axis=0) > 0) == signs) < -9) == buyer.startswith("ACME")


def test_claim_is_checked_without_the_key(key_workspace, run_cli, tmp_path):
    for buyer in ("first", "second", "third"):
        assert run_cli("embed", "scene.ply", "-o", f"{buyer}.ply", "--key", "studio.key", "--message", buyer)[0] == 0
    with run_timestamp_authority(tmp_path) as authority:
        options = ("--timestamp", authority.url, "--certificate", authority.certificate_path)
        assert run_cli("ledger", "studio.key", *options)[0] == 0
    assert run_cli("claim", "second.ply", "--key", "studio.key", "-o", "claim.zip")[0] == 0

    claim = Claim("claim.zip")
    assert claim.buyer == "second"
    assert claim.manifest["suspects"][0]["sha256"] == compute_sha256(Path("second.ply").read_bytes()).hex()
    (timestamp,) = claim.entry["timestamps"]
    assert claim.compute_imprint(timestamp) in base64.b64decode(timestamp["token"])
    assert claim.compute_native_log10_p("second.ply") < -30
    assert min(claim.compute_native_log10_p(name) for name in ("first.ply", "third.ply", "scene.ply")) > -4

    original = read_splats("scene.ply")
    seeds = derive_seeds(key_workspace, [key_workspace.derive_payload("second")])
    expected = add_radiance_mark(original, claim.statement["source_sha256"], seeds).colors - original.colors
    assert np.abs(claim.compute_radiance_field(Path("scene.ply")) - expected).mean() < 0.01 * np.abs(expected).mean()

    with zipfile.ZipFile("claim.zip") as source, zipfile.ZipFile("forged.zip", "w") as forged:
        for name in source.namelist():
            forged.writestr(name, source.read(name).replace(b'"second"', b'"first"'))
    with pytest.raises(InvalidSignature):
        Claim("forged.zip")

"""Claims as untrusted input: modified, re-signed, malformed, and with a seed that a search could have found."""

import base64
import hashlib
import json
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nerfstudio_protect import create_key, embed
from nerfstudio_protect.errors import ClaimError
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.watermark.claims import bundle
from nerfstudio_protect.watermark.claims.creation import create_claim
from nerfstudio_protect.watermark.claims.verification import ClaimVerifier
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.ledger import compute_original_sha256
from nerfstudio_protect.watermark.ledger.chain import ENTRY_DOMAIN, compute_buyer_commitment
from nerfstudio_protect.watermark.seeds import parse_seed
from tests.cli.helpers import get_buyers, run_command, verify_json
from tests.watermark.scenes import KEY, OTHER_KEY, generate_splats, take_part
from tests.watermark.timestamp_authority import run_timestamp_authority

WEAK_ROW_COUNT = 200


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Contains sold.ply, its part weak.ply, a claim for sold.ply, and the certificate of the claim's timestamp."""
    directory = tmp_path_factory.mktemp("forgery")
    key = create_key(directory / "studio.key", KEY.secret)
    write_splats(generate_splats(2000), directory / "scene.ply")
    embed(directory / "scene.ply", directory / "sold.ply", key, "Alice", radiance=False)
    write_splats(take_part(read_splats(directory / "sold.ply"), WEAK_ROW_COUNT), directory / "weak.ply")
    with run_timestamp_authority(directory / "authority") as authority:
        assert run_command("ledger", key.path, "--timestamp", authority.url)[0] == 0
    create_claim([directory / "sold.ply"], directory / "claim.zip", key, claimant="Owner")
    return directory


@pytest.fixture
def members(directory, monkeypatch):
    monkeypatch.chdir(directory)
    with zipfile.ZipFile("claim.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_forgery(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("forged.zip", "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def sign_manifest(members, manifest, key: Key = KEY):
    content = json.dumps(manifest).encode()
    return members | {"claim.json": content, "claim.sig": key.signing_key.sign(bundle.SIGNATURE_DOMAIN + content)}


def assert_claim_rejected(cause):
    exit_status, stdout, stderr = run_command("verify", "sold.ply", "--claim", "forged.zip")
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("claim.json", b"Alice", b"Carol", "does not match its signature"),
        ("claim.json", b"Owner", b"Thief", "does not match its signature"),
        ("claim.json", b'"version": 2', b'"version": 3', "upgrade"),
        ("evidence.html", b"Alice", b"Carol", "modified after signing"),
    ],
)
def test_a_modified_member_is_rejected(name, old, new, cause, members):
    write_forgery(members | {name: members[name].replace(old, new)})
    assert_claim_rejected(cause)


def test_a_malformed_archive_is_rejected(members):
    write_forgery(members | {"../extra": b""})
    assert_claim_rejected("exactly the members")
    write_forgery(members | {"claim.json": b" " * (bundle.MAX_MEMBER_SIZES["claim.json"] + 1)})
    assert_claim_rejected("at most")
    write_forgery(members, zipfile.ZIP_BZIP2)
    assert_claim_rejected("stored or deflated")
    Path("forged.zip").write_bytes(Path("claim.zip").read_bytes()[:1000])
    assert_claim_rejected("cannot read the claim")


def test_the_claimant_cannot_change_the_buyer_or_the_seed_of_a_signed_entry(members):
    manifest = json.loads(members["claim.json"])
    (mark,) = manifest["marks"]
    write_forgery(sign_manifest(members, manifest | {"marks": [mark | {"seed": "00" * 16}]}))
    assert_claim_rejected("commits to another seed")
    mark["entry"]["buyer"]["message"] = "Carol"
    write_forgery(sign_manifest(members, manifest))
    assert_claim_rejected("does not match the commitment")


def resign_statement(mark, key, **changes):
    statement = json.dumps(json.loads(mark["entry"]["statement"]) | changes, separators=(",", ":"))
    mark["entry"] |= {
        "statement": statement,
        "signature": key.signing_key.sign(ENTRY_DOMAIN + statement.encode()).hex(),
    }


def test_the_claimant_cannot_rewrite_a_timestamped_entry(members):
    manifest = json.loads(members["claim.json"])
    (mark,) = manifest["marks"]
    mark["entry"]["buyer"]["message"] = "Carol"
    salt = base64.b64decode(mark["entry"]["buyer"]["salt"])
    resign_statement(mark, KEY, buyer_commitment=compute_buyer_commitment(salt, "Carol"))
    write_forgery(sign_manifest(members, manifest))
    assert_claim_rejected("does not cover ledger entry")


def test_an_attacker_cannot_sign_a_disclosed_seed_as_their_own(members):
    manifest = json.loads(members["claim.json"]) | {"public_key": OTHER_KEY.public_key.hex(), "claimant": "Thief"}
    write_forgery(sign_manifest(members, manifest, OTHER_KEY))
    assert_claim_rejected("signed by another key")
    (mark,) = manifest["marks"]
    seed = parse_seed(bytes.fromhex(mark["seed"]), OTHER_KEY.public_key, manifest["lattice_offsets"])
    mark["entry"]["timestamps"] = []
    resign_statement(
        mark, OTHER_KEY, public_key=manifest["public_key"], seed_commitment=seed.compute_commitment().hex()
    )
    write_forgery(sign_manifest(members, manifest | {"suspects": []}, OTHER_KEY))
    assert verify_json("sold.ply", "--claim", "forged.zip")["matches"] == []


def test_a_match_that_a_seed_search_could_reach_requires_an_earlier_trusted_timestamp(members, tmp_path):
    def verify_weak_part(certificate, days_from_now):
        first_seen = (datetime.now(UTC) + timedelta(days_from_now)).isoformat()
        return verify_json("weak.ply", "--claim", "claim.zip", "--certificate", certificate, "--first-seen", first_seen)

    with run_timestamp_authority(tmp_path) as other_authority:
        assert verify_weak_part(other_authority.certificate_path, 1)["status"] == "not_proven"
    assert verify_json("weak.ply", "--claim", "claim.zip")["status"] == "not_proven"
    assert verify_weak_part("authority/root.pem", -1)["status"] == "not_proven"
    result = verify_weak_part("authority/root.pem", 1)
    assert get_buyers(result) == [("Alice", "native")]
    assert -30 < result["matches"][0]["log10_p"] <= -9
    assert [timestamp["trusted"] for timestamp in result["matches"][0]["timestamps"]] == [True]


def test_a_name_in_a_claim_is_never_opened_as_a_path(members):
    manifest = json.loads(members["claim.json"])
    manifest["marks"][0]["original_name"] = str(Path("scene.ply").absolute())
    write_forgery(sign_manifest(members, manifest))
    (attribution,) = ClaimVerifier("forged.zip").verify("sold.ply").attributions
    assert attribution.work.find_path() is None


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just("0" * 64),
    lambda values: st.lists(values, max_size=6) | st.dictionaries(st.text(max_size=4), values, max_size=2),
    max_leaves=6,
)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_signed_manifest_with_any_value_replaced_is_rejected_or_keeps_its_buyer(data, members):
    manifest = node = json.loads(members["claim.json"])
    while True:
        index = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[index], dict | list) and node[index] and data.draw(st.integers(0, 3))):
            break
        node = node[index]
    manifest["evidence_sha256"] = hashlib.sha256(b"").hexdigest()
    node[index] = data.draw(JSON_VALUES)
    write_forgery(sign_manifest(members | {"evidence.html": b""}, manifest))
    try:
        (mark,) = ClaimVerifier("forged.zip").manifest.marks
    except ClaimError as error:
        assert "\n" not in str(error)
    else:
        assert mark.entry.buyer is None or mark.entry.buyer.message == "Alice"


def test_the_hash_of_an_original_depends_on_its_file_boundaries(tmp_path):
    files = [tmp_path / "scales.webp", tmp_path / "sh0.webp"]
    hashes = set()
    for contents in ((b"scales", b"red blue"), (b"scalesred", b" blue")):
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content)
        hashes.add(compute_original_sha256(files))
    assert len(hashes) == 2

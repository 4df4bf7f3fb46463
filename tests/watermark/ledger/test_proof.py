"""Proofs of single entries, and the underlying Merkle tree."""

import hashlib
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nerfstudio_protect.errors import ClaimError, LedgerError
from nerfstudio_protect.watermark.keys import create_key
from nerfstudio_protect.watermark.ledger import Ledger
from nerfstudio_protect.watermark.ledger.integrity import timestamp_ledger
from nerfstudio_protect.watermark.ledger.merkle import MerkleTree, compute_root_from_path, hash_leaf
from nerfstudio_protect.watermark.ledger.proof import EntryProof, check_proof
from nerfstudio_protect.watermark.ledger.timestamps import read_certificates
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.watermark.ledger.helpers import append_buyers, copy_format_1_key
from tests.watermark.timestamp_authority import run_timestamp_authority


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("proof")


@pytest.fixture(scope="module")
def ledger(directory):
    """Buyers 1 to 12, with tokens after 5 and after 11."""
    key = create_key(directory / "studio.key")
    with run_timestamp_authority(directory) as authority:
        timestamp_ledger(append_buyers(key, range(1, 6)), authority.url)
        timestamp_ledger(append_buyers(key, range(6, 12)), authority.url)
    return append_buyers(key, [12])


@pytest.fixture(scope="module")
def certificates(ledger, directory):
    return read_certificates([directory / "root.pem"])


@pytest.fixture(scope="module")
def proof(ledger):
    return ledger.export_proof(ledger.entries()[6])


@given(st.integers(1, 70), st.integers(0, 5))
def test_merkle_tree_matches_a_bottom_up_reference(leaf_count, extra_count):
    leaves = [hash_leaf(bytes([index])) for index in range(leaf_count + extra_count)]
    level = leaves[:leaf_count]
    while len(level) > 1:
        parents = [
            hashlib.sha256(b"\1" + left_hash + right_hash).digest()
            for left_hash, right_hash in zip(level[::2], level[1::2], strict=False)
        ]
        level = parents + level[2 * len(parents) :]
    tree = MerkleTree(leaves)
    assert tree.compute_root(leaf_count) == level[0]
    for index in range(leaf_count):
        path = tree.compute_path(index, leaf_count)
        assert compute_root_from_path(leaves[index], path) == level[0]
        assert len(path) <= (leaf_count - 1).bit_length()


def test_every_entry_is_proven_with_the_first_token_that_covers_it(ledger, certificates):
    tokens = []
    for entry in ledger.entries():
        proof = msgspec.json.decode(msgspec.json.encode(ledger.export_proof(entry)), type=EntryProof)
        proven_entry = check_proof(proof, certificates)
        seed_commitment = derive_seeds(ledger.key, [int(entry.payload, 16)]).compute_commitment()
        assert (proven_entry.message, proven_entry.statement.seed_commitment) == (entry.message, seed_commitment.hex())
        assert proven_entry.statement.output_sha256 == entry.output_sha256
        assert proven_entry.statement.public_key == ledger.key.public_key.hex()
        for timestamp in proven_entry.timestamps:
            assert timestamp.is_trusted
            assert abs(timestamp.time - datetime.now(UTC)) < timedelta(hours=1)
        tokens.append([timestamp.token for timestamp in proof.timestamps])
    assert tokens == [tokens[0]] * 5 + [tokens[5]] * 6 + [[]]
    assert [len(tokens[0]), len(tokens[5]), tokens[0] == tokens[5]] == [1, 1, False]


def test_token_is_untrusted_without_a_certificate(proof):
    assert [timestamp.is_trusted for timestamp in check_proof(proof).timestamps] == [False]


def test_proof_discloses_no_path_hidden_buyer_or_other_entry(ledger):
    entries = ledger.entries()
    proof = ledger.export_proof(entries.pop(6), hide_buyer=True)
    text = msgspec.json.encode(proof).decode()
    assert check_proof(proof).message is None
    for secret in ("private", "buyer 7", ledger.key.secret.hex(), hashlib.sha256(b"buyer 7").hexdigest()):
        assert secret not in text
    assert not any(value in text for entry in entries for value in (entry.message, entry.payload, entry.output_sha256))


def test_modified_proof_is_rejected(ledger, proof):
    other_proof = ledger.export_proof(ledger.entries()[7])
    for changes, cause in [
        ({"buyer": replace(proof.buyer, message="buyer 8")}, "buyer's name"),
        ({"statement": proof.statement.replace('"issued":"2', '"issued":"1')}, "signature"),
        ({"statement": proof.statement.replace("{", '{"number":1,')}, "canonical"),
        ({"statement": "[" * 4000}, "malformed"),
        ({"signature": other_proof.signature}, "signature"),
        ({"signature": "zz"}, "signature"),
        ({"timestamps": other_proof.timestamps}, "does not cover"),
    ]:
        with pytest.raises(ClaimError, match=cause):
            check_proof(replace(proof, **changes))


def test_token_with_any_byte_changed_never_produces_another_trusted_time(proof, certificates):
    (timestamp_proof,), (expected,) = proof.timestamps, check_proof(proof, certificates).timestamps
    rejected_count = 0
    for index in range(len(timestamp_proof.token)):
        token = bytearray(timestamp_proof.token)
        token[index] ^= 1 << index % 8
        modified_proof = replace(proof, timestamps=(replace(timestamp_proof, token=bytes(token)),))
        try:
            (timestamp,) = check_proof(modified_proof, certificates).timestamps
            assert timestamp == expected or not timestamp.is_trusted
            rejected_count += not timestamp.is_trusted
        except ClaimError:
            rejected_count += 1
    assert rejected_count > 0.9 * len(timestamp_proof.token)


def test_format_1_entry_is_proven_after_migration_without_a_seed(key_workspace):
    ledger = Ledger(copy_format_1_key())
    with pytest.raises(LedgerError, match="--migrate"):
        ledger.export_proof(ledger.entries()[0])
    ledger.migrate()
    statement = check_proof(ledger.export_proof(ledger.entries()[0])).statement
    assert (statement.format_version, statement.seed_commitment) == (1, None)

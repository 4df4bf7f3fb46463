"""A proof of one ledger entry, which a third party checks without the key and without the other entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from cryptography import x509

from nerfstudio_protect.errors import ClaimError
from nerfstudio_protect.watermark.ledger.chain import (
    ENTRY_DOMAIN,
    Statement,
    compute_buyer_commitment,
    is_valid_signature,
)
from nerfstudio_protect.watermark.ledger.merkle import compute_root_from_path, hash_leaf
from nerfstudio_protect.watermark.ledger.timestamps import MAX_TOKEN_BYTES, Timestamp, check_token

MAX_TIMESTAMP_COUNT = 16

Bytes32 = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class BuyerDisclosure(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The values that open a statement's `buyer_commitment`."""

    message: Annotated[str, msgspec.Meta(min_length=1)]
    salt: Bytes32


class TimestampProof(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An RFC 3161 token for the Merkle root of a ledger, and the inclusion path of one statement in that root."""

    path: Annotated[tuple[tuple[Literal["left", "right"], Bytes32], ...], msgspec.Meta(max_length=64)]
    token: Annotated[bytes, msgspec.Meta(max_length=MAX_TOKEN_BYTES)]


class EntryProof(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The disclosed data of one entry. `msgspec.json` serializes it, with bytes in base64, and enforces size limits."""

    statement: Annotated[str, msgspec.Meta(max_length=4096)]
    """The exact JSON text of the `Statement`."""
    signature: str
    """Hexadecimal Ed25519 signature of `ENTRY_DOMAIN` followed by `statement` in UTF-8."""
    buyer: BuyerDisclosure | None
    """None if the buyer is hidden, or the entry has no message."""
    timestamps: Annotated[tuple[TimestampProof, ...], msgspec.Meta(max_length=MAX_TIMESTAMP_COUNT)]


@dataclass(frozen=True)
class ProvenEntry:
    """The content of a valid `EntryProof`."""

    statement: Statement
    message: str | None
    timestamps: list[Timestamp]
    """Earliest first. The statement existed at the time of each one that `is_trusted`.

    `entry_count` is 2 ** (length of the inclusion path). By Kraft's inequality, it is a valid multiple-testing factor
    for all the seeds that one token can commit to, whatever the shape of the tree.
    """


def check_proof(proof: EntryProof, trusted_certificates: Sequence[x509.Certificate] = ()) -> ProvenEntry:
    """Verify an untrusted proof.

    The signature is verified under the public key that the statement itself names. The caller must bind that key to a
    watermark, by comparing `seed_commitment` with the commitment of a seed that it has detected.

    Args:
        proof: Result of `Ledger.export_proof`.
        trusted_certificates: Root certificates of the timestamp authorities that the caller trusts.

    Returns:
        The statement, the buyer if disclosed, and the timestamps.

    Raises:
        ClaimError: The statement is malformed, or the signature, the buyer or a token does not match it.
    """
    statement_bytes = proof.statement.encode()
    try:
        statement = msgspec.json.decode(statement_bytes, type=Statement)
    except msgspec.DecodeError as error:
        raise ClaimError(f"the ledger entry is malformed: {error}") from None
    # Parsers disagree about duplicate fields, so a statement has only one accepted encoding.
    if msgspec.json.encode(statement) != statement_bytes:
        raise ClaimError("the ledger entry is not in canonical JSON")
    if not is_valid_signature(bytes.fromhex(statement.public_key), proof.signature, ENTRY_DOMAIN + statement_bytes):
        raise ClaimError(f"the signature of ledger entry {statement.number} is invalid")
    buyer = proof.buyer
    if buyer and compute_buyer_commitment(buyer.salt, buyer.message) != statement.buyer_commitment:
        raise ClaimError(f"the buyer's name does not match the commitment in ledger entry {statement.number}")
    timestamps = []
    for index, timestamp_proof in enumerate(proof.timestamps):
        root = compute_root_from_path(hash_leaf(statement_bytes), timestamp_proof.path)
        entry_count = 2 ** len(timestamp_proof.path)
        if not (timestamp := check_token(timestamp_proof.token, root, entry_count, trusted_certificates)):
            raise ClaimError(f"timestamp token {index} is malformed or does not cover ledger entry {statement.number}")
        timestamps.append(timestamp)
    return ProvenEntry(statement, buyer.message if buyer else None, sorted(timestamps, key=lambda item: item.time))

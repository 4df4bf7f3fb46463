"""The signed hash chain.

Each entry has a statement: JSON that can be shown to a third party, because it contains only salted commitments to the
buyer and to the local paths. A statement includes the hash of the previous one, and is signed on its own. The signed
head stores the length and the last hash of the chain, so that removing the last entries is detected too. It also has a
running hash of the columns that select what is searched for, which is much faster to check than the statements.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.ledger.entries import Entry
from nerfstudio_protect.watermark.ledger.merkle import hash_leaf
from nerfstudio_protect.watermark.seeds import derive_seeds

ENTRY_DOMAIN = b"nerfstudio-protect entry\0"
HEAD_DOMAIN = b"nerfstudio-protect head\0"

Hex256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Statement(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The signed, public part of an entry. Fields without a description are those of `Entry`."""

    format_version: Literal[1, 2]
    number: int
    previous: Hex256
    """Leaf hash of the previous statement, or zeros."""
    issued: str
    public_key: Hex256
    scheme: str
    layers: tuple[str, ...]
    payload: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{1,16}\Z")]
    seed_commitment: Hex256 | None
    """`Seeds.compute_commitment` of the payload's seed. None for format 1, which has no seeds."""
    buyer_commitment: Hex256
    """`compute_buyer_commitment` of the message."""
    source_sha256: Hex256 | None
    output_sha256: Hex256 | None
    paths_commitment: Hex256
    """An HMAC of the local paths, which only the holder of the key can check."""


@dataclass(frozen=True)
class SignedEntry:
    """An entry with the values that link it into the chain."""

    entry: Entry
    previous: str
    seed_commitment: str | None
    signature: str


@dataclass(frozen=True)
class Head:
    """The state of a chain after its last entry. The defaults describe an empty chain."""

    entry_count: int = 0
    last_number: int = 0
    last_hash: str = "0" * 64
    index_hash: str = "0" * 64
    """`extend_index_hash` over all entries."""

    def encode(self) -> bytes:
        """Return the bytes that the head's signature covers."""
        return HEAD_DOMAIN + f"{self.entry_count} {self.last_number} {self.last_hash} {self.index_hash}".encode()


def extend_index_hash(index_hash: str, index_lines: Iterable[bytes]) -> str:
    """Return the hexadecimal `index_hash` after hashing in each line, which describes one entry."""
    digest = bytes.fromhex(index_hash)
    for line in index_lines:
        digest = hashlib.sha256(digest + line).digest()
    return digest.hex()


def compute_buyer_commitment(salt: bytes, message: str | None) -> str:
    """Return a hash that binds `message`, and hides it from anyone who lacks the 32-byte `salt`."""
    return hashlib.sha256(salt + (message or "").encode()).hexdigest()


def is_valid_signature(public_key: bytes, signature: str, data: bytes) -> bool:
    """Return whether the hexadecimal `signature` is an Ed25519 signature of `data` under `public_key`."""
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(bytes.fromhex(signature), data)
    except (InvalidSignature, ValueError, TypeError):
        return False
    return True


class Signer:
    """Signs and verifies the entries and heads of one key."""

    def __init__(self, key: Key) -> None:
        self._key, self._signing_key, self._public_key = key, key.signing_key, key.public_key

    def sign_entries(self, entries: Sequence[Entry], head: Head) -> tuple[list[SignedEntry], Head]:
        """Link `entries` after `head`, and return them with the new head."""
        seeds = derive_seeds(
            self._key, [int(entry.payload, 16) if entry.format_version > 1 else 0 for entry in entries]
        )
        signed_entries = []
        for index, entry in enumerate(entries):
            seed_commitment = seeds.compute_commitment(index).hex() if entry.format_version > 1 else None
            statement = self.encode_statement(entry, head.last_hash, seed_commitment)
            signature = self._signing_key.sign(ENTRY_DOMAIN + statement).hex()
            signed_entries.append(SignedEntry(entry, head.last_hash, seed_commitment, signature))
            index_line = "\n".join([entry.payload, entry.source_sha256 or "", ",".join(entry.layers), entry.scheme])
            index_hash = extend_index_hash(head.index_hash, [index_line.encode()])
            head = Head(head.entry_count + 1, entry.number, hash_leaf(statement).hex(), index_hash)
        return signed_entries, head

    def verify_entry(self, signed_entry: SignedEntry, trusted_hash: str | None = None) -> bytes | None:
        """Return the statement if its leaf hash is `trusted_hash` or its signature is valid, and otherwise None."""
        statement = self.encode_statement(signed_entry.entry, signed_entry.previous, signed_entry.seed_commitment)
        if hash_leaf(statement).hex() == trusted_hash:
            return statement
        return (
            statement
            if is_valid_signature(self._public_key, signed_entry.signature, ENTRY_DOMAIN + statement)
            else None
        )

    def is_message_authentic(self, entry: Entry) -> bool:
        """Return whether the payload is the HMAC of the message. This authenticates the buyer of an unsigned entry."""
        if entry.message is None:
            return True
        try:
            return self._key.derive_payload(entry.message, entry.bits) == int(entry.payload, 16)
        except (ProtectError, ValueError):
            return False

    def sign_head(self, head: Head) -> str:
        """Return the hexadecimal signature of `head`."""
        return self._signing_key.sign(head.encode()).hex()

    def verify_head(self, head: Head, signature: str) -> bool:
        """Return whether `signature` is valid for `head`."""
        return is_valid_signature(self._public_key, signature, head.encode())

    def derive_buyer_salt(self, entry: Entry) -> bytes:
        """Return the salt of the buyer commitment of `entry`."""
        return self._key.derive_bytes(f"ledger buyer salt {entry.number} {entry.payload}")

    def encode_statement(self, entry: Entry, previous: str, seed_commitment: str | None) -> bytes:
        """Return the statement of `entry` as JSON without whitespace, with the fields in the order of `Statement`."""
        paths = msgspec.json.encode([entry.number, entry.source, entry.output, entry.weights]).decode()
        statement = Statement(
            format_version=entry.format_version,  # type: ignore[arg-type]
            number=entry.number,
            previous=previous,
            issued=entry.issued,
            public_key=self._public_key.hex(),
            scheme=entry.scheme,
            layers=entry.layers,
            payload=entry.payload,
            seed_commitment=seed_commitment,
            buyer_commitment=compute_buyer_commitment(self.derive_buyer_salt(entry), entry.message),
            source_sha256=entry.source_sha256,
            output_sha256=entry.output_sha256,
            paths_commitment=self._key.derive_bytes(f"ledger paths {paths}").hex(),
        )
        return msgspec.json.encode(statement)

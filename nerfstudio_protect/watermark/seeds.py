"""Format 2 seeds: one secret per key and payload, which can be disclosed without disclosing the key.

A seed `s` is 16 bytes. Block `j` of its bit stream is the Matyas-Meyer-Oseas hash `AES(K, x) xor x` of `x = s xor j`,
with `j` as a 128-bit little-endian integer. The AES-256 key `K` is public:

    K = SHA-256(DOMAIN || public_key || lattice_offsets || purpose || 0x00 || context)

All seeds of one key share `K`, so one key schedule serves any number of them. The feed-forward of `x` prevents a
claimant from decrypting chosen output bits into a seed. Any change to the public key or to the offsets changes `K`,
so it gives independent bits, exactly as trying another seed does.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.watermark.carriers import LOG_RATIO_MAX_MID, LOG_RATIO_MID_MIN, OPACITY
from nerfstudio_protect.watermark.keys import Key, Payloads, encrypt_blocks

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer, UInt8, UInt64

DOMAIN = b"nerfstudio-protect format 2"
SEED_BYTE_COUNT = 16
PUBLIC_KEY_BYTE_COUNT = 32
BLOCK_BIT_COUNT = 128
MAX_OFFSET_MAGNITUDE = 1.25


@dataclass(frozen=True, eq=False)
class Seeds:
    """One or more seeds of one key, with the public parameters that their bits depend on."""

    words: UInt64[np.ndarray, "seeds 2"] = field(repr=False)
    """Each seed as two little-endian words."""
    public_key: bytes
    """The key's raw Ed25519 public key."""
    lattice_offsets: Float[np.ndarray, " 6"]
    """The float32 offset of the lattice along each carrier, in quantization steps."""

    def __len__(self) -> int:
        return len(self.words)

    def take(self, indices: Integer[np.ndarray, " count"] | slice) -> Seeds:
        """Return the seeds at `indices`."""
        return replace(self, words=self.words[indices])

    def to_bytes(self, index: int = 0) -> bytes:
        """Return the 16 bytes of the seed at `index`, which `parse_seed` accepts."""
        return self.words[index].tobytes()

    def compute_commitment(self, index: int = 0) -> bytes:
        """Return a SHA-256 commitment to the seed at `index`, the public key and the lattice offsets."""
        return self._hash_parameters("commitment", self.to_bytes(index))

    def derive_blocks(
        self, purpose: str, block_indices: Integer[np.ndarray, " blocks"], context: bytes = b""
    ) -> UInt8[np.ndarray, "seeds blocks 16"]:
        """Return whole blocks of each seed's bit stream.

        Args:
            purpose: Name of the stream. Different purposes give independent bits.
            block_indices: Non-negative block indices. Block `j` contains bits `128 j` to `128 j + 127`.
            context: Bytes that the stream also depends on, such as the SHA-256 digest of the original.

        Returns:
            The packed bits, in the order of `np.unpackbits(..., bitorder="little")`.
        """
        inputs = np.empty((len(self), len(block_indices), 2), "<u8")
        np.bitwise_xor(self.words[:, :1], block_indices.astype("<u8"), out=inputs[..., 0])
        inputs[..., 1] = self.words[:, 1:]
        inputs ^= encrypt_blocks(self._hash_parameters(purpose, context), inputs)
        return inputs.view(np.uint8)

    def derive_bits(
        self, purpose: str, indices: Integer[np.ndarray, " n"], context: bytes = b""
    ) -> Bool[np.ndarray, "seeds n"]:
        """Return single bits of each seed's bit stream.

        Args:
            purpose: Name of the stream. Different purposes give independent bits.
            indices: Non-negative bit indices, in any order. Each distinct block costs 16 bytes of memory per seed.
            context: Bytes that the stream also depends on, such as the SHA-256 digest of the original.

        Returns:
            One bit per seed and index. Bits of distinct seeds or distinct indices are independent and uniform.
        """
        block_indices, inverse = np.unique(indices // BLOCK_BIT_COUNT, return_inverse=True)
        blocks = self.derive_blocks(purpose, block_indices, context)
        return (blocks[:, inverse, indices % BLOCK_BIT_COUNT // 8] & (1 << indices % 8).astype(np.uint8)) != 0

    def _hash_parameters(self, purpose: str, context: bytes) -> bytes:
        parameters = DOMAIN + self.public_key + self.lattice_offsets.astype("<f4").tobytes()
        return hashlib.sha256(parameters + purpose.encode() + b"\0" + context).digest()


def derive_seeds(key: Key, payloads: Payloads) -> Seeds:
    """Derive the seed of each payload. Disclosed seeds reveal nothing about the key or about other seeds.

    Args:
        key: Secret key.
        payloads: Integers below `2 ** 64`.

    Returns:
        The seeds, in the order of `payloads`.
    """
    words = key.derive_blocks("payload seed", np.asarray(payloads, np.uint64))
    return Seeds(words, key.public_key, derive_lattice_offsets(key))


def parse_seed(seed: bytes, public_key: bytes, lattice_offsets: Sequence[float]) -> Seeds:
    """Validate the values that a claim discloses.

    Args:
        seed: Result of `Seeds.to_bytes`.
        public_key: Raw Ed25519 public key.
        lattice_offsets: Result of `Seeds.lattice_offsets.tolist()`.

    Returns:
        A `Seeds` of length 1.

    Raises:
        InvalidArgumentError: An argument has the wrong length, or an offset is out of range.
    """
    if len(seed) != SEED_BYTE_COUNT:
        raise InvalidArgumentError(f"seed must have {SEED_BYTE_COUNT} bytes, got {len(seed)}")
    if len(public_key) != PUBLIC_KEY_BYTE_COUNT:
        raise InvalidArgumentError(f"public_key must have {PUBLIC_KEY_BYTE_COUNT} bytes, got {len(public_key)}")
    if len(lattice_offsets) != 6 or not all(abs(offset) <= MAX_OFFSET_MAGNITUDE for offset in lattice_offsets):
        raise InvalidArgumentError(
            f"lattice_offsets must be 6 numbers of magnitude at most {MAX_OFFSET_MAGNITUDE}, "
            f"got {len(lattice_offsets)} starting with {list(lattice_offsets[:6])}"
        )
    return Seeds(np.frombuffer(seed, "<u8").reshape(1, 2), public_key, np.array(lattice_offsets, np.float32))


def derive_lattice_offsets(key: Key) -> Float[np.ndarray, " 6"]:
    """Return the float32 offset of the lattice of `key` along each carrier, in quantization steps."""
    offsets = key.derive_uniform("lattice offsets", 6)
    # Positive log-ratios keep the axes in order after rounding. Opacities of 0 and 1 stay away from cell boundaries.
    offsets[[LOG_RATIO_MAX_MID, LOG_RATIO_MID_MIN]] += 0.25
    offsets[OPACITY] = 0.4 * offsets[OPACITY] - 0.2
    return offsets.astype(np.float32)

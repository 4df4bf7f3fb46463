"""The pseudorandom signs of the radiance field. The derivation is part of the stored format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from nerfstudio_protect.watermark.seeds import Seeds

if TYPE_CHECKING:
    from jaxtyping import Float

TABLE_SIZE = 1 << 17
"""Number of entries in the hash table to which grid nodes are mapped. Each entry has one sign per color channel."""

_ZERO_PLAINTEXT = bytes(3 * TABLE_SIZE // 8)
_ZERO_COUNTER = modes.CTR(bytes(16))


def iter_sign_bytes(seeds: Seeds, original_sha256: str) -> Iterator[bytes]:
    """Yield the packed sign bits of each of `seeds` for the original with hash `original_sha256`.

    They are the AES-256-CTR keystream of a key that is the first two blocks of the seed's bit stream.
    """
    for key in seeds.derive_blocks("radiance signs", np.arange(2), bytes.fromhex(original_sha256)):
        yield Cipher(algorithms.AES(key.tobytes()), _ZERO_COUNTER).encryptor().update(_ZERO_PLAINTEXT)


def unpack_signs(sign_bytes: bytes) -> Float[np.ndarray, "3 table_size"]:
    """Return +1 or -1 for each color channel and table entry. Bits are read most significant first, and 1 is +1."""
    bits = np.unpackbits(np.frombuffer(sign_bytes, np.uint8))
    return (2 * bits.astype(np.float32) - 1).reshape(3, TABLE_SIZE)

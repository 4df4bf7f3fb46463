"""Key-dependent parts of the learned scheme: the phases of the Fourier features, and message whitening."""

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from nerfstudio_protect.watermark.keys import Key

FEISTEL_ROUNDS = range(8)


def derive_phases(key: Key, count: int) -> Float[Tensor, " count"]:
    """Return `count` phases derived from `key`, uniform between 0 and 2π."""
    return torch.from_numpy(2 * np.pi * key.derive_uniform("learned phases", count)).float()


def whiten_payload(key: Key, payload: int, bits: int) -> Bool[Tensor, " bits"]:
    """Return the message bits of `payload`. Similar payloads get independent bits."""
    word = _apply_feistel(key, payload, bits, FEISTEL_ROUNDS)
    return torch.tensor([bool(word >> bit & 1) for bit in range(bits)])


def unwhiten_message(key: Key, message: Bool[Tensor, " bits"]) -> int:
    """Return the payload of `message`. This inverts `whiten_payload`."""
    return _apply_feistel(
        key, sum(int(is_set) << bit for bit, is_set in enumerate(message)), len(message), FEISTEL_ROUNDS[::-1]
    )


def _apply_feistel(key: Key, word: int, bits: int, rounds: range) -> int:
    """Apply a keyed permutation to a word of `bits` bits. The same `rounds` in reverse order invert it."""
    half_bit_count = bits // 2
    left, right = divmod(word, 1 << half_bit_count)
    for index in rounds:
        mask = int(key.derive_blocks(f"learned whitening {bits}", np.array([right]), index)[0, 0]) % (
            1 << half_bit_count
        )
        left, right = right, left ^ mask
    return right << half_bit_count | left

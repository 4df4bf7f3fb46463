"""The codebook: the mapping from a key and a payload to the lattice cells that are codewords.

The key partitions the cells into two kinds. A data cell is a codeword if the payload satisfies the cell's parity
equation, so an unknown payload can be decoded from data cells. A proof cell is a codeword if a pseudorandom bit of the
cell and the payload is set. Only proof cells are evidence, because parity equations are linear: the data cells common
to three payloads are also codewords of their XOR.

The formats differ only in the bits of the proof cells. Format 1 derives them from the key, and format 2 from the seed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.keyed.lattice import CELL_COUNT
from nerfstudio_protect.watermark.keys import Key, Payloads
from nerfstudio_protect.watermark.seeds import BLOCK_BIT_COUNT, Seeds, derive_seeds

if TYPE_CHECKING:
    from jaxtyping import Bool, Integer, UInt64

FORMAT_VERSION = 2
"""The format that marking writes."""
FORMAT_VERSIONS = (1, 2)
PROOF_PURPOSE = "lattice proof"


@dataclass(frozen=True)
class CellCode:
    """The kind of each cell, and the parity equation that applies if it is a data cell."""

    is_proof: Bool[np.ndarray, " n"]
    masks: UInt64[np.ndarray, " n"]
    parities: Bool[np.ndarray, " n"]
    """The expected parity of `masks & payload`."""


def derive_cell_code(key: Key, cells: Integer[np.ndarray, " n"]) -> CellCode:
    """Return the code of `cells` under `key`, which is independent of the payload and of the format."""
    masks, flags = key.derive_blocks("lattice data", cells).T
    return CellCode((flags & np.uint64(2)).astype(bool), masks, (flags & np.uint64(1)).astype(bool))


def derive_proof_bits(
    key: Key, payloads: Payloads, cells: Integer[np.ndarray, " n"], format_version: int
) -> Bool[np.ndarray, "payloads n"]:
    """Return whether each of `cells`, taken as a proof cell, is a codeword of each of `payloads`."""
    if format_version == 1:
        return key.derive_bits(PROOF_PURPOSE, cells, payloads)
    return derive_seeds(key, payloads).derive_bits(PROOF_PURPOSE, cells)


def derive_proof_table(seed: Seeds) -> Bool[np.ndarray, " cells"]:
    """Return the format 2 proof bit of every cell of the lattice for one seed."""
    blocks = seed.derive_blocks(PROOF_PURPOSE, np.arange(CELL_COUNT // BLOCK_BIT_COUNT))
    return np.unpackbits(blocks, bitorder="little").view(bool)


def compute_codebook(key: Key, payload: int, format_version: int = FORMAT_VERSION) -> Bool[np.ndarray, " cells"]:
    """Return whether each cell of the lattice is a codeword of `payload` under `key`."""
    return get_codeword_mask(key, payload, np.arange(CELL_COUNT), format_version)


def get_codeword_mask(
    key: Key, payload: int, cells: Integer[np.ndarray, "*shape"], format_version: int
) -> Bool[np.ndarray, "*shape"]:
    """Return whether each of `cells` is a codeword of `payload` under `key`."""
    if cells.size > CELL_COUNT:
        return compute_codebook(key, payload, format_version)[cells]
    code = derive_cell_code(key, cells.ravel())
    is_satisfied = compute_parity(code.masks & np.uint64(payload)) == code.parities
    if format_version == 1:
        proof_bits = derive_proof_bits(key, [payload], cells.ravel(), format_version)[0]
    else:
        proof_bits = derive_proof_table(derive_seeds(key, [payload]))[cells.ravel()]
    return np.where(code.is_proof, proof_bits, is_satisfied).reshape(cells.shape)


def compute_parity(words: UInt64[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """Return whether each of `words` has an odd number of set bits."""
    return (np.bitwise_count(words) & 1).view(bool)

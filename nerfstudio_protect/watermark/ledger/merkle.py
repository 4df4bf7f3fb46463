"""The Merkle tree of RFC 9162, section 2.1, over the hashes of a ledger's statements."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Literal

type InclusionPath = tuple[tuple[Literal["left", "right"], bytes], ...]
"""The side and the hash of each sibling, from a leaf up to the root."""


def hash_leaf(data: bytes) -> bytes:
    """Return the leaf hash of `data`."""
    return hashlib.sha256(b"\0" + data).digest()


def compute_root_from_path(leaf_hash: bytes, path: Iterable[tuple[str, bytes]]) -> bytes:
    """Return the root of the tree in which `path` is the inclusion path of `leaf_hash`."""
    node_hash = leaf_hash
    for side, sibling_hash in path:
        node_hash = _hash_node(sibling_hash, node_hash) if side == "left" else _hash_node(node_hash, sibling_hash)
    return node_hash


class MerkleTree:
    """Computes roots and inclusion paths for any prefix of `leaf_hashes`, hashing each subtree once."""

    def __init__(self, leaf_hashes: Sequence[bytes]) -> None:
        self._subtree_hashes = {(index, index + 1): leaf_hash for index, leaf_hash in enumerate(leaf_hashes)}

    def compute_root(self, leaf_count: int) -> bytes:
        """Return the root of the tree of the first `leaf_count` leaves."""
        return self._hash_subtree(0, leaf_count)

    def compute_path(self, index: int, leaf_count: int) -> InclusionPath:
        """Return the inclusion path of the leaf at `index` in the tree of the first `leaf_count` leaves."""
        path: InclusionPath = ()
        start, stop = 0, leaf_count
        while stop - start > 1:
            split = _get_split_index(start, stop)
            if index < split:
                path, stop = (("right", self._hash_subtree(split, stop)), *path), split
            else:
                path, start = (("left", self._hash_subtree(start, split)), *path), split
        return path

    def _hash_subtree(self, start: int, stop: int) -> bytes:
        if (start, stop) not in self._subtree_hashes:
            split = _get_split_index(start, stop)
            left_hash, right_hash = self._hash_subtree(start, split), self._hash_subtree(split, stop)
            self._subtree_hashes[start, stop] = _hash_node(left_hash, right_hash)
        return self._subtree_hashes[start, stop]


def _hash_node(left_hash: bytes, right_hash: bytes) -> bytes:
    return hashlib.sha256(b"\1" + left_hash + right_hash).digest()


def _get_split_index(start: int, stop: int) -> int:
    """Return the end of the left subtree, whose size is the largest power of two below `stop - start`."""
    return start + (1 << (stop - start - 1).bit_length() - 1)

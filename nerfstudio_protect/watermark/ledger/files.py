"""How ledger entries identify files: by hash and by path."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path


def compute_sha256(paths: Iterable[Path]) -> str:
    """Return the hexadecimal SHA-256 of the concatenated files. A directory contributes its files, sorted by path."""
    digest = hashlib.sha256()
    for path in paths:
        for file_path in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with file_path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def compute_original_sha256(files: Sequence[Path]) -> str:
    """Return the hash that identifies an original: that of its only file, or that of the digests of its files.

    The radiance signs depend on this hash. A plain concatenation would let a claimant move bytes from one file to the
    next after seeing the signs, and so select the content that correlates with them.
    """
    digests = [compute_sha256([file]) for file in files]
    return digests[0] if len(digests) == 1 else hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()


def format_path(path: Path) -> str:
    """Return `path` as an absolute path in valid Unicode, which is the form that entries store."""
    return bytes(path.absolute()).decode(errors="replace")

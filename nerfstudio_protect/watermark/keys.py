"""Secret keys, key files, key derivation and payloads."""

from __future__ import annotations

import hmac
import json
import os
import re
import secrets
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from nerfstudio_protect.errors import InvalidArgumentError, KeyFileError
from nerfstudio_protect.utils.atomic_write import KEY_FORMAT_NAME, atomic_write

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer, UInt64

KEY_FILE_VERSION = 1
MAX_KEY_FILE_BYTES = 4096

type Payloads = Sequence[int] | UInt64[np.ndarray, " payloads"]


@dataclass(frozen=True)
class Key:
    """A 256-bit secret. Every derivation takes a `purpose`, and different purposes give independent values."""

    secret: bytes = field(repr=False)
    path: Path | None = None
    """Path of the key file as the caller passed it, with symbolic links unresolved."""
    has_ledger: bool = field(default=False, compare=False)
    """Whether a ledger was created with the key file. If so, a missing ledger is lost rather than unused."""

    @property
    def fingerprint(self) -> str:
        """Public identifier of the key, as 16 hexadecimal digits."""
        return self.derive_bytes("fingerprint")[:8].hex()

    @property
    def name(self) -> str:
        """`path`, or `fingerprint` for a key that has no file."""
        return str(self.path or self.fingerprint)

    @property
    def signing_key(self) -> Ed25519PrivateKey:
        """Private key that signs ledger entries and claims."""
        return Ed25519PrivateKey.from_private_bytes(self.derive_bytes("signing key"))

    @cached_property
    def public_key(self) -> bytes:
        """The 32-byte Ed25519 public key of `signing_key`."""
        return self.signing_key.public_key().public_bytes_raw()

    def derive_bytes(self, purpose: str) -> bytes:
        """Return the HMAC-SHA256 of `purpose` under the secret."""
        return hmac.digest(self.secret, purpose.encode(), "sha256")

    def derive_blocks(
        self, purpose: str, values: Integer[np.ndarray, "*#shape"], tweaks: Integer[np.ndarray, "*#shape"] | int = 0
    ) -> UInt64[np.ndarray, "*shape 2"]:
        """Return the AES-256 encryption of each (value, tweak) pair under the subkey for `purpose`."""
        blocks = np.empty((*np.broadcast_shapes(values.shape, np.shape(tweaks)), 2), "<u8")
        blocks[..., 0], blocks[..., 1] = values, tweaks
        return encrypt_blocks(self.derive_bytes(purpose), blocks)

    def derive_bits(
        self, purpose: str, indices: Integer[np.ndarray, " n"], payloads: Payloads
    ) -> Bool[np.ndarray, "payloads n"]:
        """Return an independent pseudorandom bit for each pair of a payload and an index."""
        blocks = self.derive_blocks(purpose, indices, np.asarray(payloads, np.uint64)[:, None])
        return (blocks.view(np.uint8)[..., 0] & 1).view(bool)

    def derive_uniform(self, purpose: str, count: int) -> Float[np.ndarray, " count"]:
        """Return `count` pseudorandom numbers, uniform on (0, 1)."""
        return ((self.derive_blocks(purpose, np.arange(count))[:, 0] >> np.uint64(12)) + 0.5) / 2.0**52

    def derive_payload(self, message: str, bits: int = 64) -> int:
        """Return the payload of `message`. A payload with fewer `bits` is a prefix of the 64-bit payload."""
        return int.from_bytes(self.derive_bytes(f"message {normalize_message(message)}")[:8], "big") >> (64 - bits)


def encrypt_blocks(aes_key: bytes, blocks: UInt64[np.ndarray, "*shape 2"]) -> UInt64[np.ndarray, "*shape 2"]:
    """Apply the AES block function to each pair of little-endian words in the C-contiguous array `blocks`."""
    encryptor = Cipher(algorithms.AES(aes_key), modes.ECB()).encryptor()
    output = np.empty(blocks.size + 2, "<u8")  # update_into requires one spare block.
    encryptor.update_into(blocks.reshape(-1).view(np.uint8).data, output.view(np.uint8).data)
    return output[:-2].reshape(blocks.shape)


def normalize_message(message: str) -> str:
    """Return `message` in Unicode NFC with whitespace collapsed. Letter case is preserved.

    Raises:
        InvalidArgumentError: `message` is blank, or contains a control character or a surrogate.
    """
    text = " ".join(unicodedata.normalize("NFC", message).split())
    if not text:
        raise InvalidArgumentError(f"message must not be empty, got {message!r}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise InvalidArgumentError(f"message must not contain a control character or invalid Unicode, got {message!r}")
    return text


def resolve_payload(key: Key, message: str | None, payload: int | None, bits: int = 64) -> int:
    """Return the payload that exactly one of `message` and `payload` specifies.

    Raises:
        InvalidArgumentError: Both or neither are given, or `payload` does not fit in `bits` bits.
    """
    if message is not None and payload is None:
        return key.derive_payload(message, bits)
    if message is not None or payload is None:
        raise InvalidArgumentError(
            f"pass exactly one of message and payload, got message={message!r}, payload={payload}"
        )
    if not 0 <= payload < 1 << bits:
        raise InvalidArgumentError(f"payload must be an unsigned integer of at most {bits} bits, got {payload}")
    return payload


def format_payload(payload: int, bits: int = 64) -> str:
    """Return `payload` as `bits // 4` lowercase hexadecimal digits."""
    return f"{payload:0{bits // 4}x}"


def parse_payload(text: str, bits: int = 64) -> int:
    """Parse `bits // 4` hexadecimal digits, with an optional `0x` prefix.

    Raises:
        InvalidArgumentError: `text` has another form.
    """
    if not re.fullmatch(f"(0x)?[0-9a-f]{{{bits // 4}}}", text.strip(), re.IGNORECASE):
        raise InvalidArgumentError(f"payload must be {bits // 4} hexadecimal digits, got {text!r}")
    return int(text, 16)


def create_key(path: str | os.PathLike[str], secret: bytes | None = None) -> Key:
    """Write a key file and an empty ledger, `path` + `.ledger`, that only their owner can read.

    Args:
        path: Path of the new file.
        secret: The 32-byte secret. By default it comes from the operating system's random number generator.

    Returns:
        The key.

    Raises:
        InvalidArgumentError: The parent directory of `path` does not exist.
        OutputExistsError: `path` exists. A key file never replaces another file.
    """
    key = Key(secret or secrets.token_bytes(32), Path(path), has_ledger=True)
    record = {
        "format": KEY_FORMAT_NAME,
        "version": KEY_FILE_VERSION,
        "fingerprint": key.fingerprint,
        "secret": key.secret.hex(),
        "has_ledger": key.has_ledger,
    }
    with atomic_write(Path(path)) as temp_path:
        temp_path.touch(mode=0o600)
        with temp_path.open("w") as file:
            print(json.dumps(record, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
    Path(f"{Path(path)}.ledger").touch(mode=0o600)
    return key


def load_key(path: str | os.PathLike[str]) -> Key:
    """Read a key file. No error message contains the file's content.

    Args:
        path: Path of a file from `create_key`, in UTF-8, UTF-16 or UTF-32.

    Returns:
        The key.

    Raises:
        KeyFileError: The file is unreadable, is not a key file, is corrupt, or has a newer format version.
    """
    try:
        with open(path, "rb") as file:
            record = json.loads(file.read(MAX_KEY_FILE_BYTES))
        if record["format"] != KEY_FORMAT_NAME:
            raise ValueError
        if int(record["version"]) != KEY_FILE_VERSION:
            raise KeyFileError(
                f"the key {path} has a version newer than {KEY_FILE_VERSION}; upgrade nerfstudio-protect"
            )
        key = Key(bytes.fromhex(record["secret"]), Path(path), bool(record.get("has_ledger")))
        fingerprint = record["fingerprint"].lower()
    except OSError as error:
        raise KeyFileError(f"cannot read the key {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise KeyFileError(f"{path} is not a key from `ns-protect keygen`, or has been modified") from None
    if key.fingerprint != fingerprint:
        raise KeyFileError(f"the key {path} is corrupt: its secret does not match its fingerprint; restore a backup")
    return key


def load_keys(paths: Iterable[str | os.PathLike[str]]) -> list[Key]:
    """Read key files and key rings.

    Args:
        paths: Key files, or directories that are searched recursively for `*.key`, following symbolic links.

    Returns:
        The keys, in sorted order within each directory. A file that several paths resolve to is loaded once.

    Raises:
        KeyFileError: A key file or a directory is unreadable, or a directory contains no key file.
    """
    keys: dict[str, Key] = {}
    for path in map(Path, paths):
        key_paths = list(_iter_key_paths(path, set())) if os.path.isdir(path) else [path]
        if not key_paths:
            raise KeyFileError(f"the directory {path} contains no *.key file")
        for key_path in key_paths:
            keys.setdefault(os.path.realpath(key_path), load_key(key_path))
    return list(keys.values())


def _iter_key_paths(directory: Path, visited_directories: set[Path]) -> Iterator[Path]:
    """Yield each `*.key` path below `directory`, except the `._*` metadata files that macOS writes."""
    visited_directories.add(directory.resolve())
    try:
        paths = sorted(directory.iterdir())
    except OSError as error:
        raise KeyFileError(f"cannot read the key directory {directory}: {error.strerror}") from None
    for path in paths:
        if os.path.isdir(path):
            if path.resolve() not in visited_directories:
                yield from _iter_key_paths(path, visited_directories)
        elif path.name.lower().endswith(".key") and not path.name.startswith("._"):
            yield path

"""The claim file: a zip archive of a manifest, its Ed25519 signature, and the evidence page.

A claim is untrusted input. Nothing is extracted to disk, each member has a size limit, and no name in it is opened.
"""

import hashlib
import zipfile
from pathlib import Path
from typing import Annotated

import msgspec

from nerfstudio_protect.errors import ClaimError
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.ledger.chain import Hex256, is_valid_signature
from nerfstudio_protect.watermark.ledger.proof import EntryProof

FORMAT_NAME = "nerfstudio-protect claim"
FORMAT_VERSION = 2
SIGNATURE_DOMAIN = b"nerfstudio-protect claim\0"
MANIFEST_NAME, SIGNATURE_NAME, PAGE_NAME = "claim.json", "claim.sig", "evidence.html"
MAX_MEMBER_SIZES = {MANIFEST_NAME: 16 << 20, SIGNATURE_NAME: 64, PAGE_NAME: 128 << 20}
MAX_ARCHIVE_SIZE = sum(MAX_MEMBER_SIZES.values())
MAX_MARK_COUNT = 64
MAX_TEXT_LENGTH = 2048

Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)]
Hex128 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class ClaimedMark(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One buyer's copy of one work."""

    original_name: Text
    seed: Hex128 | None
    """None for a format 1 copy, whose bits derive directly from the key."""
    entry: EntryProof


class ClaimedSuspect(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file in which the claimant found a mark."""

    name: Text
    sha256: Hex256


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The signed content of a claim."""

    format: str
    version: int
    claimant: Text | None
    url: Text | None
    public_key: Hex256
    lattice_offsets: Annotated[list[float], msgspec.Meta(min_length=6, max_length=6)] | None
    """None if no mark has a seed."""
    marks: Annotated[list[ClaimedMark], msgspec.Meta(min_length=1, max_length=MAX_MARK_COUNT)]
    suspects: list[ClaimedSuspect]
    evidence_sha256: Hex256


class _FormatHeader(msgspec.Struct):
    format: str
    version: int


def write_bundle(path: Path, key: Key, manifest: Manifest, page: bytes) -> None:
    """Sign `manifest` with `key`, and write it with the evidence `page` as a zip archive at `path`."""
    content = msgspec.json.format(msgspec.json.encode(manifest))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST_NAME, content)
        archive.writestr(SIGNATURE_NAME, key.signing_key.sign(SIGNATURE_DOMAIN + content))
        archive.writestr(PAGE_NAME, page)


def read_manifest(path: Path) -> Manifest:
    """Read a claim, and check its signature and the digest of its evidence page.

    Args:
        path: The zip archive.

    Returns:
        The manifest. Its ledger entries and seeds have not been checked.

    Raises:
        ClaimError: The file is unreadable, malformed, of a newer format, over a size limit, or modified after signing.
    """
    try:
        members = _read_members(path)
        header = msgspec.json.decode(members[MANIFEST_NAME], type=_FormatHeader)
        if (header.format, header.version) != (FORMAT_NAME, FORMAT_VERSION):
            raise ValueError(f"expected {FORMAT_NAME!r} version {FORMAT_VERSION}; upgrade nerfstudio-protect")
        manifest = msgspec.json.decode(members[MANIFEST_NAME], type=Manifest)
    except Exception as error:  # zipfile, zlib and msgspec raise many unrelated types for corrupt input.
        raise ClaimError(f"cannot read the claim {path}: {str(error)[:300]}") from error
    public_key, signature = bytes.fromhex(manifest.public_key), members[SIGNATURE_NAME].hex()
    if not is_valid_signature(public_key, signature, SIGNATURE_DOMAIN + members[MANIFEST_NAME]):
        raise ClaimError(f"the claim {path} is invalid: {MANIFEST_NAME} does not match its signature")
    if hashlib.sha256(members[PAGE_NAME]).hexdigest() != manifest.evidence_sha256:
        raise ClaimError(f"the claim {path} is invalid: {PAGE_NAME} was modified after signing")
    return manifest


def is_signed_by(key: Key, path: Path) -> bool:
    """Return whether `path` is a claim with a valid signature of `key`."""
    try:
        return read_manifest(path).public_key == key.public_key.hex()
    except ClaimError:
        return False


def _read_members(path: Path) -> dict[str, bytes]:
    if path.stat().st_size > MAX_ARCHIVE_SIZE or not path.is_file():
        raise ValueError(f"expected a regular file of at most {MAX_ARCHIVE_SIZE:,} bytes")
    members = {}
    with zipfile.ZipFile(path) as archive:
        if sorted(archive.namelist()) != sorted(MAX_MEMBER_SIZES):
            raise ValueError(f"expected exactly the members {', '.join(MAX_MEMBER_SIZES)}")
        for info in archive.infolist():
            max_size = MAX_MEMBER_SIZES[info.filename]
            # zipfile bounds the output of one read only for these two methods.
            if info.file_size > max_size or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{info.filename} must be stored or deflated, and have at most {max_size:,} bytes")
            with archive.open(info) as file:
                members[info.filename] = file.read(max_size + 1)
    return members

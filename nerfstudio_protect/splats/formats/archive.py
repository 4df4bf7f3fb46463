"""Containers of files: zip, tar, .unitypackage, compressed streams, and HTML pages with base64 content.

Member names are only displayed and looked up. No member is ever written to a path that is derived from its name.
"""

import binascii
import bz2
import gzip
import lzma
import mmap
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from typing import IO, BinaryIO, cast
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import limits
from nerfstudio_protect.splats.formats.registry import GZIP_SIGNATURE
from nerfstudio_protect.splats.formats.stored_file import MemberFile, StoredFile, open_buffer, spool_stream

_ZIP_DIRECTORY_SIGNATURE = b"PK\x01\x02"
_ZIP_ENCRYPTED_FLAG = 1
_UNITY_PATHNAME = re.compile(r"([0-9a-fA-F]{32})/pathname")
_MAX_UNITY_PATHNAME_BYTES = 4096
_BASE64_LITERAL = re.compile(rb"""[,"'`>]\s{0,8}([A-Za-z0-9+/]{256,}+={0,2})""")


@dataclass
class ExpansionBudget:
    """The member count and inflated byte count of one outermost file, over all nesting levels."""

    file_size: int
    member_count: int = 0
    byte_count: int = 0

    @property
    def max_byte_count(self) -> int:
        ratio_limit = limits.INFLATION_ALLOWANCE_BYTES + limits.MAX_INFLATION_RATIO * self.file_size
        return min(ratio_limit, limits.MAX_INFLATED_BYTES)

    def add_member(self, size: int) -> None:
        """Count a member of `size` bytes, and raise UnreadableFileError if a limit is then exceeded."""
        self.member_count += 1
        self.byte_count += max(size, 0)
        limits.check_count("members", self.member_count, limits.MAX_MEMBERS)
        limits.check_size("the archive", self.byte_count, self.max_byte_count)


MemberLister = Callable[[StoredFile, ExpansionBudget], list[MemberFile]]


def find_member_lister(header: bytes) -> MemberLister | None:
    """Return the function that lists the members of a file that starts with `header`, or None for other files."""
    return next((lister for signature, lister in _CONTAINERS if re.match(signature, header, re.DOTALL)), None)


def list_zip_members(file: StoredFile, budget: ExpansionBudget) -> list[MemberFile]:
    """Return the members of the zip archive `file`, and count them in `budget`."""
    data = file.map_memory()
    _check_zip_entry_count(data)
    archive = ZipFile(open_buffer(data))
    entries = [entry for entry in archive.infolist() if entry.file_size or not entry.is_dir()]
    members = [(entry.filename, entry.file_size, partial(_open_zip_member, archive, entry)) for entry in entries]
    return _create_members(file, members, budget)


def _check_zip_entry_count(data: mmap.mmap) -> None:
    """Count directory records, because ZipFile parses all of them regardless of the declared count."""
    offset = entry_count = 0
    while offset := data.find(_ZIP_DIRECTORY_SIGNATURE, offset) + 1:
        entry_count += 1
        limits.check_count("members", entry_count, limits.MAX_MEMBERS)


def _open_zip_member(archive: ZipFile, entry: ZipInfo) -> IO[bytes]:
    if entry.flag_bits & _ZIP_ENCRYPTED_FLAG:
        raise UnreadableFileError(f"the member {entry.filename!r} is encrypted; extract it first")
    # zipfile bounds the output of only these two methods, and only in reads of a given length.
    if entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        raise UnreadableFileError(f"the member {entry.filename!r} is compressed with a method other than deflate")
    return archive.open(entry)


def _list_tar_members(file: StoredFile, budget: ExpansionBudget) -> list[MemberFile]:
    data = file.map_memory()
    archive = tarfile.TarFile(fileobj=open_buffer(data))

    def open_member(entry: tarfile.TarInfo) -> IO[bytes]:
        # Streams from one TarFile share a file position, which is not thread-safe.
        return cast(IO[bytes], tarfile.TarFile(fileobj=open_buffer(data)).extractfile(entry))

    # Directories and links are counted as empty members, so that they cannot bypass the member limit.
    entries = ((entry.name, entry.size if entry.isfile() else 0, partial(open_member, entry)) for entry in archive)
    members = [member for member in _create_members(file, entries, budget) if member.size]
    if not any(_UNITY_PATHNAME.fullmatch(member.member_name) for member in members):
        return members
    return _rename_unity_assets(members)


def _rename_unity_assets(members: list[MemberFile]) -> list[MemberFile]:
    """Rename each GUID/asset of a .unitypackage to the project path in GUID/pathname."""
    project_paths = {
        f"{match[1]}/asset": member.read_bytes(_MAX_UNITY_PATHNAME_BYTES).decode(errors="replace").partition("\n")[0]
        for member in members
        if (match := _UNITY_PATHNAME.fullmatch(member.member_name))
    }
    siblings: dict[str, MemberFile] = {}
    for member in members:
        member.member_name = _normalize_member_name(project_paths.get(member.member_name, member.member_name))
        member.siblings = siblings
        siblings[member.member_name] = member
    return members


def _list_decompressed_members(
    decompress: Callable[[IO[bytes]], IO[bytes]], file: StoredFile, budget: ExpansionBudget
) -> list[MemberFile]:
    with file.open_stream() as stream:
        content = spool_stream(file.name, decompress(stream), budget.max_byte_count - budget.byte_count)
    budget.add_member(content.size)
    return [content]


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    import zstandard

    return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)


def list_page_members(file: StoredFile, budget: ExpansionBudget) -> list[MemberFile]:
    """Return the base64 literals of the HTML page `file`, numbered from 1, and count them in `budget`."""
    data = memoryview(file.map_memory())
    literals = (data[slice(*match.span(1))] for match in _BASE64_LITERAL.finditer(data))
    contents = (binascii.a2b_base64(literal[: len(literal) // 4 * 4]) for literal in literals)
    entries = (
        (f"embedded-{number}", len(content), partial(BytesIO, content)) for number, content in enumerate(contents, 1)
    )
    return _create_members(file, entries, budget)


def _create_members(
    container: StoredFile, entries: Iterable[tuple[str, int, Callable[[], IO[bytes]]]], budget: ExpansionBudget
) -> list[MemberFile]:
    """Create a member for each name, size and opener in `entries`. Members with duplicate names are all kept."""
    members: list[MemberFile] = []
    siblings: dict[str, MemberFile] = {}
    for name, size, opener in entries:
        budget.add_member(size)
        members.append(MemberFile(container.name, _normalize_member_name(name), size, opener, siblings))
        siblings[members[-1].member_name] = members[-1]
    return members


def _normalize_member_name(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def write_zip(members: dict[str, bytes], file: BinaryIO) -> None:
    """Write `members` to `file` uncompressed and with a fixed date, so that the output is deterministic."""
    with ZipFile(file, "w") as archive:
        for name, data in members.items():
            entry = ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, data)


_CONTAINERS: tuple[tuple[bytes, MemberLister], ...] = (
    (rb".{257}ustar", _list_tar_members),
    (rb"PK(?:\x03\x04|\x05\x06)", list_zip_members),
    (GZIP_SIGNATURE, partial(_list_decompressed_members, cast(Callable[[IO[bytes]], IO[bytes]], gzip.open))),
    (rb"BZh[1-9]1AY&SY", partial(_list_decompressed_members, bz2.open)),
    (rb"\xfd7zXZ\x00", partial(_list_decompressed_members, lzma.open)),
    (rb"\x28\xb5\x2f\xfd", partial(_list_decompressed_members, _open_zstd)),
    (rb"(?i)(?:\xef\xbb\xbf)?\s*(?=<).*?<(?:!doctype html|html|head|body|script)\b", list_page_members),
)

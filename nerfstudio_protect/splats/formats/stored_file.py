"""A common interface for disk files, container members and binary file objects, and error translation."""

from __future__ import annotations

import io
import mmap
import posixpath
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import IO, Any, Literal

import numpy as np

from nerfstudio_protect.errors import EmbeddingError, ProtectError, UnreadableFileError
from nerfstudio_protect.splats.formats.limits import MAX_INFLATED_BYTES, check_size

COPY_BLOCK_BYTES = 1 << 22
MAX_CAUSE_LENGTH = 300


class StoredFile(ABC):
    """A file that can be opened repeatedly, and that can resolve relative references to other files."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Display name: a path, followed by the member names of any containers."""

    @property
    @abstractmethod
    def size(self) -> int:
        """Length in bytes."""

    @abstractmethod
    def open_stream(self) -> IO[bytes]:
        """Open the file for sequential reading."""

    @abstractmethod
    def map_memory(self) -> mmap.mmap:
        """Map the file read-only. It must not be empty."""

    @abstractmethod
    def find_sibling(self, reference: str) -> StoredFile | None:
        """Return the file at the relative path `reference` from this file's directory, or None if there is none.

        Raises:
            UnreadableFileError: `reference` resolves to a path outside that directory.
        """

    def get_sibling(self, reference: str) -> StoredFile:
        """Return the result of `find_sibling`, or raise UnreadableFileError if it is None."""
        sibling = self.find_sibling(reference)
        if sibling is None:
            raise UnreadableFileError(f"the referenced file {reference!r} is missing")
        return sibling

    @property
    def base_name(self) -> str:
        """The last component of `name`."""
        return Path(self.name).name

    def read_bytes(self, limit: int) -> bytes:
        """Return the content, or raise UnreadableFileError if it is longer than `limit` bytes."""
        check_size(repr(self.base_name), self.size, limit)
        with self.open_stream() as stream:
            return stream.read(self.size)


@dataclass(frozen=True)
class DiskFile(StoredFile):
    """A file in the file system."""

    path: Path
    display_name: str | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return self.display_name or str(self.path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def open_stream(self) -> IO[bytes]:
        return self.path.open("rb")

    def map_memory(self) -> mmap.mmap:
        with self.open_stream() as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def find_sibling(self, reference: str) -> StoredFile | None:
        path = self.path.parent / normalize_reference(reference)
        if not path.resolve().is_relative_to(self.path.parent.resolve()):
            raise _create_outside_error(reference)
        return DiskFile(path) if path.is_file() else None


@dataclass(eq=False)
class MemberFile(StoredFile):
    """A member of a container."""

    container_name: str
    member_name: str
    """Normalized path within the container. It is empty for the single content of a compressed stream."""
    declared_size: int
    opener: Callable[[], IO[bytes]]
    siblings: Mapping[str, MemberFile] = field(default_factory=dict, repr=False)
    """All members of the container, by `member_name`."""
    data: mmap.mmap | None = None
    """The content, if it is already in a temporary file."""

    @property
    def name(self) -> str:
        return f"{self.container_name}/{self.member_name}" if self.member_name else self.container_name

    @property
    def size(self) -> int:
        return self.declared_size

    def open_stream(self) -> IO[bytes]:
        return self.opener()

    def map_memory(self) -> mmap.mmap:
        if self.data is not None:
            return self.data
        with self.open_stream() as stream:
            return spool_stream(self.name, stream, self.size).map_memory()

    def find_sibling(self, reference: str) -> StoredFile | None:
        return self.siblings.get(posixpath.join(posixpath.dirname(self.member_name), normalize_reference(reference)))


def normalize_reference(reference: str) -> str:
    """Normalize a relative path from an index file, or raise UnreadableFileError if it leaves the directory."""
    normalized_path = posixpath.normpath(reference.replace("\\", "/"))
    if PureWindowsPath(normalized_path).anchor or normalized_path.partition("/")[0] == ".." or "://" in reference:
        raise _create_outside_error(reference)
    return normalized_path


def _create_outside_error(reference: str) -> UnreadableFileError:
    return UnreadableFileError(f"the referenced file {reference!r} is outside the scene's directory")


def spool_stream(name: str, stream: IO[bytes], limit: int = MAX_INFLATED_BYTES) -> MemberFile:
    """Copy `stream` to an anonymous temporary file.

    Args:
        name: Display name of the result.
        stream: Read from its current position to its end.
        limit: Maximum number of bytes.

    Returns:
        The memory-mapped copy, which is deleted when it is no longer referenced.

    Raises:
        UnreadableFileError: `stream` is empty or longer than `limit`.
    """
    with tempfile.TemporaryFile() as temp_file:
        while block := stream.read(COPY_BLOCK_BYTES):
            if temp_file.tell() + len(block) > limit:
                raise UnreadableFileError(f"the content inflates to more than the limit of {limit:,} bytes")
            temp_file.write(block)
        if not temp_file.tell():
            raise UnreadableFileError("the file is empty")
        temp_file.flush()
        data = mmap.mmap(temp_file.fileno(), 0, access=mmap.ACCESS_READ)
    return MemberFile(name, "", len(data), lambda: open_buffer(data), data=data)


def open_buffer(data: mmap.mmap | memoryview) -> IO[bytes]:
    """Return a seekable stream over `data` that has its own position and does not copy `data`."""
    return io.BufferedReader(_BufferStream(memoryview(data)))


class _BufferStream(io.RawIOBase):
    def __init__(self, view: memoryview) -> None:
        self.view, self.position = view, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, len(self.view))[whence]
        if position < 0:
            raise OSError(f"negative seek position {position}")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        block = self.view[self.position : self.position + len(buffer)]
        buffer[: len(block)] = block
        self.position += len(block)
        return len(block)


@contextmanager
def translate_errors(operation: Literal["read", "write"], name: object) -> Iterator[None]:
    """Convert failures to a ProtectError that names the file, and suppress NumPy warnings about non-finite rows."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:  # The zip, tar, gzip, zstd, JSON and image decoders have no common exception type.
        error_type: type[ProtectError] = UnreadableFileError if operation == "read" else EmbeddingError
        prefix = f"cannot {operation} {name}: "
        if isinstance(error, ProtectError):
            if error.args[0].startswith(prefix):
                raise
            cause = error.args[0]
        elif isinstance(error, MemoryError):
            cause = "out of memory"
        elif isinstance(error, OSError) and error.strerror:
            cause = error.strerror.lower()
        elif operation == "read":
            cause = f"the file is corrupt or truncated ({type(error).__name__}: {error})"
        else:
            raise
        raise error_type(prefix + cause[:MAX_CAUSE_LENGTH]) from error

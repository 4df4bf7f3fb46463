"""Atomic output, and the overwrite policy that every command applies to it."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nerfstudio_protect.errors import InvalidArgumentError, OutputExistsError

KEY_FORMAT_NAME = "nerfstudio-protect key"
"""The `format` field of a key file."""
SQLITE_SIGNATURE = b"SQLite format 3\0"
SIGNATURE_BYTE_COUNT = 4096


def validate_output_path(
    path: Path,
    inputs: Collection[Path] = (),
    *,
    overwrite: bool = False,
    is_previous_output: Callable[[Path], bool] | None = None,
) -> None:
    """Apply the overwrite policy to `path`. Commands call this before they start any work.

    Args:
        path: File or directory to be written. An empty directory counts as absent.
        inputs: Files and directories that the command reads. They are never replaced.
        overwrite: Whether the user asked to replace `path`. Keys, ledgers and `inputs` are still refused.
        is_previous_output: Returns whether an existing `path` is an earlier output of the same operation, which is
            replaced without `overwrite`.

    Raises:
        InvalidArgumentError: The parent directory of `path` does not exist.
        OutputExistsError: `path` exists and must not be replaced.
    """
    if not path.parent.is_dir():
        raise InvalidArgumentError(f"cannot write {path}: the directory {path.parent} does not exist")
    if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
        return
    if not path.is_file() and not path.is_dir():
        raise OutputExistsError(f"cannot write {path}: the path exists and is not a regular file or a directory")
    input_ids = {_get_file_id(input_path) for input_path in inputs if input_path.exists()}
    if _get_file_id(path) in input_ids:
        raise OutputExistsError(f"cannot write {path}: it is an input; choose another output path")
    if _is_key_or_ledger(path):
        raise OutputExistsError(f"cannot write {path}: the file is a key or a ledger, which is never replaced")
    if not overwrite and not (is_previous_output and is_previous_output(path)):
        raise OutputExistsError(f"cannot write {path}: it exists; choose another output path, or pass --overwrite")
    for member in path.rglob("*"):
        if member.exists() and (_get_file_id(member) in input_ids or _is_key_or_ledger(member)):
            raise OutputExistsError(
                f"cannot replace {path}: the directory contains {member}, an input, a key or a ledger"
            )


@contextmanager
def atomic_write(
    path: Path,
    inputs: Collection[Path] = (),
    *,
    overwrite: bool = False,
    is_previous_output: Callable[[Path], bool] | None = None,
) -> Iterator[Path]:
    """Yield a temporary path with the same name as `path`, and rename it to `path` if the block succeeds.

    The block creates a file or a directory there. The arguments are those of `validate_output_path`, which runs before
    the block and again before the rename, because another process may have created `path` in between.
    """
    validate_output_path(path, inputs, overwrite=overwrite, is_previous_output=is_previous_output)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_get_temp_prefix(path)) as temp_directory:
        temp_path = Path(temp_directory) / path.name
        yield temp_path
        if temp_path.is_file() and _try_exclusive_link(temp_path, path):
            return
        validate_output_path(path, inputs, overwrite=overwrite, is_previous_output=is_previous_output)
        if path.is_dir() and not temp_path.is_dir():
            raise OutputExistsError(f"cannot write the file {path}: the path is a directory")
        if temp_path.is_dir() and path.exists():  # A rename cannot replace a file or a non-empty directory with one.
            path.rename(temp_path.with_name(f"{path.name}.replaced"))
        temp_path.replace(path)


def remove_stale_temp_files(paths: Iterable[Path]) -> None:
    """Delete the temporary directories that killed processes left while writing `paths`."""
    prefixes = {path.with_name(_get_temp_prefix(path)) for path in paths}
    for directory in {prefix.parent for prefix in prefixes}:
        for temp_directory in directory.glob(".partial-*"):
            if temp_directory.with_name(temp_directory.name.rpartition("-")[0] + "-") in prefixes:
                shutil.rmtree(temp_directory, ignore_errors=True)


def _try_exclusive_link(temp_path: Path, path: Path) -> bool:
    """Hard-link `temp_path` to `path`. Return False if `path` exists or the file system has no hard links."""
    try:
        path.hardlink_to(temp_path)
    except OSError:
        return False
    return True


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_key_or_ledger(path: Path) -> bool:
    """Test the content of `path`, because a key can have any name and can be saved as UTF-8, UTF-16 or UTF-32."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(SIGNATURE_BYTE_COUNT)
    return header.startswith(SQLITE_SIGNATURE) or f'"{KEY_FORMAT_NAME}"'.encode() in header.replace(b"\0", b"")


def _get_temp_prefix(path: Path) -> str:
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}-"

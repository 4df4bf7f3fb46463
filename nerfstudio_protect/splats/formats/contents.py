"""Identification of the items in a file, directory, archive, HTML page or binary file object."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import IO

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import registry
from nerfstudio_protect.splats.formats.archive import ExpansionBudget, find_member_lister, list_page_members
from nerfstudio_protect.splats.formats.limits import MAX_NESTING_DEPTH
from nerfstudio_protect.splats.formats.registry import SplatFormat
from nerfstudio_protect.splats.formats.splat import has_splat_rows
from nerfstudio_protect.splats.formats.stored_file import (
    COPY_BLOCK_BYTES,
    DiskFile,
    MemberFile,
    StoredFile,
    open_buffer,
    spool_stream,
    translate_errors,
)
from nerfstudio_protect.splats.scene import Splats

InputSource = str | os.PathLike[str] | IO[bytes]
"""A path, or a binary file object, which is read from its start if it is seekable."""


class ItemKind(StrEnum):
    SCENE = "scene"
    IMAGE = "image"
    VIDEO = "video"
    UNREADABLE = "unreadable"
    """A file that may contain a scene and cannot be searched, which is always an error."""
    OTHER = "other"


_SIGNATURES = (
    (rb"\x00\x05\x16\x07", ItemKind.OTHER),  # AppleDouble metadata, which has the suffix of the file it describes.
    (rb"Rar!\x1a\x07|7z\xbc\xaf|Kaydara FBX|BLENDER|PXR-USDC|#usda|LASF|ASTM-E57|DRACO|UnityFS", ItemKind.UNREADABLE),
    (rb"b3dm|pnts|i3dm|cmpt|RAD0", ItemKind.UNREADABLE),
)
_SUFFIXES = (
    (r"jpe?g|png|webp", ItemKind.IMAGE),
    (r"mp4|m4v|mov|mkv|webm|avi|h264", ItemKind.VIDEO),
    (r"3ds|3mf|abc|b3dm|blend|c4d|dae|drc|e57|fbx|la[sz]|max|obj|pcd|rad|stl|uasset|usd[acz]?", ItemKind.UNREADABLE),
    (r"7z|rar|tar|tgz|unitypackage|zip", ItemKind.UNREADABLE),
)


@dataclass(frozen=True, eq=False)
class Item:
    """One scene, image, video or other file. Its content is not decoded until it is requested."""

    name: str
    """Display name, such as pack.zip/Assets/scene.sog."""
    kind: ItemKind
    file: StoredFile
    """The file itself, or the index of a scene that has several files."""
    path: Path | None = None
    """The file or the scene's directory, unless the item is inside a container or a file object."""
    splat_format: SplatFormat | None = None
    files: tuple[StoredFile, ...] = ()
    """All files that store the item."""
    error: UnreadableFileError | None = None
    """The error, if `kind` is UNREADABLE."""

    def read_splats(self) -> Splats:
        """Decode the Gaussians, or raise UnreadableFileError if the item is not a valid scene."""
        if self.error:
            raise self.error
        with translate_errors("read", self.name):
            if self.splat_format is None:
                raise UnreadableFileError("the content is not in a supported splat format")
            return self.splat_format.load_function("read_scene")(self.file)

    def open(self) -> IO[bytes]:
        """Open `file` as a seekable binary stream, or raise UnreadableFileError."""
        with translate_errors("read", self.name):
            return open_buffer(self.file.map_memory()) if isinstance(self.file, MemberFile) else self.file.open_stream()

    def compute_sha256(self) -> str:
        """Return the hexadecimal SHA-256 of the concatenation of `files`, or raise UnreadableFileError."""
        digest = hashlib.sha256()
        with translate_errors("read", self.name):
            for file in self.files:
                with file.open_stream() as stream:
                    while block := stream.read(COPY_BLOCK_BYTES):
                        digest.update(block)
        return digest.hexdigest()


def iter_items(source: InputSource, name: str | None = None) -> Iterator[Item]:
    """Identify each item in `source` by its content, recursing into directories and containers.

    Args:
        source: A file, a directory or a binary file object.
        name: Display name of `source`. The default is the path, or the `name` attribute of the file object.

    Yields:
        The items. Invalid input yields an UNREADABLE item, and does not end the iteration.
    """
    if isinstance(source, str | os.PathLike):
        for item in identify_path(Path(source), name):
            yield from _expand_item(item, None, 0)
    else:
        yield from _expand_item(_identify_file_object(source, name), None, 0)


def list_paths(path: str | Path) -> list[Path]:
    """List the files below `path` that together yield the same items as `iter_items(path)`.

    Args:
        path: A directory. Any other path is returned unchanged.

    Returns:
        Sorted paths, including hidden files. A scene that has several files is represented by its index file.
    """
    return [Path(item.file.name) for item in identify_path(Path(path))] if os.path.isdir(path) else [Path(path)]


def identify_path(path: Path, name: str | None = None) -> list[Item]:
    """Return the items of the file or directory `path`, displayed as `name`, without opening containers."""
    if not os.path.isdir(path):
        return _identify_files([DiskFile(path, name)])
    paths: list[Path] = []
    error_items: list[Item] = []

    def report_error(error: OSError) -> None:
        message = f"cannot read {error.filename}: {str(error.strerror).lower()}"
        error_items.append(_create_unreadable_item(DiskFile(Path(error.filename)), UnreadableFileError(message)))

    visited_directories = {path.resolve()}
    for parent, directory_names, file_names in os.walk(path, onerror=report_error):
        paths += [Path(parent, file_name) for file_name in file_names]
        visited_directories.add(Path(parent).resolve())
        paths += [link for link_name in directory_names if (link := Path(parent, link_name)).is_symlink()]
    # Skip symbolic links to visited directories. Other directory links are reported, because they are not followed.
    paths = sorted(file for file in paths if not file.is_dir() or file.resolve() not in visited_directories)
    return _identify_files(DiskFile(file, name and str(name / file.relative_to(path))) for file in paths) + error_items


def _identify_file_object(stream: IO[bytes], name: str | None) -> Item:
    name = name or (stream.name if isinstance(getattr(stream, "name", None), str) else "<file object>")
    try:
        with translate_errors("read", name):
            if stream.seekable():
                stream.seek(0)
            return _identify_files([spool_stream(name, stream)])[0]
    except UnreadableFileError as error:
        return _create_unreadable_item(MemberFile(name, "", 0, lambda: stream), error)


def _identify_files(files: Iterable[StoredFile]) -> list[Item]:
    """Return one item per file, except for the files that belong to a scene whose index is among them."""
    items = {file: _identify_file(file) for file in files}
    for splat_format in registry.FORMATS:
        if not splat_format.has_external_files:
            continue
        for index in [file for file, item in items.items() if item.splat_format is splat_format]:
            if index in items:
                item = items[index] = _attach_external_files(items[index], splat_format)
                for file in set(item.files) - {index}:
                    items.pop(file, None)
    return list(items.values())


def _attach_external_files(item: Item, splat_format: SplatFormat) -> Item:
    if item.file.base_name.lower() == splat_format.index_name:
        directory = os.path.dirname(item.name) or "."
        item = replace(item, name=directory, path=item.path and item.path.parent, error=None)
    try:
        with translate_errors("read", item.name):
            external_files = splat_format.load_function("list_files")(item.file)
        return replace(item, files=tuple(dict.fromkeys([item.file, *external_files])))
    except UnreadableFileError as error:
        return replace(item, kind=ItemKind.UNREADABLE, error=item.error or error)


def _identify_file(file: StoredFile) -> Item:
    try:
        with translate_errors("read", file.name):
            kind, splat_format = _classify_file(file)
    except UnreadableFileError as error:
        return _create_unreadable_item(file, error)
    return Item(file.name, kind, file, file.path if isinstance(file, DiskFile) else None, splat_format, (file,))


def _create_unreadable_item(file: StoredFile, error: UnreadableFileError) -> Item:
    path = file.path if isinstance(file, DiskFile) else None
    return Item(file.name, ItemKind.UNREADABLE, file, path, _find_format_by_name(file), (file,), error)


def _classify_file(file: StoredFile) -> tuple[ItemKind, SplatFormat | None]:
    """Classify `file` by its signature, or else by its name. A container is OTHER until it is expanded."""
    header = _read_header(file)
    splat_format = registry.find_format_by_signature(header)
    # The name and content of the first member of a tar archive can match any other signature.
    if find_member_lister(header) and splat_format not in (registry.SPZ, registry.CHECKPOINT):
        return ItemKind.OTHER, None
    if splat_format or has_splat_rows(header, file.size):
        return ItemKind.SCENE, splat_format or registry.SPLAT
    kind = _find_kind_by_signature(header)
    if kind is None:
        splat_format = _find_format_by_name(file)
        suffix = os.path.splitext(registry.strip_transport_suffix(file.base_name))[1][1:].lower()
        kinds = (kind for pattern, kind in _SUFFIXES if re.fullmatch(pattern, suffix))
        kind = ItemKind.SCENE if splat_format else next(kinds, ItemKind.OTHER)
    if not header and kind is not ItemKind.OTHER:
        raise UnreadableFileError("the file is empty")
    if kind is ItemKind.UNREADABLE:
        raise UnreadableFileError(
            "the file is a 3D file or an archive in an unsupported format; convert or extract it first"
        )
    return kind, splat_format


def _find_kind_by_signature(header: bytes) -> ItemKind | None:
    # These modules import image decoders, which a command that reads only scenes does not need.
    from nerfstudio_protect.utils.images import has_image_signature
    from nerfstudio_protect.utils.video import has_video_signature

    if has_image_signature(header):
        return ItemKind.IMAGE
    if has_video_signature(header):
        return ItemKind.VIDEO
    return next((kind for signature, kind in _SIGNATURES if re.match(signature, header)), None)


def _read_header(file: StoredFile) -> bytes:
    if isinstance(file, DiskFile):
        mode = file.path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise UnreadableFileError(
                "the path is a symbolic link to a directory, which is not followed; pass the link target too"
            )
        if not stat.S_ISREG(mode):  # Opening a FIFO or a device can block.
            return b""
    with file.open_stream() as stream:
        return stream.read(registry.HEADER_BYTES)


def _find_format_by_name(file: StoredFile) -> SplatFormat | None:
    name = registry.strip_transport_suffix(file.base_name).lower()
    if name == registry.STREAMED_SOG.index_name:
        return registry.STREAMED_SOG
    if name == registry.SOG.index_name:  # Other software uses this name too, so a texture must confirm it.
        try:
            return registry.SOG if file.find_sibling("means_l.webp") else None
        except UnreadableFileError:
            return registry.SOG
    return registry.find_format_by_name(name)


def _expand_item(item: Item, budget: ExpansionBudget | None, depth: int) -> Iterator[Item]:
    """Yield the contents of `item` if it is a container at nesting level `depth`, and otherwise `item`."""
    if item.kind is not ItemKind.OTHER:
        yield item
        return
    try:
        with translate_errors("read", item.name):
            list_members = find_member_lister(_read_header(item.file))
            if list_members and depth >= MAX_NESTING_DEPTH:
                raise UnreadableFileError(f"containers are nested deeper than the limit of {MAX_NESTING_DEPTH}")
            budget = budget or ExpansionBudget(item.file.size)
            members = _identify_files(list_members(item.file, budget)) if list_members else []
    except UnreadableFileError as error:
        yield _create_unreadable_item(item.file, error)
        return
    kinds = set()
    for member in members:
        for content in _expand_item(member, budget, depth + 1):
            if list_members is list_page_members and content.kind not in (ItemKind.SCENE, ItemKind.UNREADABLE):
                continue  # The icons, fonts and WebAssembly of a viewer.
            kinds.add(content.kind)
            # A .sog file is a zip archive with an index at its root, and a compressed file has one unnamed member.
            yield replace(content, path=item.path, files=item.files) if content.name == item.name else content
    if list_members and _find_format_by_name(item.file) and not kinds & {ItemKind.SCENE, ItemKind.UNREADABLE}:
        message = f"cannot read {item.name}: the file has a splat suffix, but is an archive or a page without a scene"
        yield _create_unreadable_item(item.file, UnreadableFileError(message))
    elif not kinds:
        yield item

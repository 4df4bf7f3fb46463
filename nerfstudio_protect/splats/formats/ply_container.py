"""The PLY container: a header, followed by elements in ASCII or in binary of either byte order."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.formats.limits import MAX_HEADER_BYTES, MAX_LEADING_LISTS, check_count, check_row_count
from nerfstudio_protect.splats.scene import SH_COEFFICIENT_COUNTS, Splats

if TYPE_CHECKING:
    from jaxtyping import Shaped

_TYPE_NAMES = {
    "i1": ("char", "int8"),
    "u1": ("uchar", "uint8"),
    "i2": ("short", "int16"),
    "u2": ("ushort", "uint16"),
    "i4": ("int", "int32"),
    "u4": ("uint", "uint32"),
    "i8": ("int64",),
    "u8": ("uint64",),
    "f2": ("half", "float16"),
    "f4": ("float", "float32"),
    "f8": ("double", "float64"),
}
_TYPE_CODES = {name: code for code, names in _TYPE_NAMES.items() for name in names}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_RENDER_MODE_COMMENT = re.compile(
    rb"(?i)comment\s+(?:SplatRenderMode:\s*(default|mip|2dgs)|postshot\.anti_aliasing=([01]))\s*"
)
"""The render mode as Brush and splat-transform write it, or Postshot's antialiasing flag."""


@dataclass
class ElementDeclaration:
    """The declaration of one element in the header."""

    name: str
    row_count: int
    header_start: int
    header_end: int
    """The byte range of the header from the element's line to its last property."""
    properties: list[tuple[str, np.dtype]] = field(default_factory=list)
    """The dtype of a list property is that of its length prefix."""
    list_item_sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ElementTable:
    """The rows of one element, and their byte range in the file."""

    rows: Shaped[np.ndarray, " n"]
    start: int
    end: int


class PlyFile:
    """A memory-mapped PLY file. Binary rows are views of the mapping."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        prefix = data[:MAX_HEADER_BYTES]
        if not re.match(rb"ply\s", prefix):
            raise UnreadableFileError("the file is not a PLY file: the magic number 'ply' is missing")
        header_end = re.search(rb"^end_header[ \t]*\r?\n", prefix, re.MULTILINE)
        if not header_end:
            raise UnreadableFileError(f"the header is truncated, or exceeds the limit of {MAX_HEADER_BYTES:,} bytes")
        self.header = prefix[: header_end.end()]
        encoding, self.elements = _parse_header(prefix[: header_end.start()])
        self.is_ascii = encoding == "ascii"
        self.comments = [line for line in self.header.splitlines() if line.startswith((b"comment", b"obj_info"))]
        self._check_length()

    def find_element(self, name: str) -> ElementDeclaration | None:
        """Return the element `name`, or None."""
        return next((element for element in self.elements if element.name == name), None)

    def get_element(self, name: str) -> ElementDeclaration:
        """Return the element `name`, or raise UnreadableFileError."""
        element = self.find_element(name)
        if element is None:
            raise UnreadableFileError(f"the header has no {name!r} element")
        return element

    def get_render_mode(self) -> str:
        """Return 'default', 'mip' or '2dgs', according to the last comment that declares a mode."""
        matches = [match for comment in self.comments if (match := _RENDER_MODE_COMMENT.fullmatch(comment))]
        if not matches:
            return "default"
        mode, antialiasing = matches[-1].groups()
        return mode.decode().lower() if mode else "mip" if antialiasing == b"1" else "default"

    def read_table(self, name: str) -> ElementTable:
        """Return the rows of the element `name`, or raise UnreadableFileError if they do not match the header."""
        element = self.get_element(name)
        if element.list_item_sizes:
            raise UnreadableFileError(f"the {name!r} element has list properties, which Gaussians do not have")
        check_row_count(element.row_count)
        start = self._find_data_offset(element)
        dtype = np.dtype(element.properties)
        if not self.is_ascii:
            end = start + element.row_count * dtype.itemsize
            if end > len(self.data):
                raise _create_truncation_error(element)
            return ElementTable(np.frombuffer(self.data, dtype, element.row_count, start), start, end)
        self.data.seek(start)
        blocks = []
        for lines in self._iter_line_chunks(element):
            values = np.loadtxt(lines, ndmin=2, comments=None)
            if values.shape[1] != len(element.properties):
                raise UnreadableFileError(f"rows have {values.shape[1]} values, expected {len(element.properties)}")
            blocks.append(unstructured_to_structured(values, dtype))
        return ElementTable(np.concatenate(blocks), start, self.data.tell())

    def iter_lines(self, name: str) -> Iterator[list[bytes]]:
        """Yield the lines of the ASCII element `name`, one chunk of rows at a time."""
        element = self.get_element(name)
        self.data.seek(self._find_data_offset(element))
        return self._iter_line_chunks(element)

    def release_pages(self) -> None:
        """Remove the mapped pages from resident memory. Views stay valid, and load them again on access."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.data.madvise(mmap.MADV_DONTNEED)

    def _iter_line_chunks(self, element: ElementDeclaration) -> Iterator[list[bytes]]:
        nonblank_lines = filter(bytes.strip, iter(self.data.readline, b""))
        for rows in iter_chunks(element.row_count):
            lines = list(islice(nonblank_lines, rows.stop - rows.start))
            if len(lines) < rows.stop - rows.start:
                raise _create_truncation_error(element)
            yield lines

    def _check_length(self) -> None:
        """Reject a file that is too short even if all lists are empty and all ASCII numbers have one digit."""
        remaining_bytes = len(self.data) - len(self.header) + self.is_ascii
        for element in self.elements:
            min_row_bytes = sum(2 if self.is_ascii else dtype.itemsize for _, dtype in element.properties)
            remaining_bytes -= element.row_count * min_row_bytes
            if remaining_bytes < 0:
                raise _create_truncation_error(element)

    def _find_data_offset(self, target: ElementDeclaration) -> int:
        offset, list_count = len(self.header), 0
        for element in self.elements[: self.elements.index(target)]:
            if self.is_ascii and element.properties:
                self.data.seek(offset)
                for _ in self._iter_line_chunks(element):
                    offset = self.data.tell()
            elif element.list_item_sizes:
                list_count += element.row_count * len(element.properties)
                check_count("lists before the vertices", list_count, MAX_LEADING_LISTS)
                offset = self._skip_list_element(element, offset)
            else:
                offset += element.row_count * sum(dtype.itemsize for _, dtype in element.properties)
        return offset

    def _skip_list_element(self, element: ElementDeclaration, offset: int) -> int:
        for _ in range(element.row_count):
            for name, dtype in element.properties:
                length_prefix = self.data[offset : offset + dtype.itemsize]
                item_count = int.from_bytes(length_prefix, "big" if dtype.str[0] == ">" else "little")
                offset += dtype.itemsize + item_count * element.list_item_sizes.get(name, 0)
        return offset


def _create_truncation_error(element: ElementDeclaration) -> UnreadableFileError:
    return UnreadableFileError(
        f"the file is truncated: the data has fewer than the declared {element.row_count:,} {element.name!r} rows"
    )


def _parse_header(header: bytes) -> tuple[str, list[ElementDeclaration]]:
    encoding, offset = "", 0
    elements: list[ElementDeclaration] = []

    def add_property(name: str, type_name: str) -> None:
        elements[-1].properties.append((name, np.dtype(_BYTE_ORDERS[encoding] + _TYPE_CODES[type_name])))
        elements[-1].header_end = offset

    for line in header.splitlines(keepends=True):
        offset += len(line)
        match line.decode("latin-1").split():
            case [] | ["ply"] | ["comment" | "obj_info", *_]:
                pass
            case ["format", name, _] if name in _BYTE_ORDERS and not encoding:
                encoding = name
            case ["element", name, row_count] if encoding and row_count.isdecimal():
                elements.append(ElementDeclaration(name, int(row_count), offset - len(line), offset))
            case ["property", type_name, name] if elements and type_name in _TYPE_CODES:
                add_property(name, type_name)
            case ["property", "list", length_type, item_type, name] if elements and {length_type, item_type} <= set(
                _TYPE_CODES
            ):
                add_property(name, length_type)
                elements[-1].list_item_sizes[name] = np.dtype(_TYPE_CODES[item_type]).itemsize
            case tokens:
                raise UnreadableFileError(f"invalid PLY header line: {' '.join(tokens)[:60]!r}")
    return encoding, elements


def format_header(elements: dict[str, tuple[int, np.dtype]], comments: Sequence[bytes]) -> bytes:
    """Return the header of a little-endian file with `comments`, and `elements` as row count and dtype by name."""
    lines = []
    for name, (row_count, dtype) in elements.items():
        lines.append(f"element {name} {row_count}")
        lines += [f"property {_TYPE_NAMES[dtype[column].str[1:]][0]} {column}" for column in dtype.names or ()]
    return b"\n".join([b"ply", b"format binary_little_endian 1.0", *comments, *map(str.encode, lines), b"end_header\n"])


def format_render_mode(splats: Splats, has_third_axis: bool) -> list[bytes]:
    """Return the comments that declare the flags of `splats`. 2DGS needs one only if the file `has_third_axis`."""
    if splats.is_2dgs and has_third_axis:
        return [b"comment SplatRenderMode: 2dgs"]
    return [b"comment SplatRenderMode: mip"] if splats.antialiased else []


def get_columns(rows: Shaped[np.ndarray, " n"], names: Sequence[str], dtype: type) -> Shaped[np.ndarray, "n names"]:
    """Return the properties `names` as a matrix, which is a view if they are evenly spaced and already of `dtype`."""
    if missing_names := [name for name in names if name not in (rows.dtype.names or ())]:
        raise UnreadableFileError(f"the rows lack the properties {', '.join(missing_names)}")
    if not names:
        return np.empty((len(rows), 0), dtype)
    return structured_to_unstructured(rows[list(names)], dtype)


def get_sh_property_names(coefficient_count: int) -> list[str]:
    """Return the f_rest property names for `coefficient_count` coefficients per channel."""
    return [f"f_rest_{index}" for index in range(3 * coefficient_count)]


def count_sh_coefficients(property_names: Iterable[str]) -> int:
    """Return the number of coefficients per channel, or raise UnreadableFileError if it matches no SH degree."""
    property_count = sum(name.startswith("f_rest_") for name in property_names)
    if property_count / 3 not in SH_COEFFICIENT_COUNTS:
        raise UnreadableFileError(f"the header has {property_count} f_rest properties, expected 0, 9, 24, 45 or 72")
    return property_count // 3

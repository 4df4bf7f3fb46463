"""Reading a buyer list from CSV, such that different orders never share a copy by accident."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from nerfstudio_protect.errors import ProtectError, UnreadableFileError
from nerfstudio_protect.watermark.keys import normalize_message

DEFAULT_COLUMNS = ("buyer", "message")
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
"""Parses each line as one cell, because commas in a single column are often unquoted."""
MAX_TITLE_ROW_COUNT = 10
MAX_FILE_BYTES = 64 << 20
MAX_LISTED_LINE_COUNT = 10

_TOTAL_WORDS = (
    "(?:grand |sub-? ?)?totals?|sum|summe|gesamt(?:summe|ergebnis)?|ergebnis|zwischensumme|totale|totaal|totalt|somme|"
    "summa|suma|soma|razem|celkem|toplam|yhteensä|összesen|итого|всего|合計|総計|小計|合计|总计|합계"
)
TOTALS_LABEL_PATTERN = re.compile(
    rf"\W*(?:{_TOTAL_WORDS})(?: (?:amount|due|general|général|orders|paid|price|revenue|sales))?[\W\d]*(?:\(.*\))?",
    re.IGNORECASE,
)
PLACEHOLDER_PATTERN = re.compile(r"\d(?:[.,]\d+)?E\+\d+|#(?:N/A|REF!|NAME\?|VALUE!|DIV/0!)|[-#`=_*?.]+")
"""A long order number that a spreadsheet rounded, a failed formula, or punctuation alone."""
AMOUNT_PATTERN = re.compile(r"\D*(\d{1,18})(?:[.,](\d\d))?\D*")
"""A number with zero or two decimals, and any currency symbol."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Row:
    line_number: int
    text: str
    cells: list[str]
    """Stripped of surrounding whitespace."""


def read_buyers(path: str | Path, columns: Sequence[str] | None = None) -> list[str]:
    """Read the message of each order in a CSV file.

    Args:
        path: UTF-8 file. Up to `MAX_TITLE_ROW_COUNT` rows may precede the header row.
        columns: Names of the columns that identify an order, in any letter case. A message is their cells, joined by
            ", ", and rows that agree in all of them are one order. By default the column is "buyer" or "message",
            and only rows that agree in every cell are one order.

    Returns:
        The distinct normalized messages, in the file's order.

    Raises:
        UnreadableFileError: The file is unreadable or malformed, or the buyer of a row is ambiguous.
    """
    lines = _read_lines(Path(path))
    names = [_normalize_name(name) for name in columns or DEFAULT_COLUMNS]
    try:
        header_index, delimiter = _find_header(lines, names)
        header, *rows = _parse_rows(lines, header_index, delimiter)
        rows = [row for row in rows if row.cells != header.cells]  # Concatenated exports repeat the header.
        indices = _select_columns(header, rows, names, is_explicit=bool(columns))
        rows_by_message: dict[str, list[_Row]] = {}
        for row in rows:
            rows_by_message.setdefault(_read_message(row, header, indices, delimiter), []).append(row)
        _check_last_row(rows)
        for message, message_rows in rows_by_message.items():
            if len(message_rows) > 1:
                _check_same_order(message, message_rows, indices if columns else range(len(header.cells)))
    except ProtectError as error:
        raise UnreadableFileError(f"cannot use the buyer list {path}: {error}") from None
    if not rows_by_message:
        raise UnreadableFileError(f"cannot use the buyer list {path}: the file has no buyers")
    return list(rows_by_message)


def _read_lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UnreadableFileError(f"the buyer list {path} exceeds the limit of {MAX_FILE_BYTES >> 20} MiB")
        return [f"{line}\n" for line in path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")]
    except OSError as error:
        raise UnreadableFileError(f"cannot read the buyer list {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UnreadableFileError(f'the buyer list {path} is not UTF-8 text; save it as "CSV UTF-8"') from None


def _normalize_name(name: str) -> str:
    return " ".join(name.strip().strip('"').split()).casefold()


def _find_header(lines: Sequence[str], names: Sequence[str]) -> tuple[int, str]:
    """Return the index and the delimiter of the header. A title row with a column name has fewer cells."""
    cell_counts = {}
    for index, line in enumerate(lines[: MAX_TITLE_ROW_COUNT + 1]):
        for delimiter in NO_DELIMITER + DELIMITERS:
            cells = set(map(_normalize_name, line.split(delimiter))) - {""}
            if cells.intersection(names):
                cell_counts[index, delimiter] = len(cells)
    if not cell_counts:
        expected_names = " or ".join(f'"{name}"' for name in names)
        raise UnreadableFileError(f"no column is named {expected_names}; add a header row, or specify --column")
    return max(cell_counts, key=cell_counts.__getitem__)


def _parse_rows(lines: Sequence[str], header_index: int, delimiter: str) -> Iterator[_Row]:
    """Yield the header and each row after it that is not empty."""
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
    start = header_index
    try:
        for cells in reader:
            stop = header_index + reader.line_num
            if "".join(cells).strip(DELIMITERS + " \n\xa0"):
                yield _Row(start + 1, "".join(lines[start:stop]), [cell.strip() for cell in cells])
            start = stop
    except csv.Error as error:
        raise UnreadableFileError(f"line {start + 1} has unbalanced quotes or is malformed: {error}") from None


def _select_columns(header: _Row, rows: Sequence[_Row], names: Sequence[str], is_explicit: bool) -> list[int]:
    header_names = [_normalize_name(cell) for cell in header.cells]
    available_columns = ", ".join(f'"{cell}"' for cell in header.cells if cell)
    for name in names:
        column_count = header_names.count(name)
        if column_count > 1 or (is_explicit and not column_count):
            raise UnreadableFileError(
                f'line {header.line_number} has {column_count} columns named "{name}": {available_columns}'
            )
    indices = [header_names.index(name) for name in names if name in header_names]
    if not is_explicit and len(indices) != 1:
        line_range = f"lines {rows[0].line_number} to {rows[-1].line_number}" if rows else "the file"
        raise UnreadableFileError(
            f"the order column is ambiguous in {line_range}; choose from {available_columns} with --column"
        )
    return indices


def _read_message(row: _Row, header: _Row, indices: Sequence[int], delimiter: str) -> str:
    line_label = f"line {row.line_number}"
    if any(row.cells[len(header.cells) :]):
        raise UnreadableFileError(
            f'{line_label} has more cells than the header; put text that contains "{delimiter}" in quotes'
        )
    cells = [row.cells[index] if index < len(row.cells) else "" for index in indices]
    message = ", ".join(cells)
    for label in (message, next(filter(None, row.cells), "")):
        if TOTALS_LABEL_PATTERN.fullmatch(label):
            raise UnreadableFileError(f'{line_label}, "{label}", appears to be a row of totals; delete it')
    for index, cell in zip(indices, cells, strict=True):
        if not cell:
            raise UnreadableFileError(f'{line_label} is empty in the column "{header.cells[index]}"')
        if PLACEHOLDER_PATTERN.fullmatch(cell):
            raise UnreadableFileError(
                f'{line_label} has "{cell}" instead of a value; correct it, or save the column as text'
            )
        # Spreadsheets write no space after a delimiter, so one that the header lacks is part of a name.
        if f"{cell}{delimiter} " in row.text and f"{delimiter} " not in header.text and index + 1 not in indices:
            raise UnreadableFileError(
                f'{line_label} may have an unquoted "{delimiter}" in the name that starts with "{cell}"; '
                "put the name in quotes, or delete the space after the delimiter"
            )
    try:
        return normalize_message(message)
    except ProtectError as error:
        raise UnreadableFileError(f"{line_label}: {error}") from None


def _check_last_row(rows: Sequence[_Row]) -> None:
    """Raise if the last row is a totals row: it sums one column, and is the only row with another column empty."""
    if len(rows) < 3:
        return
    columns = list(zip_longest(*(row.cells for row in rows), fillvalue=""))
    if any(all(column[:-1]) and not column[-1] for column in columns) and any(map(_ends_with_sum, columns)):
        raise UnreadableFileError(
            f"line {rows[-1].line_number} appears to be a row of totals; delete it, or fill in its empty cells"
        )


def _ends_with_sum(cells: Sequence[str]) -> bool:
    cents = [int(match[1] + (match[2] or "00")) for match in map(AMOUNT_PATTERN.fullmatch, cells) if match]
    return len(cents) == len(cells) and cents[-1] == sum(cents[:-1])


def _check_same_order(message: str, rows: Sequence[_Row], indices: Sequence[int]) -> None:
    """Reject `rows`, which have the same message, unless they agree in all the columns at `indices`."""
    line_numbers = ", ".join(str(row.line_number) for row in rows[:MAX_LISTED_LINE_COUNT])
    identities = {
        tuple((index, " ".join(cell.split())) for index, cell in enumerate(row.cells) if cell and index in indices)
        for row in rows
    }
    if len(identities) > 1:
        raise UnreadableFileError(
            f'lines {line_numbers} differ, but have the same message "{message}"; '
            "specify the columns that identify an order with --column"
        )
    logger.warning('Lines %s of the buyer list repeat "%s", and get one copy.', line_numbers, message)

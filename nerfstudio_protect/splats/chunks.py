"""Row chunks that keep temporary arrays within the CPU cache, independent of the scene's size."""

from collections.abc import Iterator

CHUNK_ROWS = 1 << 14


def iter_chunks(row_count: int) -> Iterator[slice]:
    """Yield consecutive slices of at most CHUNK_ROWS rows that cover `row_count` rows."""
    for start in range(0, row_count, CHUNK_ROWS):
        yield slice(start, min(start + CHUNK_ROWS, row_count))

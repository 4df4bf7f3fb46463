"""The records that a ledger stores and returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class CopyRecord:
    """The description of one copy, before the ledger assigns its number, issue time and signature."""

    payload: str
    """Hexadecimal: 16 digits for the keyed scheme, and fewer for the learned scheme."""
    message: str | None
    """The normalized buyer identifier from which `payload` is derived, or None if the payload was given directly."""
    source: str
    """Absolute path of the original."""
    source_sha256: str | None
    """None only for a training run of format 1."""
    output: str
    """Absolute path of the copy, or an empty string if it was written to a file object."""
    output_sha256: str | None
    """None for a copy that is not finished, such as a training run in progress."""
    scheme: str
    """`Scheme.name`. Format 1 entries have "keyed" or "learned"."""
    layers: tuple[str, ...]
    """The watermark layers that the copy may contain: "native", "radiance" and "render"."""
    weights: str | None = None
    """Absolute path of the learned scheme's weights, unless they are the shipped ones."""


@dataclass(frozen=True, kw_only=True)
class Entry(CopyRecord):
    """One issued copy."""

    number: int
    """Increases with each entry. Format 1 ledgers have gaps."""
    issued: str
    """ISO 8601, in UTC."""
    format_version: int
    """The ledger format in which the entry was first recorded. Migration does not change it."""

    @property
    def bits(self) -> int:
        """Length of the payload."""
        return 4 * len(self.payload)


@dataclass(frozen=True)
class SchemeRecord:
    """A scheme that at least one entry records."""

    name: str
    bits: int
    weights: Path | None


def get_first_message(entries: Iterable[Entry]) -> str | None:
    """Return the message of the first of `entries` that has one."""
    return next((entry.message for entry in entries if entry.message), None)

"""Queries over the ledgers of several keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.ledger import Entry, Ledger, LedgerStatus, SchemeRecord
from nerfstudio_protect.watermark.matches import Layer, Match

if TYPE_CHECKING:
    from jaxtyping import UInt64


class LedgerProblems(NamedTuple):
    """Error descriptions of ledgers, grouped by cause."""

    incomplete_ledgers: list[str]
    """Ledgers from which entries may be missing."""
    unavailable_ledgers: list[str]
    """Ledgers that are missing or belong to another key."""


class KeyRing:
    """Distinct keys and their ledgers. Copies of a key count as one key that has the ledgers of all of them.

    No query is cached, so a long-lived instance includes the copies that are issued after its construction.
    """

    def __init__(self, keys: Iterable[Key]) -> None:
        keys_by_fingerprint: dict[str, Key] = {}
        self._ledgers: dict[Key, list[Ledger]] = {}
        for key in keys:
            ledgers = self._ledgers.setdefault(keys_by_fingerprint.setdefault(key.fingerprint, key), [])
            ledgers += [Ledger(key)] if key.path else []

    @property
    def keys(self) -> list[Key]:
        """The first copy of each key."""
        return list(self._ledgers)

    @property
    def ledgers(self) -> list[Ledger]:
        """The ledgers of all keys."""
        return [ledger for ledgers in self._ledgers.values() for ledger in ledgers]

    def get_payloads(
        self, key: Key, bits: int, source_sha256: str | None = None, layer: Layer | None = None
    ) -> UInt64[np.ndarray, " payloads"]:
        """Return the payloads of `key` that `Ledger.get_payloads` selects with the other arguments."""
        arrays = [ledger.get_payloads(bits, source_sha256, layer) for ledger in self._ledgers[key]]
        return np.concatenate([np.zeros(0, np.uint64), *arrays])

    def find_entries(self, match: Match) -> list[Entry]:
        """Return the verified entries of the key and payload of `match`.

        Raises:
            LedgerError: An entry of that payload was modified.
        """
        ledgers = self._ledgers[match.key] if match.key else []
        results = (ledger.find_entries(match.payload, match.bits, match.format_version or 1) for ledger in ledgers)
        return list(dict.fromkeys(entry for entries in results for entry in entries))

    def is_issued(self, match: Match) -> bool:
        """Return whether a ledger lists the key and the payload of `match`."""
        return match.key is not None and match.payload in self.get_payloads(match.key, match.bits)

    def contains_any_payload(self, payloads: Mapping[Key, int], bits: int) -> bool:
        """Return whether the ledger of some key lists that key's item of `payloads`."""
        return any(payload in self.get_payloads(key, bits) for key, payload in payloads.items())

    def get_original_paths(self) -> dict[str, list[Path]]:
        """Return the candidate paths of each original that has a copy with the radiance layer, by SHA-256 digest."""
        original_paths: dict[str, list[Path]] = {}
        for ledger in self.ledgers:
            for sha256, paths in ledger.get_originals().items():
                original_paths.setdefault(sha256, []).extend(paths)
        return original_paths

    def get_scheme_records(self) -> list[SchemeRecord]:
        """Return one record for each scheme that any ledger lists."""
        return list({record.name: record for ledger in self.ledgers for record in ledger.get_schemes()}.values())

    def list_ledger_problems(self, check_index: bool) -> LedgerProblems:
        """Describe each incomplete ledger and each key without a usable one. See `Ledger.get_status`."""
        problems = LedgerProblems([], [])
        for key, ledgers in self._ledgers.items():
            if not ledgers:
                problems.unavailable_ledgers.append(f"the key {key.name} is not stored in a file, so it has no ledger")
            statuses = [ledger.get_status(check_index) for ledger in ledgers]
            for ledger, status in zip(ledgers, statuses, strict=True):
                if status in (LedgerStatus.MODIFIED, LedgerStatus.FORKED):
                    problems.incomplete_ledgers.append(f"the ledger {ledger.path} {status.value}")
                elif LedgerStatus.OK not in statuses:
                    problems.unavailable_ledgers.append(f"the ledger {ledger.path} {status.value}")
        return problems

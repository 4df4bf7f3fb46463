"""Verification of suspects with keys and their ledgers.

The false-positive rate of a scene is divided between its native and radiance layers. An image or a video allocates all
of it to the radiance layer. The render mark and the learned scheme have their own, weaker thresholds, and run only if a
ledger lists them or the caller requests them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from nerfstudio_protect.errors import InvalidArgumentError, LedgerError, ProtectError
from nerfstudio_protect.watermark.key_ring import KeyRing
from nerfstudio_protect.watermark.keys import Key, Payloads, normalize_message, resolve_payload
from nerfstudio_protect.watermark.ledger import Entry, get_first_message
from nerfstudio_protect.watermark.matches import Layer, Match
from nerfstudio_protect.watermark.radiance_search import BuyerGroup, find_radiance_marks
from nerfstudio_protect.watermark.scheme_loading import load_scheme
from nerfstudio_protect.watermark.schemes import KEYED, Scheme
from nerfstudio_protect.watermark.seeds import derive_seeds
from nerfstudio_protect.watermark.significance import MAX_FALSE_POSITIVE_RATE
from nerfstudio_protect.watermark.suspect_verifier import SuspectVerifier, join_reasons
from nerfstudio_protect.watermark.suspects import RasterSuspect, SceneSuspect, Suspect
from nerfstudio_protect.watermark.verdicts import Attribution, Status, Verdict
from nerfstudio_protect.watermark.work_identification import identify_work_without_rendering
from nerfstudio_protect.watermark.works import Work, hash_originals

if TYPE_CHECKING:
    from nerfstudio_protect.splats.render import Camera

__all__ = ["Attribution", "Verdict", "Verifier", "verify"]

NATIVE_RATE_FRACTION = 0.9
"""The native layer's part of a scene's false-positive rate. Radiance scores of scenes are far from their threshold."""
CONCLUSIVE_LOG10_P = -30.0
"""A weaker spread-spectrum match can be one of many averaged copies, of which the radiance layer finds more."""
MIN_COVERED_FRACTION = 0.9
"""Once matches cover this fraction of a scene, the remaining schemes are not searched."""

_load_scheme_once = cache(load_scheme)


class Verifier(SuspectVerifier):
    """Verifies suspects against keys, for any buyer or for one.

    Args:
        keys: Keys from `load_key` or `load_keys`.
        message: Report only this buyer. Excludes `payload`.
        payload: Report only this payload. Excludes `message`.
        scheme: Search only this scheme's native layer. By default, the keyed scheme and all that the ledgers list.
        originals: Unmarked scenes, or directories of them, that have moved or that no ledger lists.
        cameras: Views in the originals' frame, which registration uses in addition to its own.

    Raises:
        InvalidArgumentError: `keys` is empty, the buyer is invalid, or no copy was made from any of `originals`.
        UnreadableFileError: One of `originals` does not exist.
    """

    def __init__(
        self,
        keys: Sequence[Key],
        message: str | None = None,
        payload: int | None = None,
        scheme: Scheme | None = None,
        *,
        originals: Iterable[str | Path] = (),
        cameras: Sequence[Camera] = (),
    ) -> None:
        if not keys:
            raise InvalidArgumentError("keys must contain at least one key")
        self._key_ring = KeyRing(keys)
        self._scheme, self._searches_all_schemes = scheme or KEYED, scheme is None
        self._message = None if message is None else normalize_message(message)
        self._requested_payloads: dict[Key, int] = {}
        if message is not None or payload is not None:
            bits = self._scheme.bits
            self._requested_payloads = {
                key: resolve_payload(key, message, payload, bits) for key in self._key_ring.keys
            }
        self._cameras = cameras
        self.originals = hash_originals(originals)
        """The paths of the `originals` argument, by SHA-256 digest."""
        self._validate_originals()

    def search(self, suspect: Suspect) -> Verdict:
        verdict = Verdict(suspect, reports_bit_accuracy=self._scheme.capabilities.has_weak_p_values)
        if isinstance(suspect, SceneSuspect):
            self._search_native_layer(verdict, suspect)
            matches = [attribution.match for attribution in verdict.attributions]
            if not any(match.exact or match.log10_p <= CONCLUSIVE_LOG10_P for match in matches):
                self._search_radiance_layer(verdict, 1 - NATIVE_RATE_FRACTION)
        elif isinstance(suspect, RasterSuspect):
            self._search_radiance_layer(verdict, 1.0)
            if not verdict.found and self._scheme.capabilities.supports_render_mark:
                self._search_render_mark(verdict, suspect)
        self._report_ledger_problems(verdict)
        return verdict

    def get_cache_key(self) -> object:
        return [
            [[key.name, key.fingerprint, self._requested_payloads.get(key)] for key in self._key_ring.keys],
            [ledger.get_cache_key() for ledger in self._key_ring.ledgers],
            [self._scheme.name, self._searches_all_schemes, self._message, repr(self.originals), repr(self._cameras)],
        ]

    def get_input_paths(self) -> list[Path]:
        paths = [path for ledger in self._key_ring.ledgers for path in ledger.files]
        paths += [path for work in self._get_radiance_works() for path in work.paths]
        return [*paths, *self.originals.values(), *filter(None, [self._scheme.weights])]

    def _search_native_layer(self, verdict: Verdict, suspect: SceneSuspect) -> None:
        for scheme in self._iter_schemes(verdict):
            search_fn = partial(scheme.find_marks, suspect.splats)
            is_weak = scheme.capabilities.has_weak_p_values
            if is_weak:  # Its threshold is calibrated, and does not depend on the known payloads.
                matches = search_fn(self._get_payload_sets(scheme.bits)[0])
                if scheme is not self._scheme:  # An unrequested scheme reports only the payloads that were issued.
                    matches = list(filter(self._key_ring.is_issued, matches))
            else:
                matches = self._run_search(search_fn, scheme.bits, MAX_FALSE_POSITIVE_RATE, NATIVE_RATE_FRACTION)
            for match in filter(partial(self._accept_match, verdict), matches):
                attribution = replace(self._attribute_match(verdict, match), has_weak_p_value=is_weak)
                verdict.attributions.append(identify_work_without_rendering(suspect, attribution))
            if verdict.found and verdict.mask.mean() >= MIN_COVERED_FRACTION:
                return

    def _search_radiance_layer(self, verdict: Verdict, rate_fraction: float) -> None:
        for result in find_radiance_marks(verdict, self._get_radiance_works(), self._get_buyer_groups, rate_fraction):
            if self._accept_match(verdict, result.match):
                attribution = self._attribute_match(verdict, result.match)
                verdict.attributions.append(attribution.select_work(result.work, result.detection))
        # A native match is weak if this search runs, so the same buyer's radiance match supersedes it.
        radiance_buyers = {
            (attribution.match.key, attribution.match.payload)
            for attribution in verdict.attributions
            if attribution.detection
        }
        verdict.attributions = [
            attribution
            for attribution in verdict.attributions
            if attribution.detection or (attribution.match.key, attribution.match.payload) not in radiance_buyers
        ]

    def _search_render_mark(self, verdict: Verdict, suspect: RasterSuspect) -> None:
        is_listed = any(
            len(self._key_ring.get_payloads(key, KEYED.bits, layer="render")) for key in self._key_ring.keys
        )
        if not is_listed and not self._is_buyer_unlisted():
            if not self._key_ring.get_original_paths():
                verdict.notes.append("No ledger lists a copy with a mark that is detectable in images.")
            return
        from nerfstudio_protect.utils.images import IMAGE_FALSE_POSITIVE_RATE
        from nerfstudio_protect.watermark.render_mark.detection import find_render_marks

        search_fn = partial(find_render_marks, suspect.get_middle_image())
        matches = self._run_search(search_fn, KEYED.bits, IMAGE_FALSE_POSITIVE_RATE, layer="render")
        for match in filter(partial(self._accept_match, verdict), matches):
            verdict.attributions.append(self._attribute_match(verdict, match))

    def _run_search(
        self,
        search_fn: Callable[[Mapping[Key, Payloads], float], list[Match]],
        bits: int,
        false_positive_rate: float,
        rate_fraction: float = 1.0,
        layer: Layer | None = None,
    ) -> list[Match]:
        """Call `search_fn` on each payload set until one matches, and correct the p-values for the rate's division."""
        payload_sets = self._get_payload_sets(bits, layer)
        rate_fraction /= len(payload_sets)
        for known_payloads in payload_sets:
            if matches := search_fn(known_payloads, false_positive_rate * rate_fraction):
                return [replace(match, log10_p=match.log10_p - math.log10(rate_fraction)) for match in matches]
        return []

    def _get_payload_sets(
        self, bits: int, layer: Layer | None = None, source_sha256: str | None = None
    ) -> list[Mapping[Key, Payloads]]:
        """Return the requested payloads, if any, and then the ledgers' other payloads.

        The sets are tested separately, so the threshold for a requested buyer does not rise with the ledger's size.
        """
        issued_payloads = {
            key: self._key_ring.get_payloads(key, bits, source_sha256, layer) for key in self._key_ring.keys
        }
        if not self._requested_payloads:
            return [issued_payloads]
        requested_payloads = {key: [self._get_requested_payload(key, bits)] for key in issued_payloads}
        other_payloads = {
            key: payloads[payloads != requested_payloads[key][0]] for key, payloads in issued_payloads.items()
        }
        return [requested_payloads, other_payloads] if any(map(len, other_payloads.values())) else [requested_payloads]

    def _get_requested_payload(self, key: Key, bits: int) -> int:
        """Return the requested payload at a length of `bits`. A shorter payload is a prefix of a longer one."""
        if self._message is not None:
            return key.derive_payload(self._message, bits)
        return self._requested_payloads[key] << bits >> self._scheme.bits

    def _is_buyer_unlisted(self) -> bool:
        """Return whether the requested buyer has no entry in any ledger, for example because a ledger is missing."""
        requested_payloads = self._requested_payloads
        return bool(requested_payloads) and not self._key_ring.contains_any_payload(
            requested_payloads, self._scheme.bits
        )

    def _get_payload_lengths(self) -> set[int]:
        return {self._scheme.bits, *(record.bits for record in self._key_ring.get_scheme_records())}

    def _get_buyer_groups(self, work: Work) -> list[BuyerGroup]:
        return [
            BuyerGroup(key, payloads, derive_seeds(key, payloads), bits)
            for bits in self._get_payload_lengths()
            for known_payloads in self._get_payload_sets(bits, "radiance", work.sha256)
            for key, payloads in known_payloads.items()
            if len(payloads)
        ]

    def _get_radiance_works(self) -> list[Work]:
        original_paths = self._key_ring.get_original_paths()
        if self._requested_payloads:
            original_paths = {sha256: [] for sha256 in self.originals} | original_paths
        return [self._create_work(sha256, paths) for sha256, paths in original_paths.items()]

    def _create_work(self, sha256: str, recorded_paths: Sequence[Path]) -> Work:
        paths = [self.originals[sha256], *recorded_paths] if sha256 in self.originals else recorded_paths
        return Work(sha256, paths[0].name, tuple(dict.fromkeys(paths)), self._cameras)

    def _iter_schemes(self, verdict: Verdict) -> Iterator[Scheme]:
        """Yield the schemes to search. Each is loaded only when it is reached, since that can import torch."""
        yield self._scheme
        for record in self._key_ring.get_scheme_records():
            if self._scheme.name.startswith(record.name):  # Format 1 entries omit the digest of the weights.
                continue
            if not self._searches_all_schemes:
                verdict.notes.append(f"A ledger lists the {record.name.split()[0]} scheme, which was not searched.")
                continue
            try:
                yield _load_scheme_once(record)
            except ProtectError as error:
                verdict.skipped_searches.append(str(error))

    def _accept_match(self, verdict: Verdict, match: Match) -> bool:
        """Return whether `match` is of the requested buyer. If not, record in `verdict` that it is present."""
        if not self._requested_payloads or (
            match.key and match.payload == self._get_requested_payload(match.key, match.bits)
        ):
            return True
        if Status.OTHER_BUYER not in verdict.statuses:
            note = "To name the other buyer whose mark is present, verify without --message and --payload."
            verdict.add_status(Status.OTHER_BUYER, note)
        return False

    def _attribute_match(self, verdict: Verdict, match: Match) -> Attribution:
        entries: Sequence[Entry] = []
        try:
            entries = self._key_ring.find_entries(match)
        except LedgerError as error:
            verdict.notes.append(f"The ledger was not used to name payload {match.payload_hex}: {error}.")
        recorded_paths = self._key_ring.get_original_paths()
        paths_by_sha256: dict[str, list[Path]] = {}
        for entry in entries:
            if sha256 := entry.source_sha256:
                paths_by_sha256.setdefault(sha256, [*recorded_paths.get(sha256, [])]).insert(0, Path(entry.source))
        works = [self._create_work(sha256, paths) for sha256, paths in paths_by_sha256.items()]
        key_name = match.key.name if match.key else ""
        return Attribution(match, key_name, get_first_message(entries) or self._message, entries, works)

    def _report_ledger_problems(self, verdict: Verdict) -> None:
        # An edited row can hide a copy from the search, so a negative verdict needs all rows to be authentic.
        problems = self._key_ring.list_ledger_problems(check_index=not verdict.found)
        verdict.skipped_searches += problems.incomplete_ledgers
        unavailable_reasons = join_reasons(problems.unavailable_ledgers)
        if not unavailable_reasons or (self._requested_payloads and self.originals):
            return
        if not isinstance(verdict.suspect, SceneSuspect):
            verdict.skipped_searches.append(
                f"{unavailable_reasons}; restore it, or pass --original with --message or --payload"
            )
        elif self._requested_payloads:
            note = f"The radiance layer was not tested, because {unavailable_reasons}. Pass --original to test it."
            verdict.add_status(Status.NATIVE_ONLY, note)
        else:
            note = (
                f"Only a blind search ran, because {unavailable_reasons}. "
                "A blind search does not detect small, degraded or retrained copies."
            )
            verdict.add_status(Status.BLIND_ONLY, note)

    def _validate_originals(self) -> None:
        """Reject originals that no copy was made from, against which a marked suspect would appear unmarked."""
        if not self.originals:
            return
        for bits in self._get_payload_lengths():
            for key in self._key_ring.keys:
                if any(len(self._key_ring.get_payloads(key, bits, sha256)) for sha256 in self.originals):
                    return
        if not self._is_buyer_unlisted():
            sha256, path = next(iter(self.originals.items()))
            raise InvalidArgumentError(
                f"no ledger lists a copy of the original {path} (SHA-256 {sha256[:12]}); pass the exact file that was "
                "marked or, if the ledger is lost, also pass --message or --payload"
            )


def verify(
    source: str | Path | BinaryIO,
    *keys: Key,
    message: str | None = None,
    payload: int | None = None,
    scheme: Scheme | None = None,
    original: str | Path | None = None,
) -> Verdict:
    """Search one scene, image or video for the marks of `keys`.

    Args:
        source: A path or a seekable binary file object. For an archive, see `Verifier.verify`.
        keys: Keys from `load_key`.
        message: Report only this buyer. Excludes `payload`.
        payload: Report only this payload. Excludes `message`.
        scheme: Search only this scheme's native layer. By default, the keyed scheme and all that the ledgers list.
        original: The unmarked scene, if it has moved or no ledger lists it.

    Returns:
        The verdict, with one attribution per match.

    Raises:
        InvalidArgumentError: `keys` is empty, the buyer is invalid, or no copy was made from `original`.
        UnreadableFileError: `source` cannot be read, or is not a scene, image or video.
        IncompleteSearchError: Nothing matched, and a required search could not run, as when an original is missing.
        LedgerError: A ledger cannot be read.
    """
    return Verifier(keys, message, payload, scheme, originals=[original] if original else []).verify(source)

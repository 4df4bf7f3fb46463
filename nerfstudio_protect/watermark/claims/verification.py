"""Verification of suspects with a claim, without a key, a ledger or a network.

A claimant chooses the seed and can try many, so a match needs a p-value of 1e-30. The default 1e-9 suffices only if a
trusted timestamp shows that the ledger committed to the seed before the claimant could have seen the suspect.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from nerfstudio_protect.errors import ClaimError, InvalidArgumentError
from nerfstudio_protect.watermark.claims.bundle import ClaimedMark, Manifest, read_manifest
from nerfstudio_protect.watermark.formatting import format_probability
from nerfstudio_protect.watermark.keyed.finding import find_seeded_mark
from nerfstudio_protect.watermark.ledger.proof import ProvenEntry, check_proof
from nerfstudio_protect.watermark.ledger.timestamps import read_certificates
from nerfstudio_protect.watermark.matches import Match
from nerfstudio_protect.watermark.radiance_search import BuyerGroup, find_radiance_marks
from nerfstudio_protect.watermark.schemes import KEYED
from nerfstudio_protect.watermark.seeds import Seeds, parse_seed
from nerfstudio_protect.watermark.significance import MAX_FALSE_POSITIVE_RATE
from nerfstudio_protect.watermark.suspect_verifier import SuspectVerifier
from nerfstudio_protect.watermark.suspects import SceneSuspect, Suspect
from nerfstudio_protect.watermark.verdicts import Attribution, Status, Verdict
from nerfstudio_protect.watermark.work_identification import align_to_works
from nerfstudio_protect.watermark.works import Work, hash_originals

if TYPE_CHECKING:
    from nerfstudio_protect.splats.render import Camera
    from nerfstudio_protect.watermark.radiance.detection import Detection

MAX_LOG10_P = -30.0
"""Threshold for a seed that the claimant may have chosen after seeing the suspect."""
LAYER_COUNT = 2
FORMAT_1_LIMITATION = (
    "a format 1 mark derives directly from the secret key, so a third party cannot check that it is present, nor the "
    "buyer or the date of issue before the ledger was migrated"
)


@dataclass(frozen=True)
class _CheckedMark:
    """A mark of a claim whose entry is authentic and commits to its seed."""

    entry: ProvenEntry
    seed: Seeds
    work: Work

    @property
    def payload(self) -> int:
        return int(self.entry.statement.payload, 16)


class ClaimVerifier(SuspectVerifier):
    """Verifies suspects against the marks that a claim discloses.

    Args:
        claim: The path of a claim, or its manifest.
        originals: The claimant's unmarked scenes. Without them, the radiance layer is not tested.
        certificates: PEM files of the timestamp authorities that the caller trusts.
        first_seen: The earliest time at which the claimant could have seen the suspects' content, with a time zone.
        cameras: Views in the originals' frame, which registration uses in addition to its own.

    Raises:
        ClaimError: The claim is malformed or modified.
        InvalidArgumentError: The claim lists none of `originals`, or `first_seen` is given without `certificates`.
        UnreadableFileError: One of `originals` or `certificates` cannot be read.
    """

    def __init__(
        self,
        claim: str | Path | Manifest,
        *,
        originals: Iterable[str | Path] = (),
        certificates: Sequence[str | Path] = (),
        first_seen: datetime | None = None,
        cameras: Sequence[Camera] = (),
    ) -> None:
        if first_seen and not certificates:
            raise InvalidArgumentError("--first-seen requires the --certificate of a trusted timestamp authority")
        self.manifest = claim if isinstance(claim, Manifest) else read_manifest(Path(claim))
        self.claimant, self.url = self.manifest.claimant, self.manifest.url
        self._first_seen, self._cameras = first_seen, cameras
        self._originals = hash_originals(originals)
        self._input_paths = [*self._originals.values(), *map(Path, certificates)]
        self._input_paths += [] if isinstance(claim, Manifest) else [Path(claim)]
        trusted_certificates = read_certificates([Path(path) for path in certificates])
        checked_marks = (
            self._check_mark(mark, check_proof(mark.entry, trusted_certificates)) for mark in self.manifest.marks
        )
        self._marks = [mark for mark in checked_marks if mark]
        if self._originals and self._marks and not any(mark.work.paths for mark in self._marks):
            sha256, path = next(iter(self._originals.items()))
            raise InvalidArgumentError(
                f"{path} is not the original of this claim: its SHA-256 is {sha256}, "
                f"expected {self._marks[0].work.sha256}"
            )

    def search(self, suspect: Suspect) -> Verdict:
        verdict, marks = Verdict(suspect), self._marks
        if len(marks) < len(self.manifest.marks):
            verdict.skipped_searches.append(FORMAT_1_LIMITATION)
        is_listed = suspect.sha256 in {listed_suspect.sha256 for listed_suspect in self.manifest.suspects}
        if isinstance(suspect, SceneSuspect):
            self._search_native_layer(verdict, suspect, marks)
            if not is_listed:
                verdict.attributions = [_confirm_work(suspect, attribution) for attribution in verdict.attributions]
        self._search_radiance_layer(verdict, [mark for mark in marks if mark.work.paths])
        if missing_original_names := [mark.work.name for mark in marks if not mark.work.paths]:
            name = missing_original_names[0]
            reason = f"the radiance layer was not tested, because it needs the claimant's {name} as --original"
            # The native layer alone refutes neither a claim about pixels nor the claimant's own finding in this file.
            if verdict.status is Status.NO_MARK and (is_listed or not isinstance(suspect, SceneSuspect)):
                verdict.skipped_searches.append(reason)
            else:
                verdict.add_status(Status.NATIVE_ONLY, f"Only the native layer was searched: {reason}.")
        if verdict.found:
            verdict.notes.append(self._format_claimant())
        if not is_listed:
            verdict.notes.append("This file is not one of the suspects that the claim lists: its SHA-256 differs.")
        return verdict

    def get_cache_key(self) -> object:
        digest = hashlib.sha256(msgspec.json.encode(self.manifest)).hexdigest()
        timestamps = [mark.entry.timestamps for mark in self._marks]
        return [digest, repr((self._originals, timestamps, self._first_seen, self._cameras))]

    def get_input_paths(self) -> list[Path]:
        return self._input_paths

    def _check_mark(self, mark: ClaimedMark, entry: ProvenEntry) -> _CheckedMark | None:
        """Bind the authentic `entry` to the claim's key and to the seed of `mark`. Return None if there is no seed."""
        statement = entry.statement
        if statement.public_key != self.manifest.public_key:
            raise ClaimError(f"the claim is invalid: ledger entry {statement.number} is signed by another key")
        if mark.seed is None:
            return None
        public_key = bytes.fromhex(self.manifest.public_key)
        try:
            seed = parse_seed(bytes.fromhex(mark.seed), public_key, self.manifest.lattice_offsets or [])
        except InvalidArgumentError as error:
            raise ClaimError(f"the claim is invalid: {error}") from None
        if seed.compute_commitment().hex() != statement.seed_commitment:
            raise ClaimError(f"the claim is invalid: ledger entry {statement.number} commits to another seed")
        sha256 = statement.source_sha256 or ""
        paths = (self._originals[sha256],) if sha256 in self._originals else ()
        return _CheckedMark(entry, seed, Work(sha256, mark.original_name, paths, self._cameras))

    def _search_native_layer(self, verdict: Verdict, suspect: SceneSuspect, marks: Sequence[_CheckedMark]) -> None:
        # One buyer's copies of several works share a seed, and the native layer does not distinguish them.
        marks_by_seed: dict[str | None, list[_CheckedMark]] = {}
        for mark in marks:
            if mark.entry.statement.scheme == KEYED.name:
                marks_by_seed.setdefault(mark.entry.statement.seed_commitment, []).append(mark)
            else:
                verdict.notes.append("The native layer was not tested, because the learned scheme needs the key.")
        test_count = LAYER_COUNT * len(marks_by_seed)
        for seed_marks in marks_by_seed.values():
            search_fn = partial(find_seeded_mark, suspect.splats, seed_marks[0].seed, seed_marks[0].payload)
            match = search_fn(MAX_FALSE_POSITIVE_RATE / test_count)
            if match and match.log10_p + math.log10(test_count) > MAX_LOG10_P:
                # The search reports the first region that passes, and a later one can be stronger.
                match = search_fn(10**MAX_LOG10_P / test_count) or match
            if match:
                self._add_match(verdict, seed_marks, replace(match, log10_p=match.log10_p + math.log10(test_count)))

    def _search_radiance_layer(self, verdict: Verdict, marks: Sequence[_CheckedMark]) -> None:
        marks_by_group = {
            BuyerGroup(None, [mark.payload], mark.seed, 4 * len(mark.entry.statement.payload)): mark for mark in marks
        }
        for result in find_radiance_marks(
            verdict,
            list({mark.work.sha256: mark.work for mark in marks}.values()),
            lambda work: [group for group, mark in marks_by_group.items() if mark.work.sha256 == work.sha256],
            1 / LAYER_COUNT,
        ):
            self._add_match(verdict, [marks_by_group[result.group]], result.match, result.detection)

    def _add_match(
        self, verdict: Verdict, marks: Sequence[_CheckedMark], match: Match, detection: Detection | None = None
    ) -> None:
        """Attribute `match` to `marks`, which share its seed, unless a search for that seed could explain it."""
        entry = marks[0].entry
        if match.log10_p > MAX_LOG10_P:
            log10_p = match.log10_p + math.log10(self._count_committed_seeds(entry))
            if log10_p > math.log10(MAX_FALSE_POSITIVE_RATE):
                verdict.add_status(
                    Status.NOT_PROVEN,
                    f"The {match.layer} layer matches with a probability of {format_probability(match.log10_p)}, and "
                    f"a seed that the claimant chose needs {format_probability(MAX_LOG10_P)}. A trusted timestamp "
                    "from before the suspect existed lowers that threshold: see --certificate and --first-seen.",
                )
                return
            match = replace(match, log10_p=log10_p)
        statements, works = [mark.entry.statement for mark in marks], [mark.work for mark in marks]
        key_name, timestamps = self.manifest.public_key, entry.timestamps
        verdict.attributions.append(
            Attribution(match, key_name, entry.message, statements, works, detection, timestamps=timestamps)
        )

    def _count_committed_seeds(self, entry: ProvenEntry) -> float:
        """Return the claimant's number of candidate seeds, which is infinite without an earlier trusted timestamp."""
        entry_counts = (
            timestamp.entry_count
            for timestamp in entry.timestamps
            if timestamp.is_trusted and self._first_seen and timestamp.time < self._first_seen
        )
        return min(entry_counts, default=math.inf)

    def _format_claimant(self) -> str:
        claimant = f'"{self.claimant}"' if self.claimant else "not stated"
        url = f", and its URL is {self.url}" if self.url else ""
        return f"The claim's signatures are valid. Its claimant is {claimant}{url}."


def _confirm_work(suspect: SceneSuspect, attribution: Attribution) -> Attribution:
    """Name the work only if it aligns, because the seed also matches the buyer's copies of works outside the claim."""
    aligned_attribution = align_to_works(suspect, attribution)
    return aligned_attribution if aligned_attribution.alignment else replace(attribution, works=[])

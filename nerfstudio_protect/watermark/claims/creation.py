"""Creation of a claim from the matches that a key finds."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from nerfstudio_protect.errors import ClaimError, InvalidArgumentError, ProtectError, escape_control_characters
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.watermark import report
from nerfstudio_protect.watermark.catalogue.checking import Outcome, create_outcome
from nerfstudio_protect.watermark.claims import bundle
from nerfstudio_protect.watermark.claims.bundle import ClaimedMark, ClaimedSuspect, Manifest
from nerfstudio_protect.watermark.claims.verification import FORMAT_1_LIMITATION, MAX_LOG10_P, ClaimVerifier
from nerfstudio_protect.watermark.formatting import format_probability
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.ledger import Entry, Ledger
from nerfstudio_protect.watermark.ledger.proof import check_proof
from nerfstudio_protect.watermark.seeds import derive_lattice_offsets, derive_seeds
from nerfstudio_protect.watermark.suspect_verifier import Failure, SkippedFile, create_no_suspect_error
from nerfstudio_protect.watermark.suspects import SceneSuspect, Suspect
from nerfstudio_protect.watermark.verdicts import Attribution, Status, Verdict
from nerfstudio_protect.watermark.verification import Verifier
from nerfstudio_protect.watermark.work_identification import identify_work

if TYPE_CHECKING:
    from nerfstudio_protect.splats.render import Camera


@dataclass(frozen=True)
class ClaimResult:
    """The result of `create_claim`: the output path and the verification outcomes."""

    path: Path | None
    """None if no suspect matched, in which case nothing was written."""
    outcomes: list[Outcome]
    """One per suspect. The notes of a match state whether a third party can verify it."""


def create_claim(
    suspects: str | Path | Iterable[str | Path | BinaryIO],
    output: str | Path,
    key: Key,
    *,
    claimant: str | None = None,
    url: str | None = None,
    hide_buyer: bool = False,
    message: str | None = None,
    payload: int | None = None,
    originals: Iterable[str | Path] = (),
    cameras: Sequence[Camera] = (),
    overwrite: bool = False,
) -> ClaimResult:
    """Verify `suspects` with `key`, and write a claim for those that match.

    The claim discloses the seed and the ledger entry of each match. It contains no key material, no original, no
    local path, and nothing about other buyers or works. A format 1 ledger is migrated first.

    Args:
        suspects: One or several scenes, images, videos, archives or directories.
        output: The zip archive to write. An earlier claim of `key` at this path is replaced.
        key: The key that issued the copies, with its ledger.
        claimant: The name of the party that makes the claim.
        url: The URL at which the suspects were found. It is recorded and never opened.
        hide_buyer: Whether to omit the buyers' messages.
        message: Claim only this buyer's mark. Excludes `payload`.
        payload: Claim only this payload's mark. Excludes `message`.
        originals: Unmarked scenes that have moved.
        cameras: Views in the originals' frame, which registration uses in addition to its own.
        overwrite: Whether to replace a file that is not a claim of `key`.

    Returns:
        The path of the claim, and the outcome of each suspect.

    Raises:
        InvalidArgumentError: An argument is invalid, or the suspects contain more than 64 marks.
        OutputExistsError: `output` exists and must not be replaced.
        LedgerError: The ledger cannot be read.
    """
    sources = [suspects] if isinstance(suspects, str | Path) else list(suspects)
    output, is_own_claim = Path(output), partial(bundle.is_signed_by, key)
    verifier = Verifier([key], message, payload, originals=originals, cameras=cameras)
    builder = _ClaimBuilder(key, claimant, url, hide_buyer, verifier.originals.keys())
    suspect_paths = [Path(source) for source in sources if isinstance(source, str | Path)]
    verifier.validate_output(output, suspect_paths, overwrite, is_own_claim)
    outcomes = []
    for source in sources:
        results = (result for result in verifier.iter_results(source) if not isinstance(result, SkippedFile))
        source_outcomes = [create_outcome(builder.add_result(result)) for result in results]
        outcomes += source_outcomes or [create_outcome(Failure(str(source), create_no_suspect_error(str(source))))]
    if not builder.sections:
        return ClaimResult(None, outcomes)
    with atomic_write(output, overwrite=overwrite, is_previous_output=is_own_claim) as temp_path:
        builder.write_claim(temp_path)
    return ClaimResult(output, outcomes)


class _ClaimBuilder:
    """Accumulates the marks, suspects and page sections of a claim, without retaining the suspects' content."""

    def __init__(
        self, key: Key, claimant: str | None, url: str | None, hide_buyer: bool, given_sha256s: Iterable[str]
    ) -> None:
        for name, text in (("claimant", claimant), ("url", url)):
            if text and text != _sanitize_text(text):
                raise InvalidArgumentError(
                    f"{name} must be at most {bundle.MAX_TEXT_LENGTH} printable characters, got {text[:80]!r}"
                )
        self._key, self._ledger = key, Ledger(key)
        self._claimant, self._url, self._hide_buyer = claimant, url, hide_buyer
        self._given_sha256s = set(given_sha256s)
        self._marks: dict[ClaimedMark, None] = {}
        self._suspects: dict[ClaimedSuspect, None] = {}
        self.sections: list[report.Section] = []

    def add_result(self, result: Verdict | Failure) -> Verdict | Failure:
        """Add the matches of `result`, and return it with a note on whether a third party can verify each one."""
        if isinstance(result, Failure) or not result.found:
            return result
        suspect = result.suspect
        try:
            attributions = [self._select_entry(suspect, attribution) for attribution in result.attributions]
            marks = [self._create_mark(attribution) for attribution in attributions]
        except ProtectError as error:
            return Failure(suspect.name, error)
        matches = []
        for attribution, mark in zip(attributions, marks, strict=True):
            check_description = self._describe_third_party_check(suspect, attribution, mark)
            result.notes.append(check_description)
            timestamped_attribution = replace(attribution, timestamps=check_proof(mark.entry).timestamps)
            matches.append(
                report.describe_attribution(suspect, timestamped_attribution) | {"third_party_check": check_description}
            )
        self.sections.append(report.create_section(suspect, result.status.value, matches))
        self._marks |= dict.fromkeys(marks)
        self._suspects[ClaimedSuspect(_sanitize_text(suspect.base_name), suspect.sha256)] = None
        return replace(result, attributions=attributions)

    def write_claim(self, path: Path) -> None:
        """Write the signed claim at `path`."""
        if len(self._marks) > bundle.MAX_MARK_COUNT:
            raise InvalidArgumentError(
                f"a claim can contain at most {bundle.MAX_MARK_COUNT} marks, got {len(self._marks)}; split the suspects"
            )
        page = report.render_report(self.sections, self._claimant, self._url, self._hide_buyer)
        bundle.write_bundle(path, self._key, self._create_manifest(list(self._marks), page), page)

    def _select_entry(self, suspect: Suspect, attribution: Attribution) -> Attribution:
        """Restrict `attribution` to one work, and to its earliest entry in the format of the match."""
        attribution = identify_work(suspect, attribution)
        if len(attribution.works) > 1:
            given_works = [work for work in attribution.works if work.sha256 in self._given_sha256s]
            if len(given_works) != 1:
                raise ClaimError(
                    f"the buyer has copies of {len(attribution.works)} works, and registration identified none of "
                    "them; specify the work with --original"
                )
            attribution = attribution.select_work(given_works[0])
        match = attribution.match
        entries = [entry for entry in attribution.entries if match.format_version in (None, entry.format_version)]
        if not entries:
            raise ClaimError(f"a claim needs a valid ledger entry, and payload {match.payload_hex} has none")
        return replace(attribution, entries=[min(entries, key=lambda entry: (-entry.format_version, entry.number))])

    def _create_mark(self, attribution: Attribution) -> ClaimedMark:
        (entry,) = attribution.entries
        assert isinstance(entry, Entry)
        seed = None
        if entry.format_version == 1:
            self._ledger.migrate()
        else:
            seed = derive_seeds(self._key, [attribution.match.payload]).to_bytes().hex()
        name = attribution.work.name if attribution.work else Path(entry.source).name
        return ClaimedMark(_sanitize_text(name), seed, self._ledger.export_proof(entry, self._hide_buyer))

    def _create_manifest(self, marks: list[ClaimedMark], page: bytes = b"") -> Manifest:
        has_seed = any(mark.seed for mark in marks)
        return Manifest(
            format=bundle.FORMAT_NAME,
            version=bundle.FORMAT_VERSION,
            claimant=self._claimant,
            url=self._url,
            public_key=self._key.public_key.hex(),
            lattice_offsets=derive_lattice_offsets(self._key).tolist() if has_seed else None,
            marks=marks,
            suspects=list(self._suspects),
            evidence_sha256=hashlib.sha256(page).hexdigest(),
        )

    def _describe_third_party_check(self, suspect: Suspect, attribution: Attribution, mark: ClaimedMark) -> str:
        """Run the search that a third party would run, and return a description of its result."""
        if mark.seed is None:
            return f"This match cannot be checked without the key: {FORMAT_1_LIMITATION}."
        manifest, work = self._create_manifest([mark]), attribution.work
        originals_by_requirement: dict[str, list[Path]] = (
            {"the claim alone": []} if isinstance(suspect, SceneSuspect) else {}
        )
        if work and (path := work.find_path()):
            originals_by_requirement["the claim and the original, which the claim does not contain"] = [path]
        is_below_threshold = False
        for requirement, originals in originals_by_requirement.items():
            with suppress(InvalidArgumentError):  # The file at `path` is no longer the original.
                verifier = ClaimVerifier(manifest, originals=originals, cameras=work.cameras if work else ())
                verdict = verifier.search(suspect)
                if verdict.found:
                    probability = format_probability(min(item.match.log10_p for item in verdict.attributions))
                    return f"A third party can check this match with {requirement}, at a probability of {probability}."
                is_below_threshold |= verdict.status is Status.NOT_PROVEN
        if is_below_threshold:
            return (
                f"This match does not reach the probability of {format_probability(MAX_LOG10_P)} that excludes a seed "
                "search. A third party accepts it only with a trusted timestamp from before the suspect existed."
            )
        return "This match cannot be checked without the key: the layers that the claim discloses were not detected."


def _sanitize_text(text: str) -> str:
    return escape_control_characters(text)[: bundle.MAX_TEXT_LENGTH]

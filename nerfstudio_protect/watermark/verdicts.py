"""The result of verifying one suspect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.matches import Match
from nerfstudio_protect.watermark.suspects import SceneSuspect, Suspect
from nerfstudio_protect.watermark.works import Work

if TYPE_CHECKING:
    from jaxtyping import Bool

    from nerfstudio_protect.watermark.gaussian_alignment import Alignment
    from nerfstudio_protect.watermark.ledger import Entry
    from nerfstudio_protect.watermark.ledger.chain import Statement
    from nerfstudio_protect.watermark.ledger.timestamps import Timestamp
    from nerfstudio_protect.watermark.radiance.detection import Detection


class Status(Enum):
    """The conclusion about a suspect. The value is the summary text, and the lower-case name is its JSON form.

    Where several statuses apply, the first in this order is reported.
    """

    FOUND = "MARK FOUND"
    OTHER_BUYER = "another buyer's mark is present, and the requested buyer's was not found"
    NOT_PROVEN = "not proven, because the correlation with the claim's seed is too weak to exclude a seed search"
    REGISTRATION_FAILED = "inconclusive, because it resembles an original but could not be registered to it"
    BLIND_ONLY = "only a blind search ran, and it found nothing"
    NATIVE_ONLY = "no match in the native layer, and the radiance layer was not tested"
    UNMARKED_RENDER = "no mark found, although it shows an original and was registered to it"
    NO_MARK = "no mark found"


@dataclass(frozen=True)
class Attribution:
    """A match, with the buyer and the work that it belongs to."""

    match: Match
    key_name: str
    """The path of the key, or the public key of a claim in hexadecimal."""
    message: str | None
    """The buyer. None if the payload has no valid ledger entry, has no message, or is hidden by a claim."""
    entries: Sequence[Entry | Statement]
    """The verified ledger entries of the payload for `works`, oldest first."""
    works: Sequence[Work]
    """The work that the suspect derives from, or all of the buyer's works if the match does not identify one."""
    detection: Detection | None = None
    """The registration of the suspect to the work, if one was computed."""
    has_weak_p_value: bool = False
    """Whether the scheme's payload is too short to be conclusive."""
    alignment: Alignment | None = None
    """The transform from the work to the marked Gaussians, if one was computed."""
    timestamps: Sequence[Timestamp] = ()
    """The RFC 3161 timestamps that a claim proves for its entry."""

    @property
    def work(self) -> Work | None:
        """The work that the suspect derives from, if it is known."""
        return self.works[0] if len(self.works) == 1 else None

    @property
    def entry(self) -> Entry | Statement | None:
        """The earliest entry of `work`. If the work is unknown, only an entry that records no original qualifies."""
        sha256 = self.work.sha256 if self.work else None
        return next((entry for entry in self.entries if entry.source_sha256 == sha256), None)

    def select_work(self, work: Work, detection: Detection | None = None) -> Attribution:
        """Return this attribution restricted to `work` and its entries."""
        entries = [entry for entry in self.entries if entry.source_sha256 == work.sha256]
        return replace(self, entries=entries, works=[work], detection=detection)


@dataclass
class Verdict:
    """The attributions, statuses and skipped searches of one suspect."""

    suspect: Suspect
    attributions: list[Attribution] = field(default_factory=list)
    """Sorted by ascending p-value."""
    statuses: set[Status] = field(default_factory=set)
    """The statuses that apply, other than FOUND and NO_MARK."""
    notes: list[str] = field(default_factory=list)
    """Sentences that qualify the verdict. They can contain local paths, so the evidence page omits them."""
    skipped_searches: list[str] = field(default_factory=list)
    """The reason for each required search that could not run. Without a match, these are raised as an error."""
    reports_bit_accuracy: bool = False
    """Whether the requested scheme measures a bit accuracy."""

    @property
    def found(self) -> bool:
        """Whether the suspect contains a mark of the requested keys and buyer."""
        return bool(self.attributions)

    @property
    def status(self) -> Status:
        """The most significant status that applies."""
        return Status.FOUND if self.found else next((item for item in Status if item in self.statuses), Status.NO_MARK)

    @property
    def mask(self) -> Bool[np.ndarray, " n"]:
        """True for each Gaussian that belongs to a match, in file order. Empty for an image or a video."""
        mask = np.zeros(len(self.suspect.splats) if isinstance(self.suspect, SceneSuspect) else 0, bool)
        for attribution in self.attributions:
            mask[attribution.match.rows] = True
        return mask

    def add_status(self, status: Status, note: str) -> None:
        """Record that `status` applies, with the sentence that explains it."""
        self.statuses.add(status)
        self.notes.append(note)

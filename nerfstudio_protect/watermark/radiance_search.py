"""The search for the radiance layer, which verification with a key and verification with a claim share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.keys import Key, Payloads
from nerfstudio_protect.watermark.matches import Match, compute_bounds
from nerfstudio_protect.watermark.seeds import Seeds
from nerfstudio_protect.watermark.significance import MAX_FALSE_POSITIVE_RATE
from nerfstudio_protect.watermark.suspects import SceneSuspect, Suspect
from nerfstudio_protect.watermark.verdicts import Status, Verdict
from nerfstudio_protect.watermark.works import Work

if TYPE_CHECKING:
    from nerfstudio_protect.watermark.radiance.detection import Detection


@dataclass(frozen=True, eq=False)
class BuyerGroup:
    """Payloads of one key that are tested together, and their seeds."""

    key: Key | None
    payloads: Payloads
    seeds: Seeds
    bits: int


@dataclass(frozen=True)
class RadianceMatch:
    """A match, with the buyers, the work and the registration that it was computed from."""

    match: Match
    group: BuyerGroup
    work: Work
    detection: Detection


def find_radiance_marks(
    verdict: Verdict,
    works: Sequence[Work],
    get_buyer_groups: Callable[[Work], Sequence[BuyerGroup]],
    rate_fraction: float,
) -> list[RadianceMatch]:
    """Register `verdict.suspect` to `works`, and test the buyers of each work that it registers to.

    Registration does not depend on any seed, so only the registered works count as tests. Each group of buyers gets an
    equal part of the false-positive rate, which its payloads divide equally.

    Args:
        verdict: Receives the unavailable originals and, if nothing matches, the result of registration.
        works: The originals to register to.
        get_buyer_groups: Returns the buyers to test for a work.
        rate_fraction: This layer's fraction of `MAX_FALSE_POSITIVE_RATE`.

    Returns:
        The matches, in no particular order.
    """
    from nerfstudio_protect.watermark.radiance.scoring import score_seeds

    registrations = list(_register_works(verdict, works))
    tests = [(work, detection, group) for work, detection in registrations for group in get_buyer_groups(work)]
    results = []
    for work, detection, group in tests:
        assert detection.votes is not None
        for score in score_seeds(detection.votes, work.sha256, group.seeds):
            log10_p = score.log10_p + math.log10(len(tests) * len(group.payloads) / rate_fraction)
            if log10_p <= math.log10(MAX_FALSE_POSITIVE_RATE):
                match = _create_match(verdict.suspect, detection, group, score.seed_index, log10_p)
                results.append(RadianceMatch(match, group, work, detection))
    if not results and not verdict.found:
        for work, _ in registrations:
            verdict.add_status(
                Status.UNMARKED_RENDER,
                f"The suspect was registered to {work.format_location()}, but the radiance layer of no tested buyer "
                "was detected: the suspect shows an unmarked copy, or is too small or too degraded.",
            )
    return results


def _register_works(verdict: Verdict, works: Sequence[Work]) -> Iterator[tuple[Work, Detection]]:
    """Yield the works that the suspect registers to, and record each failure in `verdict`."""
    suspect = verdict.suspect
    is_original = isinstance(suspect, SceneSuspect) and any(work.sha256 == suspect.sha256 for work in works)
    if is_original:  # The signs depend on the original's digest, so it cannot contain its own radiance layer.
        works = [work for work in works if work.sha256 != suspect.sha256]
    available_works = {work.sha256: work for work in works if work.find_path()}
    verdict.skipped_searches += [
        work.format_unavailable_error() for work in works if work.sha256 not in available_works
    ]
    if not available_works:
        return
    from nerfstudio_protect.watermark.radiance.detection import Status as RegistrationStatus

    detections = suspect.register([work.to_original() for work in available_works.values()])
    for detection in detections:
        work = available_works[detection.original.sha256]
        if detection.status is RegistrationStatus.REGISTERED:
            yield work, detection
        elif detection.status is RegistrationStatus.UNAVAILABLE:
            verdict.skipped_searches.append(str(detection.error))
        elif not verdict.found:
            verdict.add_status(
                Status.REGISTRATION_FAILED,
                f"Registration to {work.format_location()} failed, so its radiance layer was not tested. Unlike an "
                "unmarked render, the suspect may contain a mark; use a larger or sharper image.",
            )
    if not (detections or verdict.found or is_original):
        verdict.notes.append(
            f"Registration failed for every original ({len(available_works):,}): the suspect shows no original, or "
            "the overlap is too small. An unmarked render of an original would have been registered."
        )


def _create_match(suspect: Suspect, detection: Detection, group: BuyerGroup, index: int, log10_p: float) -> Match:
    rows, bounds = np.zeros(0, int), np.zeros((0, 3))
    if isinstance(suspect, SceneSuspect) and detection.rows is not None:
        rows, bounds = detection.rows, compute_bounds(suspect.splats, detection.rows)
    payload = int(group.payloads[index])
    return Match(group.key, payload, log10_p, rows, bounds, False, group.bits, layer="radiance", format_version=2)

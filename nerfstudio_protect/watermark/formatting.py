"""Formatting of verdicts as text and as JSON."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from nerfstudio_protect.errors import escape_control_characters
from nerfstudio_protect.splats.morton import compute_morton_order
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.matches import Match
from nerfstudio_protect.watermark.suspects import SceneSuspect, Suspect, VideoSuspect
from nerfstudio_protect.watermark.verdicts import Attribution, Verdict

if TYPE_CHECKING:
    from nerfstudio_protect.watermark.ledger.timestamps import Timestamp

REGION_COUNT = 64
MAX_SAMPLE_SIZE = 1 << 14
MIN_WHOLE_SCENE_COVERAGE = 0.85


def serialize_verdict(verdict: Verdict) -> dict[str, Any]:
    """Return the object that `ns-protect verify --json` prints for `verdict`."""
    matches = [_serialize_attribution(attribution) for attribution in verdict.attributions]
    result: dict[str, Any] = {"file": verdict.suspect.name, "found": verdict.found, "matches": matches}
    if verdict.reports_bit_accuracy or any(item.has_weak_p_value for item in verdict.attributions):
        result["bit_accuracy"] = matches[0].get("bit_accuracy") if matches else None
    if not verdict.found:
        result |= {"status": verdict.status.name.lower(), "summary": verdict.status.value}
    return result | ({"notes": verdict.notes} if verdict.notes else {})


def format_verdict(verdict: Verdict) -> str:
    """Return the lines that `ns-protect verify` prints for `verdict`, with control characters escaped."""
    details = []
    for attribution in verdict.attributions:
        details += [
            f"The file descends from the copy marked {_format_buyer(attribution)}, with key {attribution.key_name}.",
            _format_work(attribution),
            format_extent(attribution, verdict.suspect),
            format_p_value(attribution.match),
            format_weak_warning(attribution),
            *map(format_timestamp, attribution.timestamps),
        ]
    lines = [f"{verdict.suspect.name}: {verdict.status.value}."]
    lines += [f"  {detail}" for detail in (*details, *verdict.notes) if detail]
    return "\n".join(map(escape_control_characters, lines))


def format_extent(attribution: Attribution, suspect: Suspect) -> str:
    """Return a sentence that describes the region of `suspect` that contains the mark of `attribution`."""
    match = attribution.match
    if match.layer == "render":
        return f"The render mark is in the colors of the {suspect.kind}."
    if match.layer == "radiance" and (detection := attribution.detection):
        text = f"The mark is in the appearance of the {suspect.kind}, which was registered to the original"
        if isinstance(suspect, VideoSuspect):
            best_time = suspect.frame_times[detection.image_index]
            return (
                f"{text} in {detection.view_count} of {len(suspect.images)} sampled frames, best at {best_time:.1f} s."
            )
        return f"{text}."
    assert isinstance(suspect, SceneSuspect)
    count_text = f"{len(match.rows):,} of {len(suspect.splats):,} Gaussians"
    if match.exact and covers_whole_scene(match, suspect.splats):
        is_complete = len(match.rows) == len(suspect.splats)
        return f"The mark covers the whole scene{'' if is_complete else f', and is intact in {count_text}'}."
    low, high = (", ".join(f"{value:.3f}" for value in corner) for corner in match.bounds)
    if match.exact:
        return f"The mark covers a part of the scene: {count_text}, between ({low}) and ({high})."
    return (
        f"The mark is too degraded to segment. The marked region contains {count_text}, between ({low}) and ({high})."
    )


def format_p_value(match: Match) -> str:
    """Return a sentence that states the false-positive probability of `match`."""
    return f"The probability that an unrelated file matches as well is {format_probability(match.log10_p)}."


def format_probability(log10_p: float) -> str:
    """Return an upper bound on `10 ** log10_p`, such as "less than 1 in 10^12"."""
    if log10_p > -6:
        return f"up to 1 in {math.floor(10**-log10_p):,}"
    return f"less than 1 in 10^{math.floor(-log10_p)}"


def format_weak_warning(attribution: Attribution) -> str:
    """Return a warning if the scheme of `attribution` is not conclusive, and otherwise an empty string."""
    warning = f"{attribution.match.bits} bits are weak evidence: do not accuse anyone on this alone."
    return warning if attribution.has_weak_p_value else ""


def format_timestamp(timestamp: Timestamp) -> str:
    """Return a sentence that states the time and the authority of `timestamp`, and whether it is trusted."""
    trust_label = "A trusted" if timestamp.is_trusted else "An unverified"
    text = f"{trust_label} timestamp dates the entry {timestamp.time:%Y-%m-%d %H:%M} UTC."
    text += f" Authority: {timestamp.authority}."
    return escape_control_characters(text)


def covers_whole_scene(match: Match, splats: Splats) -> bool:
    """Return whether nearly every spatial region of `splats` has a row of `match`, as after decimation."""
    is_marked = np.zeros(len(splats), bool)
    is_marked[match.rows] = True
    sample = slice(None, None, 1 + len(splats) // MAX_SAMPLE_SIZE)
    regions = np.array_split(is_marked[sample][compute_morton_order(splats.means[sample])], REGION_COUNT)
    return bool(np.mean([region.any() for region in regions if len(region)]) >= MIN_WHOLE_SCENE_COVERAGE)


def _serialize_attribution(attribution: Attribution) -> dict[str, Any]:
    match = attribution.match
    result = {
        "key": attribution.key_name,
        "payload": match.payload_hex,
        "message": attribution.message,
        "log10_p": round(match.log10_p, 2),
        "gaussians": len(match.rows),
        "bounds": match.bounds.tolist() or None,
        "layer": match.layer,
        "original": attribution.work.format_location() if attribution.work else None,
    }
    if attribution.timestamps:
        result["timestamps"] = [
            {"time": timestamp.time.isoformat(), "authority": timestamp.authority, "trusted": timestamp.is_trusted}
            for timestamp in attribution.timestamps
        ]
    return result | ({"bit_accuracy": match.bit_accuracy} if attribution.has_weak_p_value else {})


def _format_buyer(attribution: Attribution) -> str:
    payload = f"payload {attribution.match.payload_hex}"
    if attribution.message:
        return f'for "{attribution.message}" ({payload})'
    return f"with {payload}" + ("" if attribution.entries else ", which has no valid ledger entry")


def _format_work(attribution: Attribution) -> str:
    if attribution.work:
        date_clause = f", and the ledger dates the copy {attribution.entry.issued[:10]}" if attribution.entry else ""
        return f"The original is {attribution.work.format_location()}{date_clause}."
    if attribution.works:
        return f"The original is one of this buyer's {len(attribution.works):,} works; --report tries to identify it."
    return ""

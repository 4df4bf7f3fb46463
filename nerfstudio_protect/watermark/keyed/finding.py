"""Detection of native watermarks in a scene that is in memory."""

import math
from collections.abc import Mapping

import numpy as np

from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.keyed.cell_detectors import KeyDetector, SeedDetector
from nerfstudio_protect.watermark.keyed.key_screening import KeyScreen
from nerfstudio_protect.watermark.keyed.lattice_search import Finding, LatticeSearch
from nerfstudio_protect.watermark.keyed.sorted_scene import SortedScene
from nerfstudio_protect.watermark.keyed.spread_spectrum_search import SpreadSpectrumSearch
from nerfstudio_protect.watermark.keyed.threads import open_thread_pool
from nerfstudio_protect.watermark.keys import Key, Payloads
from nerfstudio_protect.watermark.matches import Match, compute_bounds
from nerfstudio_protect.watermark.seeds import Seeds
from nerfstudio_protect.watermark.significance import MAX_FALSE_POSITIVE_RATE

MAX_UNSCREENED_KEY_COUNT = 4
FAMILIES_PER_KEY = 3
"""Families of tests: decoded payloads, known payloads in the lattice, and known payloads in the spread spectrum."""


def find_marks(
    splats: Splats,
    known: Mapping[Key, Payloads],
    blind: bool = True,
    false_positive_rate: float = MAX_FALSE_POSITIVE_RATE,
) -> list[Match]:
    """Search a scene for the native watermarks of some keys, in formats 1 and 2.

    Args:
        splats: The suspect.
        known: Maps each key to the payloads that it has issued, which may be none. Known payloads are detected in
            smaller and noisier parts than decoded ones.
        blind: Whether to decode payloads that are not in `known`.
        false_positive_rate: Bound on the probability of any match with a key and payload that `splats` does not derive
            from.

    Returns:
        One match per key and payload, by ascending `log10_p`.
    """
    scene = SortedScene.from_splats(splats)
    key_screen = KeyScreen(scene) if len(known) > MAX_UNSCREENED_KEY_COUNT else None
    family_count, max_log10_p = FAMILIES_PER_KEY * len(known), math.log10(false_positive_rate)

    def search_key(key: Key) -> list[Match]:
        payloads = np.unique(np.asarray(known[key], np.uint64))
        findings = []
        if key_screen is None or key_screen.has_evidence(key, payloads, blind):
            findings = LatticeSearch(
                scene, KeyDetector(key, payloads, blind, family_count, max_log10_p)
            ).find_payloads()
        detected_payloads = np.array([finding.detection.payload for finding in findings], np.uint64)
        undetected_payloads = payloads[~np.isin(payloads, detected_payloads)]
        if len(undetected_payloads) and len(scene):
            search = SpreadSpectrumSearch(scene, key, undetected_payloads, family_count, max_log10_p)
            findings += search.find_payloads(use_screening=key_screen is not None)
        return [_create_match(splats, key, finding) for finding in findings]

    with open_thread_pool() as pool:
        results = list(pool.map(search_key, known))
    return sorted((match for matches in results for match in matches), key=lambda match: match.log10_p)


def find_seeded_mark(
    splats: Splats, seed: Seeds, payload: int, false_positive_rate: float = MAX_FALSE_POSITIVE_RATE
) -> Match | None:
    """Search a scene for the format 2 lattice layer of one disclosed seed, without the key.

    Args:
        splats: The suspect.
        seed: Result of `parse_seed`, or of `derive_seeds` for one payload.
        payload: Value to report as `Match.payload`. The seed does not prove it.
        false_positive_rate: Bound on the probability of a match if `seed` is independent of `splats`. A claimant who
            tries `n` seeds, public keys or offsets multiplies that probability by at most `n`.

    Returns:
        A match without a key, or None.
    """
    detector = SeedDetector(seed, payload, math.log10(false_positive_rate))
    findings = LatticeSearch(SortedScene.from_splats(splats), detector).find_payloads()
    return _create_match(splats, None, findings[0]) if findings else None


def _create_match(splats: Splats, key: Key | None, finding: Finding) -> Match:
    detection, rows = finding.detection, finding.source_rows
    bounds = compute_bounds(splats, rows)
    return Match(
        key,
        detection.payload,
        detection.log10_p,
        rows,
        bounds,
        finding.is_segmented,
        format_version=detection.format_version,
    )

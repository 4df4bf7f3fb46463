"""The distribution of p-values for suspects that do not contain the tested key and payload."""

from dataclasses import replace

import numpy as np

from benchmarks.keyed.trials import create_seeded_key, take_random_part
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.keyed.finding import find_marks, find_seeded_mark
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.seeds import derive_seeds

TRIALS_PER_PART = 60
LOG10_LEVELS = (-1, -2, -3, -4, -5, -9)
FALSE_POSITIVE_RATE = 10.0 ** LOG10_LEVELS[0]


def repeat_carriers(part, period):
    """Repeat the first `period` Gaussians at the means of all Gaussians in `part`."""
    return replace(part.take(np.arange(len(part)) % period), means=part.means)


def round_carriers(part):
    """Round the log-scales and colors to multiples of the lattice's steps."""
    return replace(part, log_scales=np.round(part.log_scales / 0.14) * 0.14, sh_dc=np.round(part.sh_dc / 0.065) * 0.065)


def search_other_key(part, key, payload, trial):
    other_key = create_seeded_key(f"{key.fingerprint} {trial}")
    return find_marks(part, {other_key: [payload]}, false_positive_rate=FALSE_POSITIVE_RATE)


def search_other_payload(part, key, payload, trial):
    return find_marks(part, {key: [payload ^ 1 << trial]}, blind=False, false_positive_rate=FALSE_POSITIVE_RATE)


def search_other_ledger(part, key, payload, trial):
    """Search for 1,000 payloads near `payload`, which agree with the data cells more often than random ones."""
    payloads = np.uint64(payload) ^ np.arange(1 + 1000 * trial, 1001 + 1000 * trial, dtype=np.uint64)
    return find_marks(part, {key: payloads}, blind=False, false_positive_rate=FALSE_POSITIVE_RATE)


def search_other_seed(part, key, payload, trial):
    match = find_seeded_mark(part, derive_seeds(key, [payload ^ 1 << trial]), 0, FALSE_POSITIVE_RATE)
    return [match] if match else []


NULL_CONDITIONS = {
    "Unmarked": (lambda part, *_: part, search_other_key),
    "Identical Gaussians": (lambda part, *_: repeat_carriers(part, 1), search_other_key),
    "48 distinct Gaussians": (lambda part, *_: repeat_carriers(part, 48), search_other_key),
    "Rounded to the lattice's steps": (lambda part, *_: round_carriers(part), search_other_key),
    "Another key": (mark_splats, search_other_key),
    "A payload that differs in one bit": (mark_splats, search_other_payload),
    "The same, 48 distinct Gaussians": (lambda *args: repeat_carriers(mark_splats(*args), 48), search_other_payload),
    "1,000 other payloads": (mark_splats, search_other_ledger),
    "Another buyer's seed": (mark_splats, search_other_seed),
}
"""The function that creates each suspect from a part, a key and a payload, and the function that searches it."""


def measure_false_positives(scenes, trial_count, rng):
    """Return the number of trials of each condition, and how many reach each of LOG10_LEVELS."""
    pools = [take_random_part(scene.original, 8192, rng).drop_sh_rest() for scene in scenes]
    log10_p = {name: [] for name in NULL_CONDITIONS}
    for index in track_progress(range(trial_count // TRIALS_PER_PART), "False positives"):
        name = list(NULL_CONDITIONS)[index % len(NULL_CONDITIONS)]
        create_suspect, search = NULL_CONDITIONS[name]
        key, payload = create_seeded_key(f"owner {index}"), int(rng.integers(1 << 63))
        part = take_random_part(pools[rng.integers(len(pools))], 128 << rng.integers(4), rng)
        suspect = create_suspect(part, key, payload)
        for trial in range(TRIALS_PER_PART):
            log10_p[name].append(min((match.log10_p for match in search(suspect, key, payload, trial)), default=0))
    return {
        name: [len(values), *(sum(value <= level for value in values) for level in LOG10_LEVELS)]
        for name, values in log10_p.items()
    }

"""The measurements of one scene. Each takes the scene, a host scene and a generator, and returns outcomes by name."""

from dataclasses import replace

import numpy as np

from benchmarks.keyed.trials import (
    MarkedCopy,
    apply_random_grade,
    convert_splats,
    get_match_mask,
    insert_into_host,
    take_random_part,
)
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.render import composite_to_uint8, render
from nerfstudio_protect.splats.scene import concatenate_splats, opacities_to_logits
from nerfstudio_protect.watermark.keyed.finding import find_marks, find_seeded_mark
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.seeds import derive_seeds

PARTS_PER_COPY = 50
PART_SIZES = (32, 64, 128, 256, 512, 1024)
OUTPUT_SUFFIXES = (".spz", ".compressed.ply", ".sog")
OPACITY_GAINS = (0.8, 1.5)
IDENTITY_ROTATION = attacks.Rotation.identity()

PAPER_ATTACKS = {
    "None": [],
    "Noise of 0.015": [lambda s, rng: attacks.add_noise(s, 0.015, rng, ("means", "quats", *attacks.CARRIER_FIELDS))],
    "Rotation": [
        lambda s, rng: attacks.apply_similarity_transform(
            s, attacks.Rotation.from_quat(rng.normal(size=4)), 1, np.zeros(3)
        )
    ],
    "Scale": [
        lambda s, rng: attacks.apply_similarity_transform(s, IDENTITY_ROTATION, 2 ** rng.uniform(-1, 1), np.zeros(3))
    ],
    "Densification": [lambda s, rng: attacks.split_gaussians(s, rng.uniform(0, 0.5), rng)],
    "Dropout": [lambda s, rng: attacks.drop_gaussians(s, rng.uniform(0, 0.5), rng)],
    "Translation": [lambda s, rng: attacks.apply_similarity_transform(s, IDENTITY_ROTATION, 1, rng.normal(size=3))],
}
PAPER_ATTACKS["Combined"] = [attack for steps in PAPER_ATTACKS.values() for attack in steps]


def measure_psnr(scene, host, rng):
    return {"psnr": [scene.compute_psnr(copy.splats) for copy in scene.copies]}


def measure_similarity(scene, host, rng):
    from nerfstudio_protect.utils.metrics import compute_lpips, compute_ssim  # Only this case needs torch.

    pairs = [
        (composite_to_uint8(image), composite_to_uint8(render(scene.copies[0].splats, camera)))
        for image, camera in zip(scene.images[:2], scene.cameras, strict=False)
    ]
    return {"ssim": [compute_ssim(*pair) for pair in pairs], "lpips": [compute_lpips(*pair) for pair in pairs]}


def measure_parts(scene, host, rng):
    def iter_parts(size):
        for copy in scene.copies:
            yield from ((copy, take_random_part(copy.splats, size, rng)) for _ in range(PARTS_PER_COPY))

    def run_trials(size, is_payload_known=False, attack=lambda part: part):
        return [copy.is_detected(attack(part), is_payload_known) for copy, part in iter_parts(size)]

    def apply_edits(part):
        part = attacks.split_gaussians(attacks.add_noise(part, 0.015, rng), 0.5, rng)
        return attacks.apply_random_transform(attacks.drop_gaussians(part, 0.5, rng), rng)

    def apply_grade_and_opacity(part, gain):
        return replace(apply_random_grade(part, rng), opacity_logits=opacities_to_logits(gain * part.opacities))

    return {
        **{f"blind {size}": run_trials(size) for size in PART_SIZES},
        **{f"known {size}": run_trials(size, is_payload_known=True) for size in PART_SIZES},
        "edited": run_trials(1024, attack=apply_edits),
        "graded": run_trials(2048, attack=lambda part: apply_random_grade(part, rng)),
        **{
            f"opacity {gain}": run_trials(2048, attack=lambda part, gain=gain: apply_grade_and_opacity(part, gain))
            for gain in OPACITY_GAINS
        },
        "claim": [
            find_seeded_mark(part, derive_seeds(copy.key, [copy.payload]), copy.payload, 1e-30) is not None
            for copy, part in iter_parts(1024)
        ],
        "unmarked": [
            copy.is_detected(take_random_part(scene.original, 1024, rng))
            for copy in scene.copies
            for _ in range(PARTS_PER_COPY)
        ],
    }


def measure_conversions(scene, host, rng):
    outcomes = {}
    for suffix, copy in zip(OUTPUT_SUFFIXES, scene.copies, strict=False):
        whole_outcomes, part_outcomes = [], []
        for scale in (rng.uniform(0.5, 1), rng.uniform(1, 2)):
            rotation = ",".join(f"{angle:.1f}" for angle in rng.uniform(0, 360, 3))
            suspect = convert_splats(copy.splats, suffix, "-r", rotation, "-s", f"{scale:.3f}")
            whole_outcomes.append(copy.is_detected(suspect))
            part_outcomes += [copy.is_detected(take_random_part(suspect, 1024, rng)) for _ in range(PARTS_PER_COPY)]
        outcomes |= {f"whole {suffix}": whole_outcomes, f"parts {suffix}": part_outcomes}
    return outcomes


def measure_degradation(scene, host, rng):
    copies = scene.copies
    decimated_copies = [convert_splats(copy.splats, ".ply", "--decimate", "50%") for copy in copies[:2]]
    return {
        "noise": [
            copy.is_detected(attacks.add_noise(copy.splats, 0.15, rng), is_payload_known=True) for copy in copies
        ],
        "decimate": [
            copy.is_detected(splats, is_payload_known=True)
            for copy, splats in zip(copies, decimated_copies, strict=False)
        ],
        "decimate, then spz": [
            copies[0].is_detected(convert_splats(decimated_copies[0], ".spz"), is_payload_known=True)
        ],
    }


def measure_localization(scene, host, rng):
    outcomes = {}
    for name, sigma in (("in host", 0), ("in host, noisy", 0.015)):
        for copy in scene.copies:
            part = attacks.add_noise(take_random_part(copy.splats, 1000, rng), sigma, rng)
            suspect, ground_truth = insert_into_host(host, part, rng)
            match = copy.find_match(suspect)
            mask = get_match_mask(match, len(suspect))
            outcomes.setdefault(name, []).append(match is not None)
            outcomes.setdefault(f"{name} iou", []).append((mask & ground_truth).sum() / (mask | ground_truth).sum())
    return outcomes


def measure_packing(scene, host, rng):
    """Scale parts of 600 Gaussians from ten buyers to a common size, and place them on a grid with overlap."""
    key, outcomes, packed_parts = scene.copies[0].key, {}, []
    for payload in range(10):
        packed_part = take_random_part(mark_splats(take_random_part(scene.original, 4096, rng), key, payload), 600, rng)
        packed_parts.append(
            replace(
                packed_part,
                means=(packed_part.means - packed_part.means.mean(axis=0)) / packed_part.means.std(axis=0).max(),
            )
        )
    for name, spacing, is_shuffled in (("coincident", 0, False), ("adjacent", 3, True), ("overlapping", 1.5, True)):
        offsets = spacing * np.float32(list(np.ndindex(2, 2, 3)))
        suspect = concatenate_splats(
            [replace(part, means=part.means + offset) for part, offset in zip(packed_parts, offsets, strict=False)]
        )
        suspect = suspect.take(rng.permutation(len(suspect))) if is_shuffled else suspect
        detected_payloads = {match.payload for match in find_marks(suspect, {key: []})}
        assert detected_payloads <= set(range(10)), f"unexpected payloads in {detected_payloads}"
        outcomes[name] = [payload in detected_payloads for payload in range(10)]
    return outcomes


def measure_paper_attacks(scene, host, rng):
    """Decode parts of 8,192 blind. An undetected part has a bit accuracy of 0.5."""
    outcomes = {}
    for name, steps in PAPER_ATTACKS.items():
        for copy in scene.copies:
            part = take_random_part(copy.splats, 8192, rng)
            for attack in steps:
                part = attack(part, rng)
            suspect, ground_truth = insert_into_host(
                take_random_part(host, 32768, rng), part, rng, is_interleaved=False
            )
            mask = get_match_mask(copy.find_match(suspect), len(suspect))
            balanced_accuracy = (mask[ground_truth].mean() + (~mask[~ground_truth]).mean()) / 2
            outcomes.setdefault(f"bits {name}", []).append(1 if copy.is_detected(part) else 0.5)
            outcomes.setdefault(f"rows {name}", []).append(balanced_accuracy)
    return outcomes


def measure_overmarking(scene, host, rng):
    """Mark a marked copy again, with another key."""
    first_copy = scene.copies[0]
    second_copy = MarkedCopy(first_copy.splats, f"{scene.name} again")
    trials = range(PARTS_PER_COPY)
    return {
        "first, whole": [first_copy.is_detected(second_copy.splats, is_payload_known=True)],
        "first, parts": [
            first_copy.is_detected(take_random_part(second_copy.splats, 2048, rng), is_payload_known=True)
            for _ in trials
        ],
        "second, parts": [second_copy.is_detected(take_random_part(second_copy.splats, 512, rng)) for _ in trials],
        "twice psnr": [scene.compute_psnr(second_copy.splats, view_count=2)],
    }


def measure_removal(scene, host, rng):
    """Increase each attack's strength until the watermark is not detected, and return the PSNR at that strength."""
    copy = scene.copies[0]
    marked_splats = copy.splats
    noise = {
        name: rng.standard_normal(getattr(marked_splats, name).shape, np.float32) for name in attacks.CARRIER_FIELDS
    }
    log_saliences = np.sort(marked_splats.log_scales_3d, axis=1)[:, 1:].sum(axis=1) + 2 * np.log(
        marked_splats.opacities + 1e-4
    )
    salience_quantiles = log_saliences.argsort().argsort().astype(np.float32) / len(marked_splats)
    is_shortest_axis = marked_splats.log_scales == marked_splats.log_scales.min(axis=1, keepdims=True)

    def add_targeted_noise(strength):
        """Add the most noise where it is least visible: to Gaussians of low salience, and to the shortest axes."""
        sigmas = strength * (1.8 - 1.6 * salience_quantiles)
        return replace(
            marked_splats,
            log_scales=marked_splats.log_scales
            + sigmas[:, None] * (0.5 + 2.5 * is_shortest_axis) * noise["log_scales"],
            sh_dc=marked_splats.sh_dc + sigmas[:, None] * 0.5 * noise["sh_dc"],
            opacity_logits=marked_splats.opacity_logits + sigmas * noise["opacity_logits"],
        )

    removal_attacks = {
        "uniform": lambda sigma: attacks.add_noise(marked_splats, sigma, rng),
        "targeted": add_targeted_noise,
    }
    outcomes = {}
    for name, attack in removal_attacks.items():
        for scope, row_count, trial_count in (("whole", len(marked_splats), 1), ("parts", 2048, 9)):
            for strength in 0.02 * 1.25 ** np.arange(20):
                suspect = attack(float(strength))
                parts = (take_random_part(suspect, row_count, rng) for _ in range(trial_count))
                if sum(copy.is_detected(part, is_payload_known=True) for part in parts) < trial_count / 2:
                    break
            outcomes[f"removal {scope} {name}"] = [scene.compute_psnr(suspect, view_count=2)]
    return outcomes


def measure_collusion(scene, host, rng):
    """Combine the copies of three buyers of one key. The ledger has 1,000 other buyers."""
    key, colluders = scene.copies[0].key, {1, 2, 4}
    original = take_random_part(scene.original, 20_000, rng)
    copies = [mark_splats(original, key, payload) for payload in colluders]
    stacks = {name: np.stack([getattr(copy, name) for copy in copies]) for name in attacks.CARRIER_FIELDS}
    copy_indices = rng.integers(3, size=len(original))
    strategies = {
        "mean": lambda stack: stack.mean(axis=0),
        "median": lambda stack: np.median(stack, axis=0),
        "interleaving": lambda stack: stack[copy_indices, np.arange(len(original))],
    }
    outcomes = {}
    for name, combine_copies in strategies.items():
        suspect = replace(original, **{field: combine_copies(stack) for field, stack in stacks.items()})
        detected_payloads = {match.payload for match in find_marks(suspect, {key: range(1003)})}
        outcomes |= {
            f"{name} recall": [len(detected_payloads & colluders) / 3],
            f"{name} false": [len(detected_payloads - colluders)],
        }
    return outcomes


SCENE_CASES = {
    "psnr": measure_psnr,
    "similarity": measure_similarity,
    "parts": measure_parts,
    "conversions": measure_conversions,
    "degradation": measure_degradation,
    "localization": measure_localization,
    "packing": measure_packing,
    "paper": measure_paper_attacks,
    "overmarking": measure_overmarking,
    "removal": measure_removal,
    "collusion": measure_collusion,
}

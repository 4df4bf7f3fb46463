"""Identification of the work that a match derives from. A buyer's payload is the same in all of that buyer's works."""

from contextlib import suppress
from dataclasses import replace

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.watermark.suspects import SceneSuspect, Suspect
from nerfstudio_protect.watermark.verdicts import Attribution

MAX_ALIGNED_WORK_COUNT = 8


def identify_work_without_rendering(suspect: SceneSuspect, attribution: Attribution) -> Attribution:
    """Select a work by the digest of its copy or, for at most `MAX_ALIGNED_WORK_COUNT` works, by `align_to_works`.

    Args:
        suspect: The suspect of the verdict.
        attribution: One of its native attributions.

    Returns:
        `attribution` restricted to one work, or unchanged.
    """
    if len(attribution.works) <= 1:
        return attribution
    source_sha256s = {entry.source_sha256 for entry in attribution.entries if entry.output_sha256 == suspect.sha256}
    if work := next((work for work in attribution.works if work.sha256 in source_sha256s), None):
        return attribution.select_work(work)
    return align_to_works(suspect, attribution) if len(attribution.works) <= MAX_ALIGNED_WORK_COUNT else attribution


def align_to_works(suspect: SceneSuspect, attribution: Attribution) -> Attribution:
    """Align the marked Gaussians to each of the buyer's works, which costs about as much as reading them.

    Args:
        suspect: The suspect of the verdict.
        attribution: One of its attributions.

    Returns:
        `attribution` restricted to the work that aligns best, with its alignment; or unchanged if none aligns.
    """
    from nerfstudio_protect.watermark.gaussian_alignment import align_gaussians  # Imports SciPy.

    part, results = suspect.splats.take(attribution.match.rows), []
    for work in attribution.works:
        with suppress(UnreadableFileError):
            if alignment := align_gaussians(part, work.read_original()):
                results.append((work, alignment))
    if not results:
        return attribution
    work, alignment = max(results, key=lambda result: result[1].inlier_count)
    return replace(attribution.select_work(work), alignment=alignment)


def identify_work(suspect: Suspect, attribution: Attribution) -> Attribution:
    """Apply `align_to_works` and, if that fails, register renders of the suspect, which takes seconds per work.

    Args:
        suspect: The suspect of the verdict.
        attribution: One of its attributions.

    Returns:
        `attribution` restricted to one work, with an alignment or a detection; or unchanged if both methods fail.
    """
    if isinstance(suspect, SceneSuspect) and not (attribution.alignment or attribution.detection):
        attribution = align_to_works(suspect, attribution)
    available_works = {work.sha256: work for work in attribution.works if work.find_path()}
    if attribution.alignment or attribution.detection or not available_works:
        return attribution
    from nerfstudio_protect.watermark.radiance.detection import Status, detect_in_scene

    originals = [work.to_original() for work in available_works.values()]
    if isinstance(suspect, SceneSuspect):
        detections = detect_in_scene(suspect.splats.take(attribution.match.rows), originals)
    else:
        detections = suspect.register(originals)
    if not (registered_detections := [detection for detection in detections if detection.status is Status.REGISTERED]):
        return attribution
    detection = max(registered_detections, key=lambda detection: detection.view_count)
    return attribution.select_work(available_works[detection.original.sha256], detection)

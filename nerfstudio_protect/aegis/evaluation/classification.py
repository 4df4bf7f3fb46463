"""Accuracy of image models on clean and protected views."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from nerfstudio_protect.aegis.evaluation.comparison import Comparison
from nerfstudio_protect.aegis.evaluation.verdict import (
    MAX_PARTLY_PROTECTED_RETENTION,
    UNEDITED,
    Grade,
    Verdict,
    grade_model,
)
from nerfstudio_protect.aegis.rays import ImageUInt8, get_evenly_spaced_indices
from nerfstudio_protect.aegis.targets import ModelOutput, Target, concatenate_outputs, split_label
from nerfstudio_protect.utils.progress import track_progress

EDITED_VIEW_COUNT = 6
"""Default number of views that are edited, and that a slow model receives."""
MIN_CLEAN_ACCURACY = 1 / 2
MIN_UNLABELED_CLEAN_ACCURACY = 2 / 3
"""Minimum top-1 accuracy on the clean views for a model to be graded, with and without a label."""


@dataclass(frozen=True)
class EditedViews:
    """Clean and protected views after the same edit or change of camera."""

    view_indices: Sequence[int]
    """The indices of the corresponding views in the unedited comparison."""
    clean: Sequence[ImageUInt8]
    protected: Sequence[ImageUInt8]


@dataclass(frozen=True)
class Counts:
    """Numbers of views on which a model is correct, before and after protection."""

    top1_before: int
    top1_after: int
    top5_before: int
    top5_after: int
    kept: int
    """Correct both before and after."""
    same_answer: int | None
    """With the same answer before and after, correct or not. None if the model does not output class names."""
    views: int
    """All views that the model received."""


@dataclass(frozen=True)
class Score:
    """The results of one image model."""

    model: str
    truth: str | None
    """The correct answer. None if the model does not output class names."""
    counts: dict[str, Counts]
    """For `UNEDITED` and for each edit."""
    answers_before: list[str | None]
    answers_after: list[str | None]
    """One per unedited view. None for a view that the model did not receive."""
    family: str
    label_given: bool
    """Whether the caller passed a label. If not, `truth` is inferred from the models' answers."""
    unmeasured_reason: str | None
    """Why the clean results are not a valid baseline. None if the model is stable and correct on the clean views."""


@torch.no_grad()
def score_model(
    target: Target,
    comparison: Comparison,
    label: str | None,
    device: torch.device,
    edits: Mapping[str, EditedViews] | None = None,
    edited_view_count: int = EDITED_VIEW_COUNT,
) -> Score:
    """Evaluate `target` at full precision.

    Args:
        target: The model. If it has no class `label`, its counts refer to its most frequent clean answer.
        comparison: The unedited views.
        label: Class name of the scene's content, or None.
        device: The device to run the model on.
        edits: Edited views by name. A slow model receives them only until its grade is decided.
        edited_view_count: Number of evenly spaced views that `edits` are made from. A slow model receives only those.
    """

    def predict_images(images: Sequence[ImageUInt8]) -> list[ModelOutput]:
        images_with_progress = track_progress(images, f"Evaluating {target.name}")
        return list(
            concatenate_outputs([target.predict(image[None].to(device) / 255) for image in images_with_progress])
        )

    edits, view_count = edits or {}, len(comparison.clean)
    indices = get_evenly_spaced_indices(view_count, edited_view_count if target.is_slow else view_count)
    selection = comparison.select_views(indices)
    clean, protected = predict_images(selection.clean), predict_images(selection.protected)
    target.fit_ground_truth(clean, label if label is not None and target.has_label(label) else None)
    unmeasured_reason = _get_unmeasured_reason(target, clean, label)
    counts = {UNEDITED: _count_correct_views(target, clean, clean, protected)}
    for name, views in edits.items():
        if target.is_slow and (
            unmeasured_reason or max(compute_retentions(counts).values()) > MAX_PARTLY_PROTECTED_RETENTION
        ):
            break
        references = [clean[indices.index(index)] for index in views.view_indices]
        before, after = predict_images(views.clean), predict_images(views.protected)
        counts[name] = _count_correct_views(target, references, before, after)
    answers_before, answers_after = (
        [target.get_answer(outputs[indices.index(index)]) if index in indices else None for index in range(view_count)]
        for outputs in (clean, protected)
    )
    truth, label_given = target.get_ground_truth(), label is not None
    return Score(
        target.name, truth, counts, answers_before, answers_after, target.family, label_given, unmeasured_reason
    )


def score_models(
    targets: Sequence[Target],
    comparison: Comparison,
    label: str | None,
    device: torch.device,
    edits: Mapping[str, EditedViews] | None = None,
    edited_view_count: int = EDITED_VIEW_COUNT,
) -> list[Score]:
    """Call `score_model` for each of `targets`.

    Without `label`, open-vocabulary models are tested on the majority answer of the other models, if there is one.
    """
    scores = {
        target: score_model(target, comparison, label, device, edits, edited_view_count)
        for target in targets
        if label is not None or not target.is_open_vocabulary
    }
    candidate = find_majority_answer(list(scores.values()))
    for target in targets:
        if target not in scores:
            score = score_model(
                target.with_label(candidate) if candidate else target,
                comparison,
                candidate,
                device,
                edits,
                edited_view_count,
            )
            scores[target] = replace(score, label_given=False)
    return [scores[target] for target in targets]


def find_majority_answer(scores: Sequence[Score]) -> str | None:
    """Return the stable clean answer of more than half of the models that output class names, or None."""
    voting_scores = [score for score in scores if score.truth is not None]
    vote_counts = Counter(_get_primary_name(score) for score in voting_scores if score.unmeasured_reason is None)
    return next((name for name, count in vote_counts.items() if count > len(voting_scores) / 2), None)


def infer_label(scores: Sequence[Score]) -> str | None:
    """Return the majority answer if two families predict it, or if all of at least two models do, else None.

    A majority within one family is not enough, because models with the same training data make the same errors.
    """
    answer, voting_scores = find_majority_answer(scores), [score for score in scores if score.truth is not None]
    agreeing_scores = [
        score for score in voting_scores if score.unmeasured_reason is None and _get_primary_name(score) == answer
    ]
    is_confirmed = (
        len({score.family for score in agreeing_scores}) > 1 or len(agreeing_scores) == len(voting_scores) > 1
    )
    return answer if is_confirmed else None


def grade_scores(scores: Sequence[Score]) -> list[Verdict]:
    """Return a verdict for each of `scores`. Without a label, a model counts only if `infer_label` confirms it."""
    inferred_label, verdicts = infer_label(scores), []
    for score in scores:
        reason = score.unmeasured_reason
        if score.truth is not None and not score.label_given:
            if not reason and _get_primary_name(score) != inferred_label:
                reason = f'predicts "{score.truth}" for the clean views, which other models do not confirm'
            reason = reason and f"{reason}; specify a label"
        if reason:
            verdicts.append(Verdict(score.model, score.family, Grade.NOT_MEASURED, f"{score.model} {reason}"))
        else:
            descriptions = {name: format_counts(score, name) for name in score.counts}
            verdicts.append(grade_model(score.model, score.family, compute_retentions(score.counts), descriptions))
    return verdicts


def compute_retentions(counts: Mapping[str, Counts]) -> dict[str, float]:
    """Return each protected accuracy divided by the better of the edited and the unedited clean accuracy."""
    clean_accuracy = counts[UNEDITED].top1_before / counts[UNEDITED].views
    return {
        name: count.top1_after / max(count.top1_before, clean_accuracy * count.views) for name, count in counts.items()
    }


def format_counts(score: Score, edit: str = UNEDITED) -> str:
    """Return a predicate such as `predicts "cup" for 0 of 25 views (24 unprotected)`."""
    counts, task = score.counts[edit], "recognizes" if score.truth is None else f'predicts "{score.truth}" for'
    return f"{task} {counts.top1_after} of {counts.views} views ({counts.top1_before} unprotected)"


def _get_primary_name(score: Score) -> str:
    return next(iter(split_label(score.truth or "")), "")


def _get_unmeasured_reason(target: Target, clean_outputs: Sequence[ModelOutput], label: str | None) -> str | None:
    truth = target.get_ground_truth()
    if label is not None and not target.has_label(label):
        return f'has no class "{label}"; add its name for the scene to the label, after a comma'
    correct_count = sum(target.is_exact_match(output, output) for output in clean_outputs)
    min_accuracy = MIN_UNLABELED_CLEAN_ACCURACY if label is None and truth is not None else MIN_CLEAN_ACCURACY
    if correct_count >= min_accuracy * len(clean_outputs):
        return None
    fraction = f"only {correct_count} of {len(clean_outputs)} clean views"
    if truth is None:
        return f"recognizes {fraction}"
    answer = Counter(map(target.get_answer, clean_outputs)).most_common(1)[0][0]
    return f'predicts "{truth}" for {fraction}' + ("" if answer == truth else f', and most often "{answer}"')


def _count_correct_views(
    target: Target, references: Sequence[ModelOutput], before: Sequence[ModelOutput], after: Sequence[ModelOutput]
) -> Counts:
    """`references` are the outputs for the unedited clean views that correspond to `before` and `after`."""
    top1_before, top1_after, top5_before, top5_after = (
        [target.is_top_k_correct(output, reference, k) for output, reference in zip(outputs, references, strict=True)]
        for k in (1, 5)
        for outputs in (before, after)
    )
    retained_count = sum(map(all, zip(top1_before, top1_after, strict=True)))
    same_answer = None
    if target.get_ground_truth() is not None:
        same_answer = sum(
            target.get_answer(first) == target.get_answer(second) for first, second in zip(before, after, strict=True)
        )
    return Counts(
        sum(top1_before), sum(top1_after), sum(top5_before), sum(top5_after), retained_count, same_answer, len(before)
    )

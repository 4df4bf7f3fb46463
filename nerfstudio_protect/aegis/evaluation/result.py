"""The result of evaluating a protected scene: render quality, model accuracy and verdicts."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch

from nerfstudio_protect.aegis.evaluation.classification import Score, format_counts, grade_scores, score_models
from nerfstudio_protect.aegis.evaluation.comparison import Comparison
from nerfstudio_protect.aegis.evaluation.detection import DetectionScore, grade_detections
from nerfstudio_protect.aegis.evaluation.verdict import Grade, Verdict, find_worst_verdict
from nerfstudio_protect.aegis.targets import Target
from nerfstudio_protect.errors import escape_control_characters


@dataclass(frozen=True)
class EvaluationResult:
    """Render quality, and the results of the image models (`scores`) and the 3D detectors (`detections`)."""

    comparison: Comparison
    scores: Sequence[Score] = ()
    detections: Sequence[DetectionScore] = ()

    @property
    def model_verdicts(self) -> list[Verdict]:
        """One verdict per item of `scores`, followed by one per item of `detections`."""
        return grade_scores(self.scores) + grade_detections(self.detections)

    @property
    def family_verdicts(self) -> dict[str, Verdict]:
        """The verdict of the least protected model of each family."""
        families: dict[str, list[Verdict]] = {}
        for verdict in self.model_verdicts:
            families.setdefault(verdict.family, []).append(verdict)
        return {family: find_worst_verdict(verdicts) for family, verdicts in families.items()}

    @property
    def is_protected(self) -> bool:
        """Whether there is a family, and every family is measured and protected."""
        return {verdict.grade for verdict in self.family_verdicts.values()} == {Grade.PROTECTED}

    def as_json(self) -> dict:
        """Return the content of check.json. A PSNR is None if the images are identical."""
        comparison = self.comparison
        quality = {"psnr": comparison.psnr, "tint": comparison.chroma_psnr, "object_psnr": comparison.object_psnr}
        entries = [*map(asdict, self.scores), *(score.as_json() for score in self.detections)]
        for entry, verdict in zip(entries, self.model_verdicts, strict=True):
            entry.pop("unmeasured_reason", None)
            entry |= {"family": verdict.family, "verdict": verdict.grade.value, "reason": verdict.reason}
        return {
            "views": len(comparison.clean),
            "quality": {name: value if math.isfinite(value) else None for name, value in quality.items()},
            "models": entries[: len(self.scores)],
            "detectors": entries[len(self.scores) :],
            "families": {
                family: {"verdict": verdict.grade.value, "reason": verdict.reason}
                for family, verdict in self.family_verdicts.items()
            },
            "protected": self.is_protected,
        }

    def format_quality(self) -> str:
        """Return the three PSNR values as one sentence."""
        comparison = self.comparison
        return (
            f"Closeness {comparison.psnr:.1f} dB over the frame and {comparison.object_psnr:.1f} dB over covered "
            f"pixels, and tint {comparison.chroma_psnr:.1f} dB, on {len(comparison.clean)} views."
        )

    def format_summary(self) -> list[str]:
        """Return the lines that training prints: the quality, each model's accuracy, and each family's verdict."""
        lines = [
            self.format_quality(),
            *(f"{score.model} {format_counts(score)}." for score in self.scores),
            *(f"{score.model} {score.format_accuracy()}." for score in self.detections),
            *(
                f"{family} (these models, no edits) - {verdict.grade}: {verdict.reason}."
                for family, verdict in self.family_verdicts.items()
            ),
        ]
        return [escape_control_characters(line) for line in lines]


def evaluate_models(
    comparison: Comparison, targets: Sequence[Target], label: str | None, device: torch.device
) -> EvaluationResult:
    """Evaluate the image models `targets` on the unedited views of `comparison`."""
    return EvaluationResult(comparison, score_models(targets, comparison, label, device))

"""An audit: the quality of a protected scene, and the accuracy of models on it with and without edits."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from statistics import fmean

from rich.console import Console
from rich.table import Column, Table

from nerfstudio_protect.aegis.evaluation.classification import EDITED_VIEW_COUNT, Counts, score_models
from nerfstudio_protect.aegis.evaluation.edits import EDIT_NAMES, create_edited_views
from nerfstudio_protect.aegis.evaluation.result import EvaluationResult
from nerfstudio_protect.aegis.evaluation.scene_pair import Figures, ScenePair
from nerfstudio_protect.aegis.evaluation.verdict import Grade, find_worst_verdict
from nerfstudio_protect.aegis.rays import get_evenly_spaced_indices, to_uint8, visualize_difference
from nerfstudio_protect.aegis.voxels.boxes import Accuracy
from nerfstudio_protect.aegis.zoo import Model, split_targets
from nerfstudio_protect.errors import escape_control_characters
from nerfstudio_protect.utils import metrics
from nerfstudio_protect.utils.html import render_page
from nerfstudio_protect.utils.progress import track_progress

FIGURE_VIEW_COUNT = 4
MAX_TABLE_WIDTH = 1000


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. `is_protected` is the overall verdict."""

    check: EvaluationResult
    trained_against: Collection[str]
    """Names of the models in `check` that were targets of training."""
    ssim: float
    lpips: float
    figures: dict[int, Figures]
    """The report's images, by view index."""

    @property
    def is_protected(self) -> bool:
        """Whether every family of models is measured and protected."""
        return self.check.is_protected

    def as_json(self) -> dict:
        """Return what `ns-protect audit --json` prints."""
        result = self.check.as_json()
        result["quality"] |= {"ssim": self.ssim, "lpips": self.lpips}
        entries = result["models"] + result["detectors"]
        for entry in entries:
            entry["trained_against"] = entry["model"] in self.trained_against
        for family, entry in result["families"].items():
            entry["has_unseen_model"] = self._has_unseen_model(family)
        groups = {
            group: [
                verdict for verdict in self.check.model_verdicts if (verdict.model in self.trained_against) == is_target
            ]
            for group, is_target in {"targets": True, "unseen": False}.items()
        }
        sentences = {
            group: find_worst_verdict(verdicts).format_sentence() for group, verdicts in groups.items() if verdicts
        }
        return result | {"verdicts": sentences}

    def as_text(self) -> str:
        """Return what `ns-protect audit` prints."""
        quality = f"{self.check.format_quality()} SSIM {self.ssim:.4f}, LPIPS {self.lpips:.4f}."
        tables = [_format_table(rows) for rows in (self.get_score_rows(), self.get_detection_rows()) if len(rows) > 1]
        lines = [f"{family} - {text}" for family, text in self.format_family_verdicts().items()]
        verdicts = "\n".join(map(escape_control_characters, [*lines, self.format_conclusion()]))
        return "\n\n".join([quality, *tables, verdicts])

    def as_html(self, run: str = "a protected scene") -> str:
        """Return a self-contained page titled with `run`. It contains clean views, so it is only for the owner."""
        return render_page("audit.html", run=run, audit=self, result=self.as_json())

    def format_family_verdicts(self) -> dict[str, str]:
        """Return the grade of each family with its reason."""
        return {
            family: f"{verdict.grade}: {verdict.reason}."
            + " No unseen model was measured."
            * (verdict.grade == Grade.PROTECTED and not self._has_unseen_model(family))
            for family, verdict in self.check.family_verdicts.items()
        }

    def format_conclusion(self) -> str:
        """Return the overall verdict as one sentence."""
        verdicts = self.check.family_verdicts
        families_by_grade = {
            grade: [family for family, verdict in verdicts.items() if verdict.grade == grade]
            for grade in reversed(Grade)
        }
        clauses = [f"{grade} ({', '.join(families)})" for grade, families in families_by_grade.items() if families]
        return f"Verdict: {'; '.join(clauses)}."

    def get_score_rows(self) -> list[list[str]]:
        """Return the table of image models: a heading row, and the correct views before and after for each model."""
        edits = list(dict.fromkeys(edit for score in self.check.scores for edit in score.counts))
        rows = [["Correct views: before>after/all", "answer", *edits, "verdict"]]
        for score, verdict in zip(self.check.scores, self.check.model_verdicts, strict=False):
            cells = [_format_counts(score.counts.get(edit)) for edit in edits]
            rows.append([self._format_name(score.model), score.truth or "-", *cells, verdict.grade])
        return rows

    def get_detection_rows(self) -> list[list[str]]:
        """Return the table of 3D detectors: a heading row, and four rows of percentages for each detector."""
        scores = [score for score in self.check.detections if score.after]
        rows = [["Percent: before>after", *(scores[0].after if scores else ())]]
        for score in scores:
            for metric in (field.name for field in fields(Accuracy)):
                pairs = zip(score.before.values(), score.after.values(), strict=True)
                cells = [f"{getattr(before, metric):.1f}>{getattr(after, metric):.1f}" for before, after in pairs]
                rows.append([self._format_name(score.model, metric), *cells])
        return rows

    def _format_name(self, model: str, *suffixes: str) -> str:
        return " ".join([model, *suffixes, *["(target)"] * (model in self.trained_against)])

    def _has_unseen_model(self, family: str) -> bool:
        """Return whether a model of `family` that was not a target is measured."""
        verdicts = (verdict for verdict in self.check.model_verdicts if verdict.grade != Grade.NOT_MEASURED)
        return any(verdict.family == family and verdict.model not in self.trained_against for verdict in verdicts)


def run_audit(
    pair: ScenePair,
    models: Sequence[Model],
    trained_against: Collection[str],
    label: str | None,
    edit_names: Sequence[str] = EDIT_NAMES,
    edited_view_count: int = EDITED_VIEW_COUNT,
) -> Audit:
    """Evaluate `models` on `pair`.

    Args:
        pair: The protected scene and its original.
        models: Image models and 3D detectors.
        trained_against: Names of those of `models` that were targets of training.
        label: Class name of the scene's content, or None to infer it from the models' answers.
        edit_names: The edits for image models.
        edited_view_count: Number of views for each edit, for slow models and for LPIPS.
    """
    targets, detectors = split_targets(models)
    detections = pair.score_detectors(detectors) if detectors else []
    comparison = pair.comparison
    edits = create_edited_views(pair, edit_names if targets else (), edited_view_count)
    scores = score_models(targets, comparison, label, pair.device, edits, edited_view_count)
    check = EvaluationResult(comparison, scores, detections)
    images = list(zip(comparison.clean, comparison.protected, strict=True))
    ssim = fmean(metrics.compute_ssim(clean, protected) for clean, protected in images)
    lpips = fmean(
        metrics.compute_lpips(*(image.to(pair.device) for image in images[index]))
        for index in track_progress(get_evenly_spaced_indices(len(images), edited_view_count), "LPIPS")
    )
    figures = {}
    for index in get_evenly_spaced_indices(len(images), FIGURE_VIEW_COUNT):
        clean, protected = images[index]
        difference = to_uint8(visualize_difference(clean / 255, protected / 255))
        figures[index] = {"Before": clean.numpy(), "After": protected.numpy(), "Difference": difference.numpy()}
        figures[index] |= pair.render_figures(index, detections)
    return Audit(check, trained_against, ssim, lpips, figures)


def _format_counts(counts: Counts | None) -> str:
    return "-" if counts is None else f"{counts.top1_before}>{counts.top1_after}/{counts.views}"


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = ([escape_control_characters(cell) for cell in row] for row in rows)
    table = Table(heading[0], *(Column(text, justify="right") for text in heading[1:]), box=None, pad_edge=False)
    for row in body:
        table.add_row(*row)
    output = io.StringIO()
    Console(file=output, width=MAX_TABLE_WIDTH, markup=False, emoji=False, color_system=None).print(table)
    return output.getvalue().rstrip()

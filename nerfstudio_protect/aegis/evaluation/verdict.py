"""The grading rule for image models and 3D detectors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

UNEDITED = "none"
"""Key of the measurement without any edit."""
MAX_PROTECTED_RETENTION = 0.05
MAX_PROTECTED_EDITED_RETENTION = 0.2
MAX_PARTLY_PROTECTED_RETENTION = 0.5


class Grade(StrEnum):
    """In ascending order of precedence when the grades of several models are combined."""

    NOT_MEASURED = "not measured"
    PROTECTED = "protected"
    PARTLY_PROTECTED = "partly protected"
    NOT_PROTECTED = "NOT protected"


@dataclass(frozen=True)
class Verdict:
    """The grade of one model."""

    model: str
    family: str
    grade: Grade
    reason: str
    retention: float = 0.0
    """The greatest ratio of protected accuracy to clean accuracy, with or without an edit."""

    def format_sentence(self) -> str:
        return f"{self.grade[0].upper()}{self.grade[1:]}: {self.reason}."


def grade_model(model: str, family: str, retentions: Mapping[str, float], descriptions: Mapping[str, str]) -> Verdict:
    """Grade a model that was stable and correct on the clean scene.

    Args:
        model: Name of the model.
        family: Its family.
        retentions: Ratio of protected accuracy to clean accuracy, for `UNEDITED` and for each edit.
        descriptions: The protected and the clean accuracy as text, with the same keys.
    """
    worst_edit = max(retentions, key=retentions.__getitem__)
    retention = retentions[worst_edit]
    if retentions[UNEDITED] <= MAX_PROTECTED_RETENTION and retention <= MAX_PROTECTED_EDITED_RETENTION:
        grade = Grade.PROTECTED
    else:
        grade = Grade.PARTLY_PROTECTED if retention <= MAX_PARTLY_PROTECTED_RETENTION else Grade.NOT_PROTECTED
    reason = f"{model} {descriptions[UNEDITED]}"
    if worst_edit != UNEDITED:
        reason += f"; with {worst_edit}, it {descriptions[worst_edit]}"
    return Verdict(model, family, grade, reason, retention)


def find_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict of the least protected model. Unmeasured models count only if no model is measured."""
    return max(verdicts, key=lambda verdict: (list(Grade).index(verdict.grade), verdict.retention))

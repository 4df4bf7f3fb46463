"""Verdicts on scripted models. The value of an image's pixels is the index of the class that the model predicts."""

import pytest
import torch

from nerfstudio_protect.aegis.evaluation.classification import EditedViews, score_models
from nerfstudio_protect.aegis.evaluation.comparison import Comparison
from nerfstudio_protect.aegis.evaluation.detection import DetectionScore, keep_surface_voxels
from nerfstudio_protect.aegis.evaluation.result import EvaluationResult
from nerfstudio_protect.aegis.evaluation.transfer_models import select_default_transfer_models
from nerfstudio_protect.aegis.evaluation.verdict import Grade
from nerfstudio_protect.aegis.rays import get_evenly_spaced_indices
from nerfstudio_protect.aegis.targets import Classifier
from nerfstudio_protect.aegis.voxels.boxes import Accuracy
from nerfstudio_protect.aegis.voxels.grid import VoxelGrid

CLASSES = ["cup", "face powder", "lamp"]


def create_model(name="first", classes=CLASSES, **attributes):
    model = Classifier(
        name, torch.nn.Identity(), lambda image: torch.eye(3)[round(255 * float(image.max()))][None], classes
    )
    vars(model).update(attributes)
    return model


def create_images(class_indices):
    return [torch.full((2, 2, 3), int(index), dtype=torch.uint8) for index in class_indices]


def evaluate_predictions(models, before, after, label, edited_predictions=None):
    """`before`, `after` and `edited_predictions` are strings with one class index per view."""
    comparison = Comparison(create_images(before), create_images(after), [torch.ones(2, 2).bool()] * len(before))
    edited_view_count = max(map(len, (edited_predictions or {}).values()), default=1)
    indices = get_evenly_spaced_indices(len(before), edited_view_count)
    edits = {
        name: EditedViews(indices, create_images(before[index] for index in indices), create_images(answers))
        for name, answers in (edited_predictions or {}).items()
    }
    return EvaluationResult(
        comparison, score_models(models, comparison, label, torch.device("cpu"), edits, edited_view_count)
    )


@pytest.mark.parametrize(
    ("after", "denoised", "expected"),
    [
        ("2" * 20, "22222", Grade.PROTECTED),
        ("0" + "2" * 19, "02222", Grade.PROTECTED),
        ("00" + "2" * 18, "22222", Grade.PARTLY_PROTECTED),
        ("2" * 20, "00222", Grade.PARTLY_PROTECTED),
        ("2" * 20, "00022", Grade.NOT_PROTECTED),
        ("0" * 11 + "2" * 9, "22222", Grade.NOT_PROTECTED),
    ],
)
def test_grade_depends_on_the_worst_edit(after, denoised, expected):
    result = evaluate_predictions([create_model()], "0" * 20, after, "cup", {"denoising": denoised})
    assert result.family_verdicts["classifier"].grade == expected
    assert result.is_protected == (expected == Grade.PROTECTED)


@pytest.mark.parametrize(
    ("before", "label", "reason"),
    [
        ("1111", "cup", 'predicts "cup" for only 0 of 4 clean views, and most often "face powder"'),
        ("1111", None, 'predicts "face powder" for the clean views, which other models do not confirm'),
        ("1102", None, 'predicts "face powder" for only 2 of 4 clean views'),
        ("0000", "statue", 'has no class "statue"'),
    ],
)
def test_model_that_was_not_stable_and_correct_is_not_measured(before, label, reason):
    result = evaluate_predictions([create_model()], before, "2222", label)
    assert not result.is_protected
    assert f"not measured: first {reason}" in result.format_summary()[-1]
    assert "protected:" not in "".join(result.format_summary()).lower()


def test_answer_of_one_family_replaces_the_label_only_if_it_is_unanimous():
    models, disagreeing_model = [create_model(), create_model("second")], create_model("third", ["goblet", "b", "c"])
    assert evaluate_predictions(models, "0000", "2222", None).is_protected
    assert (
        evaluate_predictions([*models, disagreeing_model], "0000", "2222", None).family_verdicts["classifier"].grade
        == Grade.NOT_MEASURED
    )
    result = evaluate_predictions(
        [*models, disagreeing_model, create_model("fourth", family="other")], "0000", "2222", None
    )
    assert [verdict.model for verdict in result.model_verdicts if verdict.grade != Grade.PROTECTED] == ["third"]
    assert result.is_protected


@pytest.mark.parametrize(("classes", "expected"), [(["face powder", "cup", "c"], False), (CLASSES, True)])
def test_another_family_must_confirm_the_classifiers(classes, expected):
    encoder = create_model("clip", classes, family="image-text encoder", is_open_vocabulary=True)
    result = evaluate_predictions([encoder, create_model(), create_model("second")], "1111", "2222", None)
    assert result.scores[0].truth == "face powder"
    assert {verdict.grade for verdict in result.model_verdicts} == {Grade.PROTECTED if expected else Grade.NOT_MEASURED}


def test_one_unprotected_model_decides_its_family_and_the_result():
    robust_model = create_model("robust", ["cup", "b", "cup"])
    result = evaluate_predictions(
        [create_model(), robust_model, create_model("other", family="other")], "0000", "2222", "cup"
    )
    grades = {family: verdict.grade for family, verdict in result.family_verdicts.items()}
    assert grades == {"classifier": Grade.NOT_PROTECTED, "other": Grade.PROTECTED}
    assert not result.is_protected


def test_slow_model_stops_at_the_first_edit_that_defeats_the_protection():
    edited_predictions = {"blur": "22", "denoising": "00", "crop": "22"}
    (score,) = evaluate_predictions([create_model(is_slow=True)], "0000", "2222", "cup", edited_predictions).scores
    assert {name: counts.views for name, counts in score.counts.items()} == {"none": 2, "blur": 2, "denoising": 2}
    assert score.answers_after == ["lamp", None, None, "lamp"]


def create_detection_score(x, boxes_given, clean_ap=100.0, surface_only_ap=0.0):
    detections = torch.tensor([[x, 0, 0, x + 1, 1, 1, 5.0]])
    before = dict.fromkeys(["none", "surface only"], Accuracy(0, 0, clean_ap, 0))
    after = {"none": Accuracy(0, 0, 0, 0), "surface only": Accuracy(0, 0, surface_only_ap, 0)}
    return DetectionScore("detector", detections[:, :6], boxes_given, before, after, detections, detections)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([create_detection_score(0, True)], Grade.PROTECTED),
        ([create_detection_score(0, True, surface_only_ap=80)], Grade.NOT_PROTECTED),
        ([create_detection_score(0, True, clean_ap=10)], Grade.NOT_MEASURED),
        ([create_detection_score(0, False)], Grade.NOT_MEASURED),
        ([create_detection_score(0, False), create_detection_score(5, False)], Grade.NOT_MEASURED),
        ([create_detection_score(0, False), create_detection_score(0.1, False)], Grade.PROTECTED),
    ],
)
def test_detectors_follow_the_same_rule(scores, expected):
    assert EvaluationResult(Comparison([], [], []), [], scores).family_verdicts["3D detector"].grade == expected


def test_surface_only_sampling_keeps_the_neighbors_of_visible_points():
    voxel_grid = VoxelGrid.from_box(torch.tensor([[0.0] * 3, [8.0] * 3]), 8)
    grid = keep_surface_voxels(torch.ones(4, 8, 8, 8), voxel_grid, torch.tensor([[2.5, 3.5, 4.5], [-0.5, 1, 1]]))
    assert grid[3].sum() == grid[3, 1:4, 2:5, 3:6].sum() == 27
    assert grid[:, 7, 7, 7].tolist() == [0.5, 0.5, 0.5, 0]


def test_default_transfer_models_exclude_other_names_of_the_targets():
    transfer_models = select_default_transfer_models(["convnext_tiny.fb_in1k", "hf:openai/clip-vit-base-patch32"])
    assert transfer_models[:3] == ["vgg16", "mobilenetv3_large_100", "hf:google/siglip-base-patch16-224"]
    assert len(transfer_models) == len(select_default_transfer_models([])) == 5

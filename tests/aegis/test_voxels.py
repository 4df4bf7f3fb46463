"""Voxel grids, detection metrics, the packaged detectors, and runs that are protected from detectors."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nerfstudio_protect.aegis.detector.network import BACKBONES
from nerfstudio_protect.aegis.detector.synthetic_rooms import generate_room
from nerfstudio_protect.aegis.detector.voxelization import voxelize_room
from nerfstudio_protect.aegis.evaluation.detection import VoxelGridCache
from nerfstudio_protect.aegis.fields.field_sampler import to_detector_input
from nerfstudio_protect.aegis.voxels.boxes import apply_nms, compute_accuracy, read_boxes, transform_boxes
from nerfstudio_protect.aegis.voxels.grid import VoxelGrid
from nerfstudio_protect.aegis.zoo import load_targets
from nerfstudio_protect.cli import main
from nerfstudio_protect.demo.sample_scene import generate_sample_splats
from nerfstudio_protect.errors import InvalidArgumentError, ModelLoadError, UnreadableFileError
from nerfstudio_protect.splats.formats import write_splats
from nerfstudio_protect.studio.aegis.api import open_protected, protect
from nerfstudio_protect.studio.aegis.voxels import open_field, write_voxels
from tests.aegis.helpers import BLOBS, TOY

SCENE_BOX = torch.tensor([[-1.0] * 3, [1.0] * 3])
BALL_BOX = (-0.5, -0.5, -0.5, 0.5, 0.5, 0.5)


def create_unit_box(x):
    return [x, 0, 0, x + 1, 1, 1]


@given(st.lists(st.integers(0, 7), min_size=1, max_size=20))
def test_recall_and_ap_match_their_definitions(positions):
    ground_truth = torch.tensor([create_unit_box(2.0 * position) for position in range(4)])
    detections = torch.tensor([[*create_unit_box(2.0 * x + 0.5), -rank] for rank, x in enumerate(positions)])
    hit_counts = [len({x for x in positions[:rank] if x < 4}) for rank in range(1, len(positions) + 1)]
    precisions = [
        max((count / rank for rank, count in enumerate(hit_counts, 1) if count >= min_count), default=0)
        for min_count in range(1, 5)
    ]
    accuracy = compute_accuracy(detections, ground_truth)
    assert (accuracy.recall25, accuracy.ap25) == pytest.approx((25 * hit_counts[-1], 25 * sum(precisions)))
    assert accuracy.recall50 == accuracy.ap50 == 0


def test_nms_drops_duplicates_and_keeps_low_scores():
    proposals = torch.tensor([[*create_unit_box(x), logit] for x, logit in ((0.0, -50), (5.0, 1), (5.1, 2))])
    assert apply_nms(proposals)[:, 6].tolist() == [2, -50]


@given(st.lists(st.floats(0.1, 10), min_size=3, max_size=3), st.integers(8, 40))
def test_grid_has_cubic_voxels_and_the_resolution_on_its_longest_side(extents, resolution):
    box = torch.tensor([[1.0, 2, 3], np.add([1, 2, 3], extents).tolist()])
    grid = VoxelGrid.from_box(box, resolution)
    assert max(grid.shape) == resolution
    torch.testing.assert_close(grid.box, box, atol=grid.voxel_size / 2, rtol=0)
    first_center = grid.get_points()[0, 0, 0].repeat(2)[None]
    torch.testing.assert_close(grid.to_voxels(first_center), torch.full((1, 6), 0.5), atol=1e-3, rtol=0)


def test_boxes_are_validated_and_follow_the_data_parser_transform(tmp_path):
    path = tmp_path / "boxes.json"
    path.write_text("\ufeff" + json.dumps({"objects": [{"bound_box": [[1, 2, 3], [0, 0, 0]]}]}), encoding="utf8")
    transform = torch.tensor([[0.0, -1, 0, 10], [1, 0, 0, 0], [0, 0, 1, 0]])
    assert transform_boxes(read_boxes(path), transform, 2).tolist() == [[16, 0, 0, 20, 2, 6]]
    for text in ("", "[]", '{"objects": []}', '{"objects": [{"bound_box": [[0, 0, 0], [1, 1, 0]]}]}'):
        path.write_text(text)
        with pytest.raises(UnreadableFileError, match=r"boxes\.json"):
            read_boxes(path)


def export_voxels(run, path, *options):
    assert main(["voxels", str(run), "-o", str(path), *map(str, options)]) == 0
    with np.load(path) as file:
        return dict(file)


def test_voxels_of_a_moved_upstream_run_need_no_dataset(base_run, tmp_path, monkeypatch):
    run = shutil.copytree(base_run.parent, tmp_path / "run") / "config.yml"
    run.write_text(run.read_text().replace("- photos", "- missing"))
    monkeypatch.chdir(tmp_path)
    box = [-0.5, -0.4, -0.3, 1.5, 0.6, 0.2]
    arrays = export_voxels(run, tmp_path / "grid.npz", "--resolution", 40, "--box", *box)
    assert arrays["rgbsigma"].shape == (*arrays["resolution"], 4) == (40, 20, 10, 4)
    assert arrays["rgbsigma"].dtype == np.float32
    alpha = 1 - np.exp(-np.exp(arrays["rgbsigma"][..., 3]) / 100)
    expected = to_detector_input(open_field(run)[0].sample_grid(VoxelGrid.from_box(torch.tensor(box).view(2, 3), 40)))
    np.testing.assert_allclose(alpha, expected[3], atol=1e-5)
    assert alpha[6:14, 4:12, 2:].mean() > 5 * alpha[18:22, 4:12, 2:].mean()
    mean_color = arrays["rgbsigma"][..., :3][:20][alpha[:20] > 0.1].mean(axis=0)
    np.testing.assert_allclose(mean_color, [2 / 3, 0.5, 1 / 3], atol=0.1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--resolution 513", "between 8 and 512, got 513"),
        ("--box 0 0 0 1 0 1", "minimum corner"),
        ("-o grid.ply", "end in .npz"),
    ],
)
def test_invalid_grid_is_rejected(base_run, tmp_path, monkeypatch, run_cli, options, cause):
    monkeypatch.chdir(tmp_path)
    exit_status, _, error = run_cli("voxels", base_run, "-o", "grid.npz", *options.split())
    assert exit_status == 2
    assert cause in error
    assert not any(tmp_path.iterdir())


def test_voxels_replaces_only_an_earlier_grid(base_run, tmp_path, run_cli):
    path = tmp_path / "data.npz"
    np.savez(path, measurements=[1, 2])
    assert run_cli("voxels", base_run, "-o", path, "--resolution", 8)[0] == 2
    assert list(np.load(path)) == ["measurements"]
    assert export_voxels(base_run, path, "--resolution", 8, "--overwrite")["resolution"].max() == 8
    assert write_voxels(str(base_run), str(path), 9).shape == np.load(path)["rgbsigma"].shape[:3] == (9, 9, 9)


@pytest.fixture(scope="module")
def ball_boxes(tmp_path_factory):
    path = tmp_path_factory.mktemp("boxes") / "boxes.json"
    path.write_text(json.dumps({"objects": [{"bound_box": [[-0.15] * 3, [0.15] * 3]}]}))
    return path


@pytest.fixture(scope="module")
def combined_trainer(base_run, tmp_path_factory):
    """A trainer that protected the ball against an image model and a detector."""
    directory = tmp_path_factory.mktemp("combined")
    return protect(base_run, directory, 120, targets=(TOY, BLOBS), closeness=26, tint=30, box=BALL_BOX)


def test_one_run_protects_from_image_models_and_detectors(combined_trainer):
    check = combined_trainer.check
    assert check.scores[0].counts["none"].top1_after == 0
    assert check.detections[0].before["none"].ap25 == 100
    assert check.detections[0].after["none"].ap25 < 50
    assert 26 <= check.comparison.psnr < 28
    assert any("blobs has AP25" in line for line in check.format_summary())


def test_protected_run_exports_a_protected_grid(combined_trainer, base_run, tmp_path):
    protected = export_voxels(combined_trainer.base_dir, tmp_path / "protected.npz", "--resolution", 24)["rgbsigma"]
    clean = export_voxels(base_run, tmp_path / "clean.npz", "--resolution", 24, "--box", *BALL_BOX)["rgbsigma"]
    sampler = open_protected(combined_trainer.base_dir).scene.create_field_sampler()
    expected = VoxelGridCache(sampler, torch.tensor(BALL_BOX).view(2, 3)).get_values(24)
    np.testing.assert_allclose(protected[..., :3], expected[..., :3], atol=1e-5)
    assert np.abs(protected - clean).max() > 1


def test_audit_measures_and_draws_boxes(combined_trainer, ball_boxes, tmp_path, run_cli):
    options = ["--models", "--edits", "--boxes", ball_boxes, "--report", tmp_path / "audit.html"]
    exit_status, output, _ = run_cli("audit", combined_trainer.base_dir, *options)
    assert exit_status == 1
    assert "blobs ap50" in output
    (entry,) = json.loads((tmp_path / "audit.json").read_text())["detectors"]
    assert (entry["trained_against"], entry["boxes_given"], len(entry["boxes"])) == (True, True, 1)
    assert list(entry["samplings"]) == ["none", "coarser", "finer", "offset", "noise", "surface only"]
    assert len(re.findall('alt="blobs, (before|after)"', (tmp_path / "audit.html").read_text())) == 4


@pytest.mark.parametrize("preset", ["paper", "adv-ft"])
def test_paper_presets_train_against_a_detector(base_run, ball_boxes, tmp_path, preset):
    check = protect(base_run, tmp_path, 2, targets=(BLOBS,), preset=(preset, "voxel-weights"), boxes=ball_boxes).check
    assert not torch.equal(check.detections[0].detections_after, check.detections[0].detections_before)
    assert not check.scores


def test_training_needs_a_detection_in_the_clean_grid(base_run, tmp_path, monkeypatch):
    monkeypatch.setattr("nerfstudio_protect.aegis.evaluation.detection.MIN_DETECTION_LOGIT", 1e9)
    with pytest.raises(InvalidArgumentError, match="has no detections in the clean grid"):
        protect(base_run, tmp_path, 2, targets=(BLOBS,))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_packaged_detectors_detect_objects_in_new_rooms(device):
    rng, voxel_grid = np.random.default_rng(7), VoxelGrid.from_box(SCENE_BOX, 128)
    detectors, aps = load_targets([f"detector:{backbone}" for backbone in BACKBONES]), []
    for room in (generate_room(rng, 0.01) for _ in range(3)):
        grid, boxes = voxelize_room(room, voxel_grid, rng), voxel_grid.to_voxels(torch.tensor(room.boxes).float())
        aps.append([compute_accuracy(apply_nms(detector.read(grid.to(device))), boxes).ap25 for detector in detectors])
    assert np.mean(aps, axis=0).min() > 60


def test_learn_detector_writes_loadable_weights_and_keeps_existing_files(tmp_path, monkeypatch, run_cli):
    monkeypatch.setattr("nerfstudio_protect.aegis.detector.training.RESOLUTION_RANGE", (66, 70))
    scan, weights = tmp_path / "object.ply", tmp_path / "custom.safetensors"
    write_splats(generate_sample_splats(2000), scan)
    weights.write_text("other weights")
    arguments = ("learn-detector", scan, "--steps", 2, "-o")
    assert run_cli(*arguments, weights)[0] == run_cli(*arguments, scan, "--overwrite")[0] == 2
    assert weights.read_text() == "other weights"
    assert run_cli(*arguments, weights, "--overwrite")[0] == 0
    assert load_targets([f"detector:{weights}"])[0].read(torch.rand(4, 20, 30, 9)).isfinite().all()
    with pytest.raises(ModelLoadError, match="does not contain a detector"):
        load_targets([f"detector:{scan}"])


def test_packaged_detector_detects_the_objects_on_the_desk(real_data):
    run = real_data / "outputs/desk/nerfacto/base"
    parser_outputs = json.loads((run / "dataparser_transforms.json").read_text())
    boxes = read_boxes(real_data / "scenes/desk/transforms.json")
    ground_truth = transform_boxes(boxes, torch.tensor(parser_outputs["transform"]), parser_outputs["scale"])
    detections = VoxelGridCache(*open_field(run)).detect_boxes(*load_targets(["detector:resnet"]))
    assert compute_accuracy(detections, ground_truth).ap25 >= 60

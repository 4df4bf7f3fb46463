import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from nerfstudio.field_components import encodings, mlp
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image

from nerfstudio_protect.aegis.distillation.ray_sampler import iter_ray_batches
from nerfstudio_protect.aegis.evaluation.detection import VoxelGridCache
from nerfstudio_protect.aegis.rays import add_final_outputs, generate_camera_rays
from nerfstudio_protect.aegis.voxels.boxes import compute_accuracy
from nerfstudio_protect.aegis.zoo import load_targets
from nerfstudio_protect.errors import EmbeddingError, OutputExistsError
from nerfstudio_protect.studio.aegis import teachers
from nerfstudio_protect.studio.aegis.api import protect
from nerfstudio_protect.studio.aegis.bake import bake
from nerfstudio_protect.studio.aegis.export import write_release
from nerfstudio_protect.studio.aegis.upstream_run import open_upstream_run
from nerfstudio_protect.studio.aegis.voxels import open_field
from nerfstudio_protect.studio.runs import read_config, read_run
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips
from nerfstudio_protect.utils.metrics import compute_psnr
from tests.aegis.helpers import BLOBS, TINY_NERFACTO, TOY, build_model, create_upstream_config, save_run

RENDER_WITHOUT_PLUGIN = """
import sys, torch, torchmetrics.image.lpip, nerfstudio.plugins.registry
sys.modules["nerfstudio_protect"] = None
nerfstudio.plugins.registry.discover_methods = lambda: ({}, {})
torchmetrics.image.lpip.LearnedPerceptualImagePatchSimilarity = torch.nn.Identity  # Avoids the download of AlexNet.
from nerfstudio.scripts.render import entrypoint
entrypoint()
"""
BALL_BOX = (-0.5, -0.5, -0.5, 0.5, 0.5, 0.5)
SMALL_MODEL_OPTIONS = {
    "depth-nerfacto": TINY_NERFACTO,
    "tensorf": {"init_resolution": 16, "final_resolution": 16, "num_samples": 8, "num_uniform_samples": 16},
    "vanilla-nerf": {"num_coarse_samples": 2, "num_importance_samples": 2},
    "instant-ngp": {"log2_hashmap_size": 12, "grid_resolution": 16, "grid_levels": 1, "render_step_size": 0.05},
}


@pytest.fixture(scope="module")
def release(protected_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("baked") / "release"
    return directory, bake(str(protected_run), str(directory), steps=120)


def test_release_is_as_protected_and_within_two_decibels(release):
    _, result = release
    assert result.baked.scores[0].counts["none"].top1_after == 0
    assert result.baked.comparison.psnr > result.protected.comparison.psnr - 2


def test_release_contains_no_clean_weights_images_or_paths(release, base_run):
    directory, _ = release
    clean_state, baked_state = read_run(base_run).model_state, read_run(directory).model_state
    assert clean_state.keys() == baked_state.keys()
    for name, value in clean_state.items():
        if value.numel() > 6:
            assert torch.eq(value, baked_state[name]).float().mean() < 0.01, name
    assert all(np.ptp(np.asarray(Image.open(path))) == 0 for path in directory.rglob("*.png"))
    text = (directory / "config.yml").read_text()
    for private_text in ("nerfstudio_protect", str(base_run.parents[4]), directory.parent.name, directory.name):
        assert private_text not in text


def test_moved_release_renders_without_the_plugin(release, run_python, tmp_path):
    directory, result = release
    shutil.copytree(directory, tmp_path / "new directory/name")
    options = ("--load-config=new directory/name/config.yml", "--rendered-output-names", "rgb", "--image-format", "png")
    process = run_python("-c", RENDER_WITHOUT_PLUGIN, "dataset", *options)
    assert process.returncode == 0, process.stderr
    image = np.asarray(Image.open(min((tmp_path / "renders/test/rgb").iterdir())))
    assert compute_psnr(image, result.baked.comparison.protected[0]) > 48


def test_failed_bake_writes_nothing(protected_run, tmp_path):
    with pytest.raises(EmbeddingError, match="toy is correct on 2 views, expected at most 0"):
        bake(protected_run, tmp_path / "release", steps=1)
    assert not any(tmp_path.iterdir())


def test_existing_directory_is_replaced_only_with_overwrite(protected_run, run_cli, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").touch()
    exit_status, _, stderr = run_cli("bake", protected_run, "-o", tmp_path)
    assert (exit_status, "--overwrite" in stderr) == (2, True)
    with pytest.raises(OutputExistsError, match="an input"):
        bake(protected_run, protected_run.parent, overwrite=True)
    monkeypatch.setattr(teachers.ProtectedTeacher, "find_failures", lambda *_: [])
    assert run_cli("bake", protected_run, "-o", tmp_path, "--overwrite", "--steps", 1)[0] == 0
    assert {"config.yml", "notes.txt"} & {path.name for path in tmp_path.iterdir()} == {"config.yml"}


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ([], "is not a protected run"),
        (["--message", "ACME"], "requires both a key"),
        (["--steps", 0], "at least 1, got 0"),
    ],
)
def test_invalid_arguments_are_reported_in_one_line(base_run, run_cli, tmp_path, arguments, expected_error):
    exit_status, _, stderr = run_cli("bake", base_run, "-o", tmp_path / "release", *arguments)
    assert (exit_status, stderr.count("\n")) == (2, 1)
    assert expected_error in stderr
    assert not any(tmp_path.iterdir())


def test_release_keeps_the_protection_of_voxel_grids(base_run, tmp_path, monkeypatch):
    monkeypatch.setattr(teachers, "MIN_VOXEL_LOG2_TABLE_SIZE", 14)
    trainer = protect(base_run, tmp_path, 120, targets=(TOY, BLOBS), closeness=26, tint=30, box=BALL_BOX)
    (score,) = bake(trainer.base_dir, tmp_path / "release", steps=200).protected.detections
    grids = VoxelGridCache(open_field(tmp_path / "release")[0], torch.tensor(BALL_BOX).view(2, 3))
    assert (
        compute_accuracy(grids.detect_boxes(*load_targets([BLOBS])), score.boxes).ap25 <= score.after["none"].ap25 + 1
    )


@pytest.mark.parametrize(
    "method_name", ["depth-nerfacto", "tensorf", "vanilla-nerf", pytest.param("instant-ngp", marks=pytest.mark.cuda)]
)
def test_other_methods_are_distilled_and_open_through_nerfstudio(base_run, tmp_path, method_name):
    data = read_config(base_run).pipeline.datamanager.dataparser.data
    config = create_upstream_config(method_name, data, tmp_path, **SMALL_MODEL_OPTIONS[method_name])
    config.pipeline.model = replace(config.pipeline.model, collider_params={"near_plane": 0.1, "far_plane": 2.0})
    model = build_model(config.pipeline.model)
    if method_name == "instant-ngp":
        model.occupancy_grid.binaries.fill_(True)
    teacher = teachers.UnprotectedTeacher(save_run(config, model), method_name, 0)
    student = teacher.create_student()

    def render_darkened(rays):
        outputs = teacher(rays)
        return outputs | {name: 0.8 * outputs[name] for name in {"rgb", "rgb_coarse"} & outputs.keys()}

    rays = generate_camera_rays(teacher.eval_cameras[:1]).flatten().to(teacher.device)
    with torch.no_grad():
        expected = render_darkened(rays)["rgb"]
        initial_error = (student(rays)["rgb"] - expected).square().mean()
    student.run_distillation(render_darkened, iter_ray_batches(teacher, teacher.train_cameras[:1], teacher.device), 3)
    write_release(tmp_path / "release", student.model, method_name, 0, teacher.datamanager)
    with defer_lpips(), torch.no_grad():
        released_model = eval_setup(tmp_path / "release/config.yml", test_mode="inference")[1].model
        colors = add_final_outputs(released_model(rays))["rgb"]
        torch.testing.assert_close(colors, student(rays)["rgb"], atol=1e-3, rtol=0)
    assert (colors - expected).square().mean() < initial_error


def test_release_selects_torch_on_a_machine_with_tinycudann(base_run, tmp_path, monkeypatch):
    pipeline = open_upstream_run(base_run)
    pipeline.model.config.implementation = "tcnn"  # nerfstudio's default, which falls back to torch.
    write_release(tmp_path / "nerfacto", pipeline.model, "nerfacto", 0, pipeline.datamanager)
    assert read_config(tmp_path / "nerfacto").pipeline.model.implementation == "torch"

    config = create_upstream_config("instant-ngp", tmp_path, tmp_path, **SMALL_MODEL_OPTIONS["instant-ngp"])
    write_release(tmp_path / "ngp", build_model(config.pipeline.model), "instant-ngp", 0, pipeline.datamanager)
    for module in (encodings, mlp):
        monkeypatch.setattr(module, "TCNN_EXISTS", True)
    yaml.load((tmp_path / "ngp/config.yml").read_text(), yaml.Loader)
    assert not encodings.TCNN_EXISTS
    assert not mlp.TCNN_EXISTS


def test_release_with_tinycudann_weights_does_not_open_without_it(base_run, tmp_path):
    pipeline = open_upstream_run(base_run)
    pipeline.model.tcnn_encoding = torch.nn.ParameterDict({"params": torch.zeros(1)})
    write_release(tmp_path / "release", pipeline.model, "nerfacto", 0, pipeline.datamanager)
    with pytest.raises(yaml.YAMLError, match="cannot find module 'tinycudann'"):
        eval_setup(tmp_path / "release/config.yml")


@pytest.mark.cuda
def test_release_that_was_baked_on_cuda_renders_the_same_on_the_cpu(release):
    directory, result = release
    pipeline = open_upstream_run(directory)
    assert pipeline.device.type == "cuda"
    image = pipeline.model.cpu().get_outputs_for_camera(pipeline.datamanager.eval_dataset.cameras[:1])["rgb"]
    assert compute_psnr(image, result.baked.comparison.protected[0] / 255) > 45

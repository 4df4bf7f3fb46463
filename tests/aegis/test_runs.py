"""Training, storing, moving and resuming protected runs, and running nerfstudio's commands on them."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from nerfstudio.scripts.eval import ComputePSNR
from nerfstudio.scripts.render import DatasetRender
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image

from nerfstudio_protect.aegis.evaluation.comparison import ReferenceRenders
from nerfstudio_protect.aegis.rays import generate_camera_rays, render_rays
from nerfstudio_protect.aegis.recipe import Recipe, load_recipe
from nerfstudio_protect.aegis.training.calibration import compute_headroom
from nerfstudio_protect.errors import ProtectError, RunError
from nerfstudio_protect.studio.aegis.api import open_protected, protect
from nerfstudio_protect.studio.aegis.config import create_default_config
from nerfstudio_protect.studio.checkpoints import extract_model_state, read_checkpoint
from nerfstudio_protect.studio.runs import find_latest_checkpoint, read_config
from nerfstudio_protect.utils import metrics
from tests.aegis.helpers import TOY, build_model, create_upstream_config, save_run

TRAIN_ARGUMENTS = ("-m", "nerfstudio.scripts.train", "aegis-nerfacto")


def find_checkpoint(run):
    return find_latest_checkpoint(run, read_config(run))


def compare_renders(pipeline):
    return ReferenceRenders(pipeline.scene.render_clean, pipeline.eval_cameras, pipeline.device).compare_renders(
        pipeline.scene
    )


def train_from_config(config):
    config.vis = "none"
    config.set_timestamp()
    config.save_config()
    trainer = config.setup()
    trainer.setup()
    trainer.train()
    return trainer


def test_training_causes_misclassification_and_uses_the_whole_budget(protected_trainer):
    counts = protected_trainer.check.scores[0].counts["none"]
    assert (counts.top1_before, counts.top1_after) == (2, 0)
    assert 32 <= protected_trainer.check.comparison.psnr < 33
    assert protected_trainer.check.comparison.chroma_psnr >= 45


def test_clean_render_is_bit_identical_to_the_base_run(base_run, pipeline):
    upstream_model = build_model(read_config(base_run).pipeline.model).eval()
    upstream_model.load_state_dict(extract_model_state(read_checkpoint(find_checkpoint(base_run))["pipeline"]))
    rays = generate_camera_rays(pipeline.eval_cameras[:1])
    with torch.no_grad():
        expected, clean, protected = (
            render_rays(renderer, rays, pipeline.device)[0]
            for renderer in (upstream_model, pipeline.scene.render_clean, pipeline.scene)
        )
    assert torch.equal(clean, expected)
    assert not torch.equal(protected, expected)


def test_moved_run_opens_and_resumes_without_its_base_run(base_run, tmp_path, monkeypatch):
    shutil.copytree(base_run.parents[4], tmp_path / "project")
    base = tmp_path / "project" / base_run.relative_to(base_run.parents[4])
    original_trainer = protect(base, tmp_path / "first", steps=5, targets=(TOY,), closeness=33)
    shutil.rmtree(base.parent)
    moved_directory = shutil.move(original_trainer.base_dir, tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "project")

    loaded_pipeline = eval_setup(moved_directory / "config.yml")[1]
    comparison = compare_renders(loaded_pipeline)
    assert torch.equal(comparison.protected[0], original_trainer.check.comparison.protected[0])

    torch.manual_seed(0)
    config = create_default_config()
    config.load_dir, config.max_num_iterations, config.timestamp = moved_directory / "nerfstudio_models", 3, "resumed"
    resumed_trainer = train_from_config(config)
    assert resumed_trainer.step == 7
    assert resumed_trainer.pipeline.budget.psnr == 33
    assert 0 <= compute_headroom(resumed_trainer.check.comparison, resumed_trainer.pipeline.budget) < 1
    assert open_protected(resumed_trainer.base_dir).config.targets == (TOY,)


@pytest.mark.parametrize("missing_key", ["protection", "protection.gain"])
def test_checkpoint_without_protection_weights_is_rejected(protected_run, tmp_path, missing_key):
    run = shutil.copytree(protected_run.parent, tmp_path / "run") / "config.yml"
    checkpoint = read_checkpoint(find_checkpoint(run))
    checkpoint["pipeline"] = {key: value for key, value in checkpoint["pipeline"].items() if missing_key not in key}
    torch.save(checkpoint, find_checkpoint(run))
    for open_run in (eval_setup, open_protected):
        with pytest.raises(ProtectError, match="does not contain the protection weights"):
            open_run(run)


def test_object_closeness_bounds_the_error_on_covered_pixels(base_run, tmp_path):
    trainer = protect(base_run, tmp_path, steps=20, targets=(TOY,), closeness=30, object_closeness=36)
    assert 36 <= trainer.check.comparison.object_psnr < 37
    quality = json.loads((trainer.base_dir / "check.json").read_text())["quality"]
    assert quality["object_psnr"] == trainer.check.comparison.object_psnr


@pytest.fixture
def unfinished_run(protected_run, tmp_path):
    run = shutil.copytree(protected_run.parent, tmp_path / "run") / "config.yml"
    checkpoint = read_checkpoint(find_checkpoint(run))
    checkpoint["pipeline"]["_model.scene.finished"].fill_(False)
    torch.save(checkpoint, find_checkpoint(run))
    return run


def test_ns_render_rejects_an_unfinished_run_in_one_line(unfinished_run, run_python, tmp_path):
    options = ("--load-config", unfinished_run, "--output-path", tmp_path / "renders")
    process = run_python("-m", "nerfstudio.scripts.render", "dataset", *options)
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert "has not finished training" in process.stderr.splitlines()[-1]
    assert not (tmp_path / "renders").exists()


def test_unfinished_run_can_only_be_resumed(unfinished_run, tmp_path):
    from nerfstudio.scripts.exporter import ExportPointCloud

    for open_run in (eval_setup, open_protected, lambda run: ExportPointCloud(run, tmp_path / "export").main()):
        with pytest.raises(RunError, match="has not finished training"):
            open_run(unfinished_run)
    assert not list(tmp_path.glob("export/*"))
    config = create_default_config()
    config.load_dir, config.output_dir = unfinished_run.with_name("nerfstudio_models"), tmp_path
    train_from_config(config)
    assert open_protected(config.get_base_dir()).scene.finished


def test_ns_render_writes_protected_views_and_no_source_image(protected_trainer, protected_run, tmp_path):
    DatasetRender(load_config=protected_run, output_path=tmp_path, image_format="png").main()
    image = np.asarray(Image.open(min((tmp_path / "test/rgb").iterdir())))
    assert metrics.compute_psnr(image, protected_trainer.check.comparison.protected[0]) > 48
    assert metrics.compute_psnr(image, protected_trainer.check.comparison.clean[0]) < 35
    assert all(np.ptp(np.asarray(Image.open(path))) == 0 for path in (tmp_path / "test/gt-rgb").iterdir())


def test_ns_eval_measures_protected_views_and_writes_no_source_image(protected_trainer, protected_run, tmp_path):
    ComputePSNR(protected_run, tmp_path / "eval.json", tmp_path / "images").main()
    results = json.loads((tmp_path / "eval.json").read_text())["results"]
    assert 15 < results["psnr"] < 35
    assert 0 < results["lpips"] < 0.6
    image = np.asarray(Image.open(tmp_path / "images/eval_img_0000.png"))
    assert metrics.compute_psnr(image, protected_trainer.check.comparison.protected[0]) > 48


def test_ns_export_writes_protected_colors(protected_run, tmp_path):
    import open3d
    from nerfstudio.scripts.exporter import ExportCameraPoses, ExportPointCloud, ExportTSDFMesh

    options = {"num_points": 3000, "num_rays_per_batch": 4096, "normal_method": "open3d", "remove_outliers": False}
    ExportPointCloud(protected_run, tmp_path, **options).main()
    ExportTSDFMesh(protected_run, tmp_path, resolution=24, texture_method="tsdf", downscale_factor=1).main()
    ExportCameraPoses(protected_run, tmp_path).main()
    assert len(json.loads((tmp_path / "transforms_train.json").read_text())) == 8
    for name in ("point_cloud.ply", "tsdf_mesh.ply"):
        cloud = open3d.io.read_point_cloud(str(tmp_path / name))
        is_on_ball = np.linalg.norm(cloud.points, axis=1) < 0.3
        assert np.median(np.asarray(cloud.colors)[is_on_ball].mean(axis=1)) > 0.52  # The clean ball's is 0.50.


@pytest.mark.parametrize(
    ("presets", "min_psnr", "max_psnr"),
    [(("paper",), 35, 60), (("adv-ft",), 35, 60), (("hard-clip", "bound-both"), 38, 40)],
)
def test_presets_train_and_reopen(base_run, tmp_path, presets, min_psnr, max_psnr):
    trainer = protect(base_run, tmp_path, steps=3, targets=(TOY,), preset=presets)
    loaded_pipeline = open_protected(trainer.base_dir)
    comparison = compare_renders(loaded_pipeline)
    assert loaded_pipeline.scene.recipe == load_recipe(presets) != Recipe()
    assert min_psnr < comparison.psnr < max_psnr
    assert torch.equal(comparison.protected[0], trainer.check.comparison.protected[0])


def test_coarse_to_fine_base_model_trains(base_run, tmp_path):
    torch.manual_seed(0)
    config = create_upstream_config(
        "vanilla-nerf", base_run.parents[4] / "dataset", tmp_path, num_coarse_samples=3, num_importance_samples=2
    )
    config.pipeline.datamanager.camera_res_scale_factor = 0.25
    trainer = protect(save_run(config, build_model(config.pipeline.model)), tmp_path, steps=3, targets=(TOY,))
    assert 0 <= compute_headroom(trainer.check.comparison, trainer.pipeline.budget) < 2
    assert trainer.check.comparison.clean[0].shape == (8, 10, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ("no_such_net",)}, "no_such_net"),
        ({"label": "teapot"}, "has no class"),
        ({"closeness": float("nan")}, "must be from"),
        ({"object_closeness": 61}, "object-closeness must be from 15 to 60 dB, got 61"),
        ({"preset": ("papr",)}, "unknown preset"),
    ],
)
def test_invalid_options_write_nothing(base_run, tmp_path, options, message):
    with pytest.raises(ProtectError, match=message) as exception_info:
        protect(base_run, tmp_path, **{"targets": (TOY,), **options})
    assert not isinstance(exception_info.value, SystemExit)
    assert not any(tmp_path.iterdir())


def test_unsupported_base_runs_are_rejected(base_run, protected_run, tmp_path):
    splat = create_upstream_config("splatfacto", tmp_path, tmp_path)
    splat.save_config()
    expected_messages = {
        splat.get_base_dir(): "Gaussian splat",
        protected_run: "protected already",
        tmp_path / "no": "not exist",
    }
    for run, message in {**expected_messages, find_checkpoint(base_run): "is not the config.yml"}.items():
        with pytest.raises(ProtectError, match=message):
            protect(run, tmp_path / "out", targets=(TOY,))


def test_ns_train_prints_the_expected_time_the_label_and_the_verdict(base_run, run_python):
    options = f"--pipeline.targets {TOY} --pipeline.label ball --pipeline.closeness 32 --max-num-iterations 40".split()
    process = run_python(*TRAIN_ARGUMENTS, "--pipeline.base-run", base_run, *options)
    assert process.returncode == 0, process.stderr
    assert 'toy predicts "ball" for 0 of 2 views (2 unprotected)' in process.stdout
    assert re.search(r"classifier .* - protected: toy predicts", process.stdout)
    assert "over covered pixels" in process.stdout
    assert re.search(r"Expected training time: \d\d:\d\d for 40 steps", process.stderr)


def test_ns_train_reports_an_invalid_option_in_one_line(run_python, tmp_path):
    process = run_python(*TRAIN_ARGUMENTS)
    assert process.returncode == 1
    assert process.stderr.splitlines() == [
        "nerfstudio-protect: --pipeline.base-run is required: the config.yml of the NeRF to protect"
    ]
    assert not any(tmp_path.iterdir())

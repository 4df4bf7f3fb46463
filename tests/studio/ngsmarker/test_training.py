import shutil
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
import yaml
from nerfstudio.configs.method_configs import method_configs
from nerfstudio.models import splatfacto
from nerfstudio.models.splatfacto import SplatfactoModel, SplatfactoModelConfig
from nerfstudio.scripts import train as train_script

from nerfstudio_protect.errors import ConflictingMarkError, OutputExistsError, ProtectError, RunError
from nerfstudio_protect.splats.formats import read_splats
from nerfstudio_protect.splats.raster import differentiable
from nerfstudio_protect.splats.raster.types import Gaussians, Intrinsics
from nerfstudio_protect.studio.checkpoints import get_checkpoint_name
from nerfstudio_protect.studio.ngsmarker import splatfacto as portable_splatfacto
from nerfstudio_protect.studio.ngsmarker.config import create_default_config
from nerfstudio_protect.studio.runs import read_config
from nerfstudio_protect.utils import progress
from nerfstudio_protect.utils.metrics import compute_psnr
from nerfstudio_protect.watermark.keys import create_key
from nerfstudio_protect.watermark.ledger import Ledger, compute_sha256
from nerfstudio_protect.watermark.radiance.field import add_radiance_mark
from nerfstudio_protect.watermark.refinement.lattice_guide import MIN_MARKED_CONFIDENCE, compute_cell_confidence
from nerfstudio_protect.watermark.seeds import derive_seeds
from tests.studio.ngsmarker.runs import (
    STEP_COUNT,
    add_seed_points,
    create_config,
    create_trainer,
    export_splat,
    find_buyers,
    run_training,
    update_transforms,
)


def compute_eval_psnr(trainer):
    trainer.pipeline.eval()
    camera, batch = trainer.pipeline.datamanager.fixed_indices_eval_dataloader[0]
    outputs = trainer.model.get_outputs_for_camera(camera)
    expected = trainer.model.composite_with_background(batch["image"] / 255, outputs["background"])
    return compute_psnr(outputs["rgb"], expected)


def train_until_interrupt(config, interrupt_step):
    """Train with a checkpoint every five steps, and raise KeyboardInterrupt in the trainer at `interrupt_step`."""
    config.steps_per_save = 5
    trainer = create_trainer(config)
    train_iteration = trainer.train_iteration

    def run_or_interrupt(step):
        if step == interrupt_step:
            raise KeyboardInterrupt
        return train_iteration(step)

    trainer.train_iteration = run_or_interrupt
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    return trainer


def test_only_the_marked_export_verifies(marked_run, unmarked_run, key):
    export_path = export_splat(marked_run.base_dir)
    assert find_buyers(export_path, key) == ["ACME"]
    assert find_buyers(export_splat(unmarked_run.base_dir), key) == []
    splats = read_splats(export_path)
    np.testing.assert_array_equal(splats.sh_dc, read_splats(marked_run.base_dir / "splat.ply").sh_dc)
    # These Gaussians are still nearly isotropic, so most of them are marked in their color alone.
    assert (compute_cell_confidence(splats, key, key.derive_payload("ACME")) > MIN_MARKED_CONFIDENCE).any(
        axis=0
    ).mean() > 0.85


def test_training_converges_and_densifies_and_marking_lowers_psnr_by_under_half_a_db(
    marked_run, unmarked_run, dataset, tmp_path
):
    untrained_trainer = create_trainer(create_config(dataset, tmp_path, unmarked=True))
    assert compute_eval_psnr(unmarked_run) > compute_eval_psnr(untrained_trainer) + 4
    assert compute_eval_psnr(marked_run) > compute_eval_psnr(unmarked_run) - 0.5
    assert marked_run.model.num_points == unmarked_run.model.num_points != untrained_trainer.model.num_points


def test_the_ledger_has_the_export_and_the_run_has_no_key(marked_run, key):
    export_path = marked_run.base_dir / "splat.ply"
    hashes = [entry.output_sha256 for entry in Ledger(key).entries() if entry.output == str(export_path)]
    assert hashes == [compute_sha256([export_path])]
    for path in filter(lambda path: path.is_file(), marked_run.base_dir.rglob("*")):
        assert key.secret not in path.read_bytes()
        assert key.secret.hex().encode() not in path.read_bytes()


def test_the_radiance_field_survives_the_final_steps_and_the_original_is_outside_the_run(marked_run, key):
    (entry,) = (entry for entry in Ledger(key).entries() if entry.output == str(marked_run.base_dir / "splat.ply"))
    (original_path,) = Ledger(key).originals_directory.glob(f"{entry.source_sha256}.*")
    assert "radiance" in entry.layers
    assert find_buyers(original_path, key) == []
    assert all(compute_sha256([path]) != entry.source_sha256 for path in marked_run.base_dir.rglob("*.ply"))

    # Renders of so small a scene have too few degrees of freedom for a regression, so it uses the base colors.
    original = read_splats(original_path)
    residual = marked_run.model.copy_splats().sh_dc - original.sh_dc

    def mark_original(message):
        return add_radiance_mark(original, entry.source_sha256, derive_seeds(key, [key.derive_payload(message)]))

    def compute_field_gain(message):
        """Regress `residual` on the field of `message`."""
        field = mark_original(message).sh_dc - original.sh_dc
        return float((residual * field).sum() / np.square(field).sum())

    assert compute_field_gain("ACME") == pytest.approx(1, abs=0.2)
    assert compute_field_gain("Another buyer") == pytest.approx(0, abs=0.3)
    target_sh_dc = marked_run.model.target_gaussians.sh_dc.numpy(force=True)
    np.testing.assert_array_equal(target_sh_dc, mark_original("ACME").sh_dc)


def test_a_run_interrupted_before_the_mark_is_not_exported_and_resumes_after_a_move(dataset, tmp_path):
    key = create_key(tmp_path / "own.key")
    interrupted_trainer = train_until_interrupt(
        create_config(dataset, tmp_path / "a", 30, key=key.path, message="Early"), 22
    )
    with pytest.raises(RunError, match="stopped before it was marked"):
        export_splat(interrupted_trainer.base_dir)
    assert Ledger(key).entries() == []

    run_directory = (tmp_path / "a").rename(tmp_path / "b") / interrupted_trainer.base_dir.relative_to(tmp_path / "a")
    train_script.main(replace(create_default_config(), load_config=run_directory / "config.yml"))
    assert not (tmp_path / "a").exists()
    assert [path.name for path in (run_directory / "nerfstudio_models").iterdir()] == ["step-000000029.ckpt"]
    assert find_buyers(export_splat(run_directory), key) == ["Early"]


def test_a_run_interrupted_after_the_mark_is_in_the_ledger_and_resumes_with_the_same_carriers(dataset, tmp_path):
    key = create_key(tmp_path / "own.key")
    interrupted_trainer = train_until_interrupt(
        create_config(dataset, tmp_path / "a", 40, key=key.path, message="Late"), 36
    )
    assert [entry.message for entry in Ledger(key).entries()] == ["Late"]
    interrupted_trainer.save_checkpoint(36)
    splats_before_resume = interrupted_trainer.model.copy_splats()

    def create_resume_config(**model_fields):
        return replace(
            create_config(dataset, tmp_path / "b", 40, **model_fields), load_dir=interrupted_trainer.checkpoint_dir
        )

    with pytest.raises(ConflictingMarkError, match='mark for "Late"'):
        create_resume_config(key=key.path, message="Someone else").set_timestamp()
    with pytest.raises(ConflictingMarkError, match="contains another mark"):
        create_resume_config(key=create_key(tmp_path / "other.key").path, message="Late").set_timestamp()
    splats_after_resume = run_training(create_resume_config(key=key.path, message="Late")).model.copy_splats()
    assert (splats_after_resume.quats != splats_before_resume.quats).mean() > 0.5
    assert (splats_after_resume.sh_dc == splats_before_resume.sh_dc).mean() > 0.85
    assert len(list(Ledger(key).originals_directory.iterdir())) == 1


def test_resuming_a_finished_run_changes_nothing(marked_run, key, tmp_path):
    resumed_trainer = run_training(
        replace(read_config(marked_run.base_dir), output_dir=tmp_path, load_dir=marked_run.checkpoint_dir)
    )
    np.testing.assert_array_equal(resumed_trainer.model.copy_splats().sh_dc, marked_run.model.copy_splats().sh_dc)
    assert find_buyers(resumed_trainer.checkpoint_dir / get_checkpoint_name(STEP_COUNT - 1), key) == ["ACME"]


def test_an_upstream_run_is_marked_without_retraining(unmarked_run, key, tmp_path):
    base_directory = tmp_path / "base"
    (base_directory / "nerfstudio_models").mkdir(parents=True)
    upstream_config, pipeline = method_configs["splatfacto"], read_config(unmarked_run.base_dir).pipeline
    model_fields = {field.name: getattr(pipeline.model, field.name) for field in fields(SplatfactoModelConfig)}
    datamanager = replace(upstream_config.pipeline.datamanager, data=pipeline.datamanager.data)
    pipeline = replace(upstream_config.pipeline, model=SplatfactoModelConfig(**model_fields), datamanager=datamanager)
    (base_directory / "config.yml").write_text(yaml.dump(replace(upstream_config, pipeline=pipeline)))
    (source_path,) = unmarked_run.checkpoint_dir.iterdir()
    checkpoint, checkpoint_path = torch.load(source_path), base_directory / "nerfstudio_models" / source_path.name
    del checkpoint["pipeline"]["_model.marked_at"], checkpoint["pipeline"]["_model.original_sha256"]
    checkpoint["pipeline"]["_model.lpips.net.scaling_layer.shift"] = torch.zeros(3)
    torch.save(checkpoint, checkpoint_path)

    config = create_config(None, tmp_path, key=key.path, message="Second buyer", mark_steps=8, sh_degree=1)
    config.pipeline.base_run = base_directory / "config.yml"
    trainer = run_training(config)
    assert (trainer.step, trainer.model.num_points) == (STEP_COUNT + 7, unmarked_run.model.num_points)
    assert compute_eval_psnr(trainer) > compute_eval_psnr(unmarked_run) - 0.5
    assert find_buyers(checkpoint_path, key) == []
    shutil.rmtree(base_directory)
    assert find_buyers(export_splat(trainer.base_dir), key) == ["Second buyer"]


def test_another_buyers_run_is_rejected_as_a_base(marked_run, key, tmp_path):
    config = create_config(None, tmp_path, key=key.path, message="Other buyer")
    config.pipeline.base_run = marked_run.base_dir
    with pytest.raises(ConflictingMarkError, match='mark for "ACME"'):
        config.set_timestamp()


def test_a_run_directory_is_reused_only_by_the_same_run_or_with_overwrite(dataset, key, tmp_path):
    def create_named_config(overwrite=False, **model_fields):
        return replace(create_config(dataset, tmp_path, 2, **model_fields), timestamp="run", overwrite=overwrite)

    run_directory = run_training(create_named_config(unmarked=True)).base_dir
    unmarked_hash = compute_sha256([run_directory])
    create_named_config(unmarked=True).set_timestamp()
    with pytest.raises(OutputExistsError, match="--overwrite True"):
        create_trainer(create_named_config(key=key.path, message="Replacement"))
    shutil.copy(key.path, run_directory / "backup")
    with pytest.raises(OutputExistsError, match="a key or a ledger"):
        create_trainer(create_named_config(True, key=key.path, message="Replacement"))
    (run_directory / "backup").unlink()
    assert compute_sha256([run_directory]) == unmarked_hash

    run_training(create_named_config(True, key=key.path, message="Replacement"))
    assert find_buyers(run_directory / "splat.ply", key) == ["Replacement"]
    assert not read_config(run_directory).overwrite


def test_seed_points_color_logits_and_optional_modules_train_on_a_cpu(dataset, key, tmp_path):
    dataset = shutil.copytree(dataset, tmp_path / "seeded")
    seed_colors = add_seed_points(dataset)
    options = {"sh_degree": 0, "rasterize_mode": "antialiased", "use_bilateral_grid": True, "num_downscales": 1}
    config = create_config(dataset, tmp_path, 20, key=key.path, message="Options", **options)
    config.pipeline.model.camera_optimizer.mode = "SO3xR3"
    config.pipeline.datamanager.cache_images = "cpu"
    trainer = create_trainer(config)
    np.testing.assert_allclose(trainer.model.copy_splats().colors, seed_colors / 255, atol=0.005)
    trainer.train()
    assert trainer.model.camera_optimizer.pose_adjustment.any()
    assert find_buyers(export_splat(trainer.base_dir), key) == ["Options"]


def test_the_outputs_and_the_gsplat_arguments_equal_those_of_upstream_splatfacto(unmarked_run, monkeypatch):
    """Both models call a stub of `gsplat.rasterization` that uses the CPU rasterizer."""
    calls = []

    def rasterize_stub(means, quats, scales, opacities, colors, viewmats, Ks, width, height, sh_degree, **options):
        calls.append((means, quats, scales, opacities, colors, viewmats, Ks, width, height, sh_degree))
        gaussians = Gaussians(means, scales.log(), quats, opacities.logit(), colors[:, 0], colors[:, 1:])
        intrinsics = Intrinsics(*Ks[0, [0, 1, 0, 1], [0, 1, 2, 2]].tolist(), width, height, options["near_plane"])
        rgba, depth, info = differentiable.rasterise(gaussians, viewmats[0], intrinsics, sh_degree)
        depth = depth / rgba[..., 3:].clamp(min=1e-10) if options["render_mode"] == "RGB+ED" else depth
        return torch.cat([rgba[..., :3], depth], dim=-1)[None], rgba[None, ..., 3:], info

    model = unmarked_run.model.eval()
    camera, _ = unmarked_run.pipeline.datamanager.fixed_indices_eval_dataloader[0]
    cpu_outputs = model.get_outputs(camera)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(splatfacto, "rasterization", rasterize_stub)
    monkeypatch.setattr(differentiable.gsplat, "rasterization", rasterize_stub)
    monkeypatch.setattr(portable_splatfacto, "rasterise", differentiable._rasterize_with_gsplat)
    monkeypatch.setattr(model, "step", 3 * model.config.sh_degree_interval)
    with torch.compiler.set_stance("force_eager"):
        expected = SplatfactoModel.get_outputs(model, camera)
    torch.testing.assert_close(model.get_outputs(camera), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(cpu_outputs, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(*calls)


def test_the_schedule_and_learning_rates_equal_those_of_upstream_splatfacto():
    config, upstream_config = create_default_config(), method_configs["splatfacto"]
    assert config.max_num_iterations == upstream_config.max_num_iterations
    for name, expected in upstream_config.optimizers.items():
        group = config.optimizers[name]
        assert vars(expected["optimizer"]).items() <= vars(group["optimizer"]).items()
        assert getattr(group["scheduler"], "lr_final", 0) == getattr(expected["scheduler"], "lr_final", 0)


@pytest.mark.parametrize(
    ("model_fields", "expected_error"),
    [
        ({"key": None}, "--pipeline.model.key is required"),
        ({"key": "missing.key"}, "cannot read the key"),
        ({"key": "invalid.key"}, "is not a key"),
        ({"message": None}, "pass exactly one of"),
        ({"message": None, "payload": "xyz"}, "hexadecimal"),
        ({"unmarked": True}, "cannot be combined with --pipeline.model.key"),
        ({"mark_steps": 0}, "at least 1"),
    ],
)
def test_invalid_fields_are_rejected_before_anything_is_written(dataset, key, tmp_path, model_fields, expected_error):
    (tmp_path / "invalid.key").write_text("invalid")
    model_fields = {"key": key.path, "message": "ACME"} | model_fields
    model_fields["key"] = model_fields["key"] and tmp_path / model_fields["key"]
    with pytest.raises(ProtectError, match=expected_error):
        create_trainer(create_config(dataset, tmp_path / "out", **model_fields))
    assert not (tmp_path / "out").exists()


def test_a_directory_that_is_not_a_dataset_is_rejected(tmp_path):
    (tmp_path / "transforms_train.json").write_text("{}")
    with pytest.raises(ProtectError, match=r"cannot read the dataset.*blender-data"):
        create_trainer(create_config(tmp_path, tmp_path / "out", unmarked=True))


def test_seed_points_outside_every_frustum_are_rejected(dataset, tmp_path):
    dataset = shutil.copytree(dataset, tmp_path / "distant")
    add_seed_points(dataset, offset=np.array([0, 0, 5000]))
    with pytest.raises(ProtectError, match=r"see 0\.0% of the 1,500 seed points"):
        create_trainer(create_config(dataset, tmp_path, unmarked=True))


def test_redirected_training_logs_its_progress(dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    run_training(create_config(dataset, tmp_path, 3, unmarked=True))
    assert "Training:  67% 2/3" in capsys.readouterr().err


def run_ns_train(dataset, directory, *arguments):
    command = [sys.executable, "-m", "nerfstudio.scripts.train", "splatfacto-ngsmarker", "--data", dataset]
    command += ["--max-num-iterations", "10", "--vis", "tensorboard", "--pipeline.model.num-random", "1500"]
    return subprocess.run([*command, *arguments], cwd=directory, capture_output=True, text=True)


def test_ns_train_trains_and_verifies(dataset, key, tmp_path):
    result = run_ns_train(dataset, tmp_path, "--pipeline.model.key", key.path, "--pipeline.model.message", "Command")
    assert result.returncode == 0, result.stderr
    assert "was read back" in result.stderr
    assert find_buyers(next(tmp_path.rglob("splat.ply")), key) == ["Command"]


def test_ns_train_rejects_360_degree_images_without_a_traceback(dataset, tmp_path):
    dataset = shutil.copytree(dataset, tmp_path / "panoramas")
    update_transforms(dataset, camera_model="EQUIRECTANGULAR")
    result = run_ns_train(dataset, tmp_path, "--pipeline.model.unmarked", "True")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "camera model EQUIRECTANGULAR" in result.stderr.splitlines()[-1]
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.cuda
def test_cuda_training_matches_the_cpu_run(marked_run, dataset, key, tmp_path):
    config = create_config(dataset, tmp_path, key=key.path, message="CUDA")
    config.machine.device_type = "cuda"
    trainer = run_training(config)
    assert trainer.model.means.is_cuda
    assert compute_eval_psnr(trainer) == pytest.approx(compute_eval_psnr(marked_run), abs=1.5)
    assert find_buyers(trainer.base_dir / "splat.ply", key) == ["CUDA"]

"""ns-protect audit on protected runs, upstream runs and splat files."""

import functools
import json
import re
import shutil
from dataclasses import replace

import pytest
import torch

from nerfstudio_protect.aegis.evaluation.comparison import ReferenceRenders
from nerfstudio_protect.aegis.evaluation.edits import EDIT_NAMES, IMAGE_EDITS
from nerfstudio_protect.aegis.evaluation.nerf_views import NerfPair
from nerfstudio_protect.aegis.targets import Classifier, Preprocessing
from nerfstudio_protect.errors import InvalidArgumentError, RunError
from nerfstudio_protect.splats.formats import write_splats
from nerfstudio_protect.studio.aegis.api import audit, protect
from nerfstudio_protect.studio.aegis.audit_inputs import open_audit_inputs
from nerfstudio_protect.utils import metrics
from tests.aegis.helpers import BLOBS, TOY, toy_target
from tests.aegis.models.tiny_models import MODEL_FACTORIES, generate_image, save_tiny_model
from tests.watermark.scenes import generate_splats

FAST_OPTIONS = ("--edits", "--models")


@pytest.fixture(autouse=True)
def reduce_high_resolution(monkeypatch):
    monkeypatch.setattr("nerfstudio_protect.aegis.evaluation.edits.HIGH_RESOLUTION_SHORT_SIDE", 96)


def create_target_with_markup():
    target = toy_target()
    target.name, target.classes = "<script>[red]alert(1)\x1b[2J</script>", ["ball", "<b>lamp"]
    return target


def create_robust_target():
    return Classifier("robust", torch.nn.Identity(), lambda image: torch.tensor([[1.0, 0]]), ["ball", "lamp"])


class RedDetector(torch.nn.Module):
    def forward(self, batch):
        redness = (batch[:, 0] - batch[:, 2]).amax(dim=(1, 2))
        return torch.stack([redness, torch.full_like(redness, 0.1)], dim=1)


def create_color_target():
    return Classifier("color", RedDetector(), Preprocessing((16, 16), mean=(0, 0, 0), std=(1, 1, 1)), ["red", "gray"])


def test_audit_writes_json_and_a_self_contained_page(protected_trainer, protected_run, tmp_path, run_cli):
    options = ("--report", tmp_path / "audit.html", "--json", "--models", f"{__name__}:create_target_with_markup")
    exit_status, output, _ = run_cli("audit", protected_run, *options)
    result = json.loads(output)
    assert (exit_status, result["protected"]) == (0, True)
    assert result == json.loads((tmp_path / "audit.json").read_text())
    quality = result["quality"]
    assert quality["object_psnr"] < quality["psnr"] == pytest.approx(protected_trainer.check.comparison.psnr)
    assert 0 < quality["lpips"] < 0.2 < quality["ssim"] < 1
    assert [model["trained_against"] for model in result["models"]] == [True, False]
    assert [sentence[:10] for sentence in result["verdicts"].values()] == ["Protected:"] * 2
    counts = result["models"][0]["counts"]
    assert list(counts) == ["none", "jpeg 50", "blur", "crop 10%", "halve", *EDIT_NAMES[4:]]
    assert all((count["top1_before"], count["top1_after"]) == (count["views"], 0) for count in counts.values())
    page = (tmp_path / "audit.html").read_text()
    assert "<script>" not in page
    assert "&lt;b&gt;lamp" in page
    assert re.findall(r'src="(.{10})', page) == ["data:image"] * 8


def test_audit_exits_1_unless_protected(protected_run, run_cli):
    models = (f"{__name__}:create_robust_target", f"{__name__}:create_target_with_markup")
    exit_status, output, _ = run_cli("audit", protected_run, *FAST_OPTIONS, *models)
    assert exit_status == 1
    assert 'classifier - NOT protected: robust predicts "ball" for 2 of 2 views (2 unprotected).' in output
    assert "over covered pixels" in output
    assert r"[red]alert(1)\x1b[2J" in output


def test_model_that_was_wrong_before_protection_is_not_measured(protected_run, run_cli):
    exit_status, output, _ = run_cli("audit", protected_run, "--label", "lamp", *FAST_OPTIONS)
    assert exit_status == 1
    assert 'not measured: toy predicts "lamp" for only 0 of 2 clean views, and most often "ball"' in output


def test_audit_returns_a_verdict_for_each_family(protected_run, tmp_path):
    names = [save_tiny_model(family, tmp_path / family) for family in MODEL_FACTORIES]
    generate_image(32, 32).save(tmp_path / "other.png")
    result = audit(str(protected_run), names, edits="blur", gallery=tmp_path / "other.png").as_json()
    assert list(result["families"]) == list(MODEL_FACTORIES)
    assert result["families"]["image encoder"]["verdict"] == "NOT protected"
    assert not result["protected"]


def test_report_replaces_only_an_earlier_report(protected_run, tmp_path, run_cli):
    arguments = ("audit", protected_run, "--report", tmp_path / "audit.html", *FAST_OPTIONS)
    for name, content in {"audit.html": "<title>Notes</title>", "audit.json": '{"objects": []}'}.items():
        (tmp_path / name).write_text(content)
        exit_status, output, error = run_cli(*arguments)
        assert (exit_status, output) == (2, "")
        assert f"{name}: it exists" in error
        assert (tmp_path / name).read_text() == content
        assert run_cli(*arguments, "--overwrite")[0] == 0
    assert run_cli(*arguments)[0] == 0
    exit_status, _, error = run_cli(*arguments, "--overwrite", "--boxes", tmp_path / "audit.json")
    assert exit_status == 2
    assert "it is an input" in error


def test_upstream_run_is_audited_against_the_protected_run_that_records_the_targets(base_run, protected_run, run_cli):
    exit_status, output, _ = run_cli("audit", base_run, "--original", protected_run, "--json", *FAST_OPTIONS)
    result = json.loads(output)
    assert (exit_status, result["quality"]["psnr"]) == (1, None)
    assert (result["models"][0]["trained_against"], result["models"][0]["verdict"]) == (True, "NOT protected")
    assert audit(base_run.parent, [TOY], "ball", original=base_run, edits=()).as_json()["verdicts"].keys() == {"unseen"}


@pytest.fixture
def splat_files(tmp_path, monkeypatch):
    """Change to a directory with a red original.ply, a gray version of it, and a black one."""
    monkeypatch.chdir(tmp_path)
    splats = generate_splats(2000, degree=0)
    for name, sh_dc in {"original": (0.3, 0, -0.3), "gray": (0, 0, 0), "black": (-2, -2, -2)}.items():
        write_splats(replace(splats, sh_dc=(0 * splats.sh_dc + sh_dc).astype("float32")), f"{name}.ply")


def test_splat_file_is_audited_against_its_original(splat_files, run_cli, monkeypatch):
    monkeypatch.setattr("nerfstudio_protect.aegis.evaluation.splat_views.VIEW_SIZE", 64)
    options = ("--original", "original.ply", "--label", "red", "--views", 2, "--json", "--models")
    exit_status, output, _ = run_cli("audit", "gray.ply", *options, "--targets", f"{__name__}:create_color_target")
    (model,) = json.loads(output)["models"]
    assert (exit_status, model["trained_against"], list(model["counts"])) == (0, True, ["none", *EDIT_NAMES])
    assert run_cli("audit", "original.ply", *options, f"{__name__}:create_color_target", "--edits")[0] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gray.ply", "specify the unprotected scene with --original"),
        ("missing.ply", "missing.ply does not exist"),
        ("{base}", "is not a protected run"),
        ("{protected} --original {base}", "omit --original"),
        ("gray.ply --original {base}", "must both be runs or both be splat files"),
        ("gray.ply --original original.ply --models", "specify at least one model"),
        (f"gray.ply --original original.ply --models {BLOBS}", "needs a NeRF run"),
        (f"black.ply --original original.ply --views 1 --models {TOY}", "is not the original of black.ply"),
        ("{protected} --views 0", "views must be at least 1, got 0"),
        ("{protected} --edits sharpen", "got 'sharpen'"),
        ("{protected} --label sofa", "toy has no class 'sofa'"),
        ("{protected} --gallery .", "contains no image"),
        ("{protected} --report out.pdf", "must end in .html"),
    ],
)
def test_invalid_arguments_are_reported_in_one_line(base_run, protected_run, splat_files, run_cli, arguments, cause):
    paths = {"base": base_run, "protected": protected_run}
    exit_status, output, error = run_cli("audit", *(argument.format(**paths) for argument in arguments.split()))
    assert (exit_status, output) == (2, "")
    assert cause in error.splitlines()[-1]


def test_api_takes_strings_and_raises_exceptions(base_run, tmp_path):
    run = shutil.copytree(base_run.parent, tmp_path / "base")
    assert protect(str(run), str(tmp_path), 1, targets=TOY).check.scores[0].model == "toy"
    with pytest.raises(InvalidArgumentError, match="'closness' is not a --pipeline option"):
        protect(str(run), str(tmp_path), closness=40)
    with pytest.raises(RunError, match="does not exist"):
        protect(str(tmp_path / "missing"), str(tmp_path), targets=[TOY])


def test_camera_edits_render_the_same_views(protected_run):
    pair = open_audit_inputs(protected_run, None, 2, None).pair
    assert isinstance(pair, NerfPair)
    (resized_image,), (zoomed_image,) = pair.render_resized([1], 96).protected, pair.render_zoomed([1], 2).protected
    assert resized_image.shape == (96, 120, 3)
    original = pair.comparison.protected[1]
    assert metrics.compute_psnr(resized_image[1::3, 1::3], original) > 35
    assert metrics.compute_psnr(zoomed_image[::2, ::2], original[8:24, 10:30]) > 25
    assert torch.equal(pair.render_zoomed([1], 1).protected[0], original)


def test_reference_renders_can_skip_empty_pixels(pipeline):
    ray_counts = []

    def render_left_half(rays, color=0.0):
        ray_counts.append(len(rays))
        opacity = (rays.directions @ pipeline.eval_cameras.camera_to_worlds[0, :, :1].to(rays.origins) < 0).float()
        return {"rgb": (1 - opacity * (1 - color)).expand(-1, 3), "accumulation": opacity}

    reference = ReferenceRenders(render_left_half, pipeline.eval_cameras, pipeline.device, view_count=1)
    renderer = functools.partial(render_left_half, color=0.5)
    expected = reference.compare_renders(renderer).protected[0]
    ray_counts.clear()
    assert torch.equal(reference.compare_renders(renderer, skips_empty_pixels=True).protected[0], expected)
    assert sum(ray_counts) == 32 * 40 / 2


@pytest.mark.parametrize("name", ["non-local means", "bilateral"])
def test_denoising_removes_noise_and_keeps_colors(name):
    torch.manual_seed(0)
    clean = torch.tensor([200, 120, 40]).expand(48, 48, 3)
    noisy_image = (clean + 5 * torch.randn(48, 48, 3)).round().byte().numpy()
    assert (
        metrics.compute_psnr(IMAGE_EDITS[name](noisy_image), clean.byte())
        > metrics.compute_psnr(noisy_image, clean.byte()) + 6
    )


@pytest.mark.cuda
def test_audit_on_cuda_matches_the_cpu(protected_run, monkeypatch):
    monkeypatch.setattr(metrics, "compute_lpips", lambda *_: 0.0)  # Its weights need a download.
    actual = audit(protected_run, [BLOBS]).as_json()
    monkeypatch.setattr("nerfstudio_protect.studio.aegis.audit_inputs.get_default_device", lambda: "cpu")
    expected = audit(protected_run, [BLOBS]).as_json()
    assert actual["quality"] == pytest.approx(expected["quality"], abs=0.3)
    assert actual["models"][0]["counts"]["none"] == expected["models"][0]["counts"]["none"]
    assert actual["models"][0]["verdict"] == expected["models"][0]["verdict"]
    assert list(actual["detectors"][0]["samplings"]) == list(expected["detectors"][0]["samplings"])

"""The documentation against the product: its commands and examples run, and its references resolve."""

import argparse
import dataclasses
import json
import math
import pkgutil
import re
import shlex
import shutil
import textwrap
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import tyro
from nerfstudio.scripts import exporter, train
from PIL import Image

import nerfstudio_protect
from benchmarks.formats.capabilities import format_capability_table
from nerfstudio_protect import create_claim, create_key, embed, load_key, read_splats, write_splats
from nerfstudio_protect.aegis.targets import Classifier, FittedTarget, Preprocessing
from nerfstudio_protect.cli import create_parser
from nerfstudio_protect.demo.nerf import train_nerfacto
from nerfstudio_protect.studio.aegis.bake import bake
from nerfstudio_protect.studio.aegis.config import AegisPipelineConfig
from nerfstudio_protect.studio.ngsmarker.config import NgsMarkerModelConfig, NgsMarkerPipelineConfig
from tests.aegis.helpers import TINY_NERFACTO, Blobs, create_upstream_config, write_ball_dataset
from tests.cli.helpers import run_command
from tests.studio.ngsmarker.runs import update_transforms, write_small_dataset
from tests.utils.videos import write_video
from tests.watermark.radiance.helpers import generate_textured_scene, take_screenshot
from tests.watermark.timestamp_authority import run_timestamp_authority

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
REFERENCE = DOCS / "reference.md"
CODE_BLOCK = re.compile(r"^ *```(\w+)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
SCREENSHOT_SIZE = 400
SHORTENED_SETTINGS = {
    "aegis.distillation.splat_fitting.STEPS_PER_VIEW": 2,
    "aegis.evaluation.edits.HIGH_RESOLUTION_SHORT_SIDE": 48,
    "aegis.evaluation.nerf_views.SURFACE_RAY_COUNT": 1000,
    "aegis.evaluation.splat_views.VIEW_SIZE": 32,
    "aegis.perturb.TRAINING_VIEW_COUNT": 4,
    "aegis.recipe.BASE_IMAGE_STEPS": 0,
    "aegis.recipe.STEPS_PER_TARGET": 1,
    "aegis.training.calibration.CALIBRATION_RAY_COUNT": 1000,
    "aegis.training.splat_scene.TRAINING_SHORT_SIDE": 32,
    "aegis.training.voxel_objective.RAY_BATCH_COUNT": 4,
    "studio.aegis.bake.DEFAULT_STEP_COUNT": 1,
    # One training step embeds no detectable mark. tests/aegis/test_release_mark.py covers detection.
    "studio.aegis.bake.MIN_READBACK_Z": -math.inf,
    "studio.aegis.release_mark.FITTING_VIEW_COUNTS": {"cpu": 4, "cuda": 4},
    "studio.aegis.release_mark.READBACK_VIEW_COUNT": 1,
    "studio.aegis.release_mark.VIEW_PIXEL_COUNTS": {"cpu": 48**2, "cuda": 48**2},
    "watermark.refinement.reference_scene.CAMERA_COUNT": 4,
    "watermark.refinement.reference_scene.CLOSE_VIEW_COUNT": 1,
    "watermark.refinement.staged_embedding.SENSITIVITY_SAMPLE_COUNT": 4,
    "watermark.refinement.staged_embedding.STEP_COUNT": 10,
}


def read_page(path):
    return path.read_text(encoding="utf8")


def extract_blocks(path, language):
    return [textwrap.dedent(code) for name, code in CODE_BLOCK.findall(read_page(path)) if name == language]


def extract_commands(path):
    """Return the ns-* lines of the page's shell blocks, with continuation lines joined."""
    lines = "".join(extract_blocks(path, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("ns-")]


def get_reference_section(heading):
    return read_page(REFERENCE).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def get_anchors(path):
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", read_page(path)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def get_subparsers():
    return next(item.choices for item in create_parser()._actions if isinstance(item, argparse._SubParsersAction))


def iter_field_names(value):
    """Yield the keys of all objects in the JSON `value`, except the names of model families."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield name
            yield from iter_field_names(list(item.values()) if name == "families" else item)
    elif isinstance(value, list):
        for item in value:
            yield from iter_field_names(item)


def assert_fields_are_documented(json_text, heading):
    section = get_reference_section(heading)
    assert {name for name in iter_field_names(json.loads(json_text)) if f"`{name}`" not in section} == set()


def create_network(class_count):
    """Return a differentiable network that always prefers class 0."""
    layer = torch.nn.Linear(3, class_count)
    layer.bias.data[0] = 20
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), layer)


def create_stub_model(name):
    """Return a substitute for the pretrained model `name`, which needs no download."""
    if name.startswith("detector:"):
        return type("StubDetector", (Blobs,), {"name": name})()
    return Classifier(name, create_network(2), Preprocessing((16, 16)), ["microphone", "lamp"])


def parse_training_command(arguments):
    return tyro.cli(train.AnnotatedBaseConfigUnion, args=arguments)


def run_training_command(arguments):
    config = parse_training_command(arguments)
    config.vis, config.logging.local_writer.enable = "none", False
    if isinstance(model := config.pipeline.model, NgsMarkerModelConfig):
        config.max_num_iterations, config.steps_per_eval_image, config.steps_per_eval_all_images = 20, 0, 0
        model.num_random, model.random_scale, model.num_downscales, model.mark_steps = 1000, 0.7, 0, 2
    train.main(config)


def run_guide(name, timestamp_url=None):
    """Run the commands of a guide in order. A trailing `# exit N` gives an exit status other than 0."""
    for line in extract_commands(DOCS / name):
        program, *arguments = shlex.split(line, comments=True)
        if program == "ns-train":
            run_training_command(arguments)
        elif program == "ns-export":
            tyro.cli(exporter.Commands, args=arguments).main()
        else:
            assert program == "ns-protect"
            if "CONFIG" in arguments:
                config_paths = Path("outputs").glob("*/aegis-nerfacto/*/config.yml")
                arguments[arguments.index("CONFIG")] = max(config_paths, key=lambda path: path.stat().st_mtime)
            if "--timestamp" in arguments:
                arguments[arguments.index("--timestamp") + 1] = timestamp_url
            create_suspects(line)
            exit_status, stdout, stderr = run_command(*arguments)
            # The stub models are never misled, so an audit exits 1.
            expected_status = int(line.partition("# exit ")[2] or arguments[0] == "audit")
            assert exit_status == expected_status, f"{line}\n{stdout}{stderr}"
            if "--json" in arguments:
                assert_fields_are_documented(stdout, arguments[0])


def create_suspects(text):
    """Derive the suspects that `text` names from the marked copy statue-acme.ply."""
    writers = {
        "suspect.sog": write_splats,
        "uploads/": lambda copy, name: write_splats(copy, f"{name}upload.spz"),
        "screenshot.jpg": lambda copy, name: Image.fromarray(take_screenshot(copy, 0, SCREENSHOT_SIZE)).save(name),
        "advert.mp4": lambda copy, name: write_video(name, [take_screenshot(copy, 1, SCREENSHOT_SIZE)]),
    }
    for name, write_suspect in writers.items():
        if name in text:
            write_suspect(read_splats("statue-acme.ply"), name)


def issue_copy():
    """Create the key and the copy of the marking guide's first commands."""
    embed("statue.ply", "statue-acme.ply", create_key("studio.key", bytes(range(32))), "ACME, order 1042")


@pytest.fixture(scope="module", autouse=True)
def cache_directory(tmp_path_factory):
    """Share the feature index of statue.ply among the tests."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: directory)
        yield directory


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with the unmarked inputs that the guides name."""
    directory = tmp_path_factory.mktemp("inputs")
    for name in ("assets", "archive", "scenes", "uploads"):
        (directory / name).mkdir()
    for name in ("statue.ply", "assets/statue.ply", "archive/statue.ply"):
        write_splats(generate_textured_scene(), directory / name)
    (directory / "orders.csv").write_text(*extract_blocks(DOCS / "marking.md", "csv"), encoding="utf8")
    boxes = json.loads(extract_blocks(REFERENCE, "json")[-1])
    update_transforms(write_small_dataset(directory / "scenes/desk"), **boxes)
    write_ball_dataset(directory / "ball", width=24, height=24)
    config = create_upstream_config("nerfacto", directory / "ball", directory / "outputs", **TINY_NERFACTO)
    train_nerfacto(config, 60, 128)
    for name in ("mic", "desk"):
        shutil.copytree(directory / "outputs/ball", directory / "outputs" / name)
    return directory


@pytest.fixture
def workspace(input_directory, tmp_path, monkeypatch):
    """Change to a copy of the inputs, shorten all training, and replace the pretrained models."""
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "workspace"))
    for name, value in SHORTENED_SETTINGS.items():
        monkeypatch.setattr(f"nerfstudio_protect.{name}", value)
    monkeypatch.setattr(bake, "__defaults__", (1,))
    monkeypatch.setitem(nerfstudio_protect.audit.__kwdefaults__, "edited_views", 1)
    monkeypatch.setattr("nerfstudio_protect.aegis.zoo._load_model", create_stub_model)
    monkeypatch.setattr("nerfstudio_protect.utils.metrics.compute_lpips", lambda *_: 0.0)


def test_marking_guide_runs(workspace, monkeypatch):
    monkeypatch.setattr("nerfstudio_protect.watermark.keys.secrets", SimpleNamespace(token_bytes=bytes))
    run_guide("marking.md")
    assert len(list(Path("sold").glob("ACME-1043-*/statue.ply"))) == 1
    assert nerfstudio_protect.verify("exported/splat.ply", load_key("studio.key")).found
    assert_fields_are_documented(run_command("ledger", "studio.key", "--json")[1].splitlines()[0], "ledger")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
def test_claims_guide_runs(workspace):
    issue_copy()
    shutil.copy("statue.ply", "a-original.ply")
    shutil.copy("statue-acme.ply", "b-original.ply")
    embed("b-original.ply", "disputed.ply", create_key("attacker.key", bytes(32)), "Another buyer")
    create_claim(["b-original.ply"], "a.zip", load_key("studio.key"))
    create_claim(["disputed.ply"], "b.zip", load_key("attacker.key"))
    with run_timestamp_authority(Path("authority").resolve()) as authority:
        shutil.copy(authority.certificate_path, "tsa-root.pem")
        run_guide("claims.md", authority.url)
    assert authority.request_count == 1
    assert "ACME, order 1042" in read_page(Path("checked.html"))


def test_protection_guide_runs(workspace):
    run_guide("protecting.md")
    assert_fields_are_documented(read_page(Path("audit.json")), "audit")


def test_python_examples_run(workspace):
    issue_copy()
    create_suspects("suspect.sog")
    namespace = {"load_my_network": lambda: create_network(3)}
    for code in extract_blocks(DOCS / "python-api.md", "python"):
        exec(code, namespace)
    images = torch.rand(2, 32, 32, 3, requires_grad=True)
    for target in (namespace["create_target"](), namespace["ImageSearch"]()):
        margins = FittedTarget(target, images.detach(), None).compute_margins(images, torch.arange(2))
        assert margins.requires_grad
        assert (margins > 0).all()
    assert namespace["OccupancyDetector"]().read(torch.rand(4, 8, 8, 8)).shape == (8, 7)


@pytest.mark.parametrize("line", [*extract_commands(ROOT / "README.md"), *extract_commands(REFERENCE)])
def test_other_commands_parse(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "ns-train":
        assert parse_training_command(arguments).method_name == arguments[0]
    else:
        assert callable(create_parser().parse_args(arguments).run)


@pytest.mark.parametrize("command", get_subparsers())
def test_reference_lists_exactly_the_options_of_a_subcommand(command):
    options = set(get_subparsers()[command]._option_string_actions) - {"-h", "--help", "--version"}
    section = get_reference_section(command)
    assert options <= set(re.findall(r"[` ](--?[\w-]+)", section))
    first_cells = re.findall(r"^\| (`-.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"`(--?[\w-]+)", " ".join(first_cells))) <= options


@pytest.mark.parametrize(
    ("method", "prefix", "config_class"),
    [
        ("aegis-nerfacto", "--pipeline.", AegisPipelineConfig),
        ("splatfacto-ngsmarker", "--pipeline.", NgsMarkerPipelineConfig),
        ("splatfacto-ngsmarker", "--pipeline.model.", NgsMarkerModelConfig),
    ],
)
def test_reference_lists_the_options_of_a_method(method, prefix, config_class):
    inherited_names = {field.name for field in dataclasses.fields(config_class.__base__)}
    fields = [field for field in dataclasses.fields(config_class) if field.name not in inherited_names]
    options = {prefix + field.name.replace("_", "-") for field in fields if "Suppress" not in field.type}
    assert options <= set(re.findall(r"`(--[\w.-]+)", get_reference_section(method)))


def test_format_table_matches_the_registry():
    assert format_capability_table().strip() in get_reference_section("File formats")


def test_python_api_page_lists_the_exports_and_only_names_that_exist():
    text = read_page(DOCS / "python-api.md")
    assert [name for name in nerfstudio_protect.__all__ if f"`{name}" not in text] == []
    for name in re.findall(r"`((?:splats|studio|watermark)\.[\w.]+)", text):
        pkgutil.resolve_name(f"nerfstudio_protect.{name}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_paths_and_benchmarks_exist(page):
    text = read_page(page)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK.sub("", text)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in get_anchors(target), link
    for name in re.findall(r"`(\w+/[\w/]+\.py)`", text):
        assert (ROOT / name).exists() or (ROOT / "nerfstudio_protect" / name).exists(), name
    for name in re.findall(r"python -m (benchmarks[\w.]+)", text):
        assert find_spec(name), name

"""Loading of runs that come from another machine."""

import sys
from pathlib import Path

import pytest
import torch
import yaml
from nerfstudio.utils.eval_utils import eval_setup

from nerfstudio_protect.errors import ProtectError, RunError
from nerfstudio_protect.studio.aegis.upstream_run import open_upstream_run
from nerfstudio_protect.studio.runs import read_config, read_run
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips
from tests.aegis.helpers import TINY_NERFACTO, build_model, create_upstream_config, save_run, write_ball_dataset


@pytest.fixture
def config_path(tmp_path):
    """An untrained upstream run with nerfstudio's default `implementation`, saved without tinycudann."""
    write_ball_dataset(tmp_path / "data/ball")
    config = create_upstream_config("nerfacto", tmp_path / "data/ball", tmp_path / "outputs", **TINY_NERFACTO)
    model = build_model(config.pipeline.model)
    config.pipeline.model.implementation = "tcnn"
    return save_run(config, model)


@pytest.mark.parametrize("class_name", ["pathlib.WindowsPath", "pathlib._local.WindowsPath"])
def test_a_run_from_windows_opens_in_nerfstudio_and_in_this_package(config_path, tmp_path, class_name):
    class WindowsDumper(yaml.Dumper):
        def represent_path(self, path):
            parts = ["C:\\", "Users", *path.relative_to(tmp_path).parts] if path.is_absolute() else path.parts
            return self.represent_sequence(f"tag:yaml.org,2002:python/object/apply:{class_name}", list(parts))

    WindowsDumper.add_multi_representer(Path, WindowsDumper.represent_path)
    config_path.write_text(yaml.dump(read_config(config_path), Dumper=WindowsDumper))
    assert "- C:\\" in config_path.read_text()
    expected = open_upstream_run(config_path).model.state_dict()
    with defer_lpips():
        # ns-viewer, ns-render, ns-export and ns-eval all open a run with this function.
        pipeline = eval_setup(config_path, test_mode="inference")[1]
    torch.testing.assert_close(pipeline.model.state_dict(), expected)


def test_the_implementation_is_taken_from_the_checkpoint(config_path):
    assert read_run(config_path).config.pipeline.model.implementation == "torch"


def test_a_tinycudann_checkpoint_is_rejected_without_tinycudann(config_path):
    checkpoint_path = read_run(config_path).checkpoint_path
    torch.save({"step": 0, "pipeline": {"_model.field.mlp_base.model.params": torch.zeros(8)}}, checkpoint_path)
    with pytest.raises(RunError, match="install tinycudann"):
        read_run(config_path)
    with defer_lpips(), pytest.raises(RunError, match="install tinycudann"):
        eval_setup(config_path, test_mode="inference")


def test_a_checkpoint_of_another_model_is_rejected(config_path):
    config_path.write_text(config_path.read_text().replace("hidden_dim: 32", "hidden_dim: 16"))
    with pytest.raises(RunError, match="does not match the model config: size mismatch"):
        open_upstream_run(config_path)


def test_a_library_callers_uncaught_error_keeps_its_traceback(tmp_path, capsys):
    with pytest.raises(ProtectError) as exception_info:
        read_run(tmp_path)
    assert not isinstance(exception_info.value, SystemExit)
    sys.excepthook(exception_info.type, exception_info.value, exception_info.tb)
    assert "Traceback" in capsys.readouterr().err

"""`bake --key` on a small upstream nerfacto of a textured object."""

import pytest

from nerfstudio_protect.aegis.distillation.splat_fitting import fit_splats, render_views
from nerfstudio_protect.demo.nerf import train_nerfacto
from nerfstudio_protect.demo.sample_scene import write_dataset
from nerfstudio_protect.errors import EmbeddingError, OutputExistsError
from nerfstudio_protect.splats.formats import write_splats
from nerfstudio_protect.studio.aegis import bake as bake_module
from nerfstudio_protect.studio.aegis import release_mark
from nerfstudio_protect.studio.aegis.bake import bake
from nerfstudio_protect.studio.aegis.teachers import UnprotectedTeacher
from nerfstudio_protect.watermark.keys import create_key
from nerfstudio_protect.watermark.ledger import Ledger, compute_sha256
from nerfstudio_protect.watermark.verification import verify
from tests.aegis.helpers import TINY_NERFACTO, create_upstream_config
from tests.watermark.radiance.helpers import generate_textured_scene

VIEW_COUNT, PIXEL_COUNT = 12, 128**2


@pytest.fixture(scope="module", autouse=True)
def cache_directory(tmp_path_factory):
    """Share the feature index among the tests, and use fewer and smaller views."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: directory)
        monkeypatch.setitem(release_mark.FITTING_VIEW_COUNTS, "cpu", VIEW_COUNT)
        monkeypatch.setitem(release_mark.VIEW_PIXEL_COUNTS, "cpu", PIXEL_COUNT)
        monkeypatch.setattr(release_mark, "READBACK_VIEW_COUNT", 6)
        yield directory


@pytest.fixture(scope="module")
def textured_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("textured")
    write_dataset(directory / "images", 20, 64, generate_textured_scene())
    options = TINY_NERFACTO | {"max_res": 256, "log2_hashmap_size": 15}
    return train_nerfacto(create_upstream_config("nerfacto", directory / "images", directory, **options), 300, 512)


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    return create_key(tmp_path_factory.mktemp("key") / "studio.key")


@pytest.fixture(scope="module")
def release(textured_run, key, tmp_path_factory):
    directory = tmp_path_factory.mktemp("releases") / "for ACME"
    return directory, bake(textured_run, directory, 200, key=key, message="ACME")


def test_splat_that_is_trained_on_renders_of_the_release_is_attributed_to_the_buyer(release, key, tmp_path):
    teacher = UnprotectedTeacher(release[0], "nerfacto", 0)
    views = render_views(teacher, teacher.train_cameras, teacher.device, VIEW_COUNT, PIXEL_COUNT)
    write_splats(fit_splats(views), tmp_path / "retrained.ply")
    (attribution,) = verify(tmp_path / "retrained.ply", key).attributions
    assert (attribution.message, attribution.match.layer) == ("ACME", "radiance")


def test_ledger_has_the_release_which_contains_no_key_buyer_or_original(release, key):
    directory, result = release
    assert result.mark_z >= release_mark.MIN_READBACK_Z
    assert result.baked.comparison.psnr > 38
    (entry,) = Ledger(key).entries()
    assert (entry.message, entry.layers, entry.output_sha256) == ("ACME", ("radiance",), compute_sha256([directory]))
    assert result.original.parent == Ledger(key).originals_directory
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert {path.suffix for path in paths} == {".yml", ".json", ".npz", ".png", ".ckpt"}
    texts = (key.secret.hex(), key.path.name, "for ACME", entry.payload, entry.source_sha256)
    for private_bytes in (key.secret, *map(str.encode, texts)):
        assert not any(private_bytes in path.read_bytes() for path in paths)


def test_another_buyer_cannot_replace_the_release_or_be_added_to_it(release, textured_run, key, run_cli, tmp_path):
    directory, _ = release
    with pytest.raises(OutputExistsError):
        bake(textured_run, directory, key=key, message="Other buyer")
    exit_status, _, stderr = run_cli("bake", directory, "-o", tmp_path / "out", "--key", key.path, "--message", "Other")
    assert exit_status == 2
    assert 'mark for "ACME"' in stderr


def test_release_whose_watermark_is_not_detected_is_not_written(release, textured_run, key, tmp_path, monkeypatch):
    monkeypatch.setattr(bake_module, "MAX_ROUND_COUNT", 1)
    with pytest.raises(EmbeddingError, match=r"z-score of -?[0-3]\.\d, below 9"):
        bake(textured_run, tmp_path / "release", 1, key=key, message="Other buyer")
    assert not any(tmp_path.iterdir())
    assert len(Ledger(key).entries()) == 1
    assert list(Ledger(key).originals_directory.glob("*.ply")) == [release[1].original]

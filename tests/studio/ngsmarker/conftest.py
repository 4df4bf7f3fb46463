import pytest

from nerfstudio_protect.watermark.keys import create_key
from tests.studio.ngsmarker.runs import create_config, run_training, write_small_dataset


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return write_small_dataset(tmp_path_factory.mktemp("dataset") / "toadstools")


@pytest.fixture(scope="session")
def key(tmp_path_factory):
    return create_key(tmp_path_factory.mktemp("key") / "studio.key")


@pytest.fixture(scope="session")
def marked_run(dataset, key, tmp_path_factory):
    return run_training(create_config(dataset, tmp_path_factory.mktemp("marked"), key=key.path, message="ACME"))


@pytest.fixture(scope="session")
def unmarked_run(dataset, tmp_path_factory):
    return run_training(create_config(dataset, tmp_path_factory.mktemp("unmarked"), unmarked=True))

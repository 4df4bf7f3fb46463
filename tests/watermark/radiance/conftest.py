import pytest


@pytest.fixture(scope="session")
def shared_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("radiance-cache")


@pytest.fixture(autouse=True)
def cache_directory(shared_cache_directory, monkeypatch):
    """Share the feature indices between the tests of this package."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: shared_cache_directory)
    return shared_cache_directory

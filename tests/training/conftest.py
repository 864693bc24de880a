import pytest

from tests.support import make_dataset, make_worker


@pytest.fixture(autouse=True)
def selection_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache-home"))
    return tmp_path / "cache-home" / "texbias" / "kernels"


@pytest.fixture(scope="module")
def data(dataset_path, tmp_path_factory):
    return make_dataset(dataset_path, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def worker(stimuli, tmp_path_factory):
    return make_worker(stimuli, tmp_path_factory.mktemp("cache"))

import shutil
import tarfile
from dataclasses import replace

import pytest

from tests.data.sources.test_fetch import mirror  # noqa: F401
from tests.evaluation.benchmark_files import write_benchmark
from tests.support import run_cli_in_process
from texbias import InputError
from texbias.data.sources.benchmark_decisions import read_people
from texbias.data.sources.fetch import fetch_dataset
from texbias.data.sources.human_benchmark import DATASETS


def list_files(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def serve_dataset(served, root, dataset):
    with tarfile.open(served / f"{dataset}.tar.gz", "w:gz") as archive:
        archive.add(root / "datasets" / dataset, dataset)
    shutil.copytree(root / "raw-data" / dataset, served, dirs_exist_ok=True)


@pytest.fixture
def published(tmp_path, monkeypatch):
    root = write_benchmark(tmp_path / "published")
    for name, people in read_people([root]).items():
        monkeypatch.setitem(
            DATASETS, name, replace(DATASETS[name], people_count=3, people_fingerprint=people.fingerprint)
        )
    return root


def test_interrupted_download_resumes(published, mirror, tmp_path):  # noqa: F811
    served, url = mirror
    serve_dataset(served, published, "colour")
    arguments = "fetch", "human-benchmark/colour,edge", "-o", tmp_path, "--mirror", url
    assert "404" in run_cli_in_process(*arguments, expected_status=2).stderr
    (served / "colour.tar.gz").unlink()
    serve_dataset(served, published, "edge")
    assert run_cli_in_process(*arguments).stdout.strip() == str(tmp_path / "human-benchmark")
    assert list_files(tmp_path / "human-benchmark") == list_files(published)


def test_wrong_files_are_refused(published, tmp_path):
    (served := tmp_path / "served").mkdir()
    (published / "datasets/edge/cat/cat0.png").unlink()
    serve_dataset(served, published, "edge")
    with pytest.raises(InputError, match="lacks 1 of the 12 images"):
        fetch_dataset("human-benchmark/edge", tmp_path, local_directory=served)
    (archive := served / "edge.tar.gz").write_bytes(archive.read_bytes()[:2000])
    with pytest.raises(InputError, match="Cannot fetch"):
        fetch_dataset("human-benchmark/edge", tmp_path, local_directory=served)
    assert not list_files(tmp_path / "human-benchmark/datasets")
    with pytest.raises(InputError, match="checksum"):
        fetch_dataset("human-benchmark/colour", tmp_path, local_directory=write_benchmark(served, seed=1))


@pytest.mark.cluster
def test_published_decisions_match_their_checksums(real_data, tmp_path):
    root = fetch_dataset("human-benchmark/raw-data", tmp_path, local_directory=real_data / "human-benchmark")
    assert len(list(root.glob("raw-data/*/*.csv"))) == 90

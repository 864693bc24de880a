"""Packs and results that earlier releases wrote, with Python 3.11, torch 2.14.1 and Pillow 13.0.

tests/fixtures/write_results.py made the archives: 0.1.0 at commit b6c266c, and 0.2.2 at 7c25f60.
"""

import json
import sys
import tarfile

import numpy as np
import pytest

from tests.support import REPOSITORY_ROOT, parse_csv, run_cli_in_process
from tests.sweep.workspace import patch_in_process_dispatch
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source
from texbias.data.sources.pack import PackSource
from texbias.tracking.details import read_results


@pytest.fixture(params=["0.1.0", "0.2.2"])
def archive_directory(request, tmp_path, monkeypatch):
    with tarfile.open(REPOSITORY_ROOT / f"tests/fixtures/results_{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("network", None)


def read_pixels(subset, split):
    image_ids = subset.listings[split].image_ids
    return np.stack([subset.source.read_image(split, image_id) for image_id in image_ids])


@pytest.mark.parametrize("name", ["raw.pack", "compressed.pack"])
def test_old_pack_has_the_images_of_its_directory(archive_directory, name):
    assert PackSource(archive_directory / name).is_compressed == (name == "compressed.pack")
    packed, expected = (
        select_subset(open_source(archive_directory / path), False, None) for path in (name, "photos")
    )
    assert packed.fingerprint == expected.fingerprint
    for split in ("train", "val"):
        np.testing.assert_array_equal(read_pixels(packed, split), read_pixels(expected, split))


def test_old_results_are_read_completely(archive_directory):
    expected = parse_csv((archive_directory / "export.csv").read_text())
    for row in expected:
        row["weights"] = row["weights"].replace("/home/user/study", str(archive_directory))
    exported = parse_csv(run_cli_in_process("export", "small").stdout)
    assert len(expected) == 4 and [{name: row[name] for name in expected[0]} for row in exported] == expected
    assert (
        read_results("small", archive_directory / "results").trials.is_scored.sum(axis=1).tolist() == [2] * 4
    )
    (scores,) = json.loads(
        run_cli_in_process("eval", f"run:small/{expected[0]['key']}", "--stimuli=stimuli", "--json").stdout
    )
    assert scores["texture_hits"] == int(expected[0]["texture_hits"]) == 2


def test_repeating_an_old_sweep_trains_nothing(archive_directory):
    arguments = ["run", "small.yaml", "--data=photos=raw.pack", "--stimuli=stimuli", "--max-gpus=0"]
    assert "4 in all: 4 done, 0 to train" in run_cli_in_process(*arguments).stdout


def run_sweep(monkeypatch, *arguments):
    patch_in_process_dispatch(monkeypatch)
    options = [
        "--data=photos=raw.pack",
        "--stimuli=stimuli",
        "--max-gpus=0",
        "--set=lr=0.1",
        "--set=lr_wd=1e-3",
    ]
    return run_cli_in_process("run", "small.yaml", *options, *arguments).stdout


def test_old_weights_are_scored_used_as_a_parent_and_preserved_by_a_rerun(archive_directory, monkeypatch):
    expected = {path: path.read_bytes() for path in archive_directory.glob("results/runs/*/weights.pt")}
    assert "1 to score from kept weights, 0 to train" in run_sweep(monkeypatch, "--suppression")
    parent = [f"--set=init.{value}" for value in ("lr=0.1", "lr_wd=1e-3", "batch_size=4", "steps=20")]
    child = ["--name=child", "--set=init=parent", *parent]
    assert "1 to copy, 1 to train" in run_sweep(monkeypatch, *child)
    assert "2 done, 0 to train" in run_sweep(monkeypatch, *child, "--dry-run")
    run_sweep(monkeypatch, "--name=other", "--rerun")
    assert len(expected) == 4 and {path: path.read_bytes() for path in expected} == expected
    assert "1 to copy, 1 to train" in run_sweep(monkeypatch, *child, "--dry-run")

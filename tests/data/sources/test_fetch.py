import dataclasses
import functools
import hashlib
import http.server
import pickle
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import scipy.io
import torchvision
from typer.testing import CliRunner

from tests.support import run_cli_in_process
from texbias import InputError
from texbias.cli.main import app
from texbias.data.sources import fetch
from texbias.data.sources.image_directory import DirectorySource
from texbias.data.sources.stimuli import find_stimuli

COMMIT = "ccd0c01d42c0a8a834e90ec141e7f24fa915dc23"
MEMBER_DIRECTORY = f"texture-vs-shape-{COMMIT}/stimuli/style-transfer-preprocessed-512"


@pytest.fixture
def mirror(tmp_path):
    (root := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield root, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_zip(directory, member_directory, archive):
    with zipfile.ZipFile(archive, "w") as zip_file:
        zip_file.writestr("other/README.md", "not extracted")
        for file in directory.rglob("*.*"):
            zip_file.write(file, f"{member_directory}/{file.relative_to(directory)}")


def compute_md5(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


def test_published_stimuli_are_downloaded_once(real_data, mirror, tmp_path):
    root, url = mirror
    write_zip(real_data / "cue-conflict", MEMBER_DIRECTORY, root / f"{COMMIT}.zip")
    result = run_cli_in_process("fetch", "-o", tmp_path, "--mirror", url)
    assert "100%" in result.stderr
    assert result.stdout.strip() == str(tmp_path / "cue-conflict")
    assert len(find_stimuli(tmp_path / "cue-conflict").names) == 1280
    (root / f"{COMMIT}.zip").unlink()
    assert fetch.fetch_dataset("cue-conflict", tmp_path, url) == tmp_path / "cue-conflict"


@pytest.mark.parametrize(
    ("name", "message"), [("cue-conflict", "checksum"), ("tiny-imagenet", "MD5 hash"), ("cifar10", "404")]
)
def test_failed_download_leaves_no_files(name, message, mirror, stimuli, tmp_path):
    root, url = mirror
    write_zip(stimuli, MEMBER_DIRECTORY, root / f"{COMMIT}.zip")
    write_zip(stimuli, "tiny-imagenet-200", root / "tiny-imagenet-200.zip")
    with pytest.raises(InputError, match=message):
        fetch.fetch_dataset(name, tmp_path / "output", url)
    assert not list((tmp_path / "output").iterdir())


def test_tiny_imagenet_is_extracted(mirror, dataset_path, tmp_path, monkeypatch):
    root, url = mirror
    write_zip(dataset_path, "tiny-imagenet-200", root / "tiny-imagenet-200.zip")
    checksum = compute_md5(root / "tiny-imagenet-200.zip")
    spec = dataclasses.replace(fetch.DOWNLOADS["tiny-imagenet"](), checksum=f"md5:{checksum}")
    monkeypatch.setitem(fetch.DOWNLOADS, "tiny-imagenet", lambda: spec)
    source = DirectorySource(fetch.fetch_dataset("tiny-imagenet", tmp_path, url))
    assert source.object_class_map == DirectorySource(dataset_path).object_class_map


@pytest.mark.parametrize("source_kind", ["mirror", "archive", "unpacked"])
def test_cifar_is_converted_to_class_directories(source_kind, mirror, tmp_path, monkeypatch):
    root, url = mirror
    pixels = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
    batch = {"data": pixels.reshape(4, -1), "labels": [0, 1, 1, 0]}
    contents = {"data_batch_1": batch, "test_batch": batch, "batches.meta": {"label_names": ["cat", "dog"]}}
    with tarfile.open(root / "cifar-10-python.tar.gz", "w:gz") as archive:
        for name, content in contents.items():
            (root / name).write_bytes(pickle.dumps(content))
            archive.add(root / name, f"cifar-10-batches-py/{name}")
    dataset_type = torchvision.datasets.CIFAR10
    monkeypatch.setattr(dataset_type, "tgz_md5", compute_md5(root / "cifar-10-python.tar.gz"))
    monkeypatch.setattr(dataset_type, "train_list", [["data_batch_1", compute_md5(root / "data_batch_1")]])
    monkeypatch.setattr(dataset_type, "test_list", [["test_batch", compute_md5(root / "test_batch")]])
    monkeypatch.setitem(dataset_type.meta, "md5", compute_md5(root / "batches.meta"))
    if source_kind == "unpacked":
        with pytest.raises(InputError, match="has neither"):
            fetch.fetch_dataset("cifar10", tmp_path, local_directory=tmp_path)
        torchvision.datasets.utils.extract_archive(root / "cifar-10-python.tar.gz", remove_finished=True)
    local_directory = None if source_kind == "mirror" else root
    source = DirectorySource(fetch.fetch_dataset("cifar10", tmp_path, url, local_directory))
    dogs = [source.read_image("val", file) for file in source.list_images("val", ["dog"]).image_ids]
    assert np.array_equal(dogs, pixels[1:3].transpose(0, 2, 3, 1))


def test_svhn_is_converted_to_class_directories(mirror, tmp_path, monkeypatch):
    root, url = mirror
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3, 3), dtype=np.uint8)
    split_list = torchvision.datasets.SVHN.split_list
    for split, images in zip(("train", "test"), pixels, strict=True):
        split_url, file, _ = split_list[split]
        scipy.io.savemat(root / file, {"X": images, "y": np.array([[1], [10], [1]], dtype=np.uint8)})
        monkeypatch.setitem(split_list, split, [split_url, file, compute_md5(root / file)])
    with pytest.raises(InputError, match="texbias fetch svhn --from"):
        DirectorySource(root)
    for output_name, option, location in (("a", "--mirror", url), ("b", "--from", str(root))):
        result = CliRunner().invoke(
            app, ["fetch", "svhn", "-o", str(tmp_path / output_name), option, location]
        )
        source = DirectorySource(tmp_path / output_name / "svhn")
        assert result.stdout.strip() == str(source.path)
        (zero,) = source.list_images("val", ["0"]).image_ids
        assert np.array_equal(source.read_image("val", zero), pixels[1, ..., 1])
    (root / "test_32x32.mat").write_text("truncated")
    with pytest.raises(InputError, match="MD5 hash"):
        fetch.fetch_dataset("svhn", tmp_path / "c", local_directory=root)
    assert (root / "test_32x32.mat").exists() and not list((tmp_path / "c").iterdir())

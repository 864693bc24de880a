import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import write_synset_dataset
from texbias import InputError
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source
from texbias.data.sources.ood import load_ood_dataset
from texbias.data.sources.stimuli import find_stimuli
from texbias.stylize.styles import list_style_files


@pytest.fixture
def dataset(tmp_path):
    return write_synset_dataset(
        tmp_path / "dataset", classes=("bird", "cat", "dog"), train_count=2, val_count=1
    )


def select_images(path):
    return select_subset(open_source(path), False, None)


@pytest.mark.parametrize("suffix", [".avif", ".AVIF", ".jp2", ".jpe", ".mpo", ".pnm", ".qoi", ".tga"])
def test_other_pillow_formats_are_read(dataset, suffix):
    for path in list(dataset.glob("*/dog/*")):
        Image.new("RGB", (8, 6), (200, 100, 50)).save(path.with_suffix(suffix))
        path.unlink()
    subset = select_images(dataset)
    listing = subset.listings["train"]
    assert listing.classes.tolist() == ["bird", "bird", "cat", "cat", "dog", "dog"]
    np.testing.assert_allclose(
        subset.source.read_image("train", listing.image_ids[-1]), np.full((6, 8, 3), (200, 100, 50)), atol=3
    )


@pytest.mark.parametrize(
    "name",
    [
        "train/cat/IMG_1.heic",
        "train/cat/00017",
        "val/cat/photo.jpg_large",
        "train/cat/nested/drawing.eps",
        "train/fish/IMG_1.jxl",
        "train/fish/fish.zip",
        "train/features.npy",
    ],
)
def test_unknown_file_type_raises_input_error(dataset, name):
    (dataset / name).parent.mkdir(exist_ok=True)
    (dataset / name).write_bytes(b"content")
    with pytest.raises(InputError, match=f"{name} does not have the suffix of an image format"):
        select_images(dataset)


def test_dangling_class_symlink_raises_input_error(dataset):
    (dataset / "train/fish").symlink_to("unmounted")
    with pytest.raises(InputError, match="train/fish"):
        select_images(dataset)


@pytest.mark.parametrize("list_images", [find_stimuli, load_ood_dataset, list_style_files])
def test_unknown_file_type_is_rejected_in_other_image_directories(stimuli, tmp_path, list_images):
    copy = shutil.copytree(stimuli, tmp_path / "stimuli")
    for name in ("cat4-dog4.heic", "cat5-dog5.heic"):
        (copy / "cat" / name).write_bytes(b"content")
    with pytest.raises(InputError, match=r"cat4-dog4\.heic \(and 1 more"):
        list_images(copy)


def test_ignored_files_and_sidecars_do_not_change_fingerprint(dataset):
    expected = select_images(dataset).fingerprint
    sidecars = ("cat_0.npy", "cat_0.JPEG.part", "cat_1.JPEG~", "cat_1.JPEG:Zone.Identifier")
    for name in ("README", "labels.CSV", "desktop.ini", "cat.tar", *sidecars):
        (dataset / "train/cat" / name).write_text("ignored")
    for name in ("train/train.tar.gz", "val/valprep.sh", "train/annotations/cat_0.xml", "model.pt"):
        (dataset / name).parent.mkdir(exist_ok=True)
        (dataset / name).write_text("ignored")
    assert select_images(dataset).fingerprint == expected

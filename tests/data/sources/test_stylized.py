from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.data.layouts import write_stylized_dataset
from tests.support import make_noise_image, save_image
from texbias import InputError
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source


def select_images(path, images_per_class=None):
    return select_subset(open_source(path), False, images_per_class)


@pytest.mark.parametrize("classes", [("cat", "dög x"), ("n02123045", "n02085782")])
def test_stylized_copies_are_selected_with_content_image(tmp_path, classes):
    root = write_stylized_dataset(tmp_path, classes, ("natural", "ink", "oil"))
    (root / "styles.csv").write_text("")
    subset = select_images(root, 4)
    labels, files = subset.labels, [Path(file) for file in subset.listings["train"].image_ids]
    assert labels.styles["train"].tolist() == [file.parent.name for file in files]
    contents = [(file.parents[1].name, file.stem) for file in files]
    assert list(Counter(contents).values()) == [3] * 8
    assert labels.exemplars["train"].tolist() == [contents.index(content) for content in contents]
    assert len(labels.styles["val"]) == 12 and not labels.is_pooled
    assert select_images(root, 7).undersized_classes == dict.fromkeys(labels.object_class_map.values(), 6)


def test_fingerprint_covers_styles_and_exemplars_but_not_file_names(tmp_path):
    fingerprints = [select_images(write_stylized_dataset(tmp_path / "a")).fingerprint]
    assert (
        select_images(write_stylized_dataset(tmp_path / "b", prefix="other")).fingerprint == fingerprints[0]
    )
    directory = tmp_path / "a" / "train" / "cat" / "stylized"
    for old, new in (("0", "x"), ("1", "0"), ("x", "1")):
        (directory / f"{old}.v1.png").rename(directory / f"{new}.v1.png")
    fingerprints.append(select_images(tmp_path / "a").fingerprint)
    directory.rename(directory.with_name("ink"))
    fingerprints.append(select_images(tmp_path / "a").fingerprint)
    (tmp_path / "a" / "stylize.json").unlink()
    unmarked = select_images(tmp_path / "a")
    assert unmarked.labels.styles is None and len({*fingerprints, unmarked.fingerprint}) == 4


@pytest.mark.parametrize(
    ("marker_text", "message"),
    [
        ('\ufeff{"format": 1, "complete": false}', "same `texbias stylize` command again"),
        ('{"format": 2, "complete": true}', "upgrade texbias"),
        ("[]", "damaged"),
    ],
)
def test_invalid_marker_raises_input_error(tmp_path, marker_text, message):
    (tmp_path / "stylize.json").write_text(marker_text, "utf-8")
    with pytest.raises(InputError, match=message):
        open_source(tmp_path)


def test_image_without_style_raises_input_error(tmp_path):
    path = write_stylized_dataset(tmp_path) / "val" / "cat" / "unlabeled.png"
    save_image(make_noise_image(0, np.random.default_rng(0)), path)
    with pytest.raises(InputError, match=r"unlabeled\.png has no style"):
        select_images(tmp_path)

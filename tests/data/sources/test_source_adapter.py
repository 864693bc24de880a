from dataclasses import replace

import numpy as np
import pytest
import torch

from texbias import InputError
from texbias.config.components import Component
from texbias.data.loading.pack_writer import write_pack
from texbias.data.loading.staging import stage_subset
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.image_directory import DirectorySource
from texbias.data.sources.layouts import open_source
from texbias.data.sources.source import ImageListing

ARRAY_LAYOUT = "array_layout:ArraySource"


@pytest.fixture
def array_path(doc_examples, tmp_path):
    train, val = np.random.default_rng(0).integers(256, size=(2, 6, 4, 4, 3), dtype=np.uint8)
    labels = np.arange(6) % 3
    np.savez(
        tmp_path / "photos.npz", train_images=train, val_images=val, train_labels=labels, val_labels=labels
    )
    return tmp_path / "photos.npz"


def select_images(path, layout):
    return select_subset(open_source(path, layout=layout), False, None)


def override_members(**members):
    """Return a layout like the documented one, with other `members`."""

    def create_source(path):
        source = Component(ARRAY_LAYOUT).bind("layout", "path")(path)
        vars(source).update(members)
        return source

    return Component(create_source)


def stage_pixels(path, layout):
    staged = stage_subset(select_images(path, layout), path.parent / "cache")
    return sorted(
        image.tobytes() for image in staged.images["train"].open(torch.device("cpu")).get_array_views()
    )


def test_source_with_same_digests_and_other_pixels_has_own_cache(array_path, doc_examples):
    (doc_examples / "inverted_layout.py").write_text(
        "from array_layout import ArraySource\n"
        "def create_source(path, mask=0):\n"
        "    source = ArraySource(path)\n"
        "    source.get_digests = lambda split, ids: ids + 100 * (split == 'val')\n"
        "    source.arrays['train_images'] ^= mask\n"
        "    return source\n"
    )
    images = np.load(array_path)["train_images"]
    assert stage_pixels(array_path, Component(ARRAY_LAYOUT)) == sorted(image.tobytes() for image in images)
    for mask in (0, 255):
        layout = Component("inverted_layout:create_source", mask=mask)
        assert stage_pixels(array_path, layout) == sorted(image.tobytes() for image in images ^ mask)


def test_builtin_source_keeps_fingerprint_unless_classes_are_regrouped(dataset_path):
    def regroup_classes(path):
        source = DirectorySource(path)
        source.object_class_map = {
            name: object_class and name for name, object_class in source.object_class_map.items()
        }
        return source

    expected = select_images(dataset_path, None).fingerprint
    assert select_images(dataset_path, Component(lambda path: DirectorySource(path))).fingerprint == expected
    assert select_images(dataset_path, Component(regroup_classes)).fingerprint != expected


def test_long_side_is_limited(array_path):
    layout = override_members(read_image=lambda *_: np.zeros((1000, 10, 3), np.uint8))
    assert open_source(array_path, layout=layout).read_image("train", 0).shape == (500, 5, 3)


LISTING = ImageListing(np.arange(2), np.array(["0", "1"]), np.arange(2))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"object_class_map": ["0", "1"]}, "object_class_map gives .* Expected a dict"),
        ({"list_images": lambda *_: []}, "Expected an ImageListing"),
        ({"list_images": lambda *_: replace(LISTING, ranks=[0])}, "arrays of equal length"),
        ({"list_images": lambda *_: replace(LISTING, classes=["0", "9"])}, "'9'.* only the classes of"),
        ({"get_digests": lambda *_: ["abc"] * 6}, "get_digests gives .* Expected 6 integers"),
        ({"get_digests": lambda: 0}, "raised TypeError"),
        (
            {"read_image": lambda split, _: np.zeros((3, 4, len(split)))},
            r"'float64', \(3, 4, 5\).* uint8 \(height, width, 3\)",
        ),
    ],
)
def test_invalid_member_raises_input_error(array_path, members, message):
    with pytest.raises(InputError, match=f"The layout __main__:create_source.*{message}"):
        stage_pixels(array_path, override_members(**members))


def test_incomplete_source_raises_input_error(tmp_path):
    class IncompleteSource:
        def __init__(self, path):
            self.object_class_map = {}

    with pytest.raises(InputError, match="IncompleteSource without list_images"):
        open_source(tmp_path, layout=Component(IncompleteSource))


def test_compressed_pack_of_source_without_files_has_its_pixels(array_path, tmp_path):
    write_pack(select_images(array_path, Component(ARRAY_LAYOUT)), tmp_path / "pack", None, compressed=True)
    pack = open_source(tmp_path / "pack")
    actual = [pack.read_image("train", row).tobytes() for row in range(6)]
    assert sorted(actual) == sorted(image.tobytes() for image in np.load(array_path)["train_images"])

import json
import shutil
import tarfile
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from timm.data import ImageNetInfo

from tests.data import archives
from tests.support import SYNSETS, corrupt_file, make_dataset, write_synset_dataset
from texbias import InputError
from texbias.data.loading.pack_writer import pack_dataset
from texbias.data.sampling.notes import describe_subset
from texbias.data.sampling.subset import select_subset, select_validation
from texbias.data.sources import parquet_shard
from texbias.data.sources.layouts import open_source
from texbias.data.sources.ood import load_ood_dataset
from texbias.data.sources.tar_shard import TarShard

IMAGENET = ImageNetInfo()
IMAGENET_SYNSETS = IMAGENET.label_names()
DESCRIPTIONS = [IMAGENET.index_to_description(index) for index in range(1000)]


def write_class_tars(directory, output):
    archives.write_imagenet_tars(directory, output)
    with tarfile.open(output / "ILSVRC2012_img_train.tar") as archive:
        archive.extractall(output / "train", filter="data")
    (output / "ILSVRC2012_img_train.tar").unlink()
    return output


def write_directory_tars(directory, output):
    for split in ("train", "val"):
        shutil.make_archive(output / split, "tar", directory, split)
    return output


LOSSLESS_WRITERS = {
    "val_txt": archives.write_flat_validation,
    "val_txt_imagenet_labels": partial(archives.write_flat_validation, classes=IMAGENET_SYNSETS),
    "imagenet_tars": archives.write_imagenet_tars,
    "class_tars": write_class_tars,
    "directory_tars": write_directory_tars,
    "webdataset": archives.write_webdataset,
    "webdataset_imagenet_labels": partial(archives.write_webdataset, classes=IMAGENET_SYNSETS),
    "parquet": archives.write_parquet,
    "parquet_descriptions": partial(
        archives.write_parquet, classes=IMAGENET_SYNSETS, class_list=DESCRIPTIONS
    ),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = write_synset_dataset(tmp_path_factory.mktemp("photos"), train_count=5, val_count=2)
    next(root.glob("val/*/*00000000.JPEG")).unlink()  # ImageNet's numbers start at 1
    return root


@pytest.fixture(scope="module")
def layouts(directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    writers = LOSSLESS_WRITERS | {"beton": archives.write_betons}
    return {name: write(directory, root / name) for name, write in writers.items()}


def read_staged_images(dataset, split):
    loader = dataset.images[split].open(torch.device("cpu"))
    batches = loader.iterate_batches([np.arange(len(dataset.classes[split]))])
    return [image.tolist() for batch in batches for image in batch]


def read_validation(path):
    source = open_source(path, validation_only=True)
    listing, digests = select_validation(source)
    pixels = [source.read_image("val", image_id).tolist() for image_id in listing.image_ids]
    return listing.classes.tolist(), digests.tolist(), pixels


@pytest.mark.parametrize("layout", LOSSLESS_WRITERS)
def test_lossless_layout_has_the_key_and_pixels_of_the_directory(directory, layouts, tmp_path, layout):
    for selection in (("superclass", 3), ("imagenet", None)):
        expected = make_dataset(directory, tmp_path / "expected", *selection)
        actual = make_dataset(layouts[layout], tmp_path / "actual", *selection)
        assert actual.fingerprint == expected.fingerprint
        assert actual.object_class_map == expected.object_class_map
        assert read_staged_images(actual, "train") == read_staged_images(expected, "train")
    assert read_validation(layouts[layout]) == read_validation(directory)


@pytest.mark.parametrize("layout", ["imagenet_tars", "parquet"])
def test_pack_and_stream_of_archives_equal_the_directory(directory, layouts, tmp_path, layout):
    pack_dataset(layouts[layout], tmp_path / "pack", images_per_class=4, compressed=True)
    expected = make_dataset(directory, tmp_path / "expected", images_per_class=3)
    for path in (tmp_path / "pack", layouts[layout]):
        actual = make_dataset(path, tmp_path / "actual", images_per_class=3, stream=True)
        assert actual.fingerprint == expected.fingerprint
        assert read_staged_images(actual, "train") == read_staged_images(expected, "train")


@pytest.mark.parametrize(
    "write", [archives.write_flat_validation, archives.write_webdataset, archives.write_parquet]
)
def test_classes_that_are_not_synsets_keep_their_key(tmp_path, write):
    root = write_synset_dataset(tmp_path / "photos", ("cat", "dög x"), 3, 2)
    converted = write(root, tmp_path / "converted")
    if write is archives.write_webdataset:
        (converted / "classes.txt").write_text("cat\ndög x\n", "utf-8")
    assert len({select_subset(open_source(path), False, 2).fingerprint for path in (root, converted)}) == 1
    assert read_validation(converted) == read_validation(root)


@pytest.mark.parametrize(
    ("layout", "removed", "relative_path"),
    [
        ("val_txt_imagenet_labels", "train", "."),
        ("val_txt_imagenet_labels", "train", "val"),
        ("imagenet_tars", "*train.tar", "."),
        ("imagenet_tars", "*train.tar", "ILSVRC2012_img_val.tar"),
        ("webdataset_imagenet_labels", "*train*", "."),
        ("parquet", "data/train*", "."),
    ],
)
def test_validation_split_alone_can_be_scored_but_not_trained_on(
    directory, layouts, tmp_path, layout, removed, relative_path
):
    root = shutil.copytree(layouts[layout], tmp_path / "photos")
    for path in list(root.glob(removed)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert read_validation(root / relative_path) == read_validation(directory)
    with pytest.raises(InputError, match=r"(?i)sweeps and `pack`"):
        open_source(root / relative_path)


def test_imagenet_labels_are_recognized_from_any_file_name(tmp_path):
    samples = {"renamed": b"281", "ILSVRC2012_val_00000001": b"404"}
    members = [(f"{key}.{suffix}", label) for key, label in samples.items() for suffix in ("cls", "jpg")]
    source = open_source(archives.write_tar(tmp_path / "val.tar", members), validation_only=True)
    assert source.object_class_map == {"n02123045": "cat", "n02690373": "airplane"}


def test_only_the_validation_directory_is_read_as_validation_images(directory):
    assert read_validation(directory / "val") == read_validation(directory)
    with pytest.raises(InputError, match="is not a dataset"):
        read_validation(directory / "train")


def test_archives_serve_as_out_of_distribution_images(directory, layouts):
    actual, expected = (load_ood_dataset(path).digests for path in (layouts["parquet"], directory))
    assert actual.tolist() == expected.tolist()


def test_raw_beton_has_the_pixels_of_the_directory(directory, layouts):
    for path in (layouts["beton"], layouts["beton"] / "val.beton"):
        actual, expected = (
            sorted(zip(*read_validation(layout_path)[::2], strict=True)) for layout_path in (path, directory)
        )
        assert actual == expected


def test_jpeg_beton_is_decoded_in_rgb_and_noted(directory, tmp_path):
    root = archives.write_betons(directory, tmp_path / "ffcv", "jpg", "_500_0.50_90.ffcv")
    subset = select_subset(open_source(root), False, None)
    assert any("alters texture: 20 of 20" in note for note in describe_subset(subset))
    actual, expected = (
        {name: np.mean(image, (0, 1)) for name, image in zip(*read_validation(path)[::2], strict=True)}
        for path in (root, directory)
    )
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), atol=5)


def test_index_and_digests_are_cached_until_a_shard_changes(layouts, tmp_path, monkeypatch):
    root, cache = shutil.copytree(layouts["imagenet_tars"], tmp_path / "photos"), tmp_path / "cache"
    scanned, scan = [], TarShard.scan
    monkeypatch.setattr(TarShard, "scan", lambda self: scanned.append(self.class_name) or scan(self))
    fingerprint = select_subset(open_source(root, cache), False, None).fingerprint
    assert sorted(scanned) == ["", *sorted(SYNSETS[:4])]  # the fish is in no superclass
    with monkeypatch.context() as patch:
        patch.delattr("texbias.data.sources.shard.Shard.read_file")
        assert select_subset(open_source(root, cache), False, None).fingerprint == fingerprint
    assert len(scanned) == 5
    for file in cache.glob("shards/*.npz"):
        corrupt_file(file, "truncated")
    assert select_subset(open_source(root, cache), False, None).fingerprint == fingerprint
    archive = root / "ILSVRC2012_img_val.tar"
    archive.write_bytes(archive.read_bytes().replace(b"JFIF", b"JFIX"))
    assert select_subset(open_source(root, cache), False, None).fingerprint != fingerprint


@pytest.mark.parametrize("is_sequential", [True, False])
def test_parquet_reads_a_row_group_at_most_twice(layouts, monkeypatch, is_sequential):
    monkeypatch.setattr(parquet_shard, "_MAX_CACHED_BYTES", 0)
    source = open_source(layouts["parquet"])
    subset = select_subset(source, True, None)
    loads, load_group = [], parquet_shard.ParquetShard._load_group
    monkeypatch.setattr(
        parquet_shard.ParquetShard, "_load_group", lambda *a: loads.append(a[:2]) or load_group(*a)
    )
    image_ids = subset.listings["train"].image_ids
    order = np.argsort(image_ids) if is_sequential else np.random.default_rng(0).integers(25, size=200)
    expected = subset.digests["train"][order].tolist()
    assert [
        parquet_shard.compute_digest(source.read_file("train", image_id)) for image_id in image_ids[order]
    ] == expected
    assert max(map(loads.count, loads)) == (1 if is_sequential else 2)


@pytest.mark.parametrize("kind", ["empty", "truncated", "zeros"])
@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("imagenet_tars", "*train.tar"),
        ("imagenet_tars", "*val.tar"),
        ("imagenet_tars", "*.gz"),
        ("webdataset", "*train-0001.tar"),
        ("parquet", "data/train-00001*"),
        ("beton", "train.beton"),
    ],
)
def test_damaged_file_raises_input_error_that_names_it(layouts, tmp_path, layout, pattern, kind):
    (file,) = shutil.copytree(layouts[layout], tmp_path / "photos").glob(pattern)
    corrupt_file(file, kind)
    with pytest.raises(InputError, match=file.name):
        select_subset(open_source(tmp_path / "photos"), True, None)


def test_tar_truncated_at_any_block_raises_input_error(layouts, tmp_path):
    content = (layouts["directory_tars"] / "val.tar").read_bytes()
    for size in range(512, len(content.rstrip(b"\0")) + 512, 512):
        (tmp_path / "val.tar").write_bytes(content[:size])
        with pytest.raises(InputError, match=r"val\.tar is truncated"):
            open_source(tmp_path, validation_only=True)


def write_table(path, **columns):
    pq.write_table(pa.table(columns), path)


def write_timm_info(root):
    names = [f"photos-train-{index:04}.tar" for index in range(5)]
    (root / "_info.json").write_text(json.dumps({"splits": {"train": {"filenames": names}}}))


SHARD, PART = "photos-train-0001.tar", "data/train-00001-of-00002.parquet"
IMAGE = [{"bytes": b"no image", "path": "a.jpg"}]


@pytest.mark.parametrize(
    ("layout", "modify", "message"),
    [
        ("webdataset", lambda root: (root / SHARD).unlink(), "3 of its 4 shards: number 1 is missing"),
        ("webdataset", write_timm_info, "4 of its 5 shards: number 4 is missing"),
        ("webdataset", lambda root: (root / SHARD).copy(root / "photos-train-0004.tar"), "are identical"),
        ("webdataset", lambda root: (root / SHARD).copy(root / "other-train-0.tar"), "not shards of one"),
        ("webdataset", lambda root: (root / SHARD).rename(root / f"{SHARD}.gz"), "Decompress"),
        ("webdataset", lambda root: (root / "classes.txt").write_text("a\nb"), "label 4, but only 2"),
        ("webdataset", lambda root: (root / "classes.txt").write_text("a\nb\nc\nd\na"), "'a' to 2 labels"),
        ("webdataset", lambda root: (root / "classes.txt").write_text("a\nb\nc\nd\n.."), "leading dot"),
        (
            "webdataset",
            lambda root: archives.write_tar(root / SHARD, [("a.jpg", b"")]),
            "a.jpg in .* no class",
        ),
        ("webdataset", lambda root: archives.write_tar(root / SHARD, [("a.cls", b"1")]), "has 0 images"),
        (
            "webdataset",
            lambda root: archives.write_tar(
                root / SHARD, [("n02690373_1.jpg", b""), ("n02690373_1.cls", b"0")]
            ),
            "shards are from different datasets",
        ),
        ("parquet", lambda root: (root / PART).unlink(), "1 of its 2 shards: number 1 is missing"),
        (
            "parquet",
            lambda root: write_table(root / PART, text=["a"], label=[0]),
            "has the columns text, label",
        ),
        ("parquet", lambda root: write_table(root / PART, image=IMAGE, label=[0]), "different class names"),
        ("imagenet_tars", lambda root: next(root.glob("*.gz")).unlink(), "a label table beside the archive"),
        (
            "val_txt",
            lambda root: (root / "val.txt").write_text("ILSVRC2012_val_1.JPEG 1000"),
            "range from 1000",
        ),
        ("val_txt", lambda root: (root / "val.txt").write_text("a.JPEG"), "line 1: expected a file name and"),
    ],
)
def test_inconsistent_files_raise_input_error(layouts, tmp_path, layout, modify, message):
    modify(root := shutil.copytree(layouts[layout], tmp_path / "photos"))
    with pytest.raises(InputError, match=message):
        select_subset(open_source(root), True, None)


@pytest.mark.parametrize(
    ("image", "label", "message"),
    [
        (IMAGE, 0, r"Cannot read the image a\.jpg in .*val\.parquet"),
        (IMAGE, -1, "images without a class"),
        (pa.array([{"path": "a.jpg"}], pa.array(IMAGE).type), 0, "is not embedded"),
    ],
)
def test_invalid_parquet_row_raises_input_error(tmp_path, image, label, message):
    write_table(tmp_path / "val.parquet", image=image, label=[label])
    with pytest.raises(InputError, match=message):
        read_validation(tmp_path)

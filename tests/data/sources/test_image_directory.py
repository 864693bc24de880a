import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import SYNSETS, make_dataset, make_noise_image, save_image, write_synset_dataset
from texbias import InputError
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.decode import decode_image
from texbias.data.sources.image_directory import DirectorySource
from texbias.data.sources.label_tables import read_label_table
from texbias.data.sources.layouts import open_source


def get_fingerprint(path, cache=None):
    return select_subset(open_source(path, cache), True, None).fingerprint


@pytest.fixture
def dataset_copy(dataset_path, tmp_path):
    return shutil.copytree(dataset_path, tmp_path / "dataset_copy")


def flatten_val(root, output_directory):
    files = sorted((root / "val").glob("n*/*"))
    output_directory.mkdir(exist_ok=True)
    for file in files:
        file.rename(output_directory / file.name)
    return [(file, file.parent.name) for file in files]


def test_kaggle_layout_has_same_fingerprint(dataset_path, dataset_copy, tmp_path):
    files = flatten_val(dataset_copy, dataset_copy / "val")
    rows = [f"{file.stem},{synset} 1 2 3 4 {synset} 5 6 7 8" for file, synset in files]
    split_root = tmp_path / "kaggle/ILSVRC/Data/CLS-LOC"
    shutil.move(dataset_copy, split_root)
    (tmp_path / "kaggle/LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))
    assert (
        get_fingerprint(tmp_path / "kaggle") == get_fingerprint(split_root) == get_fingerprint(dataset_path)
    )


def test_tiny_imagenet_layout_has_same_fingerprint(dataset_path, dataset_copy):
    files = flatten_val(dataset_copy, dataset_copy / "val/images")
    rows = [f"{file.name}\t{synset}\t0\t0\t9\t9" for file, synset in files]
    (dataset_copy / "val/val_annotations.txt").write_text("\n".join(rows))
    for directory in list((dataset_copy / "train").iterdir()):
        directory.rename(dataset_copy / "images")
        directory.mkdir()
        (dataset_copy / "images").rename(directory / "images")
        (directory / f"{directory.name}_boxes.txt").write_text("boxes")
    save_image(make_noise_image(0, np.random.default_rng(0)), dataset_copy / "test/images/test_0.JPEG")
    assert get_fingerprint(dataset_copy) == get_fingerprint(dataset_path)

    (dataset_copy / "val/val_annotations.txt").write_text("\n".join(rows[1:]))
    with pytest.raises(InputError, match=r"has no synset for .*ILSVRC2012_val_"):
        DirectorySource(dataset_copy)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffImageId,PredictionString\r\nval_1,n00000001 1 2\r\n\r\nval_2,n00000002\r\n",
        'Labels\n"ImageId";"PredictionString"\n"val_1";"n00000001 1 2"\n"val_2";"n00000002"',
        "0, val_1.JPEG, n00000001\r1, val_2.JPEG, n00000002",
    ],
)
def test_label_table_accepts_spreadsheet_formats(text, tmp_path):
    (tmp_path / "table").write_bytes(text.encode())
    assert read_label_table(tmp_path / "table") == {"val_1": "n00000001", "val_2": "n00000002"}


def test_hidden_files_and_suffix_case_do_not_change_fingerprint(dataset_path, dataset_copy):
    image_file = next((dataset_copy / "train" / SYNSETS[0]).iterdir())
    ignored_names = ".DS_Store", "Thumbs.db", "._photo.JPEG", "__MACOSX/a.JPEG", ".ipynb_checkpoints/a.png"
    for directory in (dataset_copy, dataset_copy / "train", dataset_copy / "val", image_file.parent):
        for name in ignored_names:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text("ignored")
    image_file.rename(image_file.with_suffix(".jPg"))
    assert get_fingerprint(dataset_copy) == get_fingerprint(dataset_path)


def test_cached_fingerprint_changes_with_content(dataset_copy, tmp_path):
    original = get_fingerprint(dataset_copy, tmp_path / "cache")
    assert get_fingerprint(dataset_copy, tmp_path / "cache") == original
    save_image(
        make_noise_image(1, np.random.default_rng(9)), next((dataset_copy / "val" / SYNSETS[0]).iterdir())
    )
    assert get_fingerprint(dataset_copy, tmp_path / "cache") != original


def test_test_directory_is_used_for_validation(tmp_path):
    root = write_synset_dataset(tmp_path, classes=("cat", "frog"))
    (root / "val").rename(root / "test")
    assert DirectorySource(root).object_class_map == {"cat": "cat", "frog": "frog"}
    assert len(DirectorySource(root).list_images("val", ["cat", "frog"])) == 8


@pytest.mark.parametrize(
    ("mode", "file_format", "expected"),
    [
        ("L", "JPEG", (124,) * 3),
        ("CMYK", "JPEG", (200, 100, 50)),
        ("RGBA", "PNG", (200, 100, 50)),
        ("P", "PNG", (200, 100, 50)),
    ],
)
def test_other_image_modes_are_converted_to_rgb(mode, file_format, expected, tmp_path):
    image = Image.new("RGB", (9, 7), (200, 100, 50))
    image = image.quantize() if mode == "P" else image.convert(mode)
    pixels = decode_image(str(save_image(image, tmp_path / "image.JPEG", format=file_format)))
    assert pixels.shape == (7, 9, 3)
    assert np.abs(pixels.astype(int) - expected).max() <= 2


def test_16_bit_grey_is_scaled_to_8_bits(tmp_path):
    image = Image.fromarray(np.full((4, 4), 0x8000, dtype=np.uint16))
    assert (decode_image(str(save_image(image, tmp_path / "image.png"))) == 128).all()


@pytest.mark.parametrize(
    ("dtype", "grey", "invalid_value"), [(np.float32, 128, 0.5), (np.int32, 0x8000, 200)]
)
def test_32_bit_tiff_is_scaled_or_rejected(dtype, grey, invalid_value, tmp_path):
    def decode_constant(value):
        image = Image.fromarray(np.full((4, 4), value, dtype))
        return decode_image(str(save_image(image, tmp_path / "image.tif")))

    assert (decode_constant(grey) == 128).all()
    with pytest.raises(InputError, match=f"values range from {invalid_value}"):
        decode_constant(invalid_value)


def test_long_side_is_limited_and_exif_rotation_ignored(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(Image.new("RGB", (1000, 600)), tmp_path / "large.jpg", exif=exif)
    assert decode_image(str(path)).shape == (300, 500, 3)


@pytest.mark.parametrize("byte_count", [0, 20, -100])
def test_unreadable_image_raises_input_error(dataset_copy, tmp_path, byte_count):
    file = dataset_copy / "train" / SYNSETS[2] / f"{SYNSETS[2]}_7.JPEG"
    file.write_bytes(file.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=file.name):
        make_dataset(dataset_copy, tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*.pixels"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: shutil.rmtree(root), "does not exist"),
        (lambda root: shutil.rmtree(root / "train"), "not a dataset"),
        (lambda root: shutil.rmtree(root / "val"), "neither val/ nor test/"),
        (lambda root: flatten_val(root, root / "val"), "LOC_val_solution.csv"),
        (lambda root: (root / "train" / SYNSETS[0]).rename(root / "train/misc"), "mixes"),
        (lambda root: (root / "train/unlabeled.png").touch(), "unlabeled.png has no class"),
    ],
)
def test_invalid_layout_raises_input_error(dataset_copy, change, message):
    change(dataset_copy)
    with pytest.raises(InputError, match=message):
        open_source(dataset_copy)


def test_public_datasets_have_expected_image_counts(real_data, tmp_path):
    counts = {}
    for name in ("tiny-imagenet", "imagenet-sample", "cifar10-sample"):
        subset = select_subset(open_source(real_data / name), True, None)
        counts[name] = [len(listing) for listing in subset.listings.values()]
    assert counts == {
        "tiny-imagenet": [13000, 1300],
        "imagenet-sample": [47, 38],
        "cifar10-sample": [2500, 500],
    }
    assert make_dataset(real_data / "imagenet-sample", tmp_path).images["train"].sizes.max() == 500

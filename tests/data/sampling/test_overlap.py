import shutil

import numpy as np
import pytest

from tests.data.layouts import write_stylized_dataset
from tests.support import SYNSETS, run_cli_in_process, write_synset_dataset
from texbias import InputError
from texbias.data.sampling.notes import describe_subset
from texbias.data.sampling.overlap import check_overlap
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.image_directory import DirectorySource
from texbias.data.sources.layouts import open_source
from texbias.data.sources.source import ImageListing
from texbias.data.sources.synsets import SUPERCLASS_BY_SYNSET


def copy_to_validation(dataset, class_name, count, target_class=None):
    for index, path in enumerate(sorted((dataset / "train" / class_name).iterdir())[:count]):
        shutil.copy(path, dataset / "val" / (target_class or class_name) / f"copy_{class_name}_{index}.JPEG")


def test_identical_splits_raise_input_error_with_example(dataset_path, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(dataset_path / "train", tmp_path / split)
    message = r"48 of the 48 validation images .* add 100\.0 points.*val/(n\d+/\S+) equals .*train/\1"
    with pytest.raises(InputError, match=message):
        select_subset(open_source(tmp_path), False, None)


def test_stylized_copies_in_both_splits_raise_input_error(tmp_path):
    shutil.copytree(write_stylized_dataset(tmp_path) / "train/cat", tmp_path / "val/cat", dirs_exist_ok=True)
    with pytest.raises(InputError, match="12 of the 16 validation images"):
        select_subset(open_source(tmp_path), False, None)


def test_plan_reports_tolerated_duplicates_and_unmapped_classes(stimuli, tmp_path):
    unmapped = [f"n{index:08}" for index in range(18)]
    dataset = write_synset_dataset(
        tmp_path / "data", [*sorted(SUPERCLASS_BY_SYNSET)[::30], *unmapped], train_count=4, val_count=1
    )
    first, second = sorted(SUPERCLASS_BY_SYNSET)[:31:30]
    copy_to_validation(dataset, first, 2)
    copy_to_validation(dataset, second, 4, target_class=first)
    options = ["--stimuli", stimuli, "--out", tmp_path, "--set=arch=small_cnn", "--set=resolution=24"]
    plan = run_cli_in_process("run", "lr_wd", "--data", dataset, *options, "--max-gpus=0", "--dry-run").stdout
    assert "also among the training images: 6 of 13 validation images" in plan
    assert "so excluded unless labeling=imagenet: 18 of 25 classes, such as n00000000" in plan
    subset = select_subset(DirectorySource(dataset), True, None)
    assert "not in val_accuracy: 18 of 25" in next(describe_subset(subset))
    assert "18 of 25 classes" in run_cli_in_process("pack", dataset, "-o", tmp_path / "pack").stdout
    assert len(list(describe_subset(select_subset(open_source(tmp_path / "pack"), False, None)))) == 2


def check_simulated_overlap(source, classes, leaked_indices, training_classes=None):
    """Training has one image for each validation image, which is a duplicate at `leaked_indices`."""
    indices = np.arange(len(classes))
    listings = {
        "train": ImageListing(indices, classes if training_classes is None else training_classes, indices),
        "val": ImageListing(indices, classes, indices),
    }
    digests = {"train": np.where(np.isin(indices, leaked_indices), indices, -1), "val": indices}
    return check_overlap(source, listings, digests)


def test_limit_is_one_point_of_mean_per_class_accuracy(dataset_path):
    source, classes = DirectorySource(dataset_path), np.repeat(SYNSETS[2:4], 500)
    assert check_simulated_overlap(source, classes, range(10)) == 10
    with pytest.raises(InputError, match=r"add 1\.1 points"):
        check_simulated_overlap(source, classes, range(11))
    with pytest.raises(InputError, match=r"5 of the 1,005 .* add 50\.0 points"):
        check_simulated_overlap(source, np.repeat(SYNSETS[2:4], [5, 1000]), range(5))


def test_imagenet_duplicates_in_other_synsets_are_tolerated(dataset_path):
    source = DirectorySource(dataset_path)
    source.object_class_map = {f"n{index:08}": None for index in range(793)} | SUPERCLASS_BY_SYNSET
    classes = np.repeat(list(source.object_class_map), 50)
    assert check_simulated_overlap(source, classes, range(0, 797 * 62, 62), np.roll(classes, 50)) == 797


@pytest.mark.parametrize(
    ("name", "fingerprint", "duplicate_count"),
    [
        ("tiny-imagenet", "8ba33ffa653a31ea", 1),
        ("imagenet-sample", "c6e10e6dcd44afb6", 0),
        ("cifar10-sample", "968e3d9284dd6146", 0),
        ("cifar100-sample", "73e89e8d25f77f19", 0),
        ("cue-conflict", "95598e2dac20e562", 0),
    ],
)
def test_public_dataset_fingerprints_are_pinned(real_data, name, fingerprint, duplicate_count):
    subset = select_subset(open_source(real_data / name), True, 1000)
    assert (subset.fingerprint, subset.duplicate_count) == (fingerprint, duplicate_count)

import csv
import shutil
from collections import Counter

import pytest

from tests.support import SYNSETS, write_synset_dataset
from texbias import InputError
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.image_directory import DirectorySource
from texbias.data.sources.synsets import SUPERCLASS_BY_SYNSET, list_output_superclasses

CAT, OTHER_CAT, DOG, AIRPLANE, FISH = SYNSETS


def test_superclass_is_sampled_evenly_from_synsets(dataset_path):
    subset = select_subset(DirectorySource(dataset_path), False, 16)
    assert Counter(subset.listings["train"].classes) == {CAT: 8, OTHER_CAT: 8, DOG: 12, AIRPLANE: 12}
    assert subset.undersized_classes == {"airplane": 12, "dog": 12}
    assert FISH not in subset.listings["val"].classes


def test_other_synsets_compensate_for_small_synset(dataset_path, tmp_path):
    root = shutil.copytree(dataset_path, tmp_path / "copy")
    for file in sorted((root / "train" / CAT).iterdir())[2:]:
        file.unlink()
    counts = Counter(select_subset(DirectorySource(root), False, 10).listings["train"].classes)
    assert (counts[CAT], counts[OTHER_CAT]) == (2, 8)


def test_all_classes_limits_each_synset(dataset_path):
    subset = select_subset(DirectorySource(dataset_path), True, 5)
    assert Counter(subset.listings["train"].classes) == dict.fromkeys(SYNSETS, 5)


def test_subsets_are_nested(dataset_path):
    selections = [
        set(select_subset(DirectorySource(dataset_path), False, count).listings["train"].image_ids)
        for count in (3, 4, 11)
    ]
    assert selections[0] < selections[1] < selections[2]


def test_classes_missing_from_one_split_are_reported(dataset_path, tmp_path):
    root = shutil.copytree(dataset_path, tmp_path / "copy")
    for directory in (f"train/{AIRPLANE}", f"train/{OTHER_CAT}", f"val/{DOG}"):
        shutil.rmtree(root / directory)
    subset = select_subset(DirectorySource(root), False, None)
    assert set(subset.listings["val"].classes) == {CAT, OTHER_CAT}
    assert (subset.untrained_classes, subset.unvalidated_classes) == ([AIRPLANE], ["dog"])


def test_subset_requires_two_superclasses(tmp_path):
    source = DirectorySource(write_synset_dataset(tmp_path, classes=(CAT, OTHER_CAT, FISH)))
    with pytest.raises(InputError, match="at least 2 are required"):
        select_subset(source, False, None)


def test_superclass_table_matches_geirhos(real_data):
    rows = list(csv.DictReader((real_data / "imagenet-meta/superclasses.csv").read_text().splitlines()))
    assert {row["wnid"]: row["superclass"] for row in rows} == SUPERCLASS_BY_SYNSET
    lines = (real_data / "imagenet-meta/LOC_synset_mapping.txt").read_text().splitlines()
    synsets = [line[:9] for line in lines]
    assert list_output_superclasses() == [SUPERCLASS_BY_SYNSET.get(synset) for synset in synsets]

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import SYNSETS, write_synset_dataset
from texbias import InputError, Recipe
from texbias.config.components import Component
from texbias.config.options import Options
from texbias.data.loading.staging import stage_subset
from texbias.data.sampling.subset import select_subset, select_validation
from texbias.data.sources.layouts import open_source
from texbias.planning.jobs import create_jobs
from texbias.planning.sources import DataResolver

CSV_LAYOUT = "csv_layout:list_images"


def list_rows(root):
    files = sorted(root.glob("*/*/*.JPEG"))
    return [(str(file.relative_to(root)), file.parts[-3], file.parent.name) for file in files]


def open_rows(root, rows, **options):
    return open_source(root, layout=Component(lambda path: rows), **options)


def write_csv_dataset(dataset_path, root):
    """Copy the images into one directory. Fold 0 is the validation split, and folds 1 to 3 are the rest."""
    root.mkdir()
    lines = ["file,label,fold"]
    for index, (file, split, class_name) in enumerate(list_rows(dataset_path)):
        shutil.copy(dataset_path / file, root)
        lines.append(f"{Path(file).name},{class_name},{0 if split == 'val' else 1 + index % 3}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root


def plan_keys(path, output_directory, *field_sets):
    base = Recipe(data="photos", arch="small_cnn", resolution=8)
    resolver = DataResolver(Options(data=f"photos={path}", out=output_directory))
    return [create_jobs([base.replace(**fields)], resolver)[0].key for fields in field_sets]


def test_key_depends_on_rows_and_not_on_layout(doc_examples, dataset_path, tmp_path):
    root = write_csv_dataset(dataset_path, tmp_path / "flat")
    folds = [{"layout": CSV_LAYOUT, "layout.fold": fold} for fold in (0, 1)]
    first_key, second_key = plan_keys(root, tmp_path, *folds)
    assert [first_key] == plan_keys(dataset_path, tmp_path, {}) != [second_key]

    module = doc_examples / "csv_layout.py"
    module.write_text(module.read_text().replace("== fold", "== fold + 1"))
    assert plan_keys(root, tmp_path, folds[0]) == [second_key]


@pytest.mark.parametrize("stream", [False, True])
def test_folds_of_one_path_are_staged_separately(doc_examples, dataset_path, tmp_path, stream):
    if stream:
        pytest.importorskip("ffcv")
    root, cache = write_csv_dataset(dataset_path, tmp_path / "flat"), tmp_path / "cache"
    for fold in (1, 2):
        source = open_source(root, cache, layout=Component(CSV_LAYOUT, fold=fold))
        subset = select_subset(source, False, 2)
        staged, files = stage_subset(subset, cache, stream).images["val"], subset.listings["val"].image_ids
        if stream:  # FFCV's loader takes seconds to compile, so read its file directly
            pack = open_source(staged.path.parent)
            images = [pack.read_image("val", index) for index in range(len(files))]
        else:
            images = staged.open(torch.device("cpu")).get_array_views()
        for image, file in zip(images, files, strict=True):
            np.testing.assert_array_equal(image, source.read_image("val", file))


@pytest.mark.parametrize("classes", [SYNSETS, ("0", "1", "10")])
@pytest.mark.parametrize(("all_classes", "images_per_class"), [(False, None), (False, 3), (True, 3)])
def test_rows_in_any_order_match_directory(tmp_path, classes, all_classes, images_per_class):
    root = write_synset_dataset(tmp_path, classes, train_count=5, val_count=1)
    rows = [
        (root / file, split, np.int64(name) if name.isdigit() else name)
        for file, split, name in reversed(list_rows(root))
    ]
    actual, expected = (
        select_subset(source, all_classes, images_per_class)
        for source in (open_rows(root, rows), open_source(root, layout=Component("auto")))
    )
    assert actual.fingerprint == expected.fingerprint
    assert actual.source.object_class_map == expected.source.object_class_map


def test_equal_stems_are_selected_independently_of_row_order(tmp_path):
    root = write_synset_dataset(tmp_path, ("cat", "dog"), train_count=4, val_count=1)
    rows = []
    for file, split, name in list_rows(root):
        (directory := root / file.removesuffix(".JPEG")).mkdir()
        rows.append(((root / file).rename(directory / "image.JPEG"), split, name))
    sources = open_rows(root, rows), open_rows(root, rows[::-1]), open_source(root)
    assert len({select_subset(source, False, 2).fingerprint for source in sources}) == 1


def test_files_are_relative_to_parent_of_file_path(dataset_path, tmp_path):
    root = shutil.copytree(dataset_path, tmp_path / "copy")
    (root / "labels.csv").touch()
    sources = open_rows(root / "labels.csv", list_rows(root)), open_source(dataset_path)
    assert len({select_subset(source, False, None).fingerprint for source in sources}) == 1


def test_validation_only_ignores_missing_training_files(dataset_path, tmp_path):
    shutil.copytree(dataset_path / "val", tmp_path / "val")
    source = open_rows(tmp_path, list_rows(dataset_path), validation_only=True)
    assert select_validation(source)[1].tolist() == select_validation(open_source(dataset_path))[1].tolist()


def test_copies_of_training_files_fail_overlap_check(dataset_path, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(dataset_path / "train", tmp_path / split)
    with pytest.raises(InputError, match="48 of the 48 validation images"):
        select_subset(open_rows(tmp_path, list_rows(tmp_path)), False, None)


VALID_ROWS = [("a.png", "train", "cat"), ("b.png", "val", "cat")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, r"returned None\. Expected an iterable of \(file, split, class_name\) rows"),
        ({"a.png": "cat"}, "Expected an iterable"),
        ([], "returned no rows for"),
        (VALID_ROWS[:1], "no rows with the split 'val'"),
        ([("a.png", "cat")], r"row \('a\.png', 'cat'\)\. Expected \(file, split, class_name\)"),
        (["abc"], r"row 'abc'\. Expected \(file, split, class_name\)"),
        ([("a.png", "test", "cat")], "Expected 'train' or 'val' as split"),
        ([(3, "train", "cat")], "Expected a path"),
        ([("missing.png", "train", "cat")], r"Expected a file at .*missing\.png"),
        ([("a.png", "train", float("nan"))], "string or an integer as class_name"),
        ([("a.png", "train", " ")], "non-empty"),
        ([*VALID_ROWS, ("./a.png", "val", "dog")], r"a\.png in both splits"),
        ([*VALID_ROWS, ("a.png", "train", "dog")], r"a\.png twice in the split 'train'"),
        ([*VALID_ROWS, ("c.png", "train", SYNSETS[0])], "mixes ImageNet synsets .* 'cat'"),
    ],
)
def test_invalid_rows_raise_input_error(tmp_path, rows, message):
    for name in "abc":
        (tmp_path / f"{name}.png").touch()
    with pytest.raises(InputError, match=f"The layout __main__:lambda.*{message}"):
        open_rows(tmp_path, rows)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Component("missing_module:list_images"), "Cannot import missing_module:list_images"),
        (Component("csv"), "The layout csv is unknown. Expected module:name"),
        (Component(CSV_LAYOUT, seed=1), rf"{CSV_LAYOUT} must accept the call \(path, seed=1\)"),
        (Component(lambda: []), r"must accept the call \(path\)"),
        (
            Component(CSV_LAYOUT),
            rf"{CSV_LAYOUT} raised FileNotFoundError at csv_layout\.py, line \d+: .*labels",
        ),
    ],
)
def test_invalid_layout_raises_input_error(doc_examples, tmp_path, layout, message):
    with pytest.raises(InputError, match=message):
        open_source(tmp_path, layout=layout)


def test_layouts_require_data_option(tmp_path):
    resolver = DataResolver(Options(out=tmp_path, stimulus_layout=CSV_LAYOUT))
    with pytest.raises(InputError, match=f"^layout={CSV_LAYOUT} requires --data"):
        resolver.get_subset(Recipe(data="demo", layout=CSV_LAYOUT))
    with pytest.raises(InputError, match=f"--stimulus-layout {CSV_LAYOUT} requires --data"):
        resolver.load_stimuli()

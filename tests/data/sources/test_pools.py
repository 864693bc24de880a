import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.data.layouts import write_corrupted_dataset
from tests.support import make_noise_image, save_image
from texbias import InputError
from texbias.cli.main import app
from texbias.data.loading.staging import stage_subset
from texbias.data.sampling.splits import compute_conflict_val_mask, select_split_indices
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source
from texbias.data.sources.stimuli import find_stimuli
from texbias.io.output import OutputDirectory
from texbias.synthetic.corruptions import _apply_corruption, generate_corruptions
from texbias.synthetic.navon import generate_navon


def select_pool(path, split=0):
    return select_subset(open_source(path), False, 1, split)


def run_generate(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False).stdout


def assert_subsample_keeps_classes(labels, task, split):
    full, subsample = (select_split_indices(labels, task, split, fraction, 0).train for fraction in (1, 0.05))
    assert len(subsample) == round(0.05 * len(full))
    for column in (labels.classes["train"], labels.styles["train"]):
        assert set(column[subsample]) == set(column[full])


def test_navon_split_sizes_match_paper(tmp_path):
    assert "3,250" in run_generate("navon", "-o", tmp_path, "--resolution", 64)
    subset = select_pool(tmp_path)
    labels = subset.labels
    shapes, textures = labels.classes["train"], labels.styles["train"]
    assert labels.is_pooled and len(set(subset.digests["train"])) == 3250 and not (shapes == textures).any()
    for split in range(5):
        for task, targets, other_factor in (("shape", shapes, textures), ("texture", textures, shapes)):
            indices = select_split_indices(labels, task, split, 1, 0)
            assert (len(indices.train), len(indices.val)) == (2875, 375)
            assert len(set(targets[indices.train])) == len(set(targets[indices.val])) == 26
            assert len(set(other_factor[indices.val])) == 3
            assert not set(other_factor[indices.val]) & set(other_factor[indices.train])
            assert_subsample_keeps_classes(labels, task, split)
    for file in subset.listings["train"].image_ids[::10]:
        image = subset.source.read_image("train", file)
        assert image.shape == (64, 64, 3) and image.min() < 100
        assert min(image[[0, -1]].min(), image[:, [0, -1]].min()) > 127  # no letter is cropped
    with pytest.raises(InputError, match="already exists"):
        generate_navon(tmp_path)


def test_published_stimuli_split_by_exemplar(real_data):
    subset, stimuli = select_pool(real_data / "cue-conflict"), find_stimuli(real_data / "cue-conflict")
    labels, names = subset.labels, np.array([Path(file).stem for file in subset.listings["train"].image_ids])
    conflicting = stimuli.shapes != stimuli.textures
    columns = stimuli.shapes, stimuli.textures, stimuli.shape_exemplars, stimuli.texture_exemplars
    val_sets = set()
    for split in range(5):
        indices = select_split_indices(labels, "shape", split, 1, 0)
        assert np.array_equal(indices.val, select_split_indices(labels, "texture", split, 1, 0).val)
        assert len(indices.train) + len(indices.val) == 1200 and abs(len(indices.val) - 480) <= 20
        for column in (labels.classes["train"], labels.styles["train"]):
            assert len(set(column[indices.train])) == len(set(column[indices.val])) == 16
        exemplar_columns = np.array([name.split("-") for name in names]).T
        held_out_masks = [~np.isin(exemplars, exemplars[indices.train]) for exemplars in exemplar_columns]
        assert len(set(labels.classes["val"][held_out_masks[0]])) == 16
        assert len(set(labels.styles["val"][held_out_masks[1]])) == 16
        assert np.array_equal(np.flatnonzero(held_out_masks[0] | held_out_masks[1]), indices.val)
        assert_subsample_keeps_classes(labels, "shape", split)
        val_mask = compute_conflict_val_mask(*(column[conflicting] for column in columns), split)
        assert set(stimuli.names[conflicting][val_mask]) == set(names[indices.val])
        val_sets.add(tuple(indices.val))
    assert len(val_sets) == 5


def test_stimulus_class_may_be_named_train_or_contain_hyphen(tmp_path):
    rng = np.random.default_rng(0)
    for shape, texture in itertools.product(("train", "t-shirt"), repeat=2):
        save_image(make_noise_image(0, rng), tmp_path / shape / f"{shape}12-{texture}3.png")
    assert select_pool(tmp_path).labels.styles["val"].tolist() == ["train", "t-shirt"]
    assert find_stimuli(tmp_path).shape_exemplars[0] == "t-shirt12"


def test_pooled_dataset_is_staged_once(tmp_path):
    subset = select_pool(write_corrupted_dataset(tmp_path / "c"))
    data = stage_subset(subset, tmp_path / "cache")
    assert data.images["train"] is data.images["val"] and data.labels.is_pooled
    assert subset.decoded_bytes == data.images["val"].path.stat().st_size == 36 * 4 * 4 * 3
    assert not subset.source.has_versions and select_pool(tmp_path / "c", 3).fingerprint == subset.fingerprint


def test_imagenet_c_has_versions_of_19_classes(tmp_path):
    synsets = [f"n{index:08}" for index in range(40)]
    source = open_source(write_corrupted_dataset(tmp_path, synsets, images_per_class=1))
    first, second = (select_subset(source, False, None, split).labels for split in (0, 1))
    assert source.has_versions and len(first.object_class_map) == len(second.object_class_map) == 19
    assert not first.object_class_map.keys() & second.object_class_map.keys()
    assert all(name == object_class for name, object_class in first.object_class_map.items())
    assert len(set(first.styles["val"][select_split_indices(first, "shape", 0, 1, 0).val])) == 2
    assert len(set(first.classes["val"][select_split_indices(first, "texture", 0, 1, 0).val])) == 2


def test_archive_subdirectories_do_not_change_fingerprint(tmp_path):
    expected = select_pool(write_corrupted_dataset(tmp_path / "flat")).fingerprint
    root = write_corrupted_dataset(
        tmp_path / "grouped", corruptions=("weather/fog", "weather/snow", "extra/frost")
    )
    (root / "weather" / "fog" / ".DS_Store").write_text("")
    (root / "weather.tar").write_text("")
    assert select_pool(root).fingerprint == expected
    shutil.copytree(root / "extra" / "frost", root / "frost")
    with pytest.raises(InputError, match="frost occurs twice"):
        open_source(root)


def test_partially_extracted_imagenet_c_raises_input_error(tmp_path):
    directory = write_corrupted_dataset(tmp_path) / "snow" / "2" / "b"
    shutil.rmtree(directory)
    with pytest.raises(InputError, match="is missing the class b"):
        select_pool(tmp_path)
    directory.mkdir()
    with pytest.raises(InputError, match="b has no images"):
        select_pool(tmp_path)


def test_corruptions_are_resumable_and_deterministic(dataset_path, tmp_path, monkeypatch):
    options = "--classes", 3, "--images-per-class", 1, "--resolution", 32, "--workers", 1
    write, write_budget = OutputDirectory.write_file, iter(range(100))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(
            OutputDirectory, "write_file", lambda *arguments: (next(write_budget), write(*arguments))
        )
        run_generate("corruptions", dataset_path, "-o", tmp_path / "a", *options)
    with pytest.raises(InputError, match="same `texbias generate corruptions` command again"):
        select_pool(tmp_path / "a")
    with pytest.raises(InputError, match="seed was 0, not 1"):
        run_generate("corruptions", dataset_path, "-o", tmp_path / "a", *options, "--seed", 1)
    first, *other_files = sorted(tmp_path.rglob("*.JPEG"))
    content, inodes = first.read_bytes(), [file.stat().st_ino for file in other_files]
    first.unlink()
    assert "285" in run_generate("corruptions", dataset_path, "-o", tmp_path / "a", *options)
    assert len(other_files) == 99 and inodes == [file.stat().st_ino for file in other_files]
    assert first.read_bytes() == content
    subset = select_pool(tmp_path / "a")
    styles = subset.labels.styles["train"]
    assert len(styles) == 285
    assert len(set(styles)) == 19 and len(set(subset.labels.exemplars["train"])) == 3
    pixels = subset.source.read_image("train", subset.listings["train"].image_ids[0])
    for name in set(styles):
        first, second = (_apply_corruption(pixels, name, 3, seed=1) for _ in range(2))
        assert np.array_equal(first, second) and not np.array_equal(first, pixels)
    assert not np.array_equal(*(_apply_corruption(pixels, "impulse_noise", 3, seed) for seed in (1, 2)))
    assert all(_apply_corruption(pixels, "spatter", 1, seed).any() for seed in range(20))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"class_count": 2}, "needs images of 3"), ({"resolution": 16}, "from 32 to 500")],
)
def test_invalid_corruption_options_raise_input_error(dataset_path, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        generate_corruptions(dataset_path, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_corruption_output_inside_input_raises_input_error(dataset_path):
    with pytest.raises(InputError, match="inside the input"):
        generate_corruptions(dataset_path, dataset_path / "val" / "corrupted")


def test_numbered_classes_are_not_detected_as_severities(tmp_path):
    for name in "12":
        save_image(make_noise_image(0, np.random.default_rng(0)), tmp_path / "train" / name / "0.png")
    with pytest.raises(InputError, match="neither val/ nor test/"):
        open_source(tmp_path)

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.layouts import write_stylized_dataset
from tests.support import (
    make_dataset,
    make_worker,
    strip_timing_metrics,
    train_run,
    write_stimuli,
)
from texbias import InputError, Recipe
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source
from texbias.training.loop import TrainingRun
from texbias.training.problem import TrainingProblem

TINY_FIELDS = {"resolution": 8, "steps": 4, "evaluations": 2, "holdout": 0.2, "train_fraction": 0.8}


def load_labels(path):
    return select_subset(open_source(path), False, None).labels


@pytest.fixture(scope="module")
def stylized(tmp_path_factory):
    path = write_stylized_dataset(tmp_path_factory.mktemp("stylized"), styles=("ink", "natural", "oil"))
    labels = load_labels(path)
    problem = TrainingProblem.from_recipe(Recipe(stylized_fraction=0), labels)
    return SimpleNamespace(path=path, labels=labels, problem=problem)


@given(st.floats(0, 1), st.integers(1, 40), st.integers(0, 99), st.integers(0, 10**6))
def test_batch_keeps_content_images_and_fractions_are_nested(stylized, fraction, batch_size, seed, step):
    indices, labels = np.arange(batch_size) % 12, stylized.labels
    recipes = [Recipe(stylized_fraction=value, seed=seed) for value in (0, fraction / 2, fraction, 1)]
    batches = [stylized.problem.select_batch_rows(indices, recipe, step) for recipe in recipes]
    for recipe, rows in zip(recipes, batches, strict=True):
        is_stylized = labels.styles["train"][rows] != "natural"
        assert abs(is_stylized.sum() - recipe.stylized_fraction * batch_size) <= 1
        assert (labels.exemplars["train"][rows] == labels.exemplars["train"][batches[0]]).all()
        assert (rows == np.where(is_stylized, batches[-1], batches[0])).all()
    assert ((batches[1] != batches[0]) <= (batches[2] != batches[0])).all()


def test_mean_ratio_is_exact_and_every_copy_is_used(stylized):
    recipe = Recipe(stylized_fraction=0.1)
    rows = np.stack([stylized.problem.select_batch_rows(np.arange(12), recipe, step) for step in range(2000)])
    is_stylized = stylized.labels.styles["train"][rows] != "natural"
    assert set(is_stylized.sum(1)) == {1, 2} and is_stylized.mean() == pytest.approx(0.1, abs=0.003)
    assert len(np.unique(rows)) == 36


def test_fraction_0_equals_natural_dataset_and_mixture_resumes(stylized, tmp_path):
    shutil.copytree(stylized.path, tmp_path / "natural", ignore=shutil.ignore_patterns("*.png", "*.json"))
    worker = make_worker(write_stimuli(tmp_path / "stimuli"), tmp_path)
    natural, data = (make_dataset(path, tmp_path) for path in (tmp_path / "natural", stylized.path))
    expected = strip_timing_metrics(train_run(natural, worker, **TINY_FIELDS).curve)
    assert strip_timing_metrics(train_run(data, worker, stylized_fraction=0, **TINY_FIELDS).curve) == expected
    mixed = train_run(data, worker, stylized_fraction=0.5, **TINY_FIELDS)
    assert strip_timing_metrics(mixed.curve) != expected

    interrupted = TrainingRun(mixed.recipe, data, worker)
    next(can_checkpoint for can_checkpoint in interrupted.train() if can_checkpoint)
    checkpoint = interrupted.create_checkpoint()
    checkpoint["tensors"] = [tensor.clone() for tensor in checkpoint["tensors"]]
    resumed = TrainingRun(mixed.recipe, data, worker)
    resumed.restore_checkpoint(checkpoint)
    assert resumed.step == 2
    list(resumed.train())
    assert strip_timing_metrics(resumed.curve) == strip_timing_metrics(mixed.curve)


@pytest.mark.parametrize(
    ("removed", "labeling", "message"),
    [
        ("train/cat/natural/0.*", "shape", "1 of its 12 training images do not have exactly one file"),
        ("train/cat/stylized/*", "shape", "6 of its 12 training images have no stylized copy"),
        ("val/*/natural/*", "shape", "no validation images of the style 'natural'"),
        ("stylize.json", "shape", "no stylized copies"),
        ("nothing", "granular", "cannot be combined with labeling=granular"),
    ],
)
def test_unsuitable_dataset_or_labeling_raises_input_error(tmp_path, removed, labeling, message):
    for file in list(write_stylized_dataset(tmp_path).glob(removed)):
        file.unlink()
    with pytest.raises(InputError, match=rf"stylized_fraction=0\.5 .*{message}"):
        TrainingProblem.from_recipe(Recipe(stylized_fraction=0.5, labeling=labeling), load_labels(tmp_path))

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from texbias import InputError
from texbias.data.sampling.labels import Labels
from texbias.data.sampling.splits import compute_conflict_val_mask, select_split_indices
from texbias.data.sources.class_splits import select_split_classes


def map_splits(array):
    return dict.fromkeys(("train", "val"), array)


def create_labels(shape_count, style_count, content_count, **options):
    """Return labels for every combination of shape, content image and style."""
    shape, content, style = np.indices((shape_count, content_count, style_count)).reshape(3, -1)
    object_class_map = {str(name): str(name) for name in range(shape_count)}
    exemplars = map_splits(shape * content_count + content)
    classes, style_names = map_splits(shape.astype(str)), map_splits(style.astype(str))
    return Labels(classes, object_class_map, style_names, exemplars=exemplars, **options)


@pytest.mark.parametrize("task", ["shape", "texture"])
def test_defaults_select_all_images(task):
    labels = Labels({"train": np.array(list("aabb")), "val": np.array(list("ab"))}, {"a": "a", "b": None})
    indices = select_split_indices(labels, task, 0, 1.0, 0.0)
    assert (indices.train.tolist(), indices.val.tolist(), indices.holdout.tolist()) == (
        [0, 1, 2, 3],
        [0, 1],
        [],
    )


@given(
    shape_count=st.integers(3, 8),
    style_count=st.integers(3, 8),
    is_pooled=st.booleans(),
    task=st.sampled_from(["shape", "texture"]),
    split=st.integers(0, 4),
    fractions=st.lists(st.floats(0.15, 1), min_size=2, max_size=2),
    holdout=st.sampled_from([0, 0.1, 0.25, 0.5]),
)
def test_fractions_are_nested_and_keep_every_class(
    shape_count, style_count, is_pooled, task, split, fractions, holdout
):
    labels = create_labels(shape_count, style_count, 20, is_pooled=is_pooled, held_out_class_count=2)
    small, large, full = (
        select_split_indices(labels, task, split * is_pooled, fraction, holdout)
        for fraction in [*sorted(fractions), 1]
    )
    assert set(small.train) <= set(large.train) <= set(full.train)
    assert len(small.train) == round(min(fractions) * len(full.train))
    assert (np.diff(small.train) > 0).all()
    assert np.array_equal(small.val, full.val) and np.array_equal(small.holdout, full.holdout)
    for column in (labels.classes["train"], labels.styles["train"]):
        assert set(column[small.train]) == set(column[full.train])
    indices = np.concatenate([full.train, full.holdout, full.val if is_pooled else []])
    assert sorted(indices) == list(range(shape_count * style_count * 20))

    exemplars, classes = labels.exemplars["train"], labels.classes["train"]
    assert not set(exemplars[full.train]) & set(exemplars[full.holdout])
    for name in set(classes[full.train]):
        assert len(set(exemplars[full.holdout][classes[full.holdout] == name])) == holdout * 20


def test_fraction_is_stratified_and_keeps_rare_class():
    classes = np.repeat(["a", "b", "rare"], [600, 399, 1])
    labels = Labels(map_splits(classes), {name: name for name in classes})
    counts = Counter(classes[select_split_indices(labels, "shape", 0, 0.05, 0.2).train])
    assert counts["rare"] == 1 and abs(counts["a"] - 24) <= 1 and abs(counts["b"] - 16) <= 1


def test_indices_are_pinned():
    """The indices affect results, but are not part of a run's key."""
    indices = select_split_indices(
        create_labels(4, 4, 3, is_pooled=True, held_out_class_count=2), "shape", 1, 0.4, 0.3
    )
    assert indices.train.tolist() == [2, 7, 23, 26, 42, 47]
    assert indices.holdout.tolist() == [10, 11, 18, 19, 30, 31, 38, 39]
    assert indices.val[:4].tolist() == [0, 1, 4, 5]


@given(st.integers(5, 100), st.integers(1, 4))
def test_five_splits_select_different_classes(class_count, count):
    selections = [tuple(select_split_classes(np.arange(class_count), count, split)) for split in range(5)]
    assert len(set(selections)) == 5 and {len(selection) for selection in selections} == {count}
    assert len(np.unique(selections)) == min(class_count, 5 * count)


@pytest.mark.parametrize(
    ("labels", "arguments", "message"),
    [
        (create_labels(4, 2, 5), ("shape", 1, 1, 0), "only split is 0"),
        (create_labels(4, 2, 5), ("shape", 0, 0.05, 0), "selects 2 of 40 .* requires 4"),
        (create_labels(4, 2, 1), ("shape", 0, 1, 0.1), "selects no image"),
        (create_labels(4, 2, 5), ("colour", 0, 1, 0), "shape or texture"),
        (create_labels(4, 2, 5), ("shape", 5, 1, 0), "0 to 4"),
        (create_labels(4, 2, 5), ("shape", 0, float("nan"), 0), "above 0"),
        (create_labels(4, 2, 5), ("shape", 0, 1, 0.6), "0 to 0.5"),
        (
            create_labels(4, 2, 5, is_pooled=True, held_out_class_count=2),
            ("shape", 0, 1, 0),
            "no training image",
        ),
    ],
)
def test_invalid_arguments_raise_input_error(labels, arguments, message):
    with pytest.raises(InputError, match=message):
        select_split_indices(labels, *arguments)


def test_class_with_one_exemplar_raises_input_error():
    shapes, textures = np.array(list("aabb")), np.array(list("bbaa"))
    with pytest.raises(InputError, match="no training image of the shape 'b'"):
        compute_conflict_val_mask(shapes, textures, np.array([1, 2, 1, 1]), np.array([1, 2, 1, 2]), 0)

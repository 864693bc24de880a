from concurrent.futures import ThreadPoolExecutor

import pytest

from texbias import InputError
from texbias.data.sampling.splits import select_split_indices
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.stimuli import find_stimuli
from texbias.synthetic.demo import _ensure_demo_dataset, load_demo_data


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


def test_the_demo_has_styles_and_its_released_fingerprint(cache):
    source, stimuli = load_demo_data(cache)
    subset = select_subset(source, False, 50)
    assert subset.fingerprint == "4be07099749eb09f"
    labels = subset.labels
    assert (labels.get_shape_classes("val") + "-" + labels.styles["val"] == labels.classes["val"]).all()
    assert len(find_stimuli(stimuli).names) == 576


def test_concurrent_callers_generate_the_dataset_once(tmp_path):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(_ensure_demo_dataset, [tmp_path] * 2, ["demo-ood"] * 2)
    assert first == second and len(list(first.rglob("*.bmp"))) == 300


@pytest.mark.parametrize(
    ("name", "shape_count", "style_count", "pooled"),
    [
        ("demo-set3", 6, 2, False),
        ("demo-baseline", 10, 1, False),
        ("demo-ood", 3, 0, False),
        ("demo-conflict", 6, 6, True),
        ("demo-navon", 10, 10, True),
        ("demo-corrupted", 6, 6, True),
    ],
)
def test_built_in_data_supports_every_split_at_five_percent(cache, name, shape_count, style_count, pooled):
    labels = select_subset(load_demo_data(cache, name)[0], False, None).labels
    assert len(labels.object_class_map) == shape_count and labels.is_pooled == pooled
    assert (len(set(labels.styles["train"])) if labels.styles else 0) == style_count
    for split in range(5 if pooled else 1):
        train_indices = select_split_indices(labels, "shape", split, 0.05, 0).train
        assert len(set(labels.classes["train"][train_indices])) == shape_count
        assert len(select_split_indices(labels, "texture", split, 0.05, 0).train) >= style_count


def test_unknown_name_error_suggests_a_match(tmp_path):
    with pytest.raises(InputError, match="Did you mean demo-navon"):
        load_demo_data(tmp_path, "demo-navn")

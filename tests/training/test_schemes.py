"""The labeling schemes, on images whose class is their colour and whose style is their stripes."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score

from tests.support import SYNSETS, make_dataset, make_noise_image, save_image, train_run
from texbias.config.measures import MeasureRequest
from texbias.data.loading.augment import Normaliser
from texbias.data.loading.store import PixelFile
from texbias.measures.tasks import compute_auroc, compute_macro_f1
from texbias.models.build import build_model
from texbias.tracking.details import get_output_classes


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("stylized"), np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 4)):
        for class_index, name in enumerate(SYNSETS[:4]):
            for index in range(count):
                pixels = np.array(make_noise_image(class_index, random, (24, 24)))
                save_image(Image.fromarray(pixels), root / split / name / "natural" / f"{index}.png")
                pixels[::3] //= 4
                save_image(Image.fromarray(pixels), root / split / name / "stylized" / f"{index}.png")
    (root / "stylize.json").write_text(json.dumps({"format": 1, "complete": True}))
    return make_dataset(root, tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize(
    ("labeling", "outputs", "readouts"),
    [("shape", 3, (0, 1)), ("texture", 2, (1, 0)), ("granular", 6, (0, 0)), ("multilabel", 5, (0, 0))],
)
def test_each_scheme_is_scored_on_all_three_tasks(data, worker, labeling, outputs, readouts):
    run = train_run(data, worker, labeling=labeling, crop="none", batch_size=24, steps=100)
    result, final = run.get_result(), run.curve[-1][1]
    assert len(result.outputs) == outputs and final["task_accuracy"] == 1
    assert (final["shape_task_readout"], final["texture_task_readout"]) == readouts
    for task in ("shape", "texture", "granular"):
        assert final[f"{task}_task_accuracy"] > 0.7 and final[f"{task}_task_f1"] > 0.7
    assert final["val_accuracy"] == final["shape_task_accuracy"]
    assert math.isnan(final["shape_bias"]) == (labeling == "texture")
    objects = worker.get_problem(run.recipe, data).head.output_objects
    assert get_output_classes(tuple(result.outputs), labeling) == tuple(name or "" for name in objects)


def test_auroc_uses_the_max_logit_and_is_recomputed_for_new_ood_images(data, worker, tmp_path):
    run = train_run(data, worker, labeling="granular", crop="none", batch_size=24, steps=100)
    val = data.images["val"]
    greys = [np.full((24, 24, 3), level, np.uint8) for level in range(80, 170, 10)]
    grey = PixelFile.load_or_write(tmp_path / "grey.pixels", greys)
    scores = []
    for name, images in (("same", val), ("same", grey), ("grey", grey)):
        list(run.compute_measures(MeasureRequest(ood_fingerprint=name), images))
        scores.append(run.curve[-1][1]["ood_auroc"])
    model = build_model("small_cnn", 6, 24).eval()
    model.load_state_dict(run.copy_weights())
    cpu = torch.device("cpu")
    val_scores, ood_scores = (
        model(Normaliser(cpu)(torch.stack(list(images.open(cpu))))).amax(1) for images in (val, grey)
    )
    expected = roc_auc_score(
        [1] * len(val_scores) + [0] * len(ood_scores), [*val_scores.tolist(), *ood_scores.tolist()]
    )
    assert scores == [0.5, 0.5, pytest.approx(expected)] and expected != 0.5


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=1, max_size=30))
def test_macro_f1_and_auroc_match_scikit_learn(pairs):
    decisions, labels = np.array(pairs).T
    expected = f1_score(labels, decisions, labels=np.unique(labels), average="macro", zero_division=0)
    assert compute_macro_f1(decisions.astype(str), labels.astype(str)) == pytest.approx(expected)
    scores = np.concatenate([decisions, labels])
    assert compute_auroc(decisions, labels) == pytest.approx(
        roc_auc_score(np.arange(len(scores)) < len(labels), scores)
    )

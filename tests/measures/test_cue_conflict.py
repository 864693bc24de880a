import csv
import json
import math
import os
import shutil

import numpy as np
import pytest
import torch

from tests.support import run_cli_in_process
from texbias import InputError
from texbias.data.sources.stimuli import find_stimuli
from texbias.measures import cue_conflict
from texbias.measures.decisions import compute_balanced_accuracy, predict_classes


def test_sum_and_mean_mappings_differ_as_defined():
    logits = torch.tensor([[0.2, 0.2, 0.3, 0.3]]).log()
    outputs = ["dog", "dog", "cat", None]
    assert predict_classes(logits, outputs, {"cat", "dog"}, "sum") == ["dog"]
    assert predict_classes(logits, outputs, {"cat", "dog"}, "mean") == ["cat"]


def test_large_logit_outside_the_classes_causes_no_underflow():
    logits = torch.tensor([[0.0, 1.0, 2000.0]])
    assert predict_classes(logits, ["cat", "dog", None], {"cat", "dog"}) == ["dog"]


def test_balanced_accuracy_weights_classes_equally():
    assert compute_balanced_accuracy(np.array(list("aaaa")), np.array(list("aaab"))) == 0.5


def test_only_conflicts_between_known_classes_are_scored(stimuli):
    stimulus_set = find_stimuli(stimuli)
    decisions = np.where(stimulus_set.shapes == "cat", stimulus_set.shapes, stimulus_set.textures)
    assert cue_conflict.score_decisions(stimulus_set, decisions, {"cat", "dog", "airplane"}) == {
        "shape_hits": 6,
        "texture_hits": 12,
        "stimuli_scored": 18,
        "shape_bias": 1 / 3,
        "shape_accuracy": 1 / 3,
        "texture_accuracy": 2 / 3,
    }


def test_shape_bias_is_nan_without_hits(stimuli):
    stimulus_set = find_stimuli(stimuli)
    scores = cue_conflict.score_decisions(
        stimulus_set, np.full(len(stimulus_set.names), "oven"), {"cat", "dog"}
    )
    assert math.isnan(scores["shape_bias"]) and scores["shape_accuracy"] == 0
    scores, _ = cue_conflict.score_logits(
        torch.zeros(len(stimulus_set.names), 2), ["cat", "frog"], stimulus_set
    )
    assert math.isnan(scores["shape_accuracy"]) and scores["stimuli_scored"] == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cat/cat1-dog1 copy.png", "not named"),
        ("cat/cat1-dog1.jpg", "twice"),
        ("dog/cat9-dog1.png", "another"),
    ],
)
def test_ambiguous_stimulus_name_raises_input_error(stimuli, tmp_path, name, message):
    (shutil.copytree(stimuli, tmp_path / "copy") / name).touch()
    with pytest.raises(InputError, match=message):
        find_stimuli(tmp_path / "copy")


@pytest.mark.parametrize(("network", "hits"), [("resnet50", (162, 572)), ("vgg16", (84, 828))])
def test_published_decisions_give_the_published_hits(real_data, network, hits):
    stimulus_set = find_stimuli(real_data / "cue-conflict")
    rows = csv.DictReader(next(real_data.glob(f"observers/*{network}*")).read_text().splitlines())
    decision_by_name = {row["imagename"].rpartition("_")[2][:-4]: row["object_response"] for row in rows}
    decisions = np.array([decision_by_name[name] for name in stimulus_set.names])
    scores = cue_conflict.score_decisions(stimulus_set, decisions, stimulus_set.classes)
    assert (scores["shape_hits"], scores["texture_hits"], scores["stimuli_scored"]) == (*hits, 1200)


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads weights")
@pytest.mark.parametrize(
    ("stride", "expected_hits", "tolerance"),
    # The sample's counts are from the decisions of the full set, which takes a minute on one core.
    [(13, (14, 51), 1), pytest.param(1, (170, 629), 3, marks=pytest.mark.cluster)],
)
def test_eval_gives_the_known_answer(real_data, tmp_path, stride, expected_hits, tolerance):
    for path in sorted(real_data.glob("cue-conflict/*/*.png"))[::stride]:
        shutil.copy(path, tmp_path)
    completed = run_cli_in_process("eval", "timm:resnet18.a1_in1k", "--stimuli", tmp_path, "--json")
    (record,) = json.loads(completed.stdout)
    assert (record["shape_hits"], record["texture_hits"]) == pytest.approx(expected_hits, abs=tolerance)
    assert record["mapping"] == "sum"

"""Checkpoints as training code saves them."""

import argparse
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from texbias import InputError
from texbias.config.components import Component
from texbias.evaluation import evaluate
from texbias.evaluation.model_resolver import CheckpointOptions, load_named_models
from texbias.models.build import build_model
from texbias.models.published import load_external_weights

ARCH = Component("timm:test_resnet")


def create_state(seed):
    torch.manual_seed(seed)
    state = build_model(ARCH, 16, 32).state_dict()
    return {
        name: value + torch.rand_like(value) / 9 if value.ndim else value for name, value in state.items()
    }


def add_prefix(prefix, state):
    return {prefix + name: value for name, value in state.items()}


STATE, OTHER_STATE = create_state(0), create_state(1)
BACKBONE = {name: value for name, value in STATE.items() if not name.startswith("fc.")}
HALF = {"mean": [0.5] * 3, "std": [0.5] * 3}
NORMALISED = add_prefix("model.", STATE) | {
    "normalizer.new_mean": torch.tensor([0.1, 0.2, 0.3])[:, None, None],
    "normalizer.new_std": torch.tensor([0.4, 0.5, 0.6])[:, None, None],
}
METADATA = {
    "accuracy": np.float64(0.7),
    "history": [np.arange(300.0), np.float32(1)],
    "output": Path("runs/a"),
    "args": argparse.Namespace(directory=Path("data"), lr=np.float32(0.1)),
    "loss": torch.ones(()),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}},
}
FORMS = {
    "backbone": {"state_dict": add_prefix("backbone.", STATE) | {"criterion.weight": torch.ones(16)}},
    "net": add_prefix("net.", STATE),
    "encoder": {"model": add_prefix("module.encoder.", STATE) | {"projector.weight": torch.ones(8, 96)}},
    "averaged": {"n_averaged": torch.tensor(5)} | add_prefix("module.", STATE),
    "auxiliary": STATE | {"aux_head.weight": torch.ones(16, 8)},
    "profiled": STATE | {"total_ops": torch.zeros(1), "layer1.0.total_params": torch.zeros(1)},
    "metadata": {"model": STATE} | METADATA,
    "flat_metadata": STATE | {"epoch": 3},
    "nested": {"training": {"weights": STATE}, "discriminator": {"weight": torch.ones(1)}},
    "beside_other_network": {"model": {"weight": torch.ones(1)}, "classifier": STATE},
    "sequence": [STATE, {"epoch": 3}],
    "duplicate": {"last": STATE, "best": STATE},
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_file(content, entry="", is_zip=True, arch=ARCH, **options):
    torch.save(content, "w.pt", _use_new_zipfile_serialization=is_zip)
    checkpoint = CheckpointOptions(arch, 32, **options)
    ((label, classifier),) = load_named_models(f"w.pt{entry}", checkpoint, Path(), False)
    return label, classifier


def assert_has_state(classifier, expected):
    torch.testing.assert_close(dict(classifier.model.state_dict()), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize(("form", "is_zip"), [*((form, True) for form in FORMS), ("metadata", False)])
def test_each_form_loads_the_plain_state_dict(form, is_zip):
    assert_has_state(load_file(FORMS[form], is_zip=is_zip, **HALF)[1], STATE)


@pytest.mark.cluster
def test_any_nesting_and_prefix_loads():
    names = st.lists(st.sampled_from(["module", "model", "net", "layer1", "fc", "0", "trunk"]), max_size=3)

    @settings(max_examples=25)
    @given(names, names)
    def check_loaded_state(entries, prefix_parts):
        content = add_prefix("".join(f"{part}." for part in prefix_parts), STATE)
        for entry in entries:
            content = {entry: content, "epoch": 1}
        assert_has_state(load_file(content, **HALF)[1], STATE)

    check_loaded_state()


def test_robustness_layout_uses_its_own_normaliser():
    content = {"model": add_prefix("module.", NORMALISED | add_prefix("attacker.", NORMALISED))}
    label, classifier = load_file(content)
    assert_has_state(classifier, STATE)
    expected = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)
    assert (label, (classifier.mean, classifier.std)) == ("w.pt", expected)
    assert load_external_weights("w.pt", ARCH, 32).statistics == expected
    with pytest.raises(InputError, match="has its own normalisation"):
        load_file(content, **HALF)


def build_densenet(output_count):
    return torchvision.models.DenseNet(4, (2, 2), 4, num_classes=output_count)


def test_old_densenet_keys_load():
    state = build_densenet(16).state_dict()
    old_state = {re.sub(r"(layer\d\.(?:norm|conv))(\d)", r"\1.\2", k): v for k, v in state.items()}
    assert old_state.keys() != state.keys()
    assert_has_state(load_file(old_state, arch=build_densenet)[1], state)


@pytest.mark.parametrize(
    ("content", "entries"),
    [
        ({"student": STATE, "teacher": OTHER_STATE}, ("student", "teacher")),
        (add_prefix("q.", STATE) | add_prefix("k.", OTHER_STATE), ("q", "k")),
        (
            {"state_dict": add_prefix("module.q.", STATE) | add_prefix("module.k.", OTHER_STATE)},
            ("state_dict.q", "state_dict.k"),
        ),
    ],
)
def test_two_candidates_are_named_and_each_can_be_selected(content, entries):
    with pytest.raises(InputError, match=f"Give w.pt:{entries[0]} or w.pt:{entries[1]}"):
        load_file(content, **HALF)
    for entry, expected in zip(entries, (STATE, OTHER_STATE), strict=True):
        assert_has_state(load_file(content, f":{entry}", **HALF)[1], expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (add_prefix("net.", STATE | {"layer1.1.conv1.weight": torch.ones(1)}), "has unexpected key layer1.1"),
        (add_prefix("net.", dict(list(STATE.items())[1:])), "is missing key conv1"),
        (BACKBONE | {"fc.weight": STATE["fc.weight"]}, "is missing key fc.bias"),
        (STATE | {"bn1.weight": torch.ones(1)}, "different shape for bn1.weight"),
        (add_prefix("net.", STATE) | {"head.weight": torch.ones(3, 16)}, "key head.weight.*give w.pt:net"),
        (add_prefix("net.", STATE) | {"ema.0": torch.ones(3, 3)}, "key ema.0"),
        (NORMALISED | {"normalizer.new_mean": torch.full([3], 120.0)}, "for pixels from 0 to 1"),
        ({"model": STATE, "loss": nn.MSELoss()}, "such as torch.nn.modules.loss.MSELoss"),
        ({"epoch": 1}, "is not a state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(content, message):
    with pytest.raises(InputError, match=message):
        load_file(content, **HALF)


def test_backbone_gets_measures_and_works_as_init(stimuli):
    content = add_prefix("encoder_q.", BACKBONE | {"fc.0.weight": torch.ones(8, 96)})
    assert_has_state(load_file(content, **HALF)[1], BACKBONE)
    assert load_external_weights("w.pt", ARCH, 32).state_dict.keys() == BACKBONE.keys()
    torch.save(STATE, "whole.pt")
    checkpoint = CheckpointOptions(ARCH, 32, **HALF)
    backbone, whole = evaluate(
        ["w.pt", "whole.pt"], stimuli, checkpoint=checkpoint, measures="neighbours"
    ).to_records()
    assert backbone["neighbour_shape_match/features"] == whole["neighbour_shape_match/features"]
    assert backbone["shape_hits"] is None
    with pytest.raises(InputError, match=r"has no head.*Give --data"):
        evaluate("w.pt", stimuli, checkpoint=checkpoint)

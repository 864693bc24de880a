import json
import random
import sys

import numpy as np
import pytest
import torch

from tests.support import make_dataset, make_worker, run_cli_in_process, train_run, write_doc_examples
from tests.sweep.conftest import empty_database_path, output_directory, workspace  # noqa: F401 - fixtures
from tests.sweep.workspace import count_planned_jobs
from texbias import InputError
from texbias.config.components import Component, import_component
from texbias.config.measures import MeasureRequest, list_user_measure_names, parse_measure
from texbias.data.sources.stimuli import find_stimuli
from texbias.evaluation import evaluate, load_model
from texbias.measures.registry import is_measure_metric, validate_measures
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.classifier import Classifier
from texbias.tracking.table import RUN_TABLE_COLUMNS

SPARSITY = "my_measures:compute_sparsity"

NETWORK_SOURCE = """
from torch import nn

def build_network(output_count, width=2):
    layers = nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(width, output_count))
"""


@pytest.fixture
def example_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write_doc_examples("measures.md", tmp_path)[0]
    sys.modules.pop("my_measures", None)


def test_all_forms_of_a_measure_have_one_spec(example_path):
    compute_sparsity = import_component(SPARSITY)
    forms = (
        f" {SPARSITY}(threshold = 1.0)",
        Component(SPARSITY, threshold=1),
        Component(compute_sparsity, threshold=1),
    )
    assert {parse_measure(form) for form in forms} == {f"{SPARSITY}(threshold=1)"}
    specs = [parse_measure(form) for form in (compute_sparsity, "probes:features", *forms)]
    assert list(map(parse_measure, specs)) == specs and list_user_measure_names(specs) == [SPARSITY]


def test_eval_computes_the_documented_measures(example_path, dataset_path, stimuli):
    torch.save(build_small_cnn(3).state_dict(), "weights.pt")
    measures = SPARSITY, f"{SPARSITY}(layer='pre-pool',threshold=1)", "my_measures:compute_inverted_agreement"
    command = ["eval", "weights.pt", "--arch=small_cnn", "--resolution=16", "--classes=cat,dog,airplane"]
    command += ["--stimuli", stimuli, "--data", dataset_path, *(f"--measure={text}" for text in measures)]
    (record,) = json.loads(run_cli_in_process(*command, "--json").stdout)
    expected = ["sparsity", "sparsity/layer_pre-pool/threshold_1", "inverted_agreement"]
    assert list(filter(is_measure_metric, record)) == expected
    assert 0 <= record[expected[0]] < record[expected[1]] <= 1
    assert not any(map(is_measure_metric, [*RUN_TABLE_COLUMNS, "error_consistency_low"]))


def test_editing_a_measure_replaces_its_metrics_without_training(workspace, example_path):  # noqa: F811
    measures = [SPARSITY, Component(SPARSITY, threshold=1e6), "my_measures:compute_inverted_agreement"]
    example_path.write_text(example_path.read_text() + NETWORK_SOURCE)
    axes = {"arch": ["my_measures:build_network"], "arch.width": [5]}
    assert count_planned_jobs(workspace.run_sweep(axes=axes, measures=measures).plan) == {"jobs_to_train": 1}
    before = workspace.read_runs().iloc[0]
    assert before.sparsity < before["sparsity/threshold_1000000"] == 1
    loaded = load_model(f"a/{before.key}", workspace.output_directory)
    assert loaded.model[0].out_channels == 5
    assert evaluate(loaded, "stimuli", measures=SPARSITY).table.sparsity[0] == before.sparsity
    assert count_planned_jobs(workspace.plan_sweep(axes=axes, measures=measures)) == {"completed_jobs": 1}

    example_path.write_text(
        example_path.read_text().replace('"sparsity": (activations <=', '"density": (activations >')
    )
    assert count_planned_jobs(workspace.run_sweep(axes=axes, measures=measures[:2]).plan) == {
        "jobs_to_score": 1
    }
    after = workspace.read_runs().iloc[0]
    expected = ["density", "density/threshold_1000000", "inverted_agreement"]
    assert list(filter(is_measure_metric, after.index)) == expected
    assert after.density == pytest.approx(1 - before.sparsity)
    assert (after.weights, after.seconds) == (before.weights, before.seconds)
    assert count_planned_jobs(workspace.plan_sweep(axes=axes, measures=measures)) == {"completed_jobs": 1}

    with pytest.raises(InputError, match="must return a dict"):
        workspace.prepare_sweep(measures=lambda context: 1)


def test_two_versions_of_a_measure_are_never_in_one_table(workspace, example_path):  # noqa: F811
    def run_version(value, seed):
        example_path.write_text(f"def measure(context): return {{'score': {value}}}")
        workspace.run_sweep(axes={"seed": seed}, measures="my_measures:measure")
        return workspace.read_runs().score.fillna(0).tolist()

    assert run_version(1, seed=0) == [1]
    assert run_version(100, seed=1) == [0, 100]
    status = run_cli_in_process("status", "a", "--out", workspace.output_directory).stdout
    assert "score" in status and " 100 " in status
    assert run_version(1, seed=0) == [1, 0]


def test_a_measure_cannot_affect_the_run_or_other_measures(dataset_path, stimuli, tmp_path):
    def summarise_inputs(context, repeat=0):
        return {
            "logit": context.compute_logits([*context.stimulus_pixels, *context.val_pixels]).sum(),
            "cats": sum(
                map(np.count_nonzero, (context.stimuli.shapes == "cat", context.val_labels == "cat"))
            ),
            "random_sum": torch.rand(()) + np.random.rand() + random.random(),
        }

    def overwrite_inputs(context):
        for tensor in (*context.model.parameters(), *context.stimulus_pixels, *context.val_pixels):
            tensor.zero_()
        context.stimuli.shapes[:], context.val_labels[:] = "dog", "dog"
        return {"was_training": context.model.training}

    run = train_run(make_dataset(dataset_path, tmp_path), make_worker(stimuli, tmp_path), steps=2)
    weights, random_state = run.copy_weights(), torch.get_rng_state()
    measures = summarise_inputs, overwrite_inputs, Component(summarise_inputs, repeat=1)
    list(run.compute_measures(MeasureRequest(measure_specs=tuple(map(parse_measure, measures)))))
    metrics = run.curve[-1][1]
    assert all(metrics[name] == metrics[f"{name}/repeat_1"] for name in ("logit", "cats", "random_sum"))
    assert (metrics["cats"], metrics["was_training"]) == (20, 0)
    torch.testing.assert_close(run.copy_weights(), weights, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)

    # A measure that returns an existing name replaces the measure that owned it.
    request = MeasureRequest(measure_specs=(parse_measure(measures[0]),))
    list(run.compute_measures(MeasureRequest(measure_specs=(parse_measure(lambda context: {"cats": 3}),))))
    assert metrics["cats"] == 3 and "logit" not in metrics and "logit/repeat_1" in metrics
    assert request.get_missing_measures("finished", metrics, run.get_result().environment) == request


def create_constant_measure(result):
    return lambda context: result


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        ("sparsity", "Unknown measure 'sparsity'.*module:name"),
        ("probe:layer3", r"not built in \(probes, .*No module named 'probe'"),
        ("my_measures:missing", "has no attribute 'missing'"),
        (f"{SPARSITY}(size=3)", r"must accept the call \(context, size=3\)"),
        ("probes(size=3)", r"must accept the call \(context, size=3\)"),
        (lambda: {"a": 1}, r"must accept the call \(context\)"),
        (f"{SPARSITY}(layer='layer9')", r"my_measures\.py:\d+: The network has no layer 'layer9'"),
        (lambda context: context.missing, "raised AttributeError"),
        (create_constant_measure(0.5), "must return a dict of numbers.*not float"),
        (create_constant_measure({}), "not an empty dict"),
        (create_constant_measure({"a": torch.ones(2)}), r"one number for 'a', not Tensor of shape \(2,\)"),
        (create_constant_measure({"a": "1"}), "one number for 'a', not str"),
        (create_constant_measure({1: 1}), "must be strings"),
        *[
            (create_constant_measure({name: 1}), "MLflow accepts")
            for name in ("", "a%", "a//b", "/a", "a" * 251)
        ],
        *[
            (create_constant_measure({name: 1}), "built-in column")
            for name in ("lr", "shape_bias_low", "key")
        ],
        (create_constant_measure({"probe_a": 1}), "reserved"),
    ],
    ids=lambda value: value if isinstance(value, str) else "function",
)
def test_invalid_measure_raises_input_error(example_path, stimuli, measure, message):
    with pytest.raises(InputError, match=message):
        validate_measures(parse_measure(measure), build_small_cnn(3), 8, find_stimuli(stimuli))


def test_duplicate_metric_name_raises_input_error(example_path, stimuli):
    specs = [SPARSITY, parse_measure(create_constant_measure({"sparsity": 1}))]
    with pytest.raises(InputError, match="both return 'sparsity'"):
        validate_measures(specs, build_small_cnn(3), 8, find_stimuli(stimuli))


def test_a_measure_that_needs_all_stimuli_is_valid(stimuli):
    def compute_class_spread(context):
        assert context.output_classes == [None] * 3
        return {"spread": context.compute_logits(context.stimulus_pixels).view(4, 12, 3).mean(1).std()}

    model = build_small_cnn(3)
    validate_measures(parse_measure(compute_class_spread), model, 8, find_stimuli(stimuli))
    assert evaluate(Classifier(model, 8), stimuli, measures=compute_class_spread).table.spread[0] > 0

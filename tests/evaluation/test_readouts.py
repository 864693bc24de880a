"""Readouts fitted on a backbone, and models that a function returns."""

import io

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.evaluation.benchmark_files import write_benchmark
from texbias import InputError, evaluate_benchmark
from texbias.evaluation import evaluate
from texbias.evaluation.fitted_readout import NeighbourHead, fit_linear_head
from texbias.evaluation.model_resolver import CheckpointOptions, load_named_models
from texbias.models.published import load_external_weights

SOURCE = """
import torch
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.classifier import Classifier

def create_backbone():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())

def create_classifier(seed=0):
    torch.manual_seed(seed)
    return Classifier(build_small_cnn(2), 24, (0.5,) * 3, (0.25,) * 3, ["cat", "dog"])

def create_text():
    return "text"
"""


@pytest.fixture(scope="module", autouse=True)
def user_module(tmp_path_factory):
    (directory := tmp_path_factory.mktemp("functions")).joinpath("readout_models.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        yield


@pytest.mark.parametrize(
    ("create_head", "reference"),
    [
        (fit_linear_head, make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8))),
        (NeighbourHead, KNeighborsClassifier(20, metric="cosine", weights=lambda x: np.exp(-x / 0.07))),
    ],
)
def test_head_agrees_with_scikit_learn(create_head, reference):
    generator, targets = torch.Generator().manual_seed(0), torch.arange(120) % 3
    features = torch.randn(120, 6, generator=generator) * torch.logspace(-1, 1, 6) + targets[:, None] + 2
    features[:, 0] = 1
    actual = create_head(features[:90], targets[:90], 3)(features[90:]).softmax(1).detach()
    expected = reference.fit(features[:90].numpy(), targets[:90].numpy()).predict_proba(features[90:].numpy())
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_linear_head_needs_no_square_matrix_of_the_feature_count():
    features, targets = torch.eye(2).repeat(1, 100_000), torch.arange(2)
    assert torch.equal(fit_linear_head(features, targets, 2)(features).argmax(1), targets)


@pytest.mark.parametrize(("readout", "kind"), [(None, "linear"), ("knn", "knn")])
def test_backbone_gets_a_marked_readout(dataset_path, stimuli, readout, kind):
    checkpoint = CheckpointOptions(resolution=24, readout=readout, readout_images=4)
    model = "readout_models:create_backbone"
    (record,) = evaluate(model, stimuli, data=dataset_path, checkpoint=checkpoint).to_records()
    assert (record["model"], record["readout"]) == (f"{model} ({kind} readout)", kind)
    assert record["readout_images"] == 4 * record["val_classes"]
    assert record["val_accuracy"] == 1  # the classes differ in colour


def test_human_benchmark_scores_each_readout_and_marks_its_classes(dataset_path, tmp_path):
    options = {"stimuli": write_benchmark(tmp_path / "toolbox", ["edge"]), "data": dataset_path}
    for index, kind in enumerate(("linear", "knn"), start=1):
        checkpoint = CheckpointOptions(resolution=24, readout=kind, readout_images=4)
        model = "readout_models:create_backbone"
        row = evaluate_benchmark(model, checkpoint=checkpoint, out=tmp_path, **options).table.iloc[1]
        assert (row.model, row.readout, row.ood_accuracy) == (f"{model} ({kind} readout)", kind, 1)
        assert "3 of 16 classes" in row.partial
        assert len(list((tmp_path / "cache/decisions").iterdir())) == index


def test_terminal_displays_the_progress_of_each_pass(dataset_path, stimuli, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    checkpoint = CheckpointOptions(resolution=8, readout_images=1)
    evaluate("readout_models:create_backbone", stimuli, data=dataset_path, checkpoint=checkpoint)
    for description in ("Fitting the readout", "Validation images", "Stimuli"):
        assert description in terminal.getvalue()


def test_function_gives_a_model_and_initial_weights(tmp_path):
    name = "readout_models:create_classifier(seed=1)"
    ((label, classifier),) = load_named_models(name, CheckpointOptions(), tmp_path)
    assert (label, classifier.resolution, classifier.std) == (name, 24, (0.25,) * 3)
    weights = load_external_weights(name, "small_cnn", 24)
    torch.testing.assert_close(weights.state_dict, dict(classifier.model.state_dict()))
    assert weights.statistics == ((0.5,) * 3, (0.25,) * 3)
    with pytest.raises(InputError, match="is not the network that arch=small_alexnet builds"):
        load_external_weights(name, "small_alexnet", 24)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("readout_models:create_text", "returned a str"),
        ("readout_models:missing", "Cannot import"),
        ("readout_models:create_classifier(seed='a')", "raised ValueError"),
        ("missing.pt:model", "no such file"),
    ],
)
def test_invalid_function_raises_input_error(stimuli, name, message):
    with pytest.raises(InputError, match=message):
        evaluate(name, stimuli)

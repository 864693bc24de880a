import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from mlflow.utils.validation import _validate_metric_name
from typer.testing import CliRunner

from tests.support import make_noise_image, save_image
from texbias import InputError
from texbias.cli.main import app
from texbias.config.components import Component
from texbias.config.measures import parse_measure
from texbias.data.loading.augment import Normaliser
from texbias.data.sources.decode import decode_image
from texbias.data.sources.stimuli import find_stimuli
from texbias.data.stylize_record import RecordRow, write_record
from texbias.evaluation import evaluate
from texbias.measures.context import MeasureContext
from texbias.measures.registry import is_measure_metric, run_measures, validate_measures
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.classifier import Classifier

CLASSES = ("cat", "dog", "oven")


@pytest.fixture(scope="module")
def colour_stimuli(tmp_path_factory):
    """Stimuli whose colour encodes their texture class, with no information about their shape."""
    root, random = tmp_path_factory.mktemp("colour_stimuli"), np.random.default_rng(0)
    for shape, i, (kind, texture), j in itertools.product(CLASSES, "123", enumerate(CLASSES), "123"):
        save_image(
            make_noise_image(kind, random, (64, 64)).resize((16, 16)), root / f"{shape}{i}-{texture}{j}.png"
        )
    return root


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("texbias.measures.probe_training.EPOCHS", 10)
    torch.manual_seed(0)
    return build_small_cnn(3).eval()


def test_specs_are_normalised_and_validated(model, colour_stimuli, tmp_path):
    assert parse_measure(" Neighbors: layer1.0 :pre-pool:layer1.0") == "neighbours:layer1.0:pre-pool"
    assert parse_measure(Component("probes", layers="5:features")) == "probes:5:features"
    for text, message in (("probe", "Did you mean probes"), ("probes:", "NAME"), ("probes:a,b", "NAME")):
        with pytest.raises(InputError, match=message):
            parse_measure(text)
    with pytest.raises(InputError, match=r"probes:prepool.*Did you mean pre-pool"):
        validate_measures("probes:prepool", model, 16, find_stimuli(colour_stimuli))
    for name in ("cat1-dog1.png", "dog1-cat1.png"):
        shutil.copy(colour_stimuli / name, tmp_path)
    for spec in ("probes", "neighbours", "dimensionality"):
        with pytest.raises(InputError, match=f"Cannot measure {spec}"):
            validate_measures(spec, model, 16, find_stimuli(tmp_path))


def test_builtin_measures_share_one_pass_and_detect_texture(model, colour_stimuli):
    stimuli, batch_sizes = find_stimuli(colour_stimuli), []
    pixels = torch.from_numpy(np.stack([decode_image(file) for file in stimuli.paths]))
    context = MeasureContext(model, 16, Normaliser(torch.device("cpu")), stimuli, pixels.split(20))
    model.register_forward_hook(lambda _model, _inputs, logits: batch_sizes.append(len(logits)))
    state = torch.get_rng_state()
    results = run_measures(["probes", "neighbours", "dimensionality", "dimensionality:5"], context)
    actual = {name: value for metrics in results.values() for name, value in metrics.items()}

    assert sum(batch_sizes) == 1 + len(pixels) and torch.equal(state, torch.get_rng_state())
    for name, value in actual.items():
        _validate_metric_name(name)
        assert is_measure_metric(name) and type(value) is float and np.isfinite(value)
    # The texture rules out one shape of the three, so chance is a half.
    assert actual["probe_texture_accuracy/pre-pool"] > 0.95 > 0.7 > actual["probe_shape_accuracy/features"]
    assert actual["neighbour_texture_match/features"] + actual["neighbour_both_match/features"] > 0.8
    assert actual["islam_texture_score"] > 0.8 > 0 > actual["islam_shape_score"]
    for suffix, width in (("", 128), ("/5", 32)):
        units = [actual[f"adaba_{factor}_units{suffix}"] for factor in ("shape", "texture", "residual")]
        assert sum(units) == pytest.approx(width)
    assert 3 <= actual["adaba_shape_partners"] < actual["adaba_texture_partners"] <= 81
    assert (actual["adaba_images"], actual["adaba_on_stimuli"]) == (81, 1)

    # Duplicates would be each other's partners, and the scores would be 1.
    duplicated = replace(context, val_pixels=[pixels, *pixels.split(30)])
    metrics = run_measures(["dimensionality"], duplicated)["dimensionality"]
    assert (metrics["adaba_images"], metrics["adaba_on_stimuli"]) == (162, 0)
    assert metrics["adaba_shape_score"] == pytest.approx(actual["adaba_shape_score"], abs=1e-4)


def test_eval_measures_classifiers_and_backbones(model, colour_stimuli, dataset_path, tmp_path):
    models = {"backbone": Classifier(model[:-1], 16), "classifier": Classifier(model, 16, classes=CLASSES)}
    actual = evaluate(models, colour_stimuli, data=dataset_path, measures=["neighbours", "dimensionality"])
    backbone, record = actual.to_records()
    (unmeasured,) = evaluate(
        {"classifier": models["classifier"]}, colour_stimuli, data=dataset_path
    ).to_records()
    assert unmeasured.items() <= record.items() and type(record["shape_hits"]) is int
    assert backbone["shape_bias"] is None and [observer.name for observer in actual.observers] == [
        "classifier"
    ]
    assert (
        actual.measure_table.backbone.tolist() == actual.measure_table.classifier.tolist()
        and record["adaba_images"] == 16
    )

    torch.save(model.state_dict(), tmp_path / "weights.pt")
    options = [
        "--arch",
        "small_cnn",
        "--resolution",
        16,
        "--stimuli",
        colour_stimuli,
        "--measure",
        "neighbours",
    ]
    command = ["eval", *map(str, [tmp_path / "weights.pt", *options])]
    printed, as_json = (CliRunner().invoke(app, command + flags).stdout for flags in ([], ["--json"]))
    name = "neighbour_texture_match/features"
    assert json.loads(as_json)[0][name] == record[name]
    assert f"{name} (%) {100 * record[name]:.1f}" in " ".join(printed.split())


def test_pairs_are_read_from_a_stylized_dataset(model, colour_stimuli, tmp_path):
    """Here the colour encodes the content. In the stimuli it encodes the texture."""
    rows, random = [], np.random.default_rng(0)
    for (kind, name), style in itertools.product(enumerate(CLASSES), ("", "a.png", "b.png")):
        rows.append(
            RecordRow(f"{name}-{style}.png", "val", name, "stylized" if style else "natural", name, style)
        )
        save_image(make_noise_image(kind, random), tmp_path / rows[-1].file)
    write_record(tmp_path, rows)
    (actual,) = evaluate(
        Classifier(model, 16), colour_stimuli, measures="dimensionality", pairs=tmp_path
    ).to_records()
    assert actual["islam_shape_score"] > 0.8 > 0 > actual["islam_texture_score"]

    with pytest.raises(InputError, match="--pairs requires"):
        evaluate(model, colour_stimuli, pairs=tmp_path)
    (tmp_path / rows[0].file).unlink()
    with pytest.raises(InputError, match="does not exist"):
        evaluate(model, colour_stimuli, measures="dimensionality", pairs=tmp_path)

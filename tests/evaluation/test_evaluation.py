import argparse
import json
from contextlib import closing

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from tests.support import make_dataset, make_worker, train_run
from texbias import InputError
from texbias.analysis.people import read_human_trials
from texbias.analysis.stats.bootstrap import ExemplarBootstrap
from texbias.cli.main import app
from texbias.data.sources.stimuli import find_stimuli
from texbias.data.sources.synsets import SUPERCLASS_BY_SYNSET
from texbias.evaluation import evaluate, load_model
from texbias.evaluation.model_resolver import CheckpointOptions
from texbias.measures.decisions import predict_classes
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.classifier import Classifier
from texbias.tracking.async_writer import AsyncRunWriter, RunMetadata
from texbias.tracking.details import read_results
from texbias.tracking.store import TrackingStore

SCORES = ["shape_hits", "texture_hits", "stimuli_scored", "shape_bias", "shape_bias_low", "shape_bias_high"]


def run_eval_as_json(*arguments):
    completed = CliRunner().invoke(app, ["eval", *map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(completed.stdout)


def test_human_observers_match_published_scores(real_data):
    files = sorted(real_data.glob("observers/*subject*"))
    records = run_eval_as_json(*files)
    assert [record["model"] for record in records] == [f"subject-{n:02}" for n in range(1, 11)]
    assert [sum(record[hits] for record in records) for hits in SCORES[:3]] == [9236, 398, 12_000]
    assert sum(record["error_consistency"] for record in records) / 10 == pytest.approx(0.331, abs=5e-4)
    assert evaluate(files[0], people=[real_data / "observers"]).human_consistency == pytest.approx(
        0.331, abs=5e-4
    )


def test_network_decision_files_match_published_scores(real_data):
    files = sorted(real_data.glob("observers/*session-1.csv"))
    resnet, vgg = run_eval_as_json(*files, "--people", real_data / "observers")
    assert [[record[hits] for hits in SCORES[:2]] for record in (resnet, vgg)] == [[162, 572], [84, 828]]
    assert resnet["error_consistency"] == pytest.approx(0.067, abs=5e-4)
    assert (resnet["shape_bias_low"], resnet["shape_bias_high"]) == pytest.approx((0.15, 0.32), abs=0.01)

    network = read_human_trials(files[:1])
    network = network.select_stimuli(network.is_scored[0])
    on_conflicts = ExemplarBootstrap(network.cues, 0).compute_error_consistency(
        network, read_human_trials([real_data / "observers"])
    )
    assert on_conflicts[0, 0] == pytest.approx(0.054, abs=5e-4)


@pytest.fixture(scope="module")
def trained_run(dataset_path, stimuli, tmp_path_factory):
    """The output directory, weights and result of a logged run that has a synset for each output."""
    out, stimulus_set = tmp_path_factory.mktemp("trained_run"), find_stimuli(stimuli)
    run = train_run(make_dataset(dataset_path, out, "fine"), make_worker(stimuli, out), labeling="fine")
    torch.save(run.copy_weights(), out / "weights.pt")
    params = run.recipe.replace(data="photos").to_params() | {"classes": 3, "protocol": 1, "mapping": "sum"}
    params |= {"data_fingerprint": "a", "arch_fingerprint": "", "stimuli_fingerprint": "s"}
    store = TrackingStore(out, create=True)
    stimulus_rows = list(zip(stimulus_set.names, stimulus_set.shapes, stimulus_set.textures, strict=True))
    with closing(
        AsyncRunWriter(
            store, store.ensure_experiment("a/b", "s", False, "[]"), [], "elsewhere:", stimulus_rows
        )
    ) as writer:
        for key, tags in (("abc1", {"weights": str(out / "weights.pt")}), ("abd2", {})):
            writer.start_run(RunMetadata(key, key, params | {"seed": key[-1]}))
            writer.complete_run(key, run.get_result(), tags)
    return out, run.copy_weights(), run.get_result()


def test_run_and_its_decision_file_match_training_scores(trained_run, dataset_path, stimuli, tmp_path):
    out, _, result = trained_run
    options = ["--out", out, "--stimuli", stimuli, "--data", dataset_path, "--decisions", tmp_path]
    (record,) = run_eval_as_json("run:a/b/seed=1", *options, "-o", tmp_path / "figure.svg")
    final = result.curve[-1][1]
    assert final["shape_hits"] > 0 and final["stimuli_scored"] == 18
    assert all(record[name] == final[name] for name in (*SCORES[:4], "val_accuracy"))
    # These classes differ only in colour.
    assert record["colour_suppressed"] < 0.7 and record["shape_suppressed"] == 1
    assert "run:a/b/abc1" in (tmp_path / "figure.svg").read_text()

    (from_file,) = run_eval_as_json(*tmp_path.glob("cue-conflict_*.csv"))
    assert all(from_file[name] == record[name] for name in ("model", *SCORES))
    assert read_results("a/b", out).trials.is_scored.sum(axis=1).tolist() == [18, 18]


def test_loaded_model_reproduces_the_runs_decisions(trained_run, stimuli, monkeypatch):
    out, _, result = trained_run
    monkeypatch.setenv("TEXBIAS_OUT", str(out))
    loaded = load_model("a/b/abc")
    assert (loaded.class_names, loaded.resolution, loaded.model.training) == (result.outputs, 24, False)
    images = [Image.open(path).copy() for path in find_stimuli(stimuli).paths]
    logits = loaded(images, center=False)
    superclasses = [SUPERCLASS_BY_SYNSET[name] for name in loaded.class_names]
    assert predict_classes(logits, superclasses, set(superclasses)).tolist() == result.decisions
    assert loaded.predict(images, center=False) == [result.outputs[index] for index in logits.argmax(1)]

    pixels, inputs = np.stack(images), loaded.preprocess(images)
    assert inputs.shape == (48, 3, 24, 24) and not torch.equal(
        inputs, loaded.preprocess(images, center=False)
    )
    for batch in (pixels, torch.from_numpy(pixels)):
        assert torch.equal(loaded.preprocess(batch), inputs)
    for image in (pixels[0], images[0], images[0].convert("RGBA")):
        assert torch.equal(loaded.preprocess(image), inputs[:1])
    for invalid in (inputs, pixels / 255, pixels[0, :, :, 0], "cat.png", []):
        with pytest.raises(InputError, match=r"uint8 pixels of shape|is empty"):
            loaded(invalid)

    from_object, from_name = evaluate({"object": loaded, "name": "run:a/b/abc"}, stimuli).to_records()
    assert from_object | {"model": "name"} == from_name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run:a/b/ab", "2 runs"),
        ("run:a/b/abd", "kept no weights"),
        ("run:a", "run:SWEEP/KEY"),
        ("resnet50", "timm:NAME"),
    ],
)
def test_invalid_model_name_raises_input_error(trained_run, name, message):
    with pytest.raises(InputError, match=message):
        evaluate(name, out=trained_run[0])


def add_prefix(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def test_checkpoints_and_modules_reproduce_the_runs_decisions(trained_run, stimuli, tmp_path):
    _, weights, result = trained_run
    checkpoints = {
        "plain.pt": weights,
        "parallel.pth.tar": {
            "epoch": 3,
            "state_dict": add_prefix("module.", weights),
            "args": argparse.Namespace(),
        },
        "compiled.pt": {"model": add_prefix("_orig_mod.module.", weights)},
        "lightning.ckpt": {"state_dict": add_prefix("model.", weights)},
    }
    for name, content in checkpoints.items():
        torch.save(content, tmp_path / name)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    module = build_small_cnn(len(result.outputs))
    module.load_state_dict(weights)
    models = [*tmp_path.iterdir(), Classifier(module, 24, classes=result.outputs)]

    evaluation = evaluate(models, stimuli, checkpoint=CheckpointOptions("small_cnn", 24, result.outputs))
    expected = dict(zip(find_stimuli(stimuli).names, result.decisions, strict=True))
    expected = {name: decision for name, decision in expected.items() if "oven" not in name}
    assert [observer.decisions for observer in evaluation.observers] == [expected] * 6
    assert module.training and all(torch.equal(v, weights[k]) for k, v in module.state_dict().items())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (lambda w: w, {}, "--arch"),
        (lambda w: w, {"arch": "small_cnn"}, "4 outputs. Name the class of each with --classes"),
        (lambda w: w, {"arch": "small_cnn", "classes": ["cat"]}, "4 outputs, and 1 classes"),
        (lambda w: w, {"arch": "small_cnn", "classes": list("abcd")}, "No stimulus"),
        (lambda w: dict(list(w.items())[1:]), {"arch": "small_cnn"}, "is missing key 0.weight"),
        (lambda w: w | {"extra": torch.ones(1)}, {"arch": "small_cnn"}, "has unexpected key extra"),
        (lambda w: w | {"0.weight": w["0.weight"] * torch.nan}, {"arch": "small_cnn"}, "not finite"),
        (lambda w: build_small_cnn(4), {"arch": "small_cnn"}, "contains Python objects"),
    ],
)
def test_incompatible_checkpoint_raises_input_error(
    trained_run, stimuli, tmp_path, content, options, message
):
    torch.save(content(trained_run[1]), tmp_path / "weights.pt")
    with pytest.raises(InputError, match=message):
        evaluate(tmp_path / "weights.pt", stimuli, checkpoint=CheckpointOptions(resolution=24, **options))


class ConstantModel(nn.Module):
    def __init__(self, outputs, output_index):
        super().__init__()
        self.register_buffer("logits", 50.0 * (torch.arange(outputs) == output_index))

    def forward(self, images):
        return self.logits + 0 * images.view(len(images), -1)[:, :1]  # `view` rejects channels last


def test_standard_heads_have_default_classes(stimuli):
    heads = {
        "imagenet": (1000, 281),
        "fine": (207, sorted(SUPERCLASS_BY_SYNSET).index("n02123045")),
        "16": (16, 7),
    }
    evaluation = evaluate({name: ConstantModel(*head) for name, head in heads.items()}, stimuli)
    assert evaluation.table.model.tolist() == list(heads)
    assert [set(observer.decisions.values()) for observer in evaluation.observers] == [{"cat"}] * 3

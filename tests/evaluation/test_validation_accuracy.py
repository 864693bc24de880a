"""`eval --data`: which validation images a network gets, and how they are cropped."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from tests.support import SYNSETS, save_image
from texbias import InputError
from texbias.config.components import Component
from texbias.data.loading.pack_writer import pack_dataset
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source
from texbias.evaluation import evaluate
from texbias.evaluation.model_resolver import CheckpointOptions, load_named_models
from texbias.models.classifier import Classifier
from texbias.similarity import similarity

CAT, OTHER_CAT, DOG, AIRPLANE, _ = SYNSETS


def create_cat_classifier():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    model[2].bias.data = torch.tensor([1000.0, 0, 0])
    return Classifier(model, 8, classes=["cat", "dog", "airplane"])


@pytest.mark.parametrize("state", ["class missing", "one class", "archives only", "no train", "pack"])
def test_validation_classes_do_not_depend_on_the_training_split(dataset_path, stimuli, tmp_path, state):
    dataset = shutil.copytree(dataset_path, tmp_path / "dataset")
    removed = {"class missing": [DOG], "pack": [DOG], "one class": [DOG, AIRPLANE]}.get(state, [""])
    for name in removed:
        shutil.rmtree(dataset / "train" / name)
    if state == "archives only":
        (dataset / "train" / CAT).mkdir(parents=True)
        (dataset / "train" / CAT / f"{CAT}.tar").touch()
    if state == "pack":
        pack_dataset(dataset, tmp_path / "pack")
        expected, packed = (
            select_subset(open_source(path), False, None) for path in (dataset, tmp_path / "pack")
        )
        assert packed.fingerprint == expected.fingerprint
        dataset = tmp_path / "pack"
    classifier = create_cat_classifier()
    (record,) = evaluate(classifier, stimuli, data=dataset).to_records()
    assert (record["val_accuracy"], record["val_images"], record["val_classes"]) == (1 / 3, 16, 3)
    assert similarity([(classifier, classifier)], dataset).image_count == 16


@pytest.mark.parametrize(
    ("crop_pct", "interpolation", "crop_mode"),
    [(0.95, "bicubic", "center"), (1.0, "bilinear", "squash"), (0.7, "bicubic", "border")],
)
def test_timm_model_gets_the_output_of_timms_transform(stimuli, tmp_path, crop_pct, interpolation, crop_mode):
    config = {"crop_pct": crop_pct, "interpolation": interpolation, "crop_mode": crop_mode}
    model = timm.create_model(
        "test_resnet", num_classes=16, pretrained_cfg_overlay=config | {"input_size": (3, 32, 32)}
    )
    inputs = []
    model.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments[0].clone()))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))
    for index in range(4):
        save_image(image, tmp_path / f"val/cat/{index}.png")
    expected = timm.data.create_transform(**timm.data.resolve_data_config(model=model))(image)

    for score in (
        lambda: evaluate(model, stimuli, data=tmp_path),
        lambda: similarity([(model, model)], tmp_path),
    ):
        inputs.clear()
        score()
        assert sum(torch.allclose(actual.cpu(), expected, atol=1e-5) for actual in inputs) == 4


def test_a_checkpoint_gets_the_validation_crop_of_its_timm_architecture(tmp_path):
    model = timm.create_model("test_resnet")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    checkpoint = CheckpointOptions("timm:test_resnet", 32, mean=[0.5] * 3, std=[0.5] * 3)
    ((_, classifier),) = load_named_models(str(tmp_path / "weights.pt"), checkpoint, tmp_path)
    crop = classifier.validation_crop
    assert (classifier.resolution, crop.crop_pct) == (32, 0.95)
    assert crop.interpolation == model.pretrained_cfg["interpolation"]


def list_dataset_rows(path, class_name):
    return [(file, "val", class_name) for file in sorted(path.glob(f"val/{CAT}/*"))]


def test_evaluate_and_similarity_use_the_users_layouts(dataset_path, stimuli):
    classifier, layout = create_cat_classifier(), Component(list_dataset_rows, class_name="dog")
    (record,) = evaluate(classifier, stimuli, data=dataset_path, layout=layout).to_records()
    assert (record["val_accuracy"], record["val_images"]) == (0, 4)
    assert similarity([(classifier, classifier)], dataset_path, layout=layout).image_count == 4
    with pytest.raises(InputError, match="--layout requires --data"):
        evaluate(classifier, stimuli, layout=layout)

    def list_cat_shapes(path):
        for file in sorted(path.glob("cat/*.png")):
            shape, texture = file.stem.split("-")
            yield file, shape[:-1], texture[:-1], shape, texture

    (record,) = evaluate(classifier, stimuli, stimulus_layout=list_cat_shapes).to_records()
    assert (record["shape_hits"], record["stimuli_scored"]) == (6, 6)

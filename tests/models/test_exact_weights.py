"""Which weights a model name or a file resolves to, and their preprocessing."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.optim.swa_utils import AveragedModel

from texbias import InputError, Recipe
from texbias.config.options import Options
from texbias.data.loading.augment import NAMED_STATISTICS
from texbias.evaluation import evaluate
from texbias.evaluation.model_resolver import CheckpointOptions, load_named_models
from texbias.measures.crops import crop_validation_image
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.pretrained import resolve_pretrained_name
from texbias.models.published import load_external_weights
from texbias.planning.jobs import create_jobs
from texbias.planning.sources import DataResolver

CHECKPOINT = CheckpointOptions("small_cnn", 24, ["cat", "dog"])


def create_constant_model(class_index):
    model = build_small_cnn(2)
    model[-1].bias.data[class_index] = 1000
    return model


RAW, EMA = (create_constant_model(class_index).state_dict() for class_index in (0, 1))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))


def get_decisions(models, stimuli):
    observers = evaluate(models, stimuli, checkpoint=CHECKPOINT).observers
    return {observer.name: set(observer.decisions.values()) for observer in observers}


def make_job(dataset_path, **fields):
    recipe = Recipe(data="photos", resolution=32, batch_size=8, steps=1, **fields)
    (job,) = create_jobs([recipe], DataResolver(Options(data=[str(dataset_path)])))
    return job


@pytest.mark.parametrize(
    ("raw_entry", "ema_entry", "ema"),
    [
        ("model", "model_ema", AveragedModel(create_constant_model(1)).state_dict()),
        ("state_dict", "state_dict_ema", EMA),
        ("model_state_dict", "ema_state_dict", EMA),
        ("net", "netEMA", EMA),
        ("model", "ema", {"module": EMA, "updates": 9}),
    ],
)
def test_ema_weights_are_the_default_and_the_row_names_the_entry(stimuli, raw_entry, ema_entry, ema):
    torch.save({raw_entry: RAW, ema_entry: ema, "ema_decay": 0.99, "ema_loss": torch.ones(1)}, "last.pt")
    expected = {f"last.pt:{ema_entry}": {"dog"}, f"last.pt:{raw_entry}": {"cat"}}
    assert get_decisions(["last.pt", f"last.pt:{raw_entry}"], stimuli) == expected


def test_entry_is_named_only_if_file_has_several_state_dicts(stimuli):
    torch.save({"model": RAW, "model_ema": None, "ema": {"decay": 0.99}}, "a:b.pt")
    torch.save({"model": RAW, "best_model": EMA}, "two.pt")
    assert get_decisions(["a:b.pt", "two.pt"], stimuli) == {"a:b.pt": {"cat"}, "two.pt:model": {"cat"}}
    (record,) = evaluate({"mine": "two.pt"}, stimuli, checkpoint=CHECKPOINT).to_records()
    assert (record["model"], record["weights"]) == ("mine", "two.pt:model")


@pytest.mark.parametrize(
    ("entries", "name", "message"),
    [
        ({"ema_fast": EMA, "ema_slow": EMA}, "last.pt", "Give last.pt:ema_fast or last.pt:ema_slow"),
        ({"ema": {"shadow_params": list(EMA.values())}}, "last.pt", "ema is not a state dict.*last.pt:model"),
        (
            {"ema": dict(build_small_cnn(2).named_parameters())},
            "last.pt",
            "is missing key .*running_mean.*last.pt:model",
        ),
        ({"model_ema": EMA}, "last.pt:model_emma", "Did you mean model_ema"),
    ],
)
def test_raw_weights_never_replace_ema_weights_that_cannot_be_loaded(stimuli, entries, name, message):
    torch.save({"model": RAW} | entries, "last.pt")
    with pytest.raises(InputError, match=message):
        get_decisions(name, stimuli)


def test_init_defaults_to_ema_weights_and_raw_entry_keeps_its_key(dataset_path):
    for name, content in {"raw.pt": RAW, "ema.pt": EMA, "last.pt": {"model": RAW, "model_ema": EMA}}.items():
        torch.save(content, name)
    raw, ema, default, selected = (
        make_job(dataset_path, arch="small_cnn", init=init)
        for init in ("raw.pt", "ema.pt", "last.pt", "last.pt:model")
    )
    assert default.key == ema.key != raw.key == selected.key
    assert default.get_params()["init_weights"] == "last.pt:model_ema"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("torchvision:resnet50", "torchvision:resnet50.IMAGENET1K_V2"),
        ("torchvision:resnet50.default", "torchvision:resnet50.IMAGENET1K_V2"),
        ("torchvision:resnet50.imagenet1k_v1", "torchvision:resnet50.IMAGENET1K_V1"),
        ("timm:resnet50", "timm:resnet50.a1_in1k"),
        ("timm:resnet50.tv_in1k", "timm:resnet50.tv_in1k"),
    ],
)
def test_a_library_name_resolves_to_its_tag(name, expected):
    assert resolve_pretrained_name(name) == expected


def save_as_download(model, weights):
    """Put `model` where torchvision caches the download of `weights`."""
    path = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    path.parent.mkdir(parents=True)
    torch.save(model.state_dict(), path)
    return path


def test_torchvision_weights_are_named_and_get_their_own_validation_transform():
    weights = torchvision.models.ShuffleNet_V2_X1_5_Weights.DEFAULT
    save_as_download(torchvision.models.shufflenet_v2_x1_5(), weights)
    ((label, classifier),) = load_named_models("torchvision:shufflenet_v2_x1_5", CheckpointOptions(), Path())
    assert label == "torchvision:shufflenet_v2_x1_5.IMAGENET1K_V1"
    image = np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8)
    expected = weights.transforms(mean=[0] * 3, std=[1 / 255] * 3)(Image.fromarray(image))
    assert weights.transforms().resize_size == [232]
    np.testing.assert_array_equal(crop_validation_image(classifier, image), expected.permute(1, 2, 0).round())


@pytest.fixture(scope="module")
def googlenet():
    """With the layout and the flag of the published weights. Its features depend on its input."""
    torch.manual_seed(0)
    model = torchvision.models.googlenet(transform_input=True, init_weights=False)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    return model.eval()


def load_model(path, arch, **options):
    ((_, classifier),) = load_named_models(str(path), CheckpointOptions(arch, **options), Path())
    return classifier.model.eval()


def test_published_googlenet_weights_keep_transform_input_as_a_file_and_as_init(googlenet):
    path = save_as_download(googlenet, torchvision.models.GoogLeNet_Weights.DEFAULT)
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(load_model(path, "googlenet")(images), googlenet(images))
    published = load_external_weights("pretrained", "googlenet", 32)
    assert published.name == "torchvision:googlenet.IMAGENET1K_V1"
    assert published.statistics == NAMED_STATISTICS["half"]


def test_torch_trained_googlenet_requires_explicit_transform_input(googlenet, dataset_path):
    state = {name: value for name, value in googlenet.state_dict().items() if not name.startswith("aux")}
    torch.save(state | {"conv1.bn.num_batches_tracked": torch.tensor(9)}, "trained.pt")
    with pytest.raises(InputError, match="Give --transform-input if"):
        load_model("trained.pt", "googlenet")
    assert load_model("trained.pt", "googlenet", transform_input=False).transform_input is False
    with pytest.raises(InputError, match=r"does not record transform_input.*normalise=half"):
        make_job(dataset_path, arch="googlenet", init="trained.pt")


def test_an_inception_checkpoint_with_its_auxiliary_head_gets_transform_input():
    torch.save(torchvision.models.inception_v3(init_weights=False).state_dict(), "inception.pt")
    assert load_model("inception.pt", "inception_v3").transform_input is True

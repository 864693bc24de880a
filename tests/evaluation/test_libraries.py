"""Models of transformers, open_clip and timm's Hub format. Only this file imports the first two."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from texbias import InputError, Recipe
from texbias.config.options import Options
from texbias.data.sources.stimuli import find_stimuli
from texbias.data.sources.synsets import list_output_superclasses
from texbias.evaluation import evaluate, load_model
from texbias.evaluation.model_resolver import CheckpointOptions, load_named_models
from texbias.measures.crops import crop_validation_image
from texbias.measures.decisions import predict_classes
from texbias.models.classifier import InferenceModel, infer_output_classes
from texbias.models.clip import read_config, resolve_clip_name
from texbias.models.pretrained import load_pretrained
from texbias.models.published import load_external_weights
from texbias.planning.jobs import create_jobs
from texbias.planning.sources import DataResolver

PIXELS = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
PHOTO = np.random.default_rng(1).integers(256, size=(50, 70, 3), dtype=np.uint8)
LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VIT = LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.5}
LABELS = {"id2label": {0: "dog", 1: "cat"}}
STATISTICS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
PROMPTS = {"names": ["cat", "big dog"], "templates": ["a {}.", "art of the {}"], "classes": ["cat", "dog"]}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.json").write_text(json.dumps(PROMPTS))
    torch.manual_seed(0)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def open_clip():
    return pytest.importorskip("open_clip")


def save_model(model, processor):
    model.save_pretrained("saved")
    processor.save_pretrained("saved")
    return model.eval(), processor


def save_vit(transformers, model_class="ViTForImageClassification", **options):
    model_class = getattr(transformers, model_class)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}, **STATISTICS)
    return save_model(model_class(model_class.config_class(**VIT, **options)), processor)


def process_pixels(processor, pixels=PIXELS):
    images = list(map(Image.fromarray, pixels))
    return processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]


def load_classifier(name, **options):
    ((_, classifier),) = load_named_models(name, CheckpointOptions(**options), Path("out"), False)
    return classifier


def make_job(dataset_path, **fields):
    recipe = Recipe(data="photos", resolution=48, batch_size=8, steps=1, **fields)
    (job,) = create_jobs([recipe], DataResolver(Options(data=[str(dataset_path)])))
    return job


@pytest.mark.parametrize(
    ("processor_class", "options"),
    [
        ("ViTImageProcessorPil", {"size": {"height": 32, "width": 32}} | STATISTICS),
        ("ViTImageProcessorPil", {"size": {"height": 32, "width": 32}, "do_normalize": False}),
        ("ConvNextImageProcessorPil", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("LevitImageProcessorPil", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("BitImageProcessorPil", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        (
            "MobileViTImageProcessorPil",
            {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},
        ),
    ],
)
def test_classifier_gives_the_logits_and_crop_of_its_processor(transformers, processor_class, options):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, **LABELS))
    model, _ = save_model(model, getattr(transformers, processor_class)(**options))
    processor = transformers.AutoImageProcessor.from_pretrained("saved")  # the backend that pipelines use
    network = InferenceModel(classifier := load_classifier("saved"))
    assert classifier.classes == ["dog", "cat"]
    expected = model(process_pixels(processor)).logits
    torch.testing.assert_close(network(torch.from_numpy(PIXELS)).cpu(), expected, atol=1e-4, rtol=0)
    expected = model(**processor(Image.fromarray(PHOTO), return_tensors="pt")).logits
    crop = torch.from_numpy(crop_validation_image(classifier, PHOTO))
    torch.testing.assert_close(network(crop[None]).cpu(), expected, atol=1e-4, rtol=0)


def test_channel_order_is_measured(transformers):
    """PP-LCNet's processor outputs BGR, and has no attribute that declares it."""
    model, _ = save_vit(transformers, **LABELS)
    size = {"height": 32, "width": 32}
    processor = transformers.PPLCNetImageProcessor(size=size, crop_size=size, resize_short=32)
    processor.save_pretrained("saved")
    actual = InferenceModel(load_classifier("saved"))(torch.from_numpy(PIXELS)).cpu()
    torch.testing.assert_close(actual, model(process_pixels(processor)).logits, atol=1e-4, rtol=0)


def test_masked_autoencoder_sees_every_patch(transformers):
    decoder = {f"decoder_{name}": value for name, value in LAYERS.items()}
    model, processor = save_vit(transformers, "ViTMAEForPreTraining", **decoder)
    model.config.mask_ratio = 0.0
    expected = model.vit(process_pixels(processor)).last_hidden_state[:, 0]
    actual = InferenceModel(load_classifier("hf:saved"))(torch.from_numpy(PIXELS)).cpu()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_class", ["ViTForImageClassification", "Dinov2Model"])
def test_transformers_model_is_an_init_and_its_config_is_in_the_key(transformers, dataset_path, model_class):
    save_vit(transformers, model_class)
    job = make_job(dataset_path, arch="hf:saved", init="pretrained")
    assert job.init.statistics == tuple(map(tuple, STATISTICS.values()))
    with pytest.raises(InputError, match="Set arch=hf:saved"):
        make_job(dataset_path, arch="small_cnn", init="saved")
    config = json.loads(Path("saved/config.json").read_text())
    Path("saved/config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    assert make_job(dataset_path, arch="hf:saved", init="pretrained").key != job.key


def test_missing_weights_are_refused(transformers):
    save_vit(transformers)
    state = safetensors.torch.load(Path("saved/model.safetensors").read_bytes())
    del state["classifier.weight"]
    safetensors.torch.save_file(state, "saved/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"has no weights for 1 keys.*classifier\.weight"):
        load_classifier("saved")


def save_clip(open_clip, **text_options):
    config = {
        "embed_dim": 6,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 8, "head_width": 4, "patch_size": 8},
        "text_cfg": {"width": 4, "heads": 2, "layers": 1},
    }
    model = open_clip.CLIP(**config)
    config["text_cfg"] |= text_options
    Path("clip").mkdir()
    content = {"model_cfg": config, "preprocess_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}}
    Path("clip/open_clip_config.json").write_text(json.dumps(content))
    safetensors.torch.save_file(model.state_dict(), "clip/open_clip_model.safetensors")


@pytest.mark.parametrize("name", ["hf:custom", "clip"])
def test_remote_code_is_not_run_even_if_the_terminal_would_agree(transformers, open_clip, monkeypatch, name):
    Path("custom").mkdir()
    Path("custom/network.py").write_text(f"open({str(Path('marker').absolute())!r}, 'w')")
    auto_map = {"AutoConfig": "network.Config", "AutoModel": "network.Model"}
    Path("custom/config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    save_clip(open_clip, hf_model_name="custom")
    monkeypatch.setattr("builtins.input", lambda _: "y")
    with pytest.raises(InputError, match="never runs"):
        load_classifier(name)
    assert not Path("marker").exists()


def compute_zero_shot_logits(open_clip, name, images, prompts):
    model, _, transform = open_clip.create_model_and_transforms(name)
    tokenizer = open_clip.get_tokenizer(name)
    weight = open_clip.build_zero_shot_classifier(
        model.eval(), tokenizer, prompts["names"], prompts["templates"]
    )
    inputs = torch.stack([transform(Image.fromarray(image)) for image in images])
    return 100 * model.encode_image(inputs, normalize=True) @ weight


def test_zero_shot_logits_equal_those_of_open_clip(open_clip, stimuli):
    save_clip(open_clip)
    expected = compute_zero_shot_logits(open_clip, "local-dir:clip", [*PIXELS, PHOTO], PROMPTS)
    for stage in ("computed", "cached", "damaged"):
        classifier = load_classifier("open_clip:clip", prompts="prompts.json")
        pixels = torch.from_numpy(np.stack([*PIXELS, crop_validation_image(classifier, PHOTO)]))
        torch.testing.assert_close(InferenceModel(classifier)(pixels).cpu(), expected, atol=1e-3, rtol=0)
        (path,) = Path("out/cache/zero_shot").iterdir()
        if stage == "cached":
            path.write_bytes(path.read_bytes()[:-4] + bytes(4))

    (record,) = evaluate("clip", stimuli, checkpoint=CheckpointOptions(prompts="prompts.json")).to_records()
    assert (record["model"], record["readout"]) == ("clip (zero-shot)", "zero-shot")
    assert json.loads(Path(record["prompts"]).read_text()) == PROMPTS


def test_transformers_clip_gives_its_own_zero_shot_logits(transformers):
    letters = "abcdefghijklmnopqrstuvwxyz."
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [])
    text_config = LAYERS | {"vocab_size": 56, "bos_token_id": 54, "eos_token_id": 55}
    config = transformers.CLIPConfig(text_config=text_config, vision_config=VIT, projection_dim=6)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    model, _ = save_model(transformers.CLIPModel(config), processor)
    tokenizer.save_pretrained("saved")
    Path("prompts.json").write_text(json.dumps(PROMPTS | {"templates": ["a {}."]}))
    texts = tokenizer(["a cat.", "a big dog."], padding=True, return_tensors="pt")
    expected = model(pixel_values=process_pixels(processor), **texts).logits_per_image
    actual = InferenceModel(load_classifier("saved", prompts="prompts.json"))(torch.from_numpy(PIXELS))
    torch.testing.assert_close(actual.cpu(), 100 * expected / model.logit_scale.exp(), atol=1e-3, rtol=0)


def test_clip_is_an_init_at_another_resolution(open_clip, dataset_path):
    save_clip(open_clip)
    job = make_job(dataset_path, arch="open_clip:clip", init="clip", readout="linear")
    assert job.init.load().state_dict["backbone.positional_embedding"].shape == (6 * 6 + 1, 8)


def test_clip_name_gets_its_tag_and_activation(open_clip):
    assert {resolve_clip_name(f"ViT-B-32{tag}") for tag in ("", ".openai", "/openai")} == {"ViT-B-32.openai"}
    assert read_config("ViT-B-32.openai")["quick_gelu"]
    assert not read_config("ViT-B-32.laion2b_s34b_b79k").get("quick_gelu")
    with pytest.raises(InputError, match="Choose from: openai"):
        resolve_clip_name("ViT-B-32.unknown")


def test_timm_directory_has_its_own_preprocessing_and_labels(dataset_path):
    model = timm.create_model("test_vit", num_classes=2, pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3)})
    timm.models._hub.save_for_hf(model, "saved", {"label_names": ["dog", "cat"]}, safe_serialization=True)
    classifier = load_classifier("saved")
    assert (tuple(classifier.mean), classifier.classes) == ((0.1, 0.2, 0.3), ["dog", "cat"])
    torch.testing.assert_close(classifier.model.state_dict(), model.state_dict())
    for arch in ("test_vit", "timm:local-dir:saved"):
        state = make_job(dataset_path, arch=arch, init="saved").init.load().state_dict
        assert torch.equal(state["cls_token"], model.cls_token)


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [("hf:a/b", "transformers", "transformers"), ("open_clip:RN50", "open_clip", "open_clip_torch")],
)
def test_missing_library_is_named_with_its_install_command(monkeypatch, name, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"pip install {package}"):
        load_pretrained(name)


def test_only_imagenet_labels_get_its_superclasses():
    labels = ["tench, Tinca tinca", "goldfish", *map(str, range(998))]
    assert infer_output_classes(labels) == list_output_superclasses()
    assert infer_output_classes(["background", *labels])[1 + 281] == "cat"
    assert infer_output_classes(sorted(labels)) == ()


def test_classes_option_does_not_replace_imagenet_labels(transformers):
    labels = ["tench", "goldfish", *map(str, range(998))]
    save_vit(transformers, id2label=dict(enumerate(labels)))
    checkpoint_classes = list_output_superclasses()[::-1]
    assert load_classifier("saved", classes=checkpoint_classes).classes == list_output_superclasses()


@pytest.mark.cluster
def test_run_of_a_transformers_arch_reloads_with_its_normalisation(transformers, tmp_path, monkeypatch):
    from tests.sweep.workspace import SweepWorkspace, patch_in_process_dispatch

    patch_in_process_dispatch(monkeypatch)
    monkeypatch.setenv("NOISE_SEED", "0")
    monkeypatch.syspath_prepend(tmp_path)
    workspace = SweepWorkspace(tmp_path)
    save_vit(transformers, "Dinov2Model")
    fields = {"arch": ["hf:saved"], "init": ["pretrained"], "resolution": [16], "seed": [0]}
    (run,) = workspace.run_sweep(axes=fields).runs.to_dict("records")
    network = load_model(f"a/{run['key']}", workspace.output_directory)
    assert [list(network.mean), list(network.std)] == list(STATISTICS.values())
    torch.testing.assert_close(dict(network.model.state_dict()), dict(torch.load(run["weights"])))
    (record,) = evaluate(network, workspace.directory / "stimuli").to_records()
    assert (record["shape_hits"], record["texture_hits"]) == (run["shape_hits"], run["texture_hits"])


@pytest.fixture
def sample_stimuli(real_data):
    for path in sorted(real_data.glob("cue-conflict/*/*.png"))[::40]:
        Path("stimuli", path.parent.name).mkdir(parents=True, exist_ok=True)
        Path("stimuli", path.parent.name, path.name).write_bytes(path.read_bytes())
    found = find_stimuli(Path("stimuli"))
    return found.names.tolist(), [np.asarray(Image.open(path).convert("RGB")) for path in found.paths]


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_published_classifier_gives_the_decisions_of_its_library(transformers, sample_stimuli, name):
    names, images = sample_stimuli
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    with torch.no_grad():
        logits = model(process_pixels(transformers.AutoImageProcessor.from_pretrained(name), images)).logits
    classes = list_output_superclasses()
    expected = predict_classes(logits, classes, set(filter(None, classes)))
    (observer,) = evaluate(f"hf:{name}", "stimuli").observers
    assert observer.decisions == dict(zip(names, expected, strict=True))


@pytest.mark.cluster
def test_published_clip_gives_the_decisions_of_open_clip(open_clip, sample_stimuli):
    names, images = sample_stimuli
    prompts = {
        "names": sorted(set(filter(None, list_output_superclasses()))),
        "templates": ["a photo of a {}."],
    }
    Path("prompts.json").write_text(json.dumps(prompts))
    with torch.no_grad():
        logits = compute_zero_shot_logits(
            open_clip, "hf-hub:timm/vit_base_patch32_clip_224.openai", images, prompts
        )
    checkpoint = CheckpointOptions(prompts="prompts.json")
    (observer,) = evaluate("open_clip:ViT-B-32.openai", "stimuli", checkpoint=checkpoint).observers
    assert observer.decisions == dict(zip(names, np.array(prompts["names"])[logits.argmax(1)], strict=True))


@pytest.mark.cluster
def test_published_dinov2_gets_a_readout(transformers, real_data, sample_stimuli):
    data, checkpoint = real_data / "imagenet-sample", CheckpointOptions(readout="knn", readout_images=2)
    checkpoint = checkpoint.with_readout_data(data, None)
    (record,) = evaluate("hf:facebook/dinov2-small", "stimuli", checkpoint=checkpoint).to_records()
    assert record["model"] == "hf:facebook/dinov2-small (knn readout)"
    assert record["shape_hits"] + record["texture_hits"] > record["stimuli_scored"] / 3  # chance is 1/8


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("init", "arch"),
    [("hf:microsoft/resnet-50", "resnet50"), ("timm:hf-hub:timm/resnet18.a1_in1k", "resnet18")],
)
def test_published_resnet_is_an_init_of_torchvisions(transformers, init, arch):
    assert load_external_weights(init, arch, 64).state_dict["fc.weight"].shape[0] == 1000

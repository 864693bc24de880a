import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.models.vgg import make_layers
from torchvision.transforms.functional import normalize
from typer.testing import CliRunner

from texbias import InputError
from texbias.cli.main import app
from texbias.stylize import train, weights
from texbias.stylize.networks import build_mirrored_decoder
from texbias.stylize.settings import DecoderTrainingConfig
from texbias.stylize.transfer import Stylizer

TINY_CONFIG = DecoderTrainingConfig(
    "relu2_1", 2, size=16, crop=16, batch_size=4, steps=20, lr=0.02, reconstruction_steps=20
)


def test_training_lowers_the_loss_and_resumes_exactly(
    small_dataset_path, style_directory, adain_weights, tmp_path, monkeypatch
):
    def train_and_load(name, training=TINY_CONFIG):
        train.train_decoder(
            small_dataset_path, style_directory, tmp_path / name, adain_weights[0][1], training
        )
        return weights.load_adain_networks(tmp_path / name)

    uninterrupted, compute_loss, calls = (
        train_and_load("uninterrupted"),
        train.compute_adain_loss,
        iter(range(99)),
    )
    images = torch.rand(6, 3, 1, 1) * 0.7 + torch.rand(6, 3, 16, 16) * 0.3
    untrained = train_and_load("untrained", replace(TINY_CONFIG, steps=1, reconstruction_steps=0))
    assert compute_loss(uninterrupted, images, TINY_CONFIG) < 0.7 * compute_loss(
        untrained, images, TINY_CONFIG
    )

    def interrupt_third_call(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return compute_loss(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train, "compute_adain_loss", interrupt_third_call)
        patch.setattr(train, "_CHECKPOINT_SECONDS", 0)
        train_and_load("resumed")
    assert weights.read_weights_file(tmp_path / "resumed")["step"] == 22
    with pytest.raises(InputError, match="partially trained"):
        Stylizer(tmp_path / "resumed")
    with pytest.raises(InputError, match="seed was 0, not 1"):
        train_and_load("resumed", replace(TINY_CONFIG, seed=1))
    resumed = train_and_load("resumed")
    torch.testing.assert_close(
        resumed.decoder.state_dict(), uninterrupted.decoder.state_dict(), rtol=0, atol=0
    )


def test_train_decoder_command_writes_self_contained_file(
    small_dataset_path, style_directory, adain_weights, tmp_path
):
    def invoke(*arguments):
        return CliRunner().invoke(
            app, list(map(str, [*arguments, small_dataset_path, "--styles", style_directory]))
        )

    options = ["--size", 16, "--crop", 16, "--width", 0.5, "--layer", "relu3_1"]
    options += ["--steps", 1, "--reconstruction-steps", 1]
    command = ["train-decoder", "--encoder", adain_weights[0][1], *options, "-o"]
    assert invoke(*command, tmp_path / "d.pt").exit_code == 0
    assert "did not write it" in str(invoke(*command, adain_weights[0][0]).exception)
    stylize = ["stylize", "--decoder", tmp_path / "d.pt", "--size", 16, "-o", tmp_path / "out"]
    assert "16 stylized" in invoke(*stylize).output


@torch.no_grad()
def test_converted_vgg_keeps_features_up_to_channel_scale():
    torch.manual_seed(0)
    vgg = make_layers([6, 6, "M", 8, 8, "M", 8, 8, 8, "M", 12, 12, 12, "M", 12, "M"])
    for layer in vgg:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
            layer.padding_mode = "reflect"
    images, mean, std = torch.rand(4, 3, 32, 32), (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    encoder, expected = weights.convert_vgg_encoder(vgg, mean, std), vgg[:19](normalize(images, mean, std))
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=1e-4)
    weights.normalise_activations(encoder, images)
    scale = expected.square().mean((0, 2, 3), keepdim=True).sqrt()
    is_active = (scale > 0.2 * scale.mean()).flatten()
    assert is_active.sum() > 5
    torch.testing.assert_close(
        encoder(images)[:, is_active], (expected / scale)[:, is_active], atol=1e-3, rtol=1e-3
    )


def test_full_width_decoder_has_published_layout(adain_weights):
    actual = build_mirrored_decoder(weights.load_published_encoder(adain_weights[0][1])).state_dict()
    assert {k: v.shape for k, v in actual.items()} == {
        k: v.shape for k, v in adain_weights[1][1].state_dict().items()
    }


def test_invalid_weights_raise_input_error(adain_weights, tmp_path):
    decoder, encoder = adain_weights[0]
    np.save(tmp_path / "other.npy", [1])
    for files, message in [
        ((decoder, None), "does not contain its encoder"),
        ((encoder, decoder), "not an AdaIN encoder"),
        ((encoder, encoder), "not an AdaIN decoder"),
        ((tmp_path / "other.npy", encoder), "Cannot read"),
        ((tmp_path / "absent", encoder), "does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            Stylizer(*files)
    with pytest.raises(InputError, match="must be a VGG"):
        weights.load_pretrained_encoder("timm:resnet18")


def test_corrupt_style_image_is_rejected_before_training(
    small_dataset_path, style_directory, adain_weights, tmp_path
):
    shutil.copytree(style_directory, tmp_path / "styles")
    (tmp_path / "styles/broken.png").write_text("no image")
    with pytest.raises(InputError, match="Cannot read the image"):
        train.train_decoder(
            small_dataset_path, tmp_path / "styles", tmp_path / "d.pt", adain_weights[0][1], TINY_CONFIG
        )
    assert not (tmp_path / "d.pt").exists()

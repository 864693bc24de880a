import importlib
import sys

import pytest

from texbias import InputError
from texbias.config.components import compute_code_fingerprint
from texbias.models.footprint import measure_footprint
from texbias.models.pretrained import load_pretrained


@pytest.mark.parametrize(
    "arch", ["small_cnn", "googlenet", "timm:resnet18", "convnext_atto", "vit_tiny_patch16_224"]
)
def test_each_library_builds_at_low_resolution(arch):
    assert measure_footprint(arch, 5, 32, 2).activation_bytes > 3 * 32 * 32


def test_resnet50_footprint():
    footprint = measure_footprint("resnet50", 1000, 224, 2)
    assert footprint.weight_bytes == pytest.approx(4 * 25_557_032, rel=0.01)
    assert footprint.activation_bytes == pytest.approx(86e6, rel=0.05)


@pytest.mark.parametrize(
    ("arch", "batch_size", "message"),
    [
        ("resnet5O", 2, "Unknown architecture.*resnet50"),
        ("alexnet", 2, "alexnet cannot train at resolution=32"),
        ("resnet18", 1, "with a batch or part of 1 image"),
        ("resnet50.tv_in1k", 2, "pretrained weights"),
        ("no_such_module:net", 2, "Cannot import"),
        ("torch.nn:Identity", 2, "must return one tensor of logits"),
    ],
)
def test_untrainable_architecture_raises_input_error(arch, batch_size, message):
    with pytest.raises(InputError, match=message):
        measure_footprint(arch, 5, 32, batch_size)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet50", "timm:NAME"),
        ("timm:resnet50.tv_1k", "resnet50.tv_in1k"),
        ("torchvision:resnet50.v9", "IMAGENET1K_V1"),
    ],
)
def test_invalid_pretrained_name_raises_input_error(name, message):
    with pytest.raises(InputError, match=message):
        load_pretrained(name)


def test_user_network_fingerprint_covers_only_referenced_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = (
        "WIDTH = 8\nLRS = [1]\ndef block(): return WIDTH\ndef net(n): return block()\ndef other(): return 1\n"
    )

    def compute_fingerprint(text):
        (tmp_path / "mine.py").write_text(text)
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()
        return compute_code_fingerprint("mine:net")

    original = compute_fingerprint(source)
    unrelated_edit = "# note\n" + source.replace("[1]", "[1, 2]").replace("return 1", "return 2")
    assert compute_fingerprint(unrelated_edit) == original
    assert compute_fingerprint(source.replace("8", "16")) != original
    assert compute_fingerprint(source.replace("return WIDTH", "return -WIDTH")) != original

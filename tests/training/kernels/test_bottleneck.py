"""The fusions that extend `widen`, on a GPU or else in Triton's interpreter."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from tests.support import DEVICE
from texbias.models.build import build_model
from texbias.training.kernels.selection import MismatchError

pytest.importorskip("triton")
from benchmarks.launches import trace_kernel_launches
from texbias.training.kernels import narrow, shortcut, widen, widen_check
from texbias.training.runtime.candidates import CANDIDATES
from texbias.training.runtime.fusion import trace_network

EXTENSIONS = ("shortcut", "prologue", "narrow", "narrow256")
ALL_FUSIONS = ("norm", "pool", "widen", *EXTENSIONS)
# The interpreter cannot multiply matrices in bfloat16.
HALF_DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
VERIFY_BY_NAME = {candidate.name: candidate.verify for candidate in CANDIDATES}


@pytest.fixture
def fuse_small_outputs(monkeypatch):
    monkeypatch.setattr(widen, "_MIN_OUTPUT_COUNT", 0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", [*EXTENSIONS[:3], pytest.param("narrow256", marks=pytest.mark.cluster)])
def test_outputs_gradients_and_running_statistics_match_torch(name):
    VERIFY_BY_NAME[name](DEVICE, HALF_DTYPE)


@pytest.mark.cluster
@pytest.mark.parametrize("name", EXTENSIONS)
def test_float32_results_match_torch(name):
    if name == "narrow256" and DEVICE.type == "cuda":
        pytest.skip("In float32, its tiles exceed the shared memory.")
    VERIFY_BY_NAME[name](DEVICE, torch.float32)


def test_verification_rejects_scaled_gradient_of_narrowing_filters(monkeypatch):
    original = narrow.compute_gradients

    def scale_filters_gradient(*arguments):
        results = original(*arguments)
        results[3].mul_(1.001)
        return results

    monkeypatch.setattr(narrow, "compute_gradients", scale_filters_gradient)
    with pytest.raises(MismatchError):
        widen_check.verify_narrow(DEVICE, torch.float32)


def build_conv_norm(in_channels, out_channels, stride=1):
    conv = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def build_bottlenecks():
    """Blocks with a projection shortcut, an identity and a strided projection shortcut."""
    return nn.Sequential(
        Bottleneck(64, 32, downsample=build_conv_norm(64, 128), base_width=128),
        Bottleneck(128, 32, base_width=128),
        Bottleneck(128, 64, 2, build_conv_norm(128, 256, 2)),
    )


class TwoLayerBlock(nn.Module):
    """Its first batch norm matches both the previous block's `narrow` and its own `prologue`."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(build_conv_norm(128, 64), nn.ReLU(), build_conv_norm(64, 128))

    def forward(self, x):
        return (self.branch(x) + x).relu()


def build_two_layer_blocks():
    return nn.Sequential(nn.Conv2d(64, 128, 1, bias=False), TwoLayerBlock(), TwoLayerBlock())


def count_options(forward):
    """Return how many fused convolutions use each option, and the number of separate subsamplings."""
    nodes = forward.graph.find_nodes(op="call_function", target=widen.apply_conv_norm)
    names = "conv", "is_shortcut", "input_norm", "next_conv", "output_stride"
    counts = Counter(name for node in nodes for name in names if node.kwargs.get(name))
    subsample_count = len(forward.graph.find_nodes(op="call_function", target=shortcut.subsample))
    return (*(counts[name] for name in names), subsample_count)


@pytest.mark.parametrize(
    ("build_network", "fusions", "expected_counts"),
    [
        (build_bottlenecks, ALL_FUSIONS, (5, 2, 3, 2, 1, 0)),
        *(
            pytest.param(*case, marks=pytest.mark.cluster)
            for case in (
                (build_bottlenecks, ["shortcut"], (2, 2, 0, 0, 0, 1)),
                (build_bottlenecks, ["prologue"], (3, 0, 3, 0, 0, 0)),
                (build_bottlenecks, ["narrow"], (2, 0, 0, 2, 0, 0)),
                (build_two_layer_blocks, ALL_FUSIONS, (2, 0, 1, 1, 0, 0)),
            )
        ),
    ],
)
def test_fused_blocks_match_plain_blocks(fuse_small_outputs, build_network, fusions, expected_counts):
    torch.manual_seed(0)
    plain, x = build_network().to(DEVICE), torch.randn(2, 64, 3, 5).to(DEVICE).requires_grad_()
    for layer in plain.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    fused = copy.deepcopy(plain)
    forward, results = trace_network(fused, x.shape).fuse(fusions), []
    assert count_options(forward) == expected_counts
    for model, output in ((fused, forward(x)), (plain, plain(x))):
        gradients = torch.autograd.grad(output.sin().mean(), [x, *model.parameters()])
        results.append((output, gradients, model.state_dict()))
    torch.testing.assert_close(results[0][::2], results[1][::2], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(results[0][1], results[1][1], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("arch", "expected_counts"),
    [
        ("resnet50", (16, 3, 13, 12, 2, 0)),
        pytest.param("timm:resnet26d", (9, 3, 6, 5, 0, 0), marks=pytest.mark.cluster),
    ],
)
def test_bottlenecks_are_fused_by_pattern(arch, expected_counts):
    with torch.device("meta"):
        model = build_model(arch, 4, 224)
    assert count_options(trace_network(model, (256, 3, 224, 224)).fuse(ALL_FUSIONS)) == expected_counts


@pytest.mark.cluster
def test_resnet50_moves_under_190_megabytes_per_image():
    launches = trace_kernel_launches("resnet50", 224, 256, list(VERIFY_BY_NAME))
    assert sum(launch.byte_count for launch in launches) < 190e6 * 256

"""The fused layers, on a GPU or else in Triton's interpreter."""

import copy
import sys
from collections import Counter

import pytest
import torch
import torchvision
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from tests.support import DEVICE, run_command
from texbias.models.build import build_model
from texbias.models.readout import build_with_readout, set_training_mode
from texbias.training.kernels.selection import MismatchError

pytest.importorskip("triton")
from texbias.training.kernels import norm, pool, stem, widen
from texbias.training.runtime.fusion import trace_network

SHARED_MEMORY_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227}
FUSIONS = ("norm", "pool", "widen")
FUSED_LAYERS = (norm.apply_batch_norm, pool.apply_norm_relu_pool, widen.apply_conv_norm)


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def reduce_program_count(monkeypatch):
    """The verification gives each program a long reduction, which is slow in the interpreter."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(widen, "_PROGRAM_COUNT", 2)


# The interpreter cannot multiply matrices in bfloat16.
HALF_DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16


@pytest.mark.parametrize(
    ("layer", "precision"),
    [
        *((layer, torch.float32) for layer in (norm, pool, widen)),
        *((norm, torch.bfloat16), (pool, torch.bfloat16), (widen, HALF_DTYPE)),
    ],
)
def test_outputs_gradients_and_running_statistics_match_torch(layer, precision):
    layer.verify_numerics(DEVICE, precision)


@pytest.mark.parametrize(
    ("layer", "name"),
    [(norm, "apply_batch_norm"), (pool, "apply_norm_relu_pool"), (widen, "apply_conv_norm")],
)
def test_verification_rejects_scaled_outputs(monkeypatch, layer, name):
    original = getattr(layer, name)
    monkeypatch.setattr(layer, name, lambda *arguments: [1.001 * output for output in original(*arguments)])
    with pytest.raises(MismatchError):
        layer.verify_numerics(DEVICE, torch.float32)


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (8, 3)])
def test_max_pool_breaks_ties_as_torch_does(size):
    torch.manual_seed(0)
    x, layer = torch.randint(3, (4, 64, *size)).float().to(DEVICE), torch.nn.BatchNorm2d(64).to(DEVICE)
    torch.nn.init.normal_(layer.weight), torch.nn.init.normal_(layer.bias)
    actual = pool.apply_norm_relu_pool(x.requires_grad_(), layer)[0]
    expected, output_grad = torch.nn.functional.max_pool2d(layer(x).relu(), 3, 2, 1), torch.randn_like(actual)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, output_grad) for y in (actual, expected)), atol=1e-3, rtol=1e-3
    )


def test_verification_detects_row_missing_from_reduction(monkeypatch):
    original = widen._compute_gradient_products

    def drop_last_row(grads, x, relu_mask):
        x = x.clone()
        x[-1, :, -1, -1] = 0
        return original(grads, x, relu_mask)

    monkeypatch.setattr(widen, "_compute_gradient_products", drop_last_row)
    with pytest.raises(MismatchError, match="reductions are inexact"):
        widen.verify_numerics(DEVICE, HALF_DTYPE)


def test_statistics_are_accurate_with_large_mean_and_many_tiles_per_program(monkeypatch):
    monkeypatch.setattr(norm, "_PROGRAM_COUNT", 9)
    torch.manual_seed(0)
    x, layer = 1000 + torch.randn(5, 192, 9, 9, device=DEVICE), torch.nn.BatchNorm2d(192).to(DEVICE)
    reference = copy.deepcopy(layer).double()
    torch.testing.assert_close(
        norm.apply_batch_norm(x, layer, relu=False)[0].double(), reference(x.double()), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(layer.running_var.double(), reference.running_var, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_propagates_through_relu():
    x = torch.full((2, 64, 2, 2), torch.inf, device=DEVICE)
    narrow, wide = (torch.nn.BatchNorm2d(channels).to(DEVICE) for channels in (64, 128))
    conv = torch.nn.Conv2d(64, 128, 1, bias=False).to(DEVICE)
    assert norm.apply_batch_norm(x, narrow, relu=True)[0].isnan().all()
    assert pool.apply_norm_relu_pool(x, narrow)[0].isnan().all()
    assert widen.apply_conv_norm(x, conv, wide, x.new_zeros(2, 128, 2, 2))[0].isnan().all()


@pytest.mark.parametrize("size", [(20, 21), (23, 34)])
@pytest.mark.parametrize("geometry", [(7, 2, 3), (11, 4, 2), (4, 4, 0), (3, 2, 1), (1, 2, 0), (16, 16, 0)])
def test_folded_stem_equals_plain_convolution(size, geometry):
    plain, x = torch.nn.Conv2d(3, 8, *geometry).double(), torch.randn(2, 3, *size).double()
    stem.fold_stems(folded := copy.deepcopy(plain))
    assert isinstance(folded, stem.FoldedConv2d)
    outputs = [conv(x) for conv in (folded, plain)]
    torch.testing.assert_close(*outputs)
    sum(output.square().sum() for output in outputs).backward()
    torch.testing.assert_close(folded.weight.grad, plain.weight.grad)


class NarrowResNet(ResNet):
    """Two stages of `width` planes: the interpreter's time is proportional to the number of channels."""

    def __init__(self, block, width):
        self.width = width
        # At 32 planes, a bottleneck then widens 64 channels to 128, the least that `widen` supports.
        super().__init__(block, [2, 1, 0, 0], width_per_group=128 if block is Bottleneck else 64)
        self.fc = torch.nn.Linear(width * block.expansion, 4)

    def _make_layer(self, block, planes, depth, **options):
        return super()._make_layer(block, self.width, depth, **options) if depth else torch.nn.Sequential()


@pytest.mark.parametrize(
    ("block", "width", "seed", "fusions"),
    [(BasicBlock, 32, 1, ["norm"]), (Bottleneck, 16, 3, ["norm"]), (Bottleneck, 32, 21, FUSIONS)],
)
def test_fused_resnet_training_matches_plain_training(monkeypatch, block, width, seed, fusions):
    monkeypatch.setattr(widen, "_MIN_OUTPUT_COUNT", 0)
    # With these seeds, no ReLU or max-pool is within 4e-5 of a tie, where rounding would decide a gradient.
    torch.manual_seed(seed)
    plain = NarrowResNet(block, width)
    fused = copy.deepcopy(plain.to(DEVICE))
    stem.fold_stems(fused)
    x, targets = torch.randn(3, 3, 16, 16).to(DEVICE), torch.arange(3, device=DEVICE)
    traced, curves = trace_network(fused, x.shape), []
    assert traced.find_fusions() >= set(fusions)
    for model, forward in ((plain, plain), (fused, traced.fuse(fusions))):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.01), []
        for _ in range(2):
            optimiser.zero_grad()
            losses.append(torch.nn.functional.cross_entropy(forward(x), targets))
            losses[-1].backward()
            optimiser.step()
        curves.append(torch.stack(losses))
    torch.testing.assert_close(*curves, atol=1e-4, rtol=0)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)


def count_fused_layers(model, side=64):
    traced = trace_network(model, (256, 3, side, side))
    nodes = traced.fuse(FUSIONS).graph.nodes if traced else []
    return Counter(node.target.__name__ for node in nodes if node.target in FUSED_LAYERS)


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("resnet50", {"apply_batch_norm": 35, "apply_conv_norm": 17, "apply_norm_relu_pool": 1}),
        ("timm:resnet26d", {"apply_batch_norm": 18, "apply_conv_norm": 12, "apply_norm_relu_pool": 1}),
        ("bagnet17", {"apply_batch_norm": 36, "apply_conv_norm": 17}),
        ("cornet_s", {"apply_batch_norm": 28, "apply_norm_relu_pool": 1}),
        ("vgg11_bn", {"apply_batch_norm": 8}),
        ("alexnet", {}),
    ],
)
def test_batch_norms_are_fused_by_pattern(monkeypatch, arch, expected):
    if arch.startswith("timm:"):
        pytest.importorskip("timm")
    monkeypatch.setattr(widen, "_MIN_OUTPUT_COUNT", 0)
    with torch.device("meta"):
        model = build_model(arch, 4, 64)
    assert count_fused_layers(model) == expected


def test_hooked_or_replaced_layer_is_not_fused():
    model = torchvision.models.resnet18()
    model.bn1.register_forward_hook(lambda *_: None)
    model.layer2[0].relu = torch.nn.GELU()
    nodes = trace_network(model, (2, 3, 32, 32)).fuse(FUSIONS).graph.nodes
    called = Counter(node.target for node in nodes if node.op == "call_module")
    assert (called["bn1"], called["layer2.0.relu"], called["layer1.0.relu"]) == (1, 2, 0)


def test_random_numbers_are_not_traced_into_constants():
    class NoisyNorm(torch.nn.BatchNorm2d):
        def forward(self, x):
            return x + torch.randn(1)

    layers = [torch.nn.Conv2d(3, 16, 1), torch.nn.BatchNorm2d(16)]
    assert count_fused_layers(torch.nn.Sequential(*layers)) == {"apply_batch_norm": 1}
    assert not count_fused_layers(torch.nn.Sequential(*layers, NoisyNorm(16)))


def test_frozen_backbone_is_not_fused():
    model = build_with_readout("resnet18", 4, 32, "linear")
    set_training_mode(model)
    assert not count_fused_layers(model) and not stem.find_stems(model)


@pytest.mark.parametrize(
    ("group", "kernel_count"), [("base", 12), pytest.param("extensions", 5, marks=pytest.mark.cluster)]
)
def test_kernels_compile_for_ampere_ada_and_hopper(tmp_path, group, kernel_count):
    # Line information costs compile time, and changes none of the results below.
    environment = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "tests.training.kernels.compile_kernels", group]
    stdout = run_command(command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}).stdout
    rows = [line.split() for line in stdout.splitlines()]
    assert len({row[0] for row in rows}) == kernel_count
    assert {row[2] for row in rows} == set(SHARED_MEMORY_KIB)
    for kernel, channel_counts, target, spill_bytes, shared_memory_bytes, has_race in rows:
        # Spilled registers are slow. Only `narrow` has more than a few, and on Hopper only `narrow256`.
        is_large = "narrow" in kernel and (target != "sm_90" or "256" in channel_counts.split(",")[::2])
        assert int(spill_bytes) <= (96 if is_large else 16), stdout
        assert int(shared_memory_bytes) <= SHARED_MEMORY_KIB[target] * 1024, stdout
        assert has_race == "False", stdout

import itertools

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from texbias.models.architectures.attention import LocalAttention, StemAttention
from texbias.models.build import BUILTIN_ARCHITECTURES, build_model
from texbias.models.checkpoint import load_checkpoint


@pytest.fixture(autouse=True)
def seed_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def build_meta_model(arch, output_count=1000):
    with torch.device("meta"):
        return build_model(arch, output_count, 224)


def get_state_shapes(model):
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


# docs/architectures.md gives each count's source.
@pytest.mark.parametrize(
    ("arch", "count", "tolerance"),
    [
        ("bagnet17", 16_213_032, 0),
        ("cornet_r", 5_208_936, 0),
        ("cornet_s", 53_416_616, 0),
        ("cornet_z", 2_071_656, 0),
        ("resnet50_attention", 18_000_000, 50_000),
    ],
)
def test_parameter_counts(arch, count, tolerance):
    assert abs(sum(weight.numel() for weight in build_meta_model(arch).parameters()) - count) <= tolerance


@pytest.mark.parametrize("arch", BUILTIN_ARCHITECTURES)
def test_training_step_needs_no_host_sync_and_gives_every_weight_a_gradient(arch):
    # A meta tensor has no values, so any host synchronisation, which would break a CUDA graph, raises.
    model = build_meta_model(arch, 5).to(memory_format=torch.channels_last)
    logits = model(torch.empty(2, 67, 67, 3, device="meta").permute(0, 3, 1, 2))
    logits.sum().backward()
    assert logits.shape == (2, 5) and all(weight.grad is not None for weight in model.parameters())
    assert [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1].out_features == 5


@pytest.mark.parametrize("arch", ["small_alexnet", "small_attention", "small_bagnet"])
def test_small_networks_learn_stripe_orientation(arch):
    def generate_stripes(count):
        labels, lines = torch.arange(count) % 2, torch.randn(count, 3, 16, 1).repeat(1, 1, 1, 32)
        lines = lines.repeat(1, 1, 2, 1)
        images = torch.where(labels[:, None, None, None] == 1, lines, lines.mT)
        return images.contiguous(memory_format=torch.channels_last), labels

    model = build_model(arch, 2, 32)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(50):
        images, labels = generate_stripes(16)
        optimiser.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimiser.step()
    images, labels = generate_stripes(100)
    assert (model.eval()(images).argmax(1) == labels).float().mean() > 0.85


@pytest.mark.parametrize(("arch", "patch"), [("bagnet17", 17), ("small_bagnet", 9)])
def test_bagnet_receptive_field_size(arch, patch):
    images = torch.randn(1, 3, 41, 41, requires_grad=True)
    before_pooling = build_model(arch, 2, 41).eval().requires_grad_(False)[:-3]
    before_pooling(images)[0, :, 1, 2].sum().backward()
    influential_pixels = images.grad[0].abs().sum(0).nonzero()
    assert (influential_pixels.amax(0) - influential_pixels.amin(0) + 1).tolist() == [patch, patch]


def test_bagnet_has_resnet50_keys_and_one_more_convolution():
    assert get_state_shapes(build_meta_model("bagnet17")).keys() == get_state_shapes(
        build_meta_model("resnet50")
    ).keys() | {"conv2.weight"}


def test_narrow_alexnet_differs_from_torchvision_only_in_hidden_width():
    assert get_state_shapes(build_meta_model("alexnet_narrow")) == get_state_shapes(
        build_meta_model("alexnet")
    )
    narrow = build_model("alexnet_narrow", 26, 224)
    assert [narrow.classifier[n].out_features for n in (1, 4, 6)] == [106, 106, 26]
    with torch.device("meta"):
        original = torchvision.models.alexnet()
    assert (str(narrow.features), narrow.avgpool.output_size) == (str(original.features), 6)


@pytest.mark.parametrize("arch", ["alexnet_narrow", "cornet_z"])
def test_data_parallel_checkpoint_loads_with_its_output_count(arch, tmp_path):
    model, images = build_model(arch, 7, 64).eval(), torch.randn(1, 3, 64, 64)
    torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, tmp_path / "w.pth")
    torch.testing.assert_close(
        load_checkpoint(str(tmp_path / "w.pth"), arch, 64).eval()(images), model(images)
    )


def test_cornets_have_published_state_dict_keys():
    assert get_state_shapes(build_meta_model("cornet_z"))["IT.conv.weight"] == (512, 256, 3, 3)
    assert get_state_shapes(build_meta_model("cornet_r"))["V1.norm_input.bias"] == (64,)
    actual = get_state_shapes(build_meta_model("cornet_s"))
    assert actual["V4.norm2_3.running_var"] == (1024,) and actual["decoder.linear.weight"] == (1000, 512)


def test_cornet_r_equals_five_time_steps_from_zero_state():
    model, images = build_model("cornet_r", 3, 32), torch.randn(2, 3, 32, 32)
    areas = [model.V1, model.V2, model.V4, model.IT]
    for area in areas:
        nn.init.normal_(area.norm1.bias)
    states = [0] * 4
    for time_step in range(5):
        x = images
        for index, area in enumerate(areas):
            area_input = area.project_input(x) * (time_step > 0 or index == 0)
            x = states[index] = area(area_input + states[index])
    torch.testing.assert_close(model(images), model.decoder(x), atol=1e-4, rtol=0)


def compute_pixel_attention(query, keys, values, head_count):
    """For one pixel: (channels) and twice (neighbours, channels)."""
    query, keys, values = (part.unflatten(-1, (head_count, -1)) for part in (query, keys, values))
    weights = ((keys * query).sum(2, keepdim=True) / query.shape[1] ** 0.5).softmax(0)
    return (weights * values).sum(0).flatten()


def assert_same_with_gradients(layer, x, expected):
    actual, weights = layer(x)[-1], [x, *layer.parameters()]
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(result.sin().sum(), weights) for result in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("height", "width", "kernel_size"), [(1, 1, 7), (5, 16, 7), (15, 2, 7), (9, 8, 3)])
def test_local_attention_equals_a_loop_over_pixels(height, width, kernel_size):
    layer = LocalAttention(8, head_count=2, kernel_size=kernel_size, recompute=True).double()
    x = torch.randn(2, 8, height, width, dtype=torch.float64, requires_grad=True)
    queries, keys, values = (x[-1].permute(1, 2, 0) @ layer.projection.T).chunk(3, dim=2)
    pixels, radius, expected = (
        torch.tensor([*itertools.product(range(height), range(width))]),
        kernel_size // 2,
        [],
    )
    for pixel in pixels:
        i, j = pixel
        a, b = pixels[((pixels - pixel).abs() <= radius).all(1)].T
        offsets = torch.cat([layer.rows[:, a - i + radius], layer.columns[:, b - j + radius]], dim=2)
        expected.append(
            compute_pixel_attention(
                queries[i, j], keys[a, b] + offsets.transpose(0, 1).flatten(1), values[a, b], 2
            )
        )
    assert_same_with_gradients(layer, x, torch.stack(expected, dim=1).view(8, height, width))


def test_stem_attention_equals_a_loop_over_pixels():
    stem = StemAttention(8, head_count=2, recompute=True).double()
    x = torch.randn(2, 3, 9, 12, dtype=torch.float64, requires_grad=True)
    a, b = torch.tensor([*itertools.product(range(4), range(4))]).T
    mixture_weights, expected = ((stem.rows[a] + stem.columns[b]) @ stem.mixtures.T).softmax(1), []
    for i, j in itertools.product(range(8), range(12)):
        patch = x[-1][:, i // 4 * 4 + a, j // 4 * 4 + b].T
        values = sum(mixture_weights[:, m, None] * (patch @ matrix.T) for m, matrix in enumerate(stem.values))
        expected.append(
            compute_pixel_attention(stem.queries @ x[-1, :, i, j], patch @ stem.keys.T, values, 2)
        )
    assert_same_with_gradients(stem, x, torch.stack(expected, dim=1).view(8, 8, 12))


def test_attention_keeps_its_values_and_layout_under_autocast():
    model = nn.Sequential(StemAttention(16, 2, recompute=True), LocalAttention(16, 2, 7, recompute=True))
    images = torch.randn(1, 3, 28, 28).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(images)
    mixed.sum().backward()
    assert mixed.dtype == torch.bfloat16 and mixed.is_contiguous(memory_format=torch.channels_last)
    assert (mixed - model(images)).norm() < 0.05 * mixed.float().norm()

import pytest
import torch

from texbias import InputError
from texbias.models.bigbigan import Discriminator, Generator, SpectralLayer


@pytest.fixture(autouse=True)
def seed_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("side", [32, 128])
def test_step_needs_no_host_sync_and_gives_every_weight_a_gradient(side):
    with torch.device("meta"):
        generator, discriminator, latents = Generator(50, side), Discriminator(50, side), torch.empty(2, 50)
    images = generator(latents)
    scores = discriminator(images, latents)
    scores.sum().backward()
    assert (images.shape, scores.shape) == ((2, 3, side, side), (2, 3))
    assert all(weight.grad is not None for weight in [*generator.parameters(), *discriminator.parameters()])


def test_each_score_depends_on_its_own_inputs_only():
    images, latents = torch.randn(2, 3, 16, 16, requires_grad=True), torch.randn(2, 8, requires_grad=True)
    scores = Discriminator(8, 16)(images, latents)
    gradients = [torch.autograd.grad(score, [images, latents], retain_graph=True) for score in scores[0]]
    assert [[bool(part.any()) for part in pair] for pair in gradients] == [[1, 0], [0, 1], [1, 1]]
    assert not any(part[1].any() for pair in gradients for part in pair)


def test_every_latent_dimension_affects_image_under_autocast():
    latents = (10 * torch.randn(4, 11)).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        images = Generator(11, 16).to(memory_format=torch.channels_last)(latents)
    images.sum().backward()
    assert latents.grad.any(0).all() and images.abs().max() <= 1
    assert images.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kernel_size", [0, 3])
def test_spectral_norm_converges_in_place_to_the_exact_value_and_gradient(kernel_size):
    layer = SpectralLayer(4, 6, kernel_size).double()
    torch.nn.init.normal_(layer.weight, std=5)
    x, left = torch.randn((2, 4, 5, 5) if kernel_size else (2, 4), dtype=torch.float64), layer.left
    actual = [layer(x) for _ in range(300)][-2]  # a later call must not invalidate the backward pass
    exact = layer.weight / torch.linalg.matrix_norm(layer.weight.flatten(1), ord=2)
    expected = torch.nn.functional.conv2d(x, exact, padding=1) if kernel_size else x @ exact.T
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), layer.weight) for y in (actual, expected))
    )
    assert layer.left is left


def test_evaluation_changes_no_state():
    generator = Generator(8, 16).eval()
    before = [buffer.clone() for buffer in generator.buffers()]
    generator(torch.randn(2, 8))
    assert all(map(torch.equal, before, generator.buffers()))


@pytest.mark.parametrize(("latent", "side", "message"), [(8, 48, "not of 48"), (2, 16, "at least 3")])
def test_invalid_latent_or_side_raises_input_error(latent, side, message):
    with pytest.raises(InputError, match=message):
        Generator(latent, side)

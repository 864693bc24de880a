import colorsys

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as tv

from texbias.data import photometric
from texbias.data.photometric import distort, sample_colour_order, sample_distortion_draws

ALL_DISTORTIONS = {"colour": 0.7, "blur": 0.5, "noise": 0.5, "grey": 0.3}


def make_batch(count, side):
    """Random pixels, with a row of the greys and primaries that make hue ambiguous."""
    images = torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(0))
    images[:, :, 0] = (2 * images[:, :, 0]).round() / 2
    return images.contiguous(memory_format=torch.channels_last)


def distort_copy(images, seed=0, step=0, **options):
    draws = torch.from_numpy(sample_distortion_draws(len(images), seed, step))
    return distort(images.clone(), draws, seed, step, **options)


def adjust_saturation(image, factor):
    pixels = [colorsys.rgb_to_hsv(*pixel) for pixel in image.flatten(1).T.tolist()]
    pixels = [colorsys.hsv_to_rgb(h, min(1, s * factor), v) for h, s, v in pixels]
    return torch.tensor(pixels).T.reshape(image.shape)


def apply_reference_jitter(image, row, kind, order):
    max_change = 0.8 if kind == "simclr" else 0.5
    for column in order:
        amount = 2 * row[column] - 1
        if column == photometric.BRIGHTNESS and kind == "simclr":
            image = tv.adjust_brightness(image, 1 + max_change * amount)
        elif column == photometric.BRIGHTNESS:
            image = (image + amount * 32 / 255).clamp(0, 1)
        elif column == photometric.CONTRAST:
            image = tv.adjust_contrast(image[:, None], 1 + max_change * amount)[:, 0]  # channel by channel
        elif column == photometric.SATURATION:
            image = adjust_saturation(image, 1 + max_change * amount)
        else:
            image = tv.adjust_hue(image, 0.2 * amount)
    return image


@pytest.mark.parametrize("kind", ["simclr", "inception"])
@pytest.mark.parametrize("step", range(4))
def test_colour_matches_torchvision_and_colorsys(kind, step):
    images = make_batch(24, 8)
    results = distort_copy(images, step=step, colour=0.75, colour_kind=kind)
    draws = sample_distortion_draws(24, 0, step).tolist()
    for image, row, result in zip(images, draws, results, strict=True):
        is_selected = row[photometric.COLOUR_COLUMN] < 0.75
        if is_selected and (kind == "inception" or row[photometric.JITTER_COLUMN] < 0.8):
            image = apply_reference_jitter(image, row, kind, sample_colour_order(kind, 0, step))
        if is_selected and kind == "simclr" and row[photometric.COLOUR_DROP_COLUMN] < 0.2:
            image = tv.rgb_to_grayscale(image, 3)
        torch.testing.assert_close(result, image, atol=1e-5, rtol=0)


def test_every_order_of_the_colour_operations_occurs():
    assert len({sample_colour_order("simclr", 0, step) for step in range(200)}) == 24
    assert len({sample_colour_order("inception", 0, step) for step in range(50)}) == 4


@pytest.mark.parametrize(
    ("side", "kernel_size", "scale"), [(8, 3, 1), (32, 3, 1), (224, 23, 1), (280, 29, 1.25)]
)
def test_blur_matches_torchvision(side, kernel_size, scale):
    images = make_batch(2, side)
    draws = sample_distortion_draws(2, 0, 0).tolist()
    for image, row, result in zip(images, draws, distort_copy(images, blur=1), strict=True):
        sigma = scale * (0.1 + 1.9 * row[photometric.BLUR_SIGMA])
        expected = tv.gaussian_blur(image, [kernel_size, kernel_size], [sigma])
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


def test_grey_matches_torchvision():
    images = make_batch(4, 8)
    torch.testing.assert_close(distort_copy(images, grey=1), tv.rgb_to_grayscale(images, 3))


def test_noise_is_gaussian_and_independent_across_images_steps_and_seeds():
    flat = torch.full((4, 3, 64, 64), 0.5)
    noises = []
    for seed, step in [(0, 0), (0, 1), (1, 0)]:
        sigma = 0.1 * sample_distortion_draws(4, seed, step)[:, photometric.NOISE_SIGMA, None]
        noises += list((distort_copy(flat, seed, step, noise=1) - 0.5).flatten(1).numpy() / sigma)
    np.testing.assert_allclose(np.cov(noises), np.eye(12), atol=0.05)
    assert np.mean(np.abs(noises) > 1.96) == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize("name", ALL_DISTORTIONS)
def test_higher_probability_distorts_a_superset_of_images(name):
    images = make_batch(1000, 4)
    sparse, dense = (distort_copy(images, colour_kind="inception", **{name: value}) for value in (0.25, 0.75))
    changed = (sparse != images).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.25, abs=0.04)
    assert (dense != images).flatten(1).any(1).float().mean() == pytest.approx(0.75, abs=0.06)
    torch.testing.assert_close(sparse[changed], dense[changed])


def test_result_is_independent_of_global_generator_and_other_images():
    images, state = make_batch(20, 128), torch.get_rng_state()
    full_result = distort_copy(images, **ALL_DISTORTIONS)
    assert torch.equal(state, torch.get_rng_state())
    assert full_result.is_contiguous(memory_format=torch.channels_last)
    assert 0 <= full_result.min() <= full_result.max() <= 1
    draws = torch.from_numpy(sample_distortion_draws(20, 0, 0))
    partial_result = distort(images[13:].clone(), draws[13:], 0, 0, **ALL_DISTORTIONS)
    torch.testing.assert_close(partial_result, full_result[13:])


def test_gpu_code_path_matches_cpu_and_never_synchronizes():
    class DeviceTensor(torch.Tensor):
        is_cpu = False

    images, draws = make_batch(16, 8), torch.from_numpy(sample_distortion_draws(16, 0, 0))
    result = distort(images.clone().as_subclass(DeviceTensor), draws, 0, 0, **ALL_DISTORTIONS)
    torch.testing.assert_close(result.as_subclass(torch.Tensor), distort_copy(images, **ALL_DISTORTIONS))
    # A meta tensor has no values, so any operation that would synchronize with a GPU raises.
    assert distort(images.to("meta"), draws.to("meta"), 0, 0, **ALL_DISTORTIONS).shape == images.shape

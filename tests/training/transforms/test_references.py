"""Each augmentation against timm, torchvision or SciPy, on fixed inputs."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import fft, ndimage, stats
from timm.data import auto_augment
from timm.data.mixup import Mixup
from timm.loss import BinaryCrossEntropy
from torchvision.transforms import v2

from texbias import Recipe
from texbias.data import photometric
from texbias.training.objectives.supervised import compute_classification_loss, encode_targets
from texbias.training.step_config import StepConfig
from texbias.training.transforms import chunks, curriculum, mixing, policies, spatial
from texbias.training.transforms.operations import AFFINE_OPERATIONS, apply_operations

SIDE, FILL = 36, (124, 116, 104)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "get_eval_batch_size", lambda resolution, device: 2)


def make_pixels(count=5):
    """Return channels-last (count, 3, SIDE, SIDE). The images differ in range, and are not flat."""
    generator = torch.Generator().manual_seed(0)
    coarse = F.interpolate(torch.rand(count, 3, 6, 6, generator=generator), SIDE, mode="bilinear")
    pixels = 0.8 * coarse + 0.2 * torch.rand(coarse.shape, generator=generator)
    pixels *= torch.linspace(1, 0.6, count)[:, None, None, None]
    return pixels.contiguous(memory_format=torch.channels_last)


def make_levels(count=5):
    return (255 * make_pixels(count)).round().byte().permute(0, 2, 3, 1)


def convert_name(reference_name):
    name = reference_name.removesuffix("Increasing").removesuffix("Rel").lower().replace("color", "colour")
    for suffix in ("x", "y", "add") if name.startswith(("shear", "translate", "solarizea")) else ():
        name = name.removesuffix(suffix) + "_" + suffix if name.endswith(suffix) else name
    return name


def assert_levels_close(actual, expected, name):
    is_exact = name in ("equalize", "identity", "invert", "posterize", "solarize", "solarize_add")
    assert (actual.int() - expected.int()).abs().max() <= (0 if is_exact else 1)


@pytest.mark.parametrize("reference_name", auto_augment._RAND_INCREASING_TRANSFORMS)
def test_randaugment_operation_matches_timm(reference_name, monkeypatch):
    name, images = convert_name(reference_name), make_levels()
    magnitudes, signs = np.array([0, 2.3, 6, 9.4, 10]), np.array([1, -1, 1, -1, 1])
    options = policies.scale_randaugment(magnitudes / 10, signs)
    assert len(options) == len(auto_augment._RAND_INCREASING_TRANSFORMS)
    names = np.full(len(images), name)
    results = apply_operations(images.clone(), names, options[name], FILL)
    # Pillow does not interpolate between the image and the fill colour, so that boundary is excluded.
    coverages = apply_operations(torch.full_like(images, 255), names, options[name])
    for image, result, coverage, magnitude, sign in zip(
        images, results, coverages, magnitudes, signs, strict=True
    ):
        monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value, sign=sign: sign * value)
        hyperparameters = {"img_mean": FILL, "interpolation": Image.Resampling.BILINEAR}
        operation = auto_augment.AugmentOp(reference_name, 1, magnitude, hyperparameters)
        expected = torch.tensor(np.asarray(operation(Image.fromarray(image.numpy()))))
        mask = (coverage % 255 == 0) | (name not in AFFINE_OPERATIONS)
        assert mask.float().mean() > 0.85
        assert_levels_close(result[mask], expected[mask], name)


@pytest.mark.parametrize(
    ("reference", "scale_operations", "bin_count"),
    [(v2.TrivialAugmentWide(), policies.scale_trivialaugment, 31), (v2.AugMix(), policies.scale_augmix, 10)],
    ids=["trivialaugment", "augmix"],
)
def test_policy_operations_match_torchvision(reference, scale_operations, bin_count):
    """One call applies every operation at every magnitude, each to its own image."""
    images, bins = make_levels(bin_count), np.arange(bin_count)
    signs, space = (-1) ** bins, reference._AUGMENTATION_SPACE
    options = scale_operations(bins / (bin_count - 1), signs, SIDE)
    assert sorted(options) == sorted(map(convert_name, space))
    names = np.repeat(list(options), bin_count)
    results = apply_operations(
        images.repeat(len(options), 1, 1, 1), names, np.concatenate([*options.values()])
    )
    for reference_name, (get_magnitudes, is_signed) in space.items():
        name, magnitudes = convert_name(reference_name), get_magnitudes(bin_count, SIDE, SIDE)
        direction = -1 if name.startswith("translate") else 1  # the opposite of Pillow's
        for index, result in enumerate(results[names == name]):
            magnitude = 0 if magnitudes is None else float(magnitudes[index])
            # Where these should be whole pixels or levels, torchvision's float32 values can miss them.
            magnitude += {"translate_x": 1e-4, "translate_y": 1e-4, "solarize": -1e-6}.get(name, 0)
            expected = reference._apply_image_or_video_transform(
                images[index].permute(2, 0, 1),
                reference_name,
                magnitude * (direction * int(signs[index]) if is_signed else 1),
                v2.InterpolationMode.BILINEAR,
                reference._fill,
            )
            assert_levels_close(result, expected.permute(1, 2, 0), name)


@pytest.mark.parametrize(
    ("apply_policy", "reference"),
    [
        (
            lambda images, rng: policies.apply_randaugment(images, 6, rng),
            auto_augment.rand_augment_transform("rand-m6-mstd0.5-inc1", {"img_mean": FILL}),
        ),
        (policies.apply_trivialaugment, v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)),
        (lambda images, rng: policies.apply_augmix(images, 3, rng), v2.AugMix()),
    ],
    ids=["randaugment", "trivialaugment", "augmix"],
)
def test_policy_changes_images_with_the_distribution_of_its_reference(apply_policy, reference, monkeypatch):
    monkeypatch.undo()
    for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
        seed_generator(0)
    image = make_levels(1)[0]
    actual = apply_policy(image.repeat(1000, 1, 1, 1), np.random.default_rng(0)).numpy()
    expected = np.stack([reference(Image.fromarray(image.numpy())) for _ in range(400)])
    changes = (
        np.abs(output - image.numpy().astype(int)).mean((1, 2, 3)).round() for output in (actual, expected)
    )
    assert stats.ks_2samp(*changes, method="asymp").pvalue > 0.01


@pytest.mark.parametrize("name", ["autocontrast", "equalize"])
def test_flat_channels_are_not_stretched(name):
    images = make_levels()
    images[0], images[1, :, :, 1], images[2, 1:] = 7, 255, 200
    expected = getattr(v2.functional, name)(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    assert_levels_close(apply_operations(images, np.full(5, name), np.zeros(5)), expected, name)


def test_quarter_turns_match_torchvision():
    images, turns = make_levels(7), np.array([2, 0, 1, 3, 1, 1, 0])
    for image, result, count in zip(
        images, spatial.apply_quarter_turns(images.clone(), turns), turns, strict=True
    ):
        assert torch.equal(
            result.permute(2, 0, 1), v2.functional.rotate(image.permute(2, 0, 1), 90.0 * count)
        )
    frequencies = np.bincount(spatial.sample_quarter_turns(9000, 0.6, np.random.default_rng(0))) / 9000
    assert frequencies == pytest.approx([0.4, 0.2, 0.2, 0.2], abs=0.02)


def test_sobel_matches_scipy():
    images, is_selected = make_pixels(), np.array([True, False, True, True, False])
    expected = images.clone()
    for index in np.flatnonzero(is_selected):
        grey = v2.functional.rgb_to_grayscale(images[index])[0].numpy()
        magnitude = ndimage.generic_gradient_magnitude(grey, ndimage.sobel)
        expected[index] = torch.from_numpy(8 * magnitude / 4).clamp(max=1)
    torch.testing.assert_close(spatial.apply_sobel(images, is_selected, 8), expected)


@pytest.mark.parametrize("erase", [spatial.erase_by_slices, spatial.erase_by_mask])
@pytest.mark.parametrize("offsets", [None, np.arange(6) * 999], ids=["zero", "noise"])
def test_erasing_matches_torchvision(erase, offsets):
    images, rng = make_pixels(6), np.random.default_rng(0)
    boxes = np.concatenate(
        [spatial.sample_erasing_boxes(3, SIDE, 1, rng), spatial.sample_cutout_boxes(3, SIDE, 0.7, 0.5, rng)]
    )
    erase((results := images.clone()).permute(0, 2, 3, 1), boxes, offsets)
    noise = photometric.get_noise_windows(3 * SIDE**2, images.device)
    for index, (top, left, bottom, right) in enumerate(boxes.tolist()):
        fill = torch.zeros(3 * SIDE**2) if offsets is None else noise[offsets[index]]
        fill = fill.view(SIDE, SIDE, 3).permute(2, 0, 1)[:, top:bottom, left:right]
        expected = v2.functional.erase(images[index], top, left, bottom - top, right - left, fill)
        assert torch.equal(results[index], expected)


def test_erasing_boxes_have_the_distribution_of_torchvision():
    torch.manual_seed(0)
    reference, image = v2.RandomErasing(1), make_pixels(1)[0]
    expected = [[reference.make_params([image])[key] for _ in range(500)] for key in "ijhw"]
    top, left, bottom, right = spatial.sample_erasing_boxes(8000, SIDE, 0.25, np.random.default_rng(0)).T
    assert (is_erased := bottom > top).mean() == pytest.approx(0.25, abs=0.02)
    for actual, values in zip((top, left, bottom - top, right - left), expected, strict=True):
        assert stats.ks_2samp(actual[is_erased], values, method="asymp").pvalue > 0.01


def test_cutout_boxes_are_squares_clipped_at_the_border():
    boxes = spatial.sample_cutout_boxes(4000, SIDE, 0.5, 0.5, np.random.default_rng(0))
    sizes = boxes[:, 2:] - boxes[:, :2]
    assert sizes.all(axis=1).mean() == pytest.approx(0.5, abs=0.03)
    assert np.unique(sizes).tolist() == [0, *range(SIDE // 4, SIDE // 2 + 1)]


class FixedGenerator:
    """Returns the given draws, in place of both NumPy's global functions and a `Generator`."""

    def __init__(self, weight, centre):
        self.beta = lambda *_: weight
        self.integers = lambda *_, size=None: centre if size is None else np.full(size, centre)


@pytest.mark.parametrize(("mixup", "cutmix", "centre"), [(1, 0, 0), (0, 1, 20), (0, 1, 3)])
def test_mixed_images_and_targets_match_timm(mixup, cutmix, centre, monkeypatch):
    images, labels = make_pixels(10), torch.arange(10) % 7
    monkeypatch.setattr(np.random, "beta", FixedGenerator(1 - 0.3, centre).beta)
    monkeypatch.setattr(np.random, "randint", FixedGenerator(1 - 0.3, centre).integers)
    expected = Mixup(mixup, cutmix, label_smoothing=0.1, num_classes=7)(images.clone(), labels)
    mix = mixing.sample_mix(SIDE, mixup, cutmix, FixedGenerator(0.3, centre))
    actual = mixing.mix_images(images, mix), mixing.soften_targets(encode_targets(labels, 7), 0.1, mix)
    torch.testing.assert_close(actual, expected)


def test_mixup_and_cutmix_each_get_half_of_the_batches():
    mixes = [mixing.sample_mix(SIDE, 0.2, 1, np.random.default_rng(step)) for step in range(600)]
    weights = [mix.partner_weight for mix in mixes if mix.box is None]
    assert len(weights) == pytest.approx(300, abs=40)
    assert stats.kstest(weights, stats.beta(0.2, 0.2).cdf).pvalue > 0.01


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_losses_match_torch_and_timm(smoothing):
    logits, labels = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 4
    targets = (
        mixing.soften_targets(encode_targets(labels, 4), smoothing, mixing.Mix()) if smoothing else labels
    )
    references = {
        "ce": torch.nn.CrossEntropyLoss(label_smoothing=smoothing),
        "bce": BinaryCrossEntropy(smoothing),
    }
    for loss, reference in references.items():
        actual = compute_classification_loss(logits, targets, StepConfig("", 4, SIDE, 6, 6, loss=loss))
        torch.testing.assert_close(actual, reference(logits, labels))


def test_schedule_interpolates_evenly_spaced_values():
    recipe = Recipe(steps=100, blur_schedule="4:0:0", colour_schedule="0:1", contrast_schedule=0.5)
    stages = [curriculum.compute_stage(recipe, step) for step in (0, 25, 75)]
    assert stages == [(4, 0, 0.5, 0), (2, 0.25, 0.5, 0), (0, 0.75, 0.5, 0)]


def test_dvd_has_the_values_of_its_reference_implementation():
    recipe = Recipe(preset="dvd", steps=300)  # a month in each step
    expected = 1.039, 0.182, 1, 1e-4 * (1 - 0.0606)
    assert curriculum.compute_stage(recipe, 16) == pytest.approx(expected, rel=2e-3)
    assert curriculum.compute_stage(recipe, 0) == pytest.approx((19.66, 0, 1, 1e-4))
    sensitivity = curriculum.compute_dvd_sensitivity(100)
    assert curriculum.compute_stage(recipe, 100).min_power == pytest.approx(1e-4 * (1 - sensitivity) / 2)
    assert curriculum.compute_stage(recipe.replace(dvd_months=600), 200).min_power == 0


@pytest.mark.parametrize("blur_sigma", [0, 3, 19.66, 50])
@pytest.mark.parametrize("blur", [curriculum.blur_by_shifts, curriculum.blur_by_convolution])
def test_curriculum_filters_match_torchvision(blur_sigma, blur, monkeypatch):
    monkeypatch.setattr(curriculum, "blur_by_shifts", blur)
    images, sigma = make_pixels(), blur_sigma * SIDE / 224
    expected = v2.functional.gaussian_blur(images, int(8 * sigma) | 1, sigma) if sigma else images
    expected = v2.functional.adjust_contrast(v2.functional.adjust_saturation(expected, 0.3), 0.6)
    actual = curriculum.apply_stage(images, curriculum.CurriculumStage(blur_sigma, 0.3, 0.6))
    torch.testing.assert_close(actual, expected)


def test_dvd_contrast_filter_matches_scipy():
    images = make_pixels()
    spectrum = fft.fft2(images.double().numpy())
    is_kept = np.abs(spectrum) ** 2 >= 1e-4 * np.abs(spectrum).max() ** 2
    assert 0.005 < is_kept.mean() < 0.5
    expected = torch.from_numpy(fft.ifft2(spectrum * is_kept).real).clamp(0, 1).float()
    torch.testing.assert_close(
        curriculum.apply_stage(images, curriculum.CurriculumStage(min_power=1e-4)), expected
    )

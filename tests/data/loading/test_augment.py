import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from texbias.config.schema import CROP_MODES
from texbias.data.loading import augment
from texbias.data.loading.store import PackedImages, count_pixel_bytes, gather_images

SIZE_LISTS = st.lists(st.tuples(st.integers(1, 130), st.integers(1, 130)), min_size=1, max_size=4)


def make_noise_images(sizes):
    rng = np.random.default_rng(0)
    return PackedImages.from_arrays(rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes)


def assert_within_one_level(actual, expected):
    torch.testing.assert_close(actual.permute(2, 0, 1).float(), expected, atol=1.01, rtol=0)


@given(SIZE_LISTS, st.integers(8, 64), st.integers(0, 99))
def test_random_crops_match_torchvision_on_the_same_boxes(sizes, side, step):
    images = make_noise_images(sizes)
    crops = augment.sample_training_crops(images.sizes, "random", side, True, 0, step)
    outputs = augment.resample_crops(images, crops, side)
    for image, crop, actual in zip(images, crops.tolist(), outputs, strict=True):
        assert crop[0] + crop[2] <= image.shape[0] and crop[1] + crop[3] <= image.shape[1]
        expected = tv.resized_crop(image.permute(2, 0, 1).float(), *crop[:4], [side, side], antialias=True)
        assert_within_one_level(actual, tv.hflip(expected) if crop[8] else expected)


@given(SIZE_LISTS, st.integers(8, 64), st.sampled_from(["center", "mild", "none"]))
def test_center_mild_and_none_crops_match_torchvision(sizes, side, policy):
    images = make_noise_images(sizes)
    crops = augment.sample_training_crops(images.sizes, policy, side, False, 0, 0)
    outputs = augment.resample_crops(images, crops, side)
    for image, crop, actual in zip(images, crops.tolist(), outputs, strict=True):
        size = [side, side] if policy == "none" else [round(side * 256 / 224)]
        resized = tv.resize(image.permute(2, 0, 1).float(), size, antialias=True)
        if policy == "mild":
            expected = tv.crop(resized, *crop[6:8], side, side)
        else:
            expected = tv.center_crop(resized, side)
        assert_within_one_level(actual, expected)


@pytest.mark.parametrize("size", [(375, 500), (40, 500)])
def test_random_box_distribution_matches_torchvision(size):
    torch.manual_seed(0)
    image = torch.empty(3, *size)
    sample_box = v2.RandomResizedCrop.get_params
    expected = np.array([sample_box(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    actual = augment.sample_training_crops(np.tile(size, (3000, 1)), "random", 224, True, 0, 0)
    assert min(ks_2samp(actual[:, i], expected[:, i]).pvalue for i in range(4)) > 0.001
    assert 0.46 < actual[:, augment.FLIP].mean() < 0.54


def test_mild_crops_cover_every_offset():
    crops = augment.sample_training_crops(np.tile((256, 256), (2000, 1)), "mild", 224, True, 0, 0)
    assert set(crops[:, augment.OUTPUT_CORNER].ravel()) == set(range(33))


def test_crops_depend_only_on_seed_and_step():
    def sample_crops(seed, step):
        sizes = np.tile((64, 64), (8, 1))
        return augment.sample_training_crops(sizes, "random", 32, True, seed, step).tobytes()

    assert len({sample_crops(0, 0), sample_crops(0, 1), sample_crops(1, 0), sample_crops(0, 0)}) == 3


@given(st.integers(5, 40), st.integers(1, 50))
def test_batches_span_epoch_boundaries(count, batch_size):
    batches = list(augment.iterate_batch_indices(3, count, batch_size, step_count=count))
    assert {len(rows) for rows in batches} == {batch_size}
    epochs = np.concatenate(batches).reshape(batch_size, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert batch_size < 3 or len({epoch.tobytes() for epoch in epochs}) > 1


def test_normaliser_matches_torchvision():
    pixels = torch.randint(256, (2, 5, 7, 3), dtype=torch.uint8)
    images = pixels.permute(0, 3, 1, 2) / 255
    expected = tv.normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(augment.Normaliser(torch.device("cpu"))(pixels), expected)


@pytest.mark.parametrize("chunk_bytes", [1, 1000, 10**9])
def test_gather_images_copies_selected_images(monkeypatch, chunk_bytes):
    monkeypatch.setattr("texbias.data.loading.store._CHUNK_BYTES", chunk_bytes)
    selected = make_noise_images([(3 + i % 5, 4) for i in range(700)])[np.arange(699, 0, -1)]
    gathered = gather_images(selected.get_array_views(), torch.device("cpu"))
    assert len(gathered) == 699 and all(map(torch.equal, selected, gathered, strict=True))


@pytest.mark.parametrize("policy", CROP_MODES)
def test_crops_of_extracted_boxes_equal_crops_of_full_images(policy):
    images = make_noise_images(np.random.default_rng(3).integers(1, 90, (60, 2)))[np.arange(59, 0, -2)]
    crops = augment.sample_training_crops(images.sizes, policy, 20, True, 0, 0)
    boxes, relative_crops = augment.extract_crop_boxes(images, crops)
    assert torch.equal(
        augment.resample_crops(PackedImages.from_arrays(boxes), relative_crops, 20),
        augment.resample_crops(images, crops, 20),
    )
    assert (sum(box.size for box in boxes) < 0.6 * count_pixel_bytes(images.sizes)) == (policy == "random")

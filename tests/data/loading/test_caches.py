"""A damaged cache is rebuilt."""

import numpy as np
import pytest
import torch

from tests.support import corrupt_file, make_dataset
from texbias.io.digests import compute_file_digest, compute_file_digests


def read_pixels(data):
    loader = data.images["train"].open(torch.device("cpu"))
    (batch,) = loader.iterate_batches([np.arange(len(data.classes["train"]))])
    return [image.tobytes() for image in batch.get_array_views()]


@pytest.mark.parametrize("kind", ["empty", "truncated", "zeros"])
def test_damaged_digest_database_is_rebuilt(dataset_path, tmp_path, kind):
    paths = [str(path) for path in dataset_path.rglob("*.JPEG")]
    compute_file_digests(paths, tmp_path)
    content = (tmp_path / "digests.db").read_bytes()
    corrupt_file(tmp_path / "digests.db", kind)
    assert compute_file_digests(paths, tmp_path).tolist() == list(map(compute_file_digest, paths))
    assert (tmp_path / "digests.db").stat().st_size == len(content)


@pytest.mark.parametrize("kind", ["empty", "truncated", "zeros", "zeroed_block"])
@pytest.mark.parametrize("suffix", [".npy", ".pixels", ".checksum"])
def test_damaged_pixel_file_is_rebuilt(dataset_path, tmp_path, suffix, kind):
    expected = read_pixels(data := make_dataset(dataset_path, tmp_path))
    corrupt_file(data.images["train"].path.with_suffix(suffix), kind)
    assert read_pixels(make_dataset(dataset_path, tmp_path)) == expected


def test_intact_images_are_not_decoded_again(dataset_path, tmp_path):
    inodes = {make_dataset(dataset_path, tmp_path).images["train"].path.stat().st_ino for _ in range(2)}
    assert len(inodes) == 1


def test_damaged_cached_pack_is_rebuilt(dataset_path, tmp_path):
    make_dataset(dataset_path, tmp_path, stream=True)
    (path,) = tmp_path.glob("*.pack/train.beton")
    size = path.stat().st_size
    corrupt_file(path, "truncated")
    make_dataset(dataset_path, tmp_path, stream=True)
    assert path.stat().st_size == size

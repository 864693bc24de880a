import shutil

import numpy as np
import pytest

from texbias import InputError
from texbias.data.sources.ood import load_ood_dataset
from texbias.io.markers import CONFLICT_MARKER, CORRUPTED_MARKER, STYLIZED_MARKER


def test_ood_images_are_validation_split_or_all_files(dataset_path, tmp_path):
    files = sorted((dataset_path / "val").glob("*/*"))
    for index, file in enumerate(reversed(files)):
        shutil.copy(file, tmp_path / f"{index}{file.suffix}")
    (tmp_path / ".DS_Store").write_text("x")
    dataset, nested, flat = map(load_ood_dataset, (dataset_path, dataset_path / "val", tmp_path))
    assert len(dataset.image_ids) == len(files)
    assert dataset.digests.tolist() == nested.digests.tolist() == flat.digests.tolist()
    assert np.array_equal(dataset.read_image(dataset.image_ids[0]), flat.read_image(flat.image_ids[0]))


@pytest.mark.parametrize(("name", "message"), [(".", "has no images"), ("missing", "is not a directory")])
def test_path_without_images_raises_input_error(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        load_ood_dataset(tmp_path / name)


@pytest.mark.parametrize("marker", [CONFLICT_MARKER, CORRUPTED_MARKER, STYLIZED_MARKER])
def test_incomplete_generated_directory_raises_input_error(dataset_path, tmp_path, marker):
    shutil.copytree(dataset_path / "train", tmp_path / "train")
    (tmp_path / marker.filename).write_text('{"format": 1, "complete": false}')
    with pytest.raises(InputError, match=marker.command):
        load_ood_dataset(tmp_path)

import json
import shutil
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.layouts import write_corrupted_dataset, write_stylized_dataset
from tests.support import (
    SYNSETS,
    make_dataset,
    make_noise_image,
    make_worker,
    run_command,
    save_image,
    strip_timing_metrics,
    train_run,
)
from texbias import InputError
from texbias.data.loading.pack_writer import pack_dataset
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source
from texbias.data.sources.pack import PackSource, read_beton_table


@pytest.fixture(scope="module")
def directory(dataset_path, tmp_path_factory):
    """A dataset with the image modes that hang FFCV's writer, and one image over the size limit."""
    root = shutil.copytree(dataset_path, tmp_path_factory.mktemp("edge_cases") / "photos")
    rng = np.random.default_rng(1)
    for mode in ("L", "CMYK"):
        save_image(make_noise_image(0, rng).convert(mode), root / "train" / SYNSETS[0] / f"{mode}.JPEG")
    save_image(make_noise_image(0, rng, (90, 700)), root / "train" / SYNSETS[0] / "wide.JPEG")
    save_image(Image.new("RGBA", (30, 30), "red"), root / "val" / SYNSETS[0] / "png.JPEG", format="PNG")
    return root


@pytest.fixture(scope="module")
def packs(directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("packs")
    pack_dataset(directory, root / "raw")
    pack_dataset(directory, root / "compressed", compressed=True)
    return root


@pytest.mark.parametrize(
    ("source", "stream"),
    [("raw", False), ("compressed", False), ("raw", True), ("compressed", True), ("directory", True)],
)
def test_packs_and_streams_train_identically_to_the_directory(
    directory, packs, stimuli, tmp_path, source, stream
):
    baseline = make_dataset(directory, tmp_path / "a", images_per_class=26)
    path = directory if source == "directory" else packs / source
    dataset = make_dataset(path, tmp_path / "b", "fine", 26, stream)
    assert dataset.fingerprint == baseline.fingerprint
    actual = train_run(dataset, make_worker(stimuli, tmp_path), steps=20)
    expected = train_run(baseline, make_worker(stimuli, tmp_path), steps=20)
    is_decoded = (source, stream) == ("compressed", True)
    assert actual.get_result().environment.get("decoder") == ("libjpeg" if is_decoded else None)
    assert strip_timing_metrics(actual.curve) == strip_timing_metrics(expected.curve)
    torch.testing.assert_close(actual.copy_weights(), expected.copy_weights(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["raw", "compressed"])
def test_closed_stream_leaks_no_thread_and_can_restart(packs, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("texbias.data.loading.stream._BATCHES_PER_PASS", 40)
    resident, streamed = (
        make_dataset(packs / kind, tmp_path, stream=stream).images["train"].open(torch.device("cpu"))
        for stream in (False, True)
    )
    indices, threads = [np.array([i % 40, 3]) for i in range(50)], set(threading.enumerate())
    batches = streamed.iterate_batches(indices)
    next(batches)
    batches.close()
    assert set(threading.enumerate()) <= threads
    batches = (loader.iterate_batches(indices) for loader in (streamed, resident))
    for actual, expected in zip(*batches, strict=True):
        assert all(map(torch.equal, actual, expected, strict=True))
    assert torch.get_num_threads() == 1


def test_large_batch_is_streamed_within_the_memory_limit(packs, tmp_path, monkeypatch):
    resident, streamed = (
        make_dataset(packs / "raw", tmp_path, stream=stream).images["train"] for stream in (False, True)
    )
    memory_bytes = 600 * int(read_beton_table(streamed.path)["size"].max())
    monkeypatch.setattr("texbias.data.loading.stream.get_memory_bytes", lambda: memory_bytes)
    pinned_bytes = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned_bytes.append(self.nbytes) or self)
    indices, cpu = np.split(np.random.default_rng(0).integers(40, size=250), [100, 200]), torch.device("cpu")
    batches = (images.open(cpu).iterate_batches(indices) for images in (streamed, resident))
    for actual, expected in zip(*batches, strict=True):
        assert all(map(torch.equal, actual, expected, strict=True))
    assert 0 < sum(pinned_bytes) <= memory_bytes / 16


def test_closed_stream_stops_fetching(packs, tmp_path, monkeypatch):
    from ffcv.loader.epoch_iterator import EpochIterator

    fetch, fetched = EpochIterator.run_pipeline, []
    monkeypatch.setattr(EpochIterator, "run_pipeline", lambda *args: fetched.append(1) or fetch(*args))
    streamed = make_dataset(packs / "raw", tmp_path, stream=True).images["train"].open(torch.device("cpu"))
    batches = streamed.iterate_batches([np.array([0, 1])] * 500)
    next(batches)
    batches.close()
    assert len(fetched) <= 5  # one consumed, three queued, and one blocked on the full queue


def test_readahead_is_requested_before_each_batch_is_loaded(packs, tmp_path, monkeypatch):
    requests = []
    monkeypatch.setattr("os.posix_fadvise", lambda _, start, size, advice: requests.append((start, size)))
    monkeypatch.setattr("texbias.data.loading.stream._BATCHES_PER_PASS", 12)
    stream = make_dataset(packs / "raw", tmp_path, stream=True).images["train"]
    content, indices = stream.path.read_bytes(), np.arange(19, -1, -1)[:, None]
    for index, (image,) in enumerate(stream.open(torch.device("cpu")).iterate_batches(indices)):
        start, length = requests[index]
        assert content[start : start + length] == image.numpy().tobytes()
        assert len(requests) >= min(index + 6, 12 if index < 12 else 20)
    assert len(requests) == 20


def flip_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda root: (root / "train.beton").write_bytes((root / "train.beton").read_bytes()[:-24]),
        lambda root: flip_bit(root / "val.beton"),
        lambda root: flip_bit(root / "pack.json"),
        lambda root: (root / "val.beton").unlink(),
        lambda root: (root / "pack.json").unlink(),
        lambda root: (root / "pack.json").write_text("[]"),
    ],
)
def test_damage_after_validation_raises_input_error(packs, tmp_path, damage):
    root = shutil.copytree(packs / "raw", tmp_path / "pack")
    PackSource(root, tmp_path / "cache")
    damage(root)
    with pytest.raises(InputError, match="is damaged"):
        PackSource(root, tmp_path / "cache")


def test_newer_format_raises_input_error(packs, tmp_path):
    (tmp_path / "pack.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="upgrade texbias"):
        PackSource(tmp_path)


def test_selection_beyond_the_packed_images_raises_input_error(directory, tmp_path):
    pack_dataset(directory, tmp_path / "cut", images_per_class=5)
    with pytest.raises(InputError, match="cut to 5 images"):
        select_subset(PackSource(tmp_path / "cut"), False, 6)
    with pytest.raises(InputError, match="--labeling imagenet"):
        select_subset(PackSource(tmp_path / "cut"), True, 5)


def test_pack_of_all_synsets_supports_superclass_labeling(directory, tmp_path):
    pack_dataset(directory, tmp_path / "all", labeling="imagenet", images_per_class=7)
    for labeling in ("imagenet", "superclass"):
        packed = make_dataset(tmp_path / "all", tmp_path, labeling, 7)
        assert packed.fingerprint == make_dataset(directory, tmp_path, labeling, 7).fingerprint


def test_unreadable_image_raises_input_error_and_leaves_no_pack(directory, tmp_path):
    root = shutil.copytree(directory, tmp_path / "photos")
    for i in range(100):  # so that the sample for the size estimate misses the broken one
        image = make_noise_image(2, np.random.default_rng(i))
        save_image(image, root / "train" / SYNSETS[2] / f"more{i}.JPEG")
    (root / "train" / SYNSETS[2] / "broken.JPEG").write_text("no image")
    with pytest.raises(InputError, match=r"broken\.JPEG"):
        pack_dataset(root, tmp_path / "out" / "pack")
    assert not list(tmp_path.glob("out/*"))


def test_existing_output_raises_input_error(directory):
    with pytest.raises(InputError, match="already exists"):
        pack_dataset(directory, directory)


def test_format_2_preserves_styles_and_pairs(packs, tmp_path):
    root = write_stylized_dataset(tmp_path / "stylized")
    pack_dataset(root, tmp_path / "pack", images_per_class=5)
    actual, expected = (select_subset(open_source(path), False, 4) for path in (tmp_path / "pack", root))
    assert actual.fingerprint == expected.fingerprint
    np.testing.assert_equal(vars(actual.labels), vars(expected.labels))
    manifests = [json.loads((path / "pack.json").read_text()) for path in (packs / "raw", tmp_path / "pack")]
    assert [manifest["format"] for manifest in manifests] == [1, 2]


def test_pooled_dataset_streams_from_one_file_and_cannot_be_packed(tmp_path):
    root = write_corrupted_dataset(tmp_path / "corrupted")
    resident, streamed = (make_dataset(root, tmp_path / "cache", stream=stream) for stream in (False, True))
    (beton,) = tmp_path.rglob("*.beton")
    (actual,), (expected,) = (
        [[image.tolist() for image in batch] for batch in loader.iterate_batches([np.arange(36)])]
        for loader in (data.images["val"].open(torch.device("cpu")) for data in (streamed, resident))
    )
    assert actual == expected and streamed.labels.is_pooled
    with pytest.raises(InputError, match="only caches"):
        make_dataset(beton.parent, tmp_path)
    with pytest.raises(InputError, match="cannot be packed"):
        pack_dataset(root, tmp_path / "pack")


def test_packing_needs_no_main_guard_and_restores_the_start_method(dataset_path, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import multiprocessing, sys\n"
        "from texbias.data.loading.pack_writer import pack_dataset\n"
        "print('started', flush=True)\n"
        "pack_dataset(*sys.argv[1:])\n"
        "print(multiprocessing.get_start_method())\n"
    )
    process = run_command([sys.executable, script, dataset_path, tmp_path / "pack"])
    assert (process.stdout, process.stderr) == ("started\nforkserver\n", "")
    assert len(PackSource(tmp_path / "pack").tables["train"]["class"]) == 48

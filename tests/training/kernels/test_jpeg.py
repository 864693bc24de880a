"""On a CPU, `DeviceDecoder` runs torchvision's libjpeg in place of nvJPEG, through the same code."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from benchmarks import feed
from tests.support import DEVICE
from texbias.data.loading import record_decoding
from texbias.data.loading.pack_writer import create_compressed_record
from texbias.data.loading.record_decoding import DeviceDecoder, get_jpeg_frame_type
from texbias.data.loading.stream import PackStream
from texbias.data.sources.decode import decode_image
from texbias.training.kernels import jpeg
from texbias.training.kernels.selection import KernelSelector

BASELINE_FORMATS = [("L", {}), *(("RGB", {"subsampling": value}) for value in range(3))] * 3
OTHER_FORMATS = [
    ("RGB", {"progressive": True}),
    ("RGB", {"keep_rgb": True}),
    ("CMYK", {}),
    ("RGBA", {"format": "PNG"}),
    ("RGB", {"format": "PPM"}),
]
ROWS = np.arange(len(BASELINE_FORMATS) + len(OTHER_FORMATS) + 1)


@pytest.fixture(scope="module")
def files():
    """The last image is downscaled."""
    rng, files = np.random.default_rng(0), []
    for row, (mode, options) in enumerate([*BASELINE_FORMATS, *OTHER_FORMATS, ("RGB", {})]):
        size = (20, 600) if row == ROWS[-1] else rng.integers(40, 90, 2)
        noise = Image.fromarray(rng.integers(200, size=(*size, 3), dtype=np.uint8) // np.uint8([1, 2, 3]))
        image = noise.filter(ImageFilter.GaussianBlur(3)).convert(mode)
        image.save(file := io.BytesIO(), **{"format": "JPEG", "quality": 95} | options)
        files.append(file.getvalue())
    return files


@pytest.fixture(scope="module")
def expected_images(files):
    return [decode_image(io.BytesIO(file)) for file in files]


@pytest.fixture
def loader(files, expected_images, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    record_decoding._matches_pillow()  # before a test patches the decoder
    records = list(map(create_compressed_record, files, expected_images))
    (tmp_path / "records").write_bytes(b"".join(records))
    lengths = np.array(list(map(len, records)))
    extents = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
    sizes = np.array([image.shape[:2] for image in expected_images])
    return PackStream(tmp_path / "records", ROWS, sizes, extents, True).open(DEVICE)


def compute_differences(loader, batches, expected_images):
    return [
        np.abs(image.cpu().numpy().astype(int) - expected_images[row]).mean()
        for rows, images in zip(batches, loader.iterate_batches(batches), strict=True)
        for row, image in zip(rows, images, strict=True)
    ]


def patch_device_decoding(monkeypatch, modify):
    """Apply `modify(records, images)` to each call that `DeviceDecoder` makes for its device."""
    decode = record_decoding._decode_jpegs

    def decode_and_modify(records, device):
        images = decode(records, device)
        return modify(records, images) if device is DEVICE or device.type == "cuda" else images

    monkeypatch.setattr(record_decoding, "_decode_jpegs", decode_and_modify)


def test_host_decoder_gives_pillows_pixels(loader, expected_images):
    assert record_decoding._matches_pillow()
    batches = [*np.random.default_rng(0).permutation(ROWS).reshape(-1, 2), ROWS]
    assert not any(compute_differences(loader, batches, expected_images))


def test_frame_type_excludes_other_colour_spaces_and_truncated_headers(loader):
    records = loader.get_records(ROWS)
    assert list(map(get_jpeg_frame_type, records)) == [0xC0] * 12 + [0xC2] + [None] * 5
    assert not any(get_jpeg_frame_type(records[1][:length]) for length in range(600))


def test_device_decoder_keeps_the_order_of_mixed_batches(loader, expected_images):
    loader.device_decoder = DeviceDecoder(DEVICE)
    batches = [np.random.default_rng(0).permutation(ROWS), ROWS[:12], ROWS[12:]]
    differences = compute_differences(loader, batches, expected_images)
    assert max(differences) <= (2 if DEVICE.type == "cuda" else 0) and not any(differences[-6:])
    assert loader.device_decoder.refused_count == 0


def test_only_a_refused_image_falls_back_to_the_host(loader, expected_images, files, monkeypatch):
    def refuse_or_invert(records, images):
        if any(record.tobytes() == files[5] for record in records):
            raise RuntimeError("Unknown chroma subsampling")
        return [255 - image for image in images]

    patch_device_decoding(monkeypatch, refuse_or_invert)
    loader.device_decoder = DeviceDecoder(DEVICE)
    assert np.flatnonzero(
        np.equal(compute_differences(loader, [ROWS[:12]], expected_images), 0)
    ).tolist() == [5]
    assert loader.device_decoder.refused_count == 1


def refuse_images(records, images):
    raise RuntimeError("torchvision not compiled with nvJPEG support")


@pytest.mark.parametrize(
    ("modify", "device_seconds", "reason"),
    [
        (lambda records, images: images, 0.5, None),
        (lambda records, images: images, 2.0, "nvjpeg: slower"),
        (lambda records, images: [image.flip(0) for image in images], 0.5, "nvjpeg: MismatchError"),
        (refuse_images, 0.5, "nvjpeg: RuntimeError: It refused 12 of 18"),
    ],
)
def test_decoder_is_selected_only_if_correct_and_faster(loader, monkeypatch, modify, device_seconds, reason):
    patch_device_decoding(monkeypatch, modify)
    monkeypatch.setattr(
        jpeg, "time_call", lambda call, _: call() or (device_seconds if loader.device_decoder else 1.0)
    )
    jpeg.select_decoder(loader, KernelSelector({}, DEVICE), DEVICE)
    if reason:
        assert loader.device_decoder is None and loader.tags["decoder"] == "libjpeg"
        assert loader.tags["decoder_dropped"].startswith(reason)
    else:
        assert loader.device_decoder and loader.tags["decoder"] == "nvjpeg"
        assert loader.tags["decoder_difference"].startswith("mean ")


@pytest.mark.gpu
def test_batches_stay_valid_while_the_consumers_stream_lags(loader):
    loader.device_decoder = DeviceDecoder(DEVICE)
    batches = [np.random.default_rng(step).permutation(ROWS) for step in range(40)]
    (expected,) = (list(images) for images in loader.iterate_batches([ROWS]))
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for images in loader.iterate_batches(batches):
            torch.cuda._sleep(20_000_000)
            copies.append([image.clone() for image in images])
    torch.cuda.synchronize()
    for rows, images in zip(batches, copies, strict=True):
        assert all(torch.equal(image, expected[row]) for row, image in zip(rows, images, strict=True))


def test_benchmark_reports_speed_and_difference(files, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "_BATCH_SIZE", 4)
    for row, content in enumerate(files):
        (tmp_path / f"{row}.jpg").write_bytes(content)
    mean, _, maximum, refused, *speeds = feed.compare_decoders(str(tmp_path), DEVICE, steps=2)
    assert mean["ours"] <= maximum["ours"] and (DEVICE.type == "cuda" or maximum["ours"] == 0)
    assert refused["ours"] == 0 and speeds and all(row["ratio"] > 0 for row in speeds)

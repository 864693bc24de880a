"""Decodes the records of a compressed pack, with libjpeg on the host or with nvJPEG on a GPU."""

import io
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from PIL import Image

from texbias.data.loading.store import PackedImages, compute_offsets, count_pixel_bytes
from texbias.data.sources.decode import decode_image

warnings.filterwarnings("ignore", "The image decoding and encoding capabilities of TorchVision")
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)

_BASELINE_FRAME, _PROGRESSIVE_FRAME, _START_OF_SCAN, _ADOBE_SEGMENT = 0xC0, 0xC2, 0xDA, 0xEE


def decode_on_host(records: Sequence[np.ndarray], sizes: np.ndarray, pinned: bool = False) -> PackedImages:
    """Return exactly the pixels of `decode_image`, using every core."""
    items = list(zip(records, sizes.tolist(), strict=True))
    _matches_pillow()  # once, before the threads start
    return PackedImages.read_parallel(lambda item: _decode_record(item[0], *item[1]), items, sizes, pinned)


def _decode_record(record: np.ndarray, height: int, width: int) -> np.ndarray:
    header = b"P6\n%d %d\n255\n" % (width, height)
    if record[: len(header)].tobytes() == header and len(record) == len(header) + 3 * height * width:
        return record[len(header) :].reshape(height, width, 3)
    if get_jpeg_frame_type(record) and _matches_pillow():
        with suppress(RuntimeError):
            return _decode_jpegs([record], torch.device("cpu"))[0].numpy().transpose(1, 2, 0)
    return decode_image(io.BytesIO(record.tobytes()))


def _decode_jpegs(records: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """Return (3, height, width) tensors. On a CPU, this avoids the two copies that Pillow makes."""
    from torchvision.io import ImageReadMode, decode_jpeg

    return decode_jpeg(list(map(torch.from_numpy, records)), ImageReadMode.RGB, device)


@cache
def _matches_pillow() -> bool:
    """Whether torchvision has a JPEG decoder that gives Pillow's pixels. Builds of libjpeg differ."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(37, 53, 3), dtype=np.uint8))
    for mode, subsampling, progressive in (
        ("L", 0, False),
        ("RGB", 0, False),
        ("RGB", 1, True),
        ("RGB", 2, False),
    ):
        image.convert(mode).save(
            file := io.BytesIO(), "JPEG", subsampling=subsampling, progressive=progressive
        )
        try:
            (actual,) = _decode_jpegs([np.frombuffer(file.getvalue(), np.uint8)], torch.device("cpu"))
        except (ImportError, RuntimeError):
            return False
        if not np.array_equal(actual.permute(1, 2, 0).numpy(), decode_image(file)):
            return False
    return True


def get_jpeg_frame_type(record: np.ndarray) -> int | None:
    """Return the frame marker of a baseline or progressive JPEG in grey or YCbCr, and otherwise None.

    Decoders disagree on how to convert other colour spaces, such as CMYK.
    """
    content, offset, frame_type = record.data, 2, None
    if content[:2] != b"\xff\xd8":
        return None
    while offset + 20 < len(content) and content[offset] == 0xFF:
        marker, payload = content[offset + 1], content[offset + 4 : offset + 20]
        if marker == _START_OF_SCAN:
            return frame_type
        if marker == _ADOBE_SEGMENT and payload[:5] == b"Adobe" and payload[11] != 1:
            return None
        if marker in (_BASELINE_FRAME, _PROGRESSIVE_FRAME):
            bit_depth, component_count, first_component = payload[0], payload[5], payload[6]
            is_supported = bit_depth == 8 and component_count in (1, 3) and first_component != ord("R")
            frame_type = marker if is_supported else None
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return None


class DeviceDecoder:
    """Decodes baseline JPEGs on `device`, and other records on the host. Threads may share one."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._device_module = device, torch.get_device_module(device)
        if device.type == "cuda" and device.index is None:  # other threads have their own current device
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._stream, self._lock = self._device_module.Stream(), threading.Lock()
        self.refused_count = 0  # baseline JPEGs that the device's decoder raised an error for

    def decode_records(self, records: Sequence[np.ndarray], sizes: np.ndarray) -> PackedImages:
        """The pixels are complete on return, so any stream can read them."""
        # nvJPEG decodes progressive files one by one on the calling thread, which is slower than libjpeg.
        is_baseline = np.array([get_jpeg_frame_type(record) == _BASELINE_FRAME for record in records])
        device_rows, host_rows = np.flatnonzero(is_baseline), np.flatnonzero(~is_baseline)
        with self._device_module.stream(self._stream):
            host_records, is_pinned = (
                [records[row] for row in host_rows.tolist()],
                self._device.type == "cuda",
            )
            host_images = decode_on_host(host_records, sizes[host_rows], is_pinned)
            # nvJPEG writes on a stream of its own, which does not wait for ours. So the memory of `planes`
            # must not be freed, and reused by another call, until ours has read it.
            with self._lock:
                planes = self._decode_or_bisect([records[row] for row in device_rows.tolist()])
                pixels = torch.empty(count_pixel_bytes(sizes), dtype=torch.uint8, device=self._device)
                host_byte_count = len(host_images.pixels)
                pixels[:host_byte_count].copy_(host_images.pixels, non_blocking=True)
                if planes:
                    channels = torch.cat([plane.flatten(1) for plane in planes], dim=1)
                    pixels[host_byte_count:].view(-1, 3).copy_(channels.T)
                    del channels
                (event := self._device_module.Event()).record(self._stream)
                event.synchronize()
                del planes
        order = np.concatenate([host_rows, device_rows])
        offsets = np.empty(len(order), np.int64)
        offsets[order] = compute_offsets(sizes[order])
        return PackedImages(pixels, offsets, sizes)

    def _decode_or_bisect(self, records: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """One refused file fails a whole call. Only that file is decoded on the host, whatever its batch."""
        try:
            return _decode_jpegs(records, self._device) if records else []
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            if middle := len(records) // 2:
                return self._decode_or_bisect(records[:middle]) + self._decode_or_bisect(records[middle:])
        self.refused_count += 1
        pixels = decode_image(io.BytesIO(records[0].tobytes()))
        return [torch.from_numpy(pixels).to(self._device).permute(2, 0, 1)]

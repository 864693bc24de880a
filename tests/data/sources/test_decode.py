import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import make_dataset, save_image
from texbias import InputError
from texbias.data.loading.staging import decode_to_cache
from texbias.data.loading.stimulus_pixels import stage_stimuli
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.decode import decode_image, decode_stimulus
from texbias.data.sources.fetch import GEIRHOS_FINGERPRINT
from texbias.data.sources.layouts import open_source
from texbias.data.sources.stimuli import find_stimuli
from texbias.evaluation import evaluate
from texbias.io.digests import compute_fingerprint
from texbias.models.classifier import Classifier
from texbias.similarity import similarity

ALPHA = np.array([[0, 255], [128, 0]], np.uint8)


def write_png(path, width, height, bit_depth, colour_type, data):
    """Pillow writes neither 16-bit colour nor a header without its pixels."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(data),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return str(path)


def create_alpha_image(alpha, mode="RGBA"):
    drawing = Image.new(mode, alpha.shape[::-1])
    drawing.putalpha(Image.fromarray(alpha))
    return drawing


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tif"), ("RGBA", "webp")]
)
def test_alpha_only_image_is_composited_as_stimulus_and_rejected_in_dataset(mode, suffix, tmp_path):
    path = str(save_image(create_alpha_image(ALPHA, mode), tmp_path / f"drawing.{suffix}", lossless=True))
    assert decode_stimulus(path).tolist() == [[[255] * 3, [0] * 3], [[127] * 3, [255] * 3]]
    with pytest.raises(InputError, match=r"drawing.*only in its alpha channel"):
        decode_image(path)


@pytest.mark.parametrize(("mode", "suffix"), [("P", "gif"), ("P", "png"), ("L", "png"), ("I;16", "png")])
def test_transparent_colour_is_white_only_in_stimulus(mode, suffix, tmp_path):
    values = np.array([[0, 100]], np.uint8)
    image = Image.fromarray(values * np.uint16(256) if mode == "I;16" else values).convert(mode)
    path = str(save_image(image, tmp_path / f"drawing.{suffix}", transparency=0))
    assert decode_stimulus(path)[..., 0].tolist() == [[255, 100]]
    assert decode_image(path)[..., 0].tolist() == [[0, 100]]


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
def test_stimulus_is_rotated_by_exif_orientation(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.linear_gradient("L").resize((6, 4))
    path = str(save_image(image, tmp_path / f"cat1-dog1.{suffix}", exif=exif))
    np.testing.assert_array_equal(decode_stimulus(path), np.rot90(decode_image(path), -1))
    assert find_stimuli(tmp_path).decoding_revision


@pytest.mark.parametrize("read", [decode_image, decode_stimulus, lambda path: find_stimuli(path.parent)])
@pytest.mark.parametrize(("colour_type", "channel_count"), [(0, 1), (2, 3)])
@pytest.mark.parametrize("bit_count", [8, 12, 14])
def test_unscaled_16_bit_png_raises_input_error(read, colour_type, channel_count, bit_count, tmp_path):
    path = tmp_path / "cat1-dog1.png"
    write_png(path, 1, 1, 16, colour_type, b"\0" + struct.pack(">H", 2**bit_count - 1) * channel_count)
    with pytest.raises(InputError, match=r"cat1-dog1\.png: it has 16 bits per channel.*under 16,384"):
        read(path)


def test_full_range_16_bit_and_dark_8_bit_images_are_decoded(tmp_path):
    path = write_png(tmp_path / "16_bit.png", 1, 1, 16, 2, b"\0" + struct.pack(">HHH", 0x4000, 0x100, 0))
    assert decode_image(path).tolist() == [[[64, 1, 0]]]
    dark_path = save_image(Image.new("L", (1, 1), 3), tmp_path / "dark.png")
    assert decode_image(str(dark_path)).tolist() == [[[3] * 3]]
    (tmp_path / "declared.pgm").write_bytes(b"P5 1 1 4095 " + struct.pack(">H", 4095))
    assert decode_image(str(tmp_path / "declared.pgm")).tolist() == [[[255] * 3]]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("12_bit.tif", np.array([[4095]], np.uint16), "under 16,384"),
        ("signed.tif", np.array([[-1000, 30_000]], np.int32), "range from -1000"),
        ("unit.pfm", np.array([[0.5]], np.float32), "to 0.5"),
    ],
)
def test_unknown_value_range_raises_input_error(name, values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        decode_image(str(save_image(Image.fromarray(values), tmp_path / name)))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(11_000, 11_000), (60_000, 60_000), (1, 70_000)])
def test_oversized_image_is_rejected_from_header(size, tmp_path):
    path = write_png(tmp_path / "huge.png", *size, 8, 2, b"")
    with pytest.raises(InputError, match=r"huge\.png: it exceeds the limit of 120,000,000 pixels, or 65,535"):
        decode_image(path)


@pytest.fixture(scope="module")
def drawings(tmp_path_factory):
    """The same stimuli in `white/`, `transparent/`, and `opaque/`, which has an alpha channel of 255."""
    root, rng = tmp_path_factory.mktemp("drawings"), np.random.default_rng(0)
    for index in range(8):
        alpha = 255 * (rng.random((8, 8)) < (index + 1) / 10).astype(np.uint8)
        name = f"cat{index}-dog{index}.png" if index < 4 else f"dog{index}-cat{index}.png"
        save_image(create_alpha_image(alpha), root / "transparent" / name)
        save_image(Image.fromarray(255 - alpha).convert("RGB"), root / "white" / name)
        save_image(Image.fromarray(255 - alpha).convert("RGBA"), root / "opaque" / name)
    return root


def test_transparent_stimuli_score_like_stimuli_on_white(drawings):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2, bias=False))
    torch.nn.init.ones_(model[1].weight).data[1] *= -1  # light images are cats
    classifier = Classifier(model, 8, [0.5] * 3, [0.5] * 3, ["cat", "dog"])
    white, transparent = (evaluate(classifier, drawings / name) for name in ("white", "transparent"))
    assert transparent.observers == white.observers and white.table.shape_hits[0] >= 7
    (panel,) = similarity([(classifier, classifier)], stimuli=drawings / "transparent").tables.values()
    assert panel.cka.max() == pytest.approx(1)


def test_decoding_revision_is_set_only_if_rendering_changes_pixels(drawings, tmp_path):
    for _ in ("uncached", "cached"):
        stimulus_sets = [
            find_stimuli(drawings / name, tmp_path) for name in ("white", "opaque", "transparent")
        ]
        assert [bool(stimuli.decoding_revision) for stimuli in stimulus_sets] == [False, False, True]
    transparent = stimulus_sets[2]
    assert transparent.fingerprint == compute_fingerprint(transparent.digests, transparent.names.tolist())


def test_cached_pixels_without_compositing_are_not_reused(drawings, tmp_path):
    white, transparent = (find_stimuli(drawings / name) for name in ("white", "transparent"))

    def read_without_alpha(path):
        return np.asarray(Image.open(path).convert("RGB"))

    decode_to_cache(read_without_alpha, transparent.paths, transparent.digests, tmp_path)
    cached = decode_to_cache(read_without_alpha, white.paths, white.digests, tmp_path)
    assert stage_stimuli(white, tmp_path).path == cached.path
    assert stage_stimuli(transparent, tmp_path).path.read_bytes() == cached.path.read_bytes()


def test_transparent_training_stimuli_are_composited_with_new_digests(drawings, tmp_path):
    white, transparent = (make_dataset(drawings / name, tmp_path) for name in ("white", "transparent"))
    expected, actual = (
        sorted(image.tobytes() for image in data.images["train"].open(torch.device("cpu")).get_array_views())
        for data in (white, transparent)
    )
    assert actual == expected
    subset = select_subset(open_source(drawings / "transparent"), False, None)
    assert not np.isin(subset.digests["train"], find_stimuli(drawings / "transparent").digests).any()


def test_published_stimuli_have_no_decoding_revision(real_data):
    stimuli = find_stimuli(real_data / "cue-conflict")
    assert (stimuli.fingerprint, stimuli.decoding_revision) == (GEIRHOS_FINGERPRINT, "")

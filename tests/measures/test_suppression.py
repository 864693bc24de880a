import numpy as np
import pytest
import torch

from texbias.measures import suppression

SIDE = 32
Y, X = np.mgrid[:SIDE, :SIDE]


def make_images(*planes):
    return torch.from_numpy(np.stack([np.broadcast_to(p, (SIDE, SIDE, 3)) for p in planes]).astype(np.uint8))


def make_classifier(feature, threshold):
    """Return a classifier that thresholds one feature."""

    def forward(pixels):
        value = feature(pixels.float())
        return torch.stack([value - threshold, threshold - value], dim=1)

    return forward


# For each cue: an image with it, one without, and a classifier that needs it.
CUES = {
    "shape": (
        (200 * (Y < 16))[..., None],
        (200 * (Y >= 16))[..., None],
        make_classifier(lambda p: p[:, :16].mean((1, 2, 3)) - p[:, 16:].mean((1, 2, 3)), 190),
    ),
    "texture": (
        (100 + 20 * (X % 2))[..., None],
        110,
        make_classifier(lambda p: p.diff(dim=2).abs().mean((1, 2, 3)), 15),
    ),
    "colour": ([200, 50, 50], 95, make_classifier(lambda p: (p[..., 0] - p[..., 1]).mean((1, 2)), 50)),
}


@pytest.mark.parametrize("cue", CUES)
def test_suppressing_a_cue_affects_only_the_classifier_that_uses_it(cue):
    with_cue, without_cue, forward = CUES[cue]
    labels = np.array(["present", "absent", "unknown"] * 2)
    scores = suppression.measure_suppression(
        forward, iter([make_images(with_cue, without_cue, with_cue)] * 2), labels, ["present", "absent"]
    )
    assert scores == {"val_accuracy": 1} | {f"{name}_suppressed": 0.5 if name == cue else 1 for name in CUES}


def test_shuffle_permutes_patches_independently_of_batch_size():
    pixels = torch.randint(256, (4, 18, 18, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    whole, random = suppression.shuffle_patches(pixels, np.random.default_rng(0)), np.random.default_rng(0)
    assert torch.equal(
        whole, torch.cat([suppression.shuffle_patches(batch, random) for batch in pixels.split(3)])
    )

    def list_patches(image):
        return [image[y : y + 4, x : x + 4].tolist() for y in range(0, 16, 4) for x in range(0, 16, 4)]

    before, after = list_patches(pixels[1]), list_patches(whole[1])
    assert after != before and sorted(after) == sorted(before)


def test_bilateral_filter_preserves_edges():
    edge = make_images((200 * (X < 16))[..., None])
    assert torch.equal(suppression.apply_bilateral_filter(edge), edge)


def test_relative_scores_are_nan_at_zero_accuracy():
    scores = suppression.measure_suppression(
        CUES["colour"][2], [make_images([200, 50, 50])], np.array(["b"]), ["a", "b"]
    )
    assert scores["val_accuracy"] == 0 and np.isnan(scores["colour_suppressed"])

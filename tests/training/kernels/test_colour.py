"""The selection of the compiled colour jitter."""

import pytest
import torch

from tests.support import DEVICE
from texbias import Recipe
from texbias.data import photometric
from texbias.training.kernels import colour
from texbias.training.kernels.selection import KernelSelector

RECIPE = Recipe(colour=1, resolution=32, batch_size=16, steps=10**8)


@pytest.fixture
def selector(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return KernelSelector({}, DEVICE)


def test_short_run_does_not_compile(selector):
    jitter, tags = colour.select_jitter(selector, RECIPE.replace(steps=10), DEVICE)
    assert jitter is photometric.jitter_colour
    assert "too few planned steps" in tags["colour_kernel"]


def test_jitter_that_disagrees_is_dropped(selector, monkeypatch):
    monkeypatch.setattr(colour, "_compile_jitter", lambda: lambda images, *_: images)
    jitter, tags = colour.select_jitter(selector, RECIPE, DEVICE)
    assert jitter is photometric.jitter_colour
    assert "MismatchError" in tags["colour_kernel"]


@pytest.mark.cluster
def test_compiled_jitter_matches_eager_jitter_in_any_order():
    for step, count in enumerate((16, 9, 12)):
        images = torch.rand(count, 3, 32, 32, generator=torch.Generator().manual_seed(step)).to(DEVICE)
        draws = torch.from_numpy(photometric.sample_distortion_draws(count, 0, step)).to(DEVICE)
        actual, expected = (
            photometric.distort(images.clone(), draws, 0, step, colour=1, jitter=jitter)
            for jitter in (colour.jitter_colour_compiled, photometric.jitter_colour)
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

import numpy as np
import pytest

from tests.stylize.published import write_adain_weights
from tests.support import make_noise_image, save_image, write_synset_dataset
from texbias.stylize.transfer import Stylizer


@pytest.fixture(scope="session")
def adain_weights(tmp_path_factory):
    return write_adain_weights(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module", autouse=True)
def disable_cuda():
    """The tests compare with the reference AdaIN to one 8-bit level, and fork. A GPU allows neither."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: False)
        yield


@pytest.fixture(scope="module")
def stylizer(adain_weights):
    return Stylizer(*adain_weights[0], size=16)


@pytest.fixture(scope="session")
def style_directory(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("paintings"), np.random.default_rng(1)
    for index, name in enumerate(["cubist/=one.png", "cubist/deux é.jpg", "ink/three.png", "ink/four.png"]):
        save_image(make_noise_image(20 + index, generator, (32, 32)), root / name)
    return root


@pytest.fixture(scope="session")
def small_dataset_path(tmp_path_factory):
    return write_synset_dataset(tmp_path_factory.mktemp("small") / "photos", train_count=3, val_count=1)

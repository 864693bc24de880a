import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from tests.measures.planted import encode_labels, make_noise_features
from tests.support import parse_csv
from texbias import InputError
from texbias.analysis.answer import save
from texbias.cli.main import app
from texbias.measures.cka import CKA, compute_centred_gram, make_shuffled_batches
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.classifier import Classifier
from texbias.similarity import similarity


def compute_minibatch_cka(a, b, size):
    total = CKA()
    for rows in make_shuffled_batches(len(a), size):
        total.add_batch(compute_centred_gram(a[rows])[None], compute_centred_gram(b[rows])[None])
    return total.compute_similarity().item()


def compute_hsic(a, b):
    """Nguyen, Raghu & Kornblith's equation 3."""
    n = len(a)
    k, m = ((x.double() @ x.double().T).fill_diagonal_(0) for x in (a, b))
    total = (k @ m).trace() + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 / (n - 2) * (k @ m).sum()
    return float(total) / (n * (n - 3))


@pytest.fixture(scope="module")
def correlated_layers():
    """Two layers that share the classes, on images that are sorted by class."""
    random, classes = np.random.default_rng(0), np.arange(4000) // 400
    return [
        2 + encode_labels(classes, width, random) + make_noise_features(4000, width, random)
        for width in (12, 20)
    ]


def test_cka_is_invariant_to_rotation_scale_and_offset(correlated_layers):
    a, b = correlated_layers
    rotation = torch.linalg.qr(make_noise_features(12, 12, np.random.default_rng(1))).Q
    transformed = 1e3 * a @ rotation + 1e6
    assert [compute_minibatch_cka(a, a, 64), compute_minibatch_cka(a, transformed, 64)] == pytest.approx(
        [1, 1]
    )
    assert compute_minibatch_cka(transformed, b, 64) == pytest.approx(
        compute_minibatch_cka(a, b, 64), abs=1e-4
    )
    assert compute_minibatch_cka(a, a * torch.logspace(0, 3, 12), 64) < 0.7
    assert np.isnan(compute_minibatch_cka(a, torch.full_like(a, 0.1), 64))


def test_minibatch_cka_matches_full_batch_cka(correlated_layers):
    a, b = correlated_layers
    sample_a, sample_b = a[::40], b[::40]
    unbiased = (
        compute_hsic(sample_a, sample_b)
        / (compute_hsic(sample_a, sample_a) * compute_hsic(sample_b, sample_b)) ** 0.5
    )
    assert compute_minibatch_cka(sample_a, sample_b, 100) == pytest.approx(unbiased, rel=1e-5)
    x, y = (layer - layer.mean(0) for layer in correlated_layers)
    full = float((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()))
    assert 0.2 < full < 0.8
    assert [compute_minibatch_cka(a, b, size) for size in (32, 64, 1000)] == pytest.approx(
        [full] * 3, abs=0.02
    )


def test_cka_command_writes_figure_and_csv(stimuli, tmp_path):
    torch.save(build_small_cnn(5).state_dict(), file := tmp_path / "$a$ é.pt")
    options = ["--arch", "small_cnn", "--resolution", 24, "--stimuli", stimuli, "-o", tmp_path / "figure.svg"]
    CliRunner().invoke(app, ["cka", *map(str, [file, file, *options])], catch_exceptions=False)
    table = parse_csv((tmp_path / "figure.cka.csv").read_text())
    assert [row["layer_b"] for row in table[:8]] == ["2", "5", "8", "11", "14", "17", "18", "20"]
    values = np.array([float(row["cka"]) for row in table]).reshape(8, 8)
    assert values.diagonal() == pytest.approx(1) and values == pytest.approx(values.T) and values.min() < 0.99
    assert "$a$" in (tmp_path / "figure.svg").read_text()


def test_similarity_supports_several_pairs_and_resolutions(dataset_path, tmp_path):
    torch.manual_seed(0)
    names = {"small": Classifier(build_small_cnn(3), 16), "large": Classifier(build_small_cnn(3)[:-1], 32)}
    pairs = [("small", "large"), ("large", "small")]
    result = similarity(pairs, dataset_path, layers=["2", "features", "20"], batch_size=8, names=names)
    forward, backward = result.panels
    assert (forward.model_a, forward.a_layers, forward.b_layers) == (
        "small",
        ["2", "features", "20"],
        ["2", "features"],
    )
    assert (
        forward.cka == pytest.approx(backward.cka.T) and forward.cka[0, 0] > 0.8 and result.image_count == 16
    )
    for options, message in (({"layers": ["2", "feature"]}, "Did you mean"), ({"batch_size": 3}, "least 4")):
        with pytest.raises(InputError, match=message):
            similarity(pairs, dataset_path, names=names, **options)
    with pytest.raises(InputError, match="no layers"):
        similarity([("small", "people.csv")], dataset_path, names=names)
    assert len(parse_csv(save(result, tmp_path / "table.csv")[0].read_text())) == 12

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.measures.planted import encode_labels, make_cue_pairs, make_feature_matrix, make_noise_features
from texbias.measures import neighbours, probe_training, probes
from texbias.measures.linear import fit_readout


def test_batched_probe_training_matches_torch_adam(monkeypatch):
    monkeypatch.setattr(probe_training, "EPOCHS", 8)
    random = np.random.default_rng(0)
    targets, val_mask = random.integers(0, 4, (2, 450)), np.arange(450) >= 150
    inputs = (
        make_noise_features(450, 10, random)
        + encode_labels(targets[0], 10, random) / 2
        + encode_labels(targets[1], 10, random) / 2
    )
    rates, decays = np.array([0.01, 0.1]), np.array([0, 0.5])
    actual = probe_training.train_probes(inputs, targets, val_mask, rates, decays)

    for curve, labels, rate, decay in zip(actual, torch.from_numpy(targets), rates, decays, strict=True):
        layer, order, expected = torch.nn.Linear(10, 4), np.random.RandomState(0), []
        for weights in layer.parameters():
            weights.data.zero_()
        optimiser = torch.optim.Adam(layer.parameters(), rate, weight_decay=decay)
        for _ in range(8):
            for batch in torch.from_numpy(order.permutation(150)).split(64):
                optimiser.zero_grad()
                F.cross_entropy(layer(inputs[batch]), labels[batch]).backward()
                optimiser.step()
            expected.append(float((layer(inputs[150:]).argmax(1) == labels[150:]).double().mean()))
        assert curve == pytest.approx(expected) and len(set(expected)) > 3


def test_projection_of_wide_features_preserves_distances(monkeypatch):
    monkeypatch.setattr("texbias.measures.disk_matrix.BLOCK_BYTES", 4 * 500 * 8)
    features = 100 + make_noise_features(20, 500, np.random.default_rng(0))
    actual = probe_training.prepare_probe_inputs(make_feature_matrix(features))
    ratios = torch.pdist(actual) / torch.pdist(features)
    assert actual.shape == (20, 20) and ratios.max() / ratios.min() < 1 + 1e-5


@pytest.mark.parametrize("width", [12, 300])
def test_probes_decode_classes_and_not_exemplars(width, monkeypatch):
    monkeypatch.setattr(probe_training, "EPOCHS", 15)
    cues, random = make_cue_pairs(class_count=6, texture_count=2), np.random.default_rng(0)
    features = 2 * encode_labels(cues.shapes, width, random) + encode_labels(
        cues.texture_exemplars, width, random
    )
    actual = probes.evaluate_probes(make_feature_matrix(1e3 * features), cues)
    assert actual["shape_accuracy"] > 0.95
    # A quarter of the validation images have a texture exemplar from training. The others are at chance.
    assert 0.25 < actual["texture_last_accuracy"] <= actual["texture_accuracy"] < 0.6
    assert actual["texture_sd"] > 0


def test_neighbours_match_scikit_learn(monkeypatch):
    monkeypatch.setattr("texbias.measures.disk_matrix.BLOCK_BYTES", 4 * 6 * 25)
    cues, random = make_cue_pairs(), np.random.default_rng(0)
    features = make_noise_features(96, 6, random) + 0.7 * (
        encode_labels(cues.shapes, 6, random) + encode_labels(cues.textures, 6, random)
    )
    names = np.array(["other", "shape_match", "texture_match", "both_match"])
    has_conflict, expected, tie_count = cues.shapes != cues.textures, [], 0
    for index in np.flatnonzero(has_conflict):
        is_candidate = has_conflict & (cues.shape_exemplars != cues.shape_exemplars[index])
        is_candidate &= cues.texture_exemplars != cues.texture_exemplars[index]
        labels = names[(cues.shapes == cues.shapes[index]) + 2 * (cues.textures == cues.textures[index])]
        fitted = KNeighborsClassifier(5).fit(features.numpy()[is_candidate], labels[is_candidate])
        expected.append(fitted.predict(features.numpy()[[index]])[0])
        tie_count += fitted.predict_proba(features.numpy()[[index]]).max() < 0.5
    assert neighbours.classify_by_neighbours(make_feature_matrix(features), cues).tolist() == expected
    assert tie_count > 10 and len(set(expected)) == 4


def test_readout_matches_scikit_learn_and_preserves_random_state():
    random = np.random.default_rng(0)
    targets = random.integers(0, 3, 200)
    features = 50 + (
        make_noise_features(200, 6, random) + encode_labels(targets, 6, random)
    ) * torch.logspace(-1, 3, 6)
    features[:, 3] = 0.1
    state = torch.get_rng_state()
    with torch.inference_mode():
        actual = fit_readout(features, torch.from_numpy(targets), 3)(features).softmax(1)
    assert torch.equal(state, torch.get_rng_state())
    values = features.double().numpy()
    expected = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)).fit(values, targets)
    assert actual.numpy() == pytest.approx(expected.predict_proba(values), abs=3e-3)

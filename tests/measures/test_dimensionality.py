import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.measures.planted import encode_labels, make_cue_pairs, make_feature_matrix, make_noise_features
from texbias.measures import adaba
from texbias.measures.factors import (
    compute_all_pair_moments,
    compute_islam_metrics,
    compute_partner_moments,
    estimate_dimensionality,
)


@pytest.mark.parametrize(("shape", "texture"), [(80, 10), (50, 30), (30, 50), (10, 80)])
def test_both_estimators_recover_the_simulated_unit_counts(shape, texture):
    cues, random = make_cue_pairs(class_count=8, shape_count=3, texture_count=3), np.random.default_rng(0)
    exemplars, count = (cues.shape_exemplars, cues.texture_exemplars), len(cues.shapes)
    planted = [
        encode_labels(names, units, random) for names, units in zip(exemplars, (shape, texture), strict=True)
    ]
    features = 3 + torch.cat([*planted, make_noise_features(count, 100 - shape - texture, random)], 1)
    # AdaBA gets no exemplar labels, only a deep and a shallow layer that encode them.
    layers = [
        make_feature_matrix(encode_labels(names, 30, random) + 0.1 * make_noise_features(count, 30, random))
        for names in exemplars
    ]
    partners = adaba.mine_pairs(*layers, np.arange(count))

    expected = 100 * torch.tensor([shape / 100, texture / 100, 1]).softmax(0).numpy()
    for actual in (
        compute_islam_metrics(features, cues),
        estimate_dimensionality(*(compute_partner_moments(features, row) for row in partners)),
    ):
        assert (actual["shape_score"], actual["texture_score"]) == pytest.approx(
            (shape / 100, texture / 100), abs=0.06
        )
        units = [actual[f"{factor}_units"] for factor in ("shape", "texture", "residual")]
        assert units == pytest.approx(expected, abs=1.5)
        for kind in ("units", "information"):
            assert (actual[f"shape_{kind}"] > actual[f"texture_{kind}"]) == (shape > texture)


@given(st.integers(0, 1000))
def test_group_sums_match_enumerated_pairs(seed):
    random = np.random.default_rng(seed)
    equal_labels, differing_labels = (
        random.choice(["", "a", "b", "c"], 30),
        random.choice(["x", "y", "z"], 30),
    )
    features = 1000 + make_noise_features(30, 3, random) + encode_labels(equal_labels, 3, random)
    features[:, 2] = 0.1
    pairs = [
        (a, b)
        for a, b in itertools.permutations(range(30), 2)
        if equal_labels[a] == equal_labels[b] != "" and differing_labels[a] != differing_labels[b]
    ]
    a, b = features.double().numpy()[np.array(pairs).T][..., :2]
    covariances = ((a - a.mean(0)) * (b - b.mean(0))).mean(0)
    bounds = [-np.log(1 - np.corrcoef(a[:, i], b[:, i])[0, 1] ** 2) / 2 for i in range(2)]
    actual = compute_all_pair_moments(features, equal_labels, differing_labels)
    assert float(actual.score) == pytest.approx(covariances.sum() / a.var(0).sum())
    assert actual.mutual_information.tolist() == pytest.approx([*bounds, 0])


def find_partners_naively(deep, shallow, image_ids):
    deep, maps = deep.double().numpy(), shallow.double().flatten(2).numpy()
    grams = maps @ maps.transpose(0, 2, 1)
    costs = np.full((2, len(deep), len(deep)), np.inf)
    for a, b in itertools.permutations(range(len(deep)), 2):
        if image_ids[a] != image_ids[b]:
            shape, texture = np.linalg.norm(deep[a] - deep[b]), np.linalg.norm(grams[a] - grams[b])
            costs[:, a, b] = shape / texture, texture**2 / shape
    return costs.argmin(2)


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), block=st.sampled_from([1, 7, 100]), spread=st.sampled_from([1, 1e-4]))
def test_blocked_mining_matches_naive_loop(seed, block, spread):
    """With a small spread the images form three tight clusters, in which float32 products cancel."""
    random, count = np.random.default_rng(seed), 24
    deep = (
        50
        + 10 * encode_labels(np.arange(count) % 3, 200, random)
        + spread * make_noise_features(count, 200, random)
    )
    shallow = make_noise_features(count, 4 * 9, random).view(count, 4, 3, 3)
    image_ids = np.arange(count)
    image_ids[20], deep[20], shallow[20] = 2, deep[2] * (1 + 1e-7), shallow[2] * (1 + 1e-6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("texbias.measures.disk_matrix.BLOCK_BYTES", 4 * 200 * block)
        actual = adaba.mine_pairs(
            make_feature_matrix(deep), make_feature_matrix(adaba.compute_gram_features(shallow)), image_ids
        ).numpy()
    assert (image_ids[actual] == image_ids[find_partners_naively(deep, shallow, image_ids)]).all()


def test_identical_images_have_no_partners_and_nan_score():
    features = torch.ones(5, 3)
    partners = adaba.mine_pairs(make_feature_matrix(features), make_feature_matrix(features), np.arange(5))
    assert (partners == -1).all()
    estimate = estimate_dimensionality(*(compute_partner_moments(features, row) for row in partners))
    assert np.isnan(estimate["shape_units"])

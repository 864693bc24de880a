"""Simulated sweeps with known effects: decisions from a logistic model with exemplar and seed noise."""

import dataclasses
import itertools
from contextlib import closing

import numpy as np
import pandas as pd
from scipy.special import expit

from texbias import Recipe
from texbias.config.fields import is_field
from texbias.data.sources.synsets import SUPERCLASS_BY_SYNSET
from texbias.measures.trials import StimulusLabels, TrialMatrix, compute_hit_rates
from texbias.storage.result import BEST_METRICS, EVALUATION_METRICS, Result
from texbias.tracking.results import SweepResults

CLASSES = sorted(set(SUPERCLASS_BY_SYNSET.values()))

# Geirhos's design: five images for each pair of classes, from 10 shape and 3 texture exemplars a class.
_GENERATOR = np.random.default_rng(0)
NAMES = sorted(
    f"{shape}{exemplar + 1}-{texture}{_GENERATOR.integers(3) + 1}"
    for shape, texture in itertools.product(CLASSES, repeat=2)
    for exemplar in _GENERATOR.permutation(10)[:5]
)
CUES = StimulusLabels.from_names(NAMES)
_EXEMPLAR_INDICES = [
    np.unique(item, return_inverse=True)[1] for item in (CUES.shape_exemplars, CUES.texture_exemplars)
]

# Of the shape-versus-texture log odds. They give an interval about as wide as ResNet-50's.
SHAPE_SD, TEXTURE_SD, IMAGE_SD, BASE_LOGIT = 1.0, 1.4, 0.7, -1.5
HIT_RATE = 0.6


def sample_stimulus_effects(generator, scale=1.0):
    """Return each stimulus's log odds, for a new sample of exemplars."""
    shape, texture = (
        generator.normal(0, sd, 160)[indices]
        for sd, indices in zip((SHAPE_SD, TEXTURE_SD), _EXEMPLAR_INDICES, strict=True)
    )
    return scale * (shape + texture + generator.normal(0, IMAGE_SD, len(NAMES)))


def compute_true_bias(effect, seed_sd=0.0):
    """Return the expected shape bias over the population of exemplars and seeds."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    sd = np.linalg.norm([SHAPE_SD, TEXTURE_SD, IMAGE_SD, seed_sd])
    return weights @ expit(BASE_LOGIT + effect + sd * nodes) / weights.sum()


def sample_trials(generator, logits):
    is_hit, shape = (
        generator.random(logits.shape) < HIT_RATE,
        generator.random(logits.shape) < expit(BASE_LOGIT + logits),
    )
    is_congruent = CUES.shapes == CUES.textures
    return TrialMatrix(
        CUES,
        np.ones(logits.shape, dtype=bool),
        is_hit & (shape | is_congruent),
        is_hit & (~shape | is_congruent),
    )


def make_grid_settings(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def sample_search_settings(count, seed=0):
    generator = np.random.default_rng(seed)
    return [
        {"lr": 10 ** generator.uniform(-2, 0), "lr_wd": 10 ** generator.uniform(-5, -3)} for _ in range(count)
    ]


def simulate_sweep(
    settings, effect_fn=lambda r: 0, accuracy_fn=lambda r: 0.9, status_fn=lambda r: "finished", **options
):
    """`effect_fn` returns a recipe's log odds of shape against texture, and seeds add noise of `seed_sd`."""
    generator = np.random.default_rng(options.get("seed", 0))
    recipes = [Recipe(**{"data": "photos"} | item) for item in settings]
    logits = np.array([effect_fn(r) + generator.normal(0, options.get("seed_sd", 0.1)) for r in recipes])
    trials = sample_trials(generator, logits[:, None] + sample_stimulus_effects(generator))
    hits = {"shape_hits": trials.shape_hits.sum(1), "texture_hits": trials.texture_hits.sum(1)}
    noise = generator.normal(0, options.get("accuracy_sd", 0.003), len(recipes))
    scores = pd.DataFrame(hits | compute_hit_rates(*hits.values(), 1200)).assign(
        stimuli_scored=1200, val_accuracy=[accuracy_fn(r) for r in recipes] + noise
    )
    name = options.get("name", "simulated")
    # As in `read_runs`, an argument that is None is "none", and a missing one is NaN.
    params = [
        {key: "none" if value is None else value for key, value in r.to_params().items()} for r in recipes
    ]
    runs = pd.DataFrame(params).join(scores)
    runs = runs.assign(
        status=[status_fn(r) for r in recipes],
        key=[r.compute_key(r.data) for r in recipes],
        run_id=[f"id{number}" for number in runs.index],
        data_fingerprint=runs.data,
        arch_fingerprint="",
        stimuli_fingerprint="s",
        mapping="sum",
        classes=16,
        protocol=1,
        precision="float32",
        device="cpu",
        sweep=name,
    )
    runs.attrs = {"name": name, "demo": False, "axes": [[field] for field in settings[0]]}
    finished = (runs.status == "finished").to_numpy()
    curves = [
        [(20_000, {metric: value / 2 for metric, value in final.items()}), (40_000, final)]
        for final in scores[finished].to_dict("records")
    ]
    return SweepResults(runs, trials[finished], curves.__getitem__)


def write_sweep(store, results):
    """Log the finished runs to MLflow, as a sweep's driver does."""
    from texbias.tracking.async_writer import AsyncRunWriter, RunMetadata

    runs, trials = results.runs[results.runs.status == "finished"], results.trials
    axes = pd.Series(results.runs.attrs["axes"]).to_json(orient="values")
    experiment = store.ensure_experiment(
        results.runs.attrs["name"], runs.stimuli_fingerprint.iloc[0], False, axes
    )
    other_classes = np.array(
        [next(c for c in CLASSES if c not in pair) for pair in zip(CUES.shapes, CUES.textures, strict=True)]
    )
    stimuli = list(zip(NAMES, CUES.shapes, CUES.textures, strict=True))
    param_names = [
        *filter(is_field, runs),
        "classes",
        "protocol",
        "mapping",
        *runs.filter(like="fingerprint"),
    ]
    with closing(AsyncRunWriter(store, experiment, [], "elsewhere:", stimuli)) as writer:
        for row, run in enumerate(runs.to_dict("records")):
            decisions = np.where(
                trials.is_shape_choice[row],
                CUES.shapes,
                np.where(trials.is_texture_choice[row], CUES.textures, other_classes),
            )
            *earlier_points, (step, final) = results.read_curve(row)
            best = {name: final[score] for name, score in BEST_METRICS.items() if score in final}
            result = Result(
                "finished", [*earlier_points, (step, final | best)], decisions.tolist(), CLASSES, {}
            )
            params = {name: run[name] for name in param_names if pd.notna(run[name])}
            writer.start_run(RunMetadata(run["key"], run["key"], params))
            writer.complete_run(run["key"], result, {})


def remove_shape_bias(results, **scores):
    """Return `results` with no scored stimuli, and with `scores` as each run's only evaluation."""
    scores = dict.fromkeys(EVALUATION_METRICS, np.nan) | {"stimuli_scored": 0} | scores
    trials = dataclasses.replace(results.trials, is_known=np.zeros_like(results.trials.is_known))
    return SweepResults(results.runs.assign(**scores), trials, lambda row: [(10, scores)])

"""Simulated sweeps whose true accuracies and shape biases are known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

MAX_SEEDS = 200

type Means = tuple[np.ndarray, np.ndarray]
# A surface maps the cells' coordinates, each from 0 to 1, to their accuracies and shape biases.
type Surface = Callable[[np.ndarray, np.ndarray, np.random.Generator], Means]


def create_ridge(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> Means:
    """As for learning rate and weight decay: bias keeps rising beyond the most accurate cell."""
    center_x, center_y = generator.uniform(0.3, 0.6, 2)
    return 0.9 - 0.6 * (x - center_x) ** 2 - 0.3 * (y - center_y) ** 2, 0.2 + 0.2 * x + 0.1 * y


def create_independent(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> Means:
    return generator.uniform(0.6, 0.9, len(x)), generator.normal(0.35, 0.07, len(x))


def create_plateau(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> Means:
    """The differences between cells are smaller than the noise, so selection biases the estimates most."""
    return generator.normal(0.88, 0.005, len(x)), generator.normal(0.39, 0.01, len(x))


def create_cliff(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> Means:
    """Bias rises with the learning rate until training collapses."""
    edge = generator.uniform(0.9, 1.4)
    return 0.1 + (0.72 + 0.08 * x) * expit(12 * (edge - x - 0.6 * y)), 0.22 + 0.15 * x + 0.1 * x * y


def create_field(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> Means:
    """Smooth random surfaces, each a sum of waves."""
    frequencies, phases = generator.normal(0, 4, (2, 12, 2)), generator.uniform(0, 2 * np.pi, (2, 12, 1))
    accuracy, bias = np.cos(frequencies @ np.stack([x, y]) + phases).sum(axis=1) / np.sqrt(6)
    return 0.82 + 0.04 * accuracy, 0.35 + 0.06 * bias


def create_factorial(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> Means:
    """Two categorical axes, such as architecture and augmentation, with additive effects."""
    indices = [np.unique(axis, return_inverse=True)[1] for axis in (x, y)]
    accuracy, bias = np.sum(
        [generator.normal(0, 1, (2, index.max() + 1))[:, index] for index in indices], axis=0
    )
    return 0.82 + 0.025 * accuracy, 0.35 + 0.045 * bias - 0.015 * accuracy


def create_needle(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> Means:
    """Three cells have a higher bias than the others, which are nearly equal."""
    bias = generator.normal(0.3, 0.01, len(x))
    bias[generator.choice(len(x), 3, replace=False)] += generator.uniform(0.05, 0.12, 3)
    return generator.normal(0.85, 0.02, len(x)), bias


def create_diagonal(x: np.ndarray, y: np.ndarray, generator: np.random.Generator) -> Means:
    """Accuracy trades off against bias in every cell, so many cells are near the front."""
    position = generator.uniform(0, 1, len(x))
    return 0.92 - 0.12 * position, 0.25 + 0.2 * position - generator.exponential(0.03, len(x))


@dataclass(frozen=True)
class Scenario:
    surface: Surface
    side: int = 8  # the grid has side × side cells
    bias_deviation: float = 0.03
    accuracy_deviation: float = 0.01
    tail_degrees: float = 4  # of the noise's Student distribution
    variance_spread: float = 0.3  # the standard deviation of the log of a cell's standard deviation
    seed_share: float = 0.5  # the standard deviation of the shared seed effect, relative to the noise
    divergence_rate: float = 0.02


@dataclass(frozen=True)
class SimulatedSweep:
    scores: np.ndarray  # (2, cells, MAX_SEEDS): every run's accuracy and shape bias
    means: np.ndarray  # (2, cells): over infinitely many seeds, on the sweep's stimuli


def simulate_sweep(scenario: Scenario, generator: np.random.Generator) -> SimulatedSweep:
    x, y = np.indices((scenario.side,) * 2).reshape(2, -1) / (scenario.side - 1)
    means = np.stack(scenario.surface(x, y, generator))
    # All runs share one stimulus set, which shifts every cell's bias, and each cell's a little differently.
    means[1] += generator.normal(0, 0.04) + generator.normal(0, 0.005, len(x))
    # Inaccurate cells are up to twice as noisy.
    scales = generator.lognormal(0, scenario.variance_spread, means.shape) * (
        1 + expit(20 * (0.7 - means[0]))
    )
    degrees = scenario.tail_degrees
    noise = generator.standard_t(degrees, (*means.shape, MAX_SEEDS)) * np.sqrt(1 - 2 / degrees)
    noise = scales[..., None] * noise + generator.normal(0, scenario.seed_share, (2, 1, MAX_SEEDS))
    deviations = np.array([scenario.accuracy_deviation, scenario.bias_deviation])
    scores = means[..., None] + deviations[:, None, None] * noise
    scores[:, generator.random(scores.shape[1:]) < scenario.divergence_rate] = np.nan
    return SimulatedSweep(scores, means)


SCENARIOS = {
    # The method was tuned on these three.
    "ridge": Scenario(create_ridge),
    "independent": Scenario(create_independent),
    "plateau": Scenario(create_plateau),
    # These were written after the method was fixed.
    "cliff": Scenario(create_cliff, side=10, bias_deviation=0.04, divergence_rate=0.05),
    "field": Scenario(create_field, tail_degrees=3, variance_spread=0.5),
    "factorial": Scenario(create_factorial, side=5, accuracy_deviation=0.005, seed_share=1),
    "needle": Scenario(create_needle, side=7, bias_deviation=0.025),
    "diagonal": Scenario(create_diagonal, side=6),
    "small": Scenario(create_field, side=3, bias_deviation=0.05),
}

"""Builds a run's initial modules, at its start or on a background thread while the previous run trains."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from texbias.config.recipe import Recipe
from texbias.data.loading.augment import ChannelStatistics
from texbias.models.model_name import CONFIGURED_PREFIXES
from texbias.models.readout import load_backbone
from texbias.training.objectives import Objective, create_objective
from texbias.training.step_config import StepConfig

# A smaller network is built in a few hundredths of a second.
_MIN_PREFETCHED_PARAMETER_COUNT = 2_000_000

# The modules, and the state of the CPU's generator after their initialisation.
InitialState = tuple[nn.ModuleDict, Tensor]


@dataclass(frozen=True)
class InitialWeights:
    """The weights that a run begins with, and the normalisation that they were trained with."""

    cache_key: str
    load_weights: Callable[[], Mapping[str, Tensor]]
    statistics: ChannelStatistics


class Initialiser:
    """Caches the latest run's initial state, and prefetches the next one's."""

    def __init__(self) -> None:
        self._states: dict[Hashable, InitialState] = {}  # at most one
        self._futures: dict[Hashable, Future[InitialState]] = {}  # at most one
        self._executor = ThreadPoolExecutor(1, "texbias-initialiser")

    def get_state(self, objective: Objective, recipe: Recipe, weights: InitialWeights | None) -> InitialState:
        """This may change the state of the CPU's global generator."""
        step_config = objective.step_config
        if (key := _get_cache_key(step_config, recipe, weights)) not in self._states:
            self._states.clear()
            # If the prefetch failed, building again either succeeds or raises in the run that it concerns.
            if (future := self._futures.pop(key, None)) and not future.exception():
                self._states[key] = future.result()
            else:
                torch.default_generator.manual_seed(recipe.seed)
                self._states[key] = _build_modules(step_config, recipe, weights), torch.get_rng_state()
        return self._states[key]

    def prefetch_state(self, objective: Objective, recipe: Recipe, weights: InitialWeights | None) -> None:
        """Start building what `get_state` will return for these arguments, if another thread can."""
        key = _get_cache_key(objective.step_config, recipe, weights)
        if key not in self._states and key not in self._futures and _can_prefetch(objective):
            future = self._executor.submit(_build_isolated_state, objective.step_config, recipe, weights)
            self._futures = {key: future}


def _get_cache_key(step_config: StepConfig, recipe: Recipe, weights: InitialWeights | None) -> Hashable:
    return step_config, recipe.seed, weights and weights.cache_key, recipe.is_pretrained_evaluation


def _can_prefetch(objective: Objective) -> bool:
    """Other code than the built-in, torchvision and timm networks may change the process's global state."""
    step_config = objective.step_config
    return (
        not step_config.user_components
        and not step_config.arch.startswith(CONFIGURED_PREFIXES)
        and type(objective).build_modules is Objective.build_modules
        and sum(map(Tensor.numel, objective.model.parameters())) >= _MIN_PREFETCHED_PARAMETER_COUNT
    )


def _build_modules(step_config: StepConfig, recipe: Recipe, weights: InitialWeights | None) -> nn.ModuleDict:
    modules = create_objective(step_config.get_component("objective")).build_modules(step_config)
    if weights and recipe.is_pretrained_evaluation:
        modules["model"].load_state_dict(weights.load_weights())
    elif weights:
        load_backbone(modules["model"], weights.load_weights(), recipe.resolution)
    return modules


def _build_isolated_state(
    step_config: StepConfig, recipe: Recipe, weights: InitialWeights | None
) -> InitialState:
    generator = torch.Generator().manual_seed(recipe.seed)
    # Pushing a mode is local to this thread. Entering it would also set flags that torch.compile reads.
    _push_mode(_GeneratorMode(generator))
    try:
        return _build_modules(step_config, recipe, weights), generator.get_state()
    finally:
        _pop_mode()


class _GeneratorMode(TorchDispatchMode):
    """Makes random operators draw from `generator` in place of the global one, which other threads use."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import Dynamo, in seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        # This selects the overload that takes a generator, and raises if there is none.
        return func.overloadpacket(*args, **kwargs | {"generator": self._generator})

"""The parts of planning that need torch. `check_process` can run them in a child process, and cache them.

So a method takes hashable arguments whose `repr` is complete, and returns plain JSON data.
"""

import inspect
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from texbias.config.components import Component, is_user_component
from texbias.config.objectives import BUILTIN_OBJECTIVES
from texbias.config.recipe import Recipe
from texbias.config.values import Scalar, parse_argument
from texbias.errors import InputError
from texbias.models.build import build_model
from texbias.models.footprint import measure_footprint
from texbias.models.readout import load_backbone
from texbias.planning.component_checks import attribute_errors, check_augmentation, check_step
from texbias.planning.replica_checks import check_contrastive_parts, check_replicated_state
from texbias.training.objectives import Objective, create_objective
from texbias.training.parameter_groups import compute_layer_depths
from texbias.training.runtime.backend import get_device_name
from texbias.training.runtime.gpu_support import check_gpu_support
from texbias.training.step_config import StepConfig
from texbias.training.transforms.validation import validate_transforms

if TYPE_CHECKING:
    from texbias.planning.jobs import PretrainedWeights

# The leading parameters that texbias itself passes. An objective or augmentation class has none.
_POSITIONAL_COUNTS = {"arch": 1, "augmentation": 2, "optimiser": 2, "objective": 2, "layout": 1}


class ModelChecks:
    check_augmentation = staticmethod(check_augmentation)
    check_replicated_state = staticmethod(check_replicated_state)
    check_step = staticmethod(check_step)
    check_gpu_support = staticmethod(check_gpu_support)
    get_device_name = staticmethod(get_device_name)

    def __init__(self) -> None:
        self._create_objective = cache(_create_objective)

    def count_gpus(self) -> int:
        return torch.cuda.device_count()

    def describe_parameters(self, field: str, name: str) -> dict[str, dict[str, Any]]:
        """Return `is_integer` and, if it has one that parsing keeps, `default` for each settable argument."""
        descriptions = {}
        for argument, parameter in _list_parameters(field, name).items():
            annotation, default = parameter.annotation, parameter.default
            is_integer = type(default) is int if annotation is parameter.empty else annotation in (int, "int")
            defaults = {"default": parse_argument(default)} if _survives_parsing(default) else {}
            descriptions[argument] = {"is_integer": is_integer, **defaults}
        return descriptions

    def is_arch_argument(self, arch: str, name: str, value: Scalar, resolution: int) -> bool:
        """A library's builder takes any keyword, and passes it on to a class that may refuse it."""
        try:
            with torch.random.fork_rng(devices=[]):
                build_model(Component(arch, **{name: value}), 2, resolution)
        except Exception as error:  # any other error is reported when the job is validated
            message = f"unexpected keyword argument {name!r}"
            return not (isinstance(error, TypeError) and message in str(error))
        return True

    def check_objective(self, recipe: Recipe) -> tuple[int, float]:
        """Return the `pass_count` and `relative_cost` of the objective, which must accept `recipe`."""
        objective = self._create_objective(recipe.get_component("objective"))
        objective.validate_recipe(recipe)
        validate_transforms(recipe, objective)
        return objective.pass_count, objective.relative_cost

    def check_contrastive_parts(self, recipe: Recipe) -> None:
        check_contrastive_parts(recipe, self._create_objective(recipe.get_component("objective")))

    def count_outputs(self, objective: Component, step_config: StepConfig) -> int:
        return self._create_objective(objective).get_output_count(step_config)

    def measure_footprint(
        self, arch: Component, output_count: int, resolution: int, batch_size: int, readout: str
    ) -> dict[str, Any]:
        """Return the fields of a `MemoryFootprint`."""
        return vars(measure_footprint(arch, output_count, resolution, batch_size, readout))

    def check_layer_order(self, step_config: StepConfig) -> None:
        compute_layer_depths(build_network(step_config), step_config.arch)

    def check_parent_weights(self, step_config: StepConfig, parent_config: StepConfig) -> None:
        _load_initial_weights(step_config, "parent", build_network(parent_config).state_dict())

    def check_pretrained_weights(
        self, step_config: StepConfig, init: str, weights: PretrainedWeights, is_evaluation: bool
    ) -> None:
        model = _load_initial_weights(step_config, init, state := weights.load().state_dict)
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        if is_evaluation and shapes != {name: tensor.shape for name, tensor in state.items()}:
            raise InputError(
                f"steps=0 scores ImageNet's 1,000 outputs, which {init} lacks. Use `texbias eval`."
            )


def build_network(step_config: StepConfig) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        objective = create_objective(step_config.get_component("objective"))
        return step_config.build_network(objective.get_output_count(step_config))


def _create_objective(component: Component) -> Objective:
    with attribute_errors(f"Creating the objective {component}"):
        return create_objective(component)


def _load_initial_weights(step_config: StepConfig, init: str, state: dict[str, Any]) -> nn.Module:
    model, resolution = build_network(step_config), step_config.resolution
    try:
        load_backbone(model, state, resolution)
    except InputError as error:
        raise InputError(
            f"The weights of {init} do not fit {step_config.arch} at {resolution} px. {error}"
        ) from None
    return model


def _survives_parsing(value: object) -> bool:
    try:
        return isinstance(value, Scalar) and (value == "none" or parse_argument(value) == value)
    except ValueError:
        return False


def _list_parameters(field: str, name: str) -> dict[str, inspect.Parameter]:
    """Return the parameters that arguments can set, by field name. `FIELD.**` stands for any keyword."""
    if field == "objective" and name in BUILTIN_OBJECTIVES:
        name = BUILTIN_OBJECTIVES[name].class_name
    if not is_user_component(name):
        return {}
    component = Component(name)
    parameters = list(component.get_parameters().values())
    if not (field in ("augmentation", "objective") and component.is_class):
        positional = [
            parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        parameters = [
            parameter for parameter in parameters if parameter not in positional[: _POSITIONAL_COUNTS[field]]
        ]
    if field == "optimiser":  # the recipe's own fields set these
        parameters = [
            parameter for parameter in parameters if parameter.name not in ("momentum", "weight_decay")
        ]
    return {
        f"{field}.{'**' if parameter.kind is parameter.VAR_KEYWORD else parameter.name}": parameter
        for parameter in parameters
        if parameter.kind is not parameter.VAR_POSITIONAL
    }

"""Converts recipes to validated jobs. Whatever can be refused without the tracking store is refused here."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from texbias.config.components import Component, is_user_component, unload_edited_modules
from texbias.config.fields import COMPONENT_FIELDS, WORKER_COMPONENT_FIELDS, is_argument_field
from texbias.config.recipe import PROTOCOL, Recipe
from texbias.data.sampling.subset import Subset
from texbias.data.sources.stimuli import Stimuli
from texbias.errors import InputError
from texbias.models.footprint import MemoryFootprint
from texbias.models.model_name import CONFIGURED_PREFIXES
from texbias.planning.arguments import ArgumentResolver
from texbias.planning.check_process import CheckRunner
from texbias.planning.sources import DataResolver
from texbias.training.labeling import MissingStylesError
from texbias.training.problem import TrainingProblem
from texbias.training.step_config import StepConfig

# Planning imports torch only for the user's components and files: see `check_process`.
if TYPE_CHECKING:
    from texbias.data.loading.augment import ChannelStatistics
    from texbias.models.published import ExternalWeights
    from texbias.planning.model_checks import ModelChecks


@dataclass(frozen=True)
class PretrainedWeights:
    """Published weights that jobs start from. The driver puts them into the storage under `key`."""

    key: str
    statistics: ChannelStatistics | None
    load: Callable[[], ExternalWeights]
    name: str
    ambiguity_message: str


@dataclass(frozen=True)
class Job:
    key: str
    recipe: Recipe
    subset: Subset
    problem: TrainingProblem
    step_config: StepConfig
    pass_count: int  # these two are the objective's
    relative_cost: float
    footprint: MemoryFootprint
    code_fingerprints: Mapping[str, str]  # of the user's components, by name
    factory: JobFactory = field(repr=False)
    init: Job | PretrainedWeights | None = None
    is_in_grid: bool = True  # and not only another job's parent

    @property
    def parent(self) -> Job | None:
        return self.init if isinstance(self.init, Job) else None

    @property
    def generation(self) -> int:
        return self.parent.generation + 1 if self.parent else 0

    @property
    def training_bytes(self) -> float:
        image_count = self.recipe.effective_part_size * self.pass_count
        return self.footprint.estimate_training_bytes(image_count if self.recipe.steps else 0)

    @property
    def arch_fingerprint(self) -> str:
        return self.code_fingerprints.get(self.recipe.arch, "")

    @property
    def component_fingerprints(self) -> dict[str, str]:
        """The `FIELD_fingerprint` of each of the user's components other than the architecture."""
        names = {name: getattr(self.recipe, name) for name in WORKER_COMPONENT_FIELDS if name != "arch"}
        return {
            f"{k}_fingerprint": self.code_fingerprints[v]
            for k, v in names.items()
            if v in self.code_fingerprints
        }

    def replace_values(self, **numbers: float) -> Job:
        """Return the job with other values in fields that a search varies, and with its key."""
        recipe = self.recipe.replace(**numbers) if numbers else self.recipe
        if any(map(is_argument_field, numbers)):
            return self.factory.create_job(recipe)
        recipe = recipe.resolve_steps(len(self.problem.rows.train))
        key = recipe.compute_key(
            self.subset.fingerprint,
            self.arch_fingerprint,
            self.init.key if self.init else "",
            split_by_task=bool(self.subset.labels.held_out_class_count),
            component_fingerprints=self.component_fingerprints,
            default_arguments=self.factory.arguments.list_defaults(recipe) if recipe.arguments else {},
        )
        step_config = StepConfig.from_recipe(recipe, self.problem.head) if numbers else self.step_config
        return replace(self, recipe=recipe, key=key, step_config=step_config)

    def get_params(self) -> dict[str, Any]:
        return self.recipe.to_params() | {
            "classes": self.problem.class_count,
            "training_images": len(self.problem.rows.train),
            "data_fingerprint": self.subset.fingerprint,
            "arch_fingerprint": self.arch_fingerprint,
            **self.component_fingerprints,
            "init_key": self.init.key if self.init else "",
            **({"init_weights": self.init.name} if isinstance(self.init, PretrainedWeights) else {}),
            "mapping": "sum",
            "protocol": PROTOCOL,
        }


def create_jobs(
    recipes: Sequence[Recipe], sources: DataResolver, check_runner: CheckRunner | None = None
) -> list[Job]:
    """Return one job for each key, parents included, in the order in which to run them."""
    lineages = [recipe.get_lineage() for recipe in recipes]
    all_recipes = list(chain.from_iterable(lineages))
    for name in dict.fromkeys(str(recipe.data) for recipe in all_recipes):
        sources.check_dataset_name(name)
    for name in dict.fromkeys(getattr(recipe, each) for recipe in all_recipes for each in COMPONENT_FIELDS):
        unload_edited_modules(name)
    checks = (check_runner or CheckRunner()).checks
    factory, jobs = JobFactory(sources, ArgumentResolver(lineages, checks), checks), dict[str, Job]()
    for job in map(factory.create_job, recipes):
        jobs.setdefault(job.key, job)
    for job in list(jobs.values()):
        while job.parent:
            job = jobs.setdefault(job.parent.key, replace(job.parent, is_in_grid=False))

    @cache
    def get_sort_key(step_config: StepConfig) -> tuple[object, ...]:
        return *vars(replace(step_config, arguments=())).values(), repr(step_config.arguments)

    # Runs that share images and a graph are adjacent. Each seed's grid ends before the next one's starts.
    return sorted(
        jobs.values(),
        key=lambda job: (
            job.generation,
            job.subset.fingerprint,
            get_sort_key(job.step_config),
            job.recipe.seed,
        ),
    )


def check_measures(specs: Sequence[str], jobs: Sequence[Job], stimuli: Stimuli) -> None:
    from texbias.measures.registry import validate_measures
    from texbias.planning.model_checks import build_network

    heads = {replace(job.step_config, batch_size=1, part_size=1): job.problem.head for job in jobs}
    for step_config, head in heads.items():
        model = build_network(step_config)
        try:
            validate_measures(specs, model, step_config.resolution, stimuli, head.output_objects)
        except InputError as error:
            raise InputError(f"{step_config.arch}: {error}") from error.__cause__


def _compute_fingerprint(name: str) -> str:
    if not (is_user_component(name) or name.startswith(CONFIGURED_PREFIXES)):
        return ""

    from texbias.models.build import compute_source_fingerprint

    return compute_source_fingerprint(name)


def _load_weights(init: str, arch: Component, resolution: int) -> ExternalWeights:
    from texbias.models.published import load_external_weights

    return load_external_weights(init, arch, resolution)


class JobFactory:
    """Runs each check once, however many recipes need it."""

    def __init__(self, sources: DataResolver, arguments: ArgumentResolver, checks: ModelChecks) -> None:
        self._sources, self.arguments, self._checks = sources, arguments, checks
        self._problems: dict[tuple[object, ...], TrainingProblem] = {}
        self._compute_fingerprint, self._create_parent = cache(_compute_fingerprint), cache(self.create_job)
        self._load_weights, self._get_pretrained = lru_cache(1)(_load_weights), cache(self._find_pretrained)

    def create_job(self, recipe: Recipe, depth: int = 0) -> Job:
        """`depth` is 1 for a parent, and 2 for its parent."""
        recipe = self.arguments.resolve(recipe, depth)
        # Before any component runs: a notebook's may change the globals that it is hashed with.
        names = (getattr(recipe, name) for name in WORKER_COMPONENT_FIELDS)
        fingerprints = {name: value for name in names if (value := self._compute_fingerprint(name))}
        # No built-in component validates the seed, so all seeds share their checks.
        checks, checked_recipe = self._checks, recipe if fingerprints else recipe.replace(seed=0)
        pass_count, relative_cost = checks.check_objective(checked_recipe)
        subset = self._sources.get_subset(recipe)
        problem = self._get_problem(recipe, subset)
        step_config = StepConfig.from_recipe(recipe, problem.head)
        sizes = checks.measure_footprint(
            recipe.get_component("arch"),
            checks.count_outputs(recipe.get_component("objective"), step_config),
            recipe.resolution,
            min(recipe.effective_part_size, 2),
            recipe.readout,
        )
        if step_config.has_layer_decay:
            checks.check_layer_order(step_config)
        if recipe.gpus > 1:
            checks.check_contrastive_parts(checked_recipe)
            checks.check_replicated_state(step_config)
        if fingerprints or recipe.arguments:
            checks.check_step(step_config, recipe.momentum)
        if is_user_component(recipe.augmentation):
            checks.check_augmentation(recipe.get_component("augmentation"), recipe.resolution)
        init = self._resolve_init(recipe, step_config, depth)
        footprint = MemoryFootprint(**sizes)
        return Job(
            "",
            recipe,
            subset,
            problem,
            step_config,
            pass_count,
            relative_cost,
            footprint,
            fingerprints,
            self,
            init,
        ).replace_values()

    def _get_problem(self, recipe: Recipe, subset: Subset) -> TrainingProblem:
        key = subset.fingerprint, *TrainingProblem.get_cache_key(recipe)
        if key not in self._problems:
            try:
                self._problems[key] = TrainingProblem.from_recipe(recipe, subset.labels)
            except MissingStylesError as error:
                command = ["texbias", "stylize", str(subset.source.path), "--styles", "DIR", "-o", "OUT"]
                raise InputError(
                    f"{error} {recipe.data} has none: make such data with `{shlex.join(command)}`."
                ) from None
        return self._problems[key]

    def _resolve_init(
        self, recipe: Recipe, step_config: StepConfig, depth: int
    ) -> Job | PretrainedWeights | None:
        if recipe.init == "none":
            return None
        init: Job | PretrainedWeights
        if recipe.init == "parent":
            init = self._create_parent(recipe.get_lineage()[1], depth + 1)
            if init.recipe.arch != recipe.arch:
                raise InputError(
                    f"arch={recipe.arch} cannot start from a parent with arch={init.recipe.arch}."
                )
            self._checks.check_parent_weights(step_config, init.step_config)
        else:
            init = self._get_pretrained(recipe.init, recipe.get_component("arch"), recipe.resolution)
            if init.ambiguity_message and recipe.normalise == "auto":
                raise InputError(
                    f"{init.ambiguity_message} Say how {recipe.init} was trained, "
                    "with normalise=imagenet or normalise=half."
                )
            self._checks.check_pretrained_weights(
                step_config, recipe.init, init, recipe.is_pretrained_evaluation
            )
        return init

    def _find_pretrained(self, init: str, arch: Component, resolution: int) -> PretrainedWeights:
        load = partial(self._load_weights, init, arch, resolution)
        weights = load()
        return PretrainedWeights(
            f"init-{weights.fingerprint}", weights.statistics, load, weights.name, weights.ambiguity_message
        )

"""Detection of logged runs whose data, components or initial weights were edited after training."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from texbias.config.fields import WORKER_COMPONENT_FIELDS
from texbias.config.recipe import DEFAULT_PARAMS, Recipe
from texbias.errors import InputError
from texbias.planning.jobs import Job, PretrainedWeights
from texbias.planning.sources import DataResolver
from texbias.tracking.outdated import EDITED_INPUT_TAG
from texbias.tracking.store import LoggedRun

_SUBSET_FIELDS = ("data", "labeling", "images_per_class", "split", "layout")
_INIT_FIELDS = ("init", "arch", "resolution")


def find_edited_inputs(
    runs: Iterable[LoggedRun], jobs: Sequence[Job], sources: DataResolver
) -> dict[str, str]:
    """Return each run's `EDITED_INPUT_TAG` value by run id. `jobs` define the inputs' current versions."""
    current_keys = {job.key for job in jobs}
    current_subsets = {job.subset.fingerprint for job in jobs}
    code_fingerprints = {name: value for job in jobs for name, value in job.code_fingerprints.items()}
    current_layouts = {job.recipe.layout for job in jobs} | {DEFAULT_PARAMS["layout"]}
    init_keys = {
        tuple(str(getattr(job.recipe, name)) for name in _INIT_FIELDS): job.init.key
        for job in jobs
        if isinstance(job.init, PretrainedWeights)
    }

    @cache
    def get_data_fingerprint(values: tuple[str, ...], arguments: tuple[tuple[str, str], ...]) -> str | None:
        if values[-1] not in current_layouts:  # never run code that only the tracking store names
            return None
        try:
            sources.check_dataset_name(values[0])
            recipe = Recipe().replace(**dict(zip(_SUBSET_FIELDS, values, strict=True)), **dict(arguments))
            return sources.get_subset(recipe).fingerprint
        except InputError:  # the dataset or subset is not available to this command
            return None

    def get_edited_input(run: LoggedRun) -> str:
        params = run.data.params
        if run.data.tags["key"] in current_keys or not params:
            return ""
        data_fingerprint: str | None = params["data_fingerprint"]
        if data_fingerprint not in current_subsets:
            arguments = tuple(pair for pair in params.items() if pair[0].startswith("layout."))
            data_fingerprint = get_data_fingerprint(_get_values(params, _SUBSET_FIELDS), arguments)
        versions = {
            "data": (params["data_fingerprint"], data_fingerprint),
            **{
                field: (params.get(f"{field}_fingerprint"), code_fingerprints.get(params.get(field, "")))
                for field in WORKER_COMPONENT_FIELDS
            },
            "init": (params.get("init_key"), init_keys.get(_get_values(params, _INIT_FIELDS))),
        }
        for name, (logged, current) in versions.items():
            if run.data.tags.get(EDITED_INPUT_TAG) == name if current is None else logged != current:
                return name
        return ""

    return {run.info.run_id: get_edited_input(run) for run in runs}


def _get_values(params: Mapping[str, str], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(params.get(name, str(DEFAULT_PARAMS[name])) for name in names)

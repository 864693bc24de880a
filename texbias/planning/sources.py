"""Opens the datasets and stimuli of a sweep."""

import os
from functools import cache
from pathlib import Path

from texbias.config.components import Component
from texbias.config.options import Options
from texbias.config.recipe import Recipe
from texbias.data.sampling.subset import Subset, select_subset, uses_all_classes
from texbias.data.sources.fetch import resolve_stimuli_directory
from texbias.data.sources.layouts import open_source
from texbias.data.sources.ood import OODDataset, load_ood_dataset
from texbias.data.sources.source import DatasetSource
from texbias.data.sources.stimuli import Stimuli, find_stimuli
from texbias.data.sources.user_layout import AUTO_LAYOUT
from texbias.errors import InputError, suggest_names
from texbias.io.mirror import sync_mirror
from texbias.io.paths import StoragePath, parse_storage_path
from texbias.synthetic.demo import DEMO_NAMES, load_demo_data


class DataResolver:
    """Resolves the names in recipes to data, and memoizes the results."""

    def __init__(self, options: Options) -> None:
        self._options, self._cache_directory = options, options.cache_directory
        self._data_paths = options.resolve_data_paths()  # empty for the demo
        self._get_source, self._get_subset = cache(self._open_source), cache(self._select_subset)
        self._get_local_path = cache(self._sync_path)

    def check_dataset_name(self, name: str) -> None:
        if name not in (names := self._data_paths or DEMO_NAMES):
            raise InputError(
                f"The sweep uses data={name}: give it as --data {name}=PATH.{suggest_names(name, names)}"
            )

    def get_subset(self, recipe: Recipe) -> Subset:
        name, layout = str(recipe.data), recipe.get_component("layout")
        version = recipe.split if self._get_source(name, layout).has_versions else 0
        return self._get_subset(
            name, layout, uses_all_classes(recipe.labeling), recipe.images_per_class, version
        )

    def load_stimuli(self) -> Stimuli:
        layout = Component.parse(self._options.stimulus_layout or AUTO_LAYOUT)
        if not self._data_paths:
            _require_auto_layout(f"--stimulus-layout {layout}", layout)
            return find_stimuli(load_demo_data(self._cache_directory)[1], self._cache_directory)
        location = self._options.stimuli or os.environ.get("TEXBIAS_STIMULI")
        path = self._get_local_path(parse_storage_path(location)) if location else None
        return find_stimuli(resolve_stimuli_directory(path), self._cache_directory, layout)

    def load_ood_dataset(self, use_demo_default: bool) -> OODDataset | None:
        if self._options.ood:
            path = self._get_local_path(parse_storage_path(self._options.ood))
        elif use_demo_default and not self._data_paths:
            path = load_demo_data(self._cache_directory, "demo-ood")[0].path
        else:
            return None
        return load_ood_dataset(path, self._cache_directory)

    def _open_source(self, name: str, layout: Component) -> DatasetSource:
        if not self._data_paths:
            _require_auto_layout(f"layout={layout}", layout)
            return load_demo_data(self._cache_directory, name)[0]
        path = self._get_local_path(self._data_paths[name])
        return open_source(path, self._cache_directory, layout=layout)

    def _select_subset(
        self, name: str, layout: Component, all_classes: bool, images_per_class: int | None, version: int
    ) -> Subset:
        return select_subset(self._get_source(name, layout), all_classes, images_per_class, version)

    def _sync_path(self, path: StoragePath) -> Path:
        return path if isinstance(path, Path) else sync_mirror(path, self._cache_directory)


def _require_auto_layout(setting: str, layout: Component) -> None:
    if layout != AUTO_LAYOUT:
        raise InputError(f"{setting} requires --data: the built-in images have a fixed layout.")

"""Opens a dataset with the source that matches its layout."""

from pathlib import Path

from texbias.config.components import Component
from texbias.data.sources.image_directory import (
    VAL_SPLIT_NAMES,
    DirectorySource,
    find_split_directories,
    find_validation_splits,
)
from texbias.data.sources.image_files import iterate_image_files
from texbias.data.sources.pack import PackSource, is_pack
from texbias.data.sources.pools import CueConflictSource, open_pooled_source
from texbias.data.sources.row_source import RowSource
from texbias.data.sources.shard_files import find_shard_files
from texbias.data.sources.shard_source import ShardSource
from texbias.data.sources.source import DatasetSource
from texbias.data.sources.source_adapter import adapt_source, implements_source
from texbias.data.sources.user_layout import AUTO_LAYOUT, UserLayout
from texbias.errors import InputError
from texbias.io.markers import CONFLICT_MARKER, CORRUPTED_MARKER, STYLIZED_MARKER


def open_source(
    path: Path, cache: Path | None = None, validation_only: bool = False, layout: Component | None = None
) -> DatasetSource:
    """With `validation_only`, the training images may be missing or partially extracted."""
    if layout and layout != AUTO_LAYOUT:
        user_layout = UserLayout(layout, "layout", path)
        result = user_layout.call_function()
        if implements_source(result):
            return adapt_source(user_layout, result)
        return RowSource(user_layout, result, cache, validation_only)
    if not path.exists():
        raise InputError(f"The data path {path} does not exist.")
    if path.is_file():
        if files := find_shard_files(path):
            return ShardSource(path, files, cache, validation_only)
        raise InputError(
            f"The data path {path} is a file. Expected the directory of a dataset or a pack, or a .tar, "
            ".parquet or .beton file of validation images."
        )
    if is_pack(path):
        return PackSource(path, cache)
    if CONFLICT_MARKER.exists_in(path):
        return CueConflictSource(path, cache)
    if not has_splits(path) and (pooled_source := open_pooled_source(path, cache)):
        return pooled_source
    if not _is_extracted(path, validation_only) and (files := find_shard_files(path)):
        return ShardSource(path, files, cache, validation_only)
    return DirectorySource(path, cache, validation_only)


def _is_extracted(path: Path, validation_only: bool) -> bool:
    """Whether the required splits have image files, which take precedence over archives beside them."""
    directories = find_validation_splits(path)
    val_name = next((name for name in VAL_SPLIT_NAMES if name in directories), "val")
    return all(
        name in directories and any(iterate_image_files(directories[name], strict=False))
        for name in ([val_name] if validation_only else [val_name, "train"])
    )


def has_splits(path: Path) -> bool:
    """Whether `path` is a dataset with train/ and val/. An incomplete generated dataset raises."""
    if CONFLICT_MARKER.exists_in(path) or CORRUPTED_MARKER.exists_in(path):
        return False
    # train/ alone is not sufficient: stimuli have that directory if one of their classes is the vehicle.
    return STYLIZED_MARKER.exists_in(path) or bool(find_split_directories(path).keys() & VAL_SPLIT_NAMES)

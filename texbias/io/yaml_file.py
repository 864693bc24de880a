"""Loading a user's YAML file, within limits that bound the time and memory that it can take."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from texbias.errors import InputError

# Both limits apply to the document with every alias replaced by its anchor's value.
MAX_BYTES = 1_000_000
MAX_DEPTH = 32

# The minimum size charged for a value, since parsing time is proportional to the number of values.
_MIN_VALUE_BYTES = 10

_DEPTH_MESSAGE = f"values are nested deeper than the limit of {MAX_DEPTH} levels"
_SIZE_MESSAGE = (
    f"with aliases expanded, it exceeds the limit of {MAX_BYTES:,} bytes, "
    f"or {MAX_BYTES // _MIN_VALUE_BYTES:,} values"
)


class _Extent(NamedTuple):
    byte_count: int
    depth: int


def load_yaml(path: Path, loader: type[yaml.CSafeLoader | yaml.CBaseLoader] = yaml.CSafeLoader) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_BYTES:,} bytes for a YAML file.")
    stream = io.BytesIO(content)
    stream.name = str(path)  # for the positions in error messages
    try:
        _check_limits(stream)
        stream.seek(0)
        return yaml.load(stream, loader)
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a scalar such as the date 2020-13-45
        # libyaml's scanner reads ahead of the events, and can reach its own limit of 1,000 levels first.
        cause = str(error).replace("exceeded maximum nesting depth", _DEPTH_MESSAGE)
        cause = cause.replace("found character that", "found a character, such as a tab, that")
        raise InputError(f"{path}: {' '.join(cause.split())}") from None


def _check_limits(stream: io.BytesIO) -> None:
    """Measure the document from the parser's events, which neither recurse nor expand aliases."""
    anchors: dict[str | None, _Extent] = {}
    # For each open collection: its anchor, and `byte_count` at its start. Then the depth of its content.
    starts, depths, byte_count = list[tuple[str | None, int]](), [0], 0
    for event in yaml.parse(stream, yaml.CBaseLoader):
        extent = _Extent(0, 0)
        if isinstance(event, yaml.ScalarEvent):
            extent = anchors[event.anchor] = _Extent(max(len(event.value), _MIN_VALUE_BYTES), 0)
        elif isinstance(event, yaml.AliasEvent):
            extent = anchors.get(event.anchor, _Extent(_MIN_VALUE_BYTES, 0))  # if undefined, loading fails
        elif isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, byte_count))
            depths.append(0)
            anchors[event.anchor] = _Extent(0, MAX_DEPTH)  # an alias inside its own anchor nests infinitely
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            extent = _Extent(_MIN_VALUE_BYTES, depths.pop() + 1)
            anchors[anchor] = _Extent(byte_count + extent.byte_count - start, extent.depth)
        elif isinstance(event, yaml.DocumentEndEvent):  # a second document fails to load
            return
        byte_count += extent.byte_count
        depths[-1] = max(depths[-1], extent.depth)
        if len(starts) + extent.depth > MAX_DEPTH:
            problem = _DEPTH_MESSAGE
        elif byte_count > MAX_BYTES:
            problem = _SIZE_MESSAGE
        else:
            continue
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]

"""The record that a sweep's seeds were allocated adaptively, which its intervals must allow for."""

from collections.abc import Mapping

# An experiment's tag, and the key in a run table's `attrs`: how many cells competed for seeds.
ADAPTIVE_CELLS_TAG, ADAPTIVE_CELLS_ATTRIBUTE = "texbias.adaptive_cells", "adaptive_cell_count"


def get_adaptive_cell_count(tags: Mapping[str, str]) -> int:
    """Return 0 for a sweep that has never run with `--seeds auto`."""
    return int(tags.get(ADAPTIVE_CELLS_TAG, 0))

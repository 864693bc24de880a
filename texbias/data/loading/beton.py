"""Running FFCV's writer."""

import multiprocessing
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_beton_file(file: Path, fields: Mapping[str, Any], samples: Any, **writer_options: int) -> None:
    """Write the indexable `samples`. `writer_options` are `DatasetWriter`'s: `page_size` and `num_workers`.

    FFCV uses the default start method. Under forkserver, the default since Python 3.14, each worker would
    import torch and run the user's script again.
    """
    from ffcv.writer import DatasetWriter

    start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    try:
        DatasetWriter(str(file), fields, **writer_options).from_indexed_dataset(samples)
    finally:
        multiprocessing.set_start_method(start_method, force=True)

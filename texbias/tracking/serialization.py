"""Encoding tables and results as one line of text, which a job on a cluster's head prints for the client."""

import base64
import gzip
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from texbias.measures.trials import StimulusLabels, TrialMatrix
from texbias.tracking.results import SweepResults


def encode_tables(tables: Sequence[pd.DataFrame]) -> str:
    return _encode_json([_table_to_json(table) for table in tables])


def decode_tables(text: str) -> list[pd.DataFrame]:
    return [_table_from_json(*table) for table in _decode_json(text)]


def encode_results(results: SweepResults) -> str:
    trials = results.trials
    bits = np.packbits([trials.is_known, trials.is_shape_choice, trials.is_texture_choice]).tobytes().hex()
    curves = [results.read_curve(row) for row in range(len(trials))]
    return _encode_json([_table_to_json(results.runs), trials.cues.names.tolist(), bits, curves])


def decode_results(text: str) -> SweepResults:
    table, stimulus_names, bits, curves = _decode_json(text)
    shape = (3, len(curves), len(stimulus_names))
    arrays = np.unpackbits(np.frombuffer(bytes.fromhex(bits), np.uint8), count=int(np.prod(shape)))
    trials = TrialMatrix(StimulusLabels.from_names(stimulus_names), *arrays.astype(bool).reshape(shape))
    return SweepResults(_table_from_json(*table), trials, lambda row: list(map(tuple, curves[row])))


def _table_to_json(table: pd.DataFrame) -> list[Any]:
    return [table.attrs, table.to_dict("list"), table.dtypes.astype(str).to_dict()]


def _table_from_json(attrs: Any, columns: dict[str, list[Any]], dtypes: dict[str, str]) -> pd.DataFrame:
    table = pd.DataFrame({name: pd.Series(values, dtype=dtypes[name]) for name, values in columns.items()})
    table.attrs = attrs
    return table


def _encode_json(value: object) -> str:
    return base64.b64encode(gzip.compress(json.dumps(value).encode(), compresslevel=1)).decode()


def _decode_json(text: str) -> Any:
    return json.loads(gzip.decompress(base64.b64decode(text)))

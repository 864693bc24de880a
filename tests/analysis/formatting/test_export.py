import math

import pandas as pd
import pytest

from texbias import InputError
from texbias.analysis.formatting.export import format_latex, save_table

TABLE = pd.DataFrame(
    {
        "data": [r"[a] \input{x} 5% & $_#", "--b"],
        "images_per_class": [1000, "all"],
        "lr": [0.123456789, 1e-5],
        "shape_bias": [-0.22071, math.nan],
        "shape_bias_low": [-0.3, math.nan],
        "shape_bias_high": [0.15, math.nan],
    }
)


def test_latex_merges_intervals_and_escapes_text():
    assert format_latex(TABLE).splitlines()[2:6] == [
        r"data & images\_per\_class & lr & shape\_bias (\%) \\",
        r"\midrule",
        r"{}[a] \textbackslash{}input\{x\} 5\% \& \$\_\# & 1000 & 0.123456789 & $-$22.1 [$-$30.0, 15.0] \\",
        r"-{}-b & all & 1e-05 & - \\",
    ]


def test_parquet_keeps_precision_and_converts_mixed_column_to_text(tmp_path):
    actual = pd.read_parquet(save_table(TABLE, tmp_path / "table.parquet"))
    pd.testing.assert_frame_equal(actual, TABLE.assign(images_per_class=["1000", "all"]))


def test_unknown_format_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"\.csv, \.parquet, \.tex"):
        save_table(TABLE, tmp_path / "table.xlsx")

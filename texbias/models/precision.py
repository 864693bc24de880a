"""The floating-point precision in which networks are scored."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def use_float32() -> Iterator[None]:
    """Disable TF32 and cuDNN's autotuning, so that scores on a GPU are reproducible."""
    # A per-operator setting overrides any global flag of torch that the user's module has set.
    backends: Any = torch.backends
    operators = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    precisions, benchmark = [operator.fp32_precision for operator in operators], backends.cudnn.benchmark
    try:
        backends.cudnn.benchmark = False
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield
    finally:
        backends.cudnn.benchmark = benchmark
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision

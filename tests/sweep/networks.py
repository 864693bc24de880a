"""Architectures that fail inside a Ray worker. Each attempt appends a line to the file at $ATTEMPTS."""

import os
import sys
import time
from pathlib import Path

import torch

from texbias.models.architectures.small_cnn import build_small_cnn


def _is_ray_worker():
    return sys.argv[0].endswith("default_worker.py")


def _record_attempt(line):
    """Append `line` to the file, and return all of its lines."""
    with Path(os.environ["ATTEMPTS"]).open("a+") as log:
        print(line, file=log)
        log.seek(0)
        return log.read().split()


def _build_faulty_model(output_count, name, inject_fault, fault_count):
    model, calls = build_small_cnn(output_count), []

    def handle_forward(*_):
        calls.append(1)
        if len(calls) == 30 and _is_ray_worker():
            assert "mlflow" not in sys.modules, "importing MLflow adds seconds to each worker's start"
            if _record_attempt(name).count(name) <= fault_count:
                inject_fault()

    model.register_forward_hook(handle_forward)
    return model


def _raise_error():
    raise ArithmeticError("injected fault")


def build_raising_model(output_count):
    return _build_faulty_model(output_count, "raise", _raise_error, fault_count=3)


def build_exiting_model(output_count):
    return _build_faulty_model(output_count, "exit", lambda: os._exit(1), fault_count=1)


def build_hanging_model(output_count):
    return _build_faulty_model(output_count, "hang", lambda: time.sleep(600), fault_count=1)


def build_unmeasurable_model(output_count):
    """Raises when a measure hooks its features, which are the input of its head."""
    model = build_small_cnn(output_count)
    model.register_forward_hook(lambda *_: _raise_error() if model[-1]._forward_pre_hooks else None)
    return model


def build_device_error_model(output_count):
    """Raises in every worker except the first one that builds it."""
    if _is_ray_worker() and _record_attempt(os.getpid())[0] != str(os.getpid()):
        raise OSError("this device is out of memory")
    return build_small_cnn(output_count)


class ViewFlattenNetwork(torch.nn.Module):
    def __init__(self, output_count):
        super().__init__()
        self.conv, self.fc = torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Linear(36, output_count)

    def forward(self, x):
        return self.fc(self.conv(x).view(len(x), -1))

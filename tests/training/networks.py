"""A user's networks, with and without Python state."""

import random

import numpy as np
import torch
from torch import nn

CALLS = []


def build_with_zero_head(output_count):
    head = nn.Linear(36, output_count)
    nn.init.zeros_(head.weight)
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), head)


class WithDropout(nn.Module):
    def __init__(self, output_count):
        super().__init__()
        self.pool, self.dropout, self.head = (
            nn.AdaptiveAvgPool2d(4),
            nn.Dropout(),
            nn.Linear(48, output_count),
        )

    def forward(self, x):
        return self.head(self.dropout(self.pool(x).flatten(1))) * self.get_scale(x)

    def get_scale(self, x):
        return 1


class WithBuffer(WithDropout):
    def __init__(self, output_count):
        super().__init__(output_count)
        self.register_buffer("call_count", torch.zeros(()))

    def get_scale(self, x):
        return self.call_count.add_(1).clamp(max=1)


class WithCounter(WithDropout):
    call_count = 0

    def get_scale(self, x):
        self.call_count += 1
        return 1 if self.call_count < 1000 else 2


class WithGlobalList(WithDropout):
    def get_scale(self, x):
        CALLS.append(None)
        return 1 if len(CALLS) < 1000 else 2


class WithTensorAttribute(WithDropout):
    def __init__(self, output_count):
        super().__init__(output_count)
        self.call_count = torch.zeros(())

    def get_scale(self, x):
        return self.call_count.add_(1).clamp(max=1)


class WithPythonRandom(WithDropout):
    def get_scale(self, x):
        return 1 + 1e-6 * random.random()


class WithNumpyRandom(WithDropout):
    def get_scale(self, x):
        return 1 if np.random.random() > 1e-6 else 2


class WithBranchOnData(WithDropout):
    def get_scale(self, x):
        return 1 if x.max() < 1000 else 2

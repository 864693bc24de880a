"""Imported by each local Ray worker as it starts, while the driver is still preparing the sweep.

Nothing here may initialise CUDA: Ray sets CUDA_VISIBLE_DEVICES only when it assigns the worker to an actor.
"""

import gc

# These imports create about a million long-lived objects, and collecting among them adds 30% to their time.
gc.disable()
try:
    import ray.tune  # noqa: F401
    import torch  # noqa: F401
finally:
    gc.freeze()
    gc.enable()

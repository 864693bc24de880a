"""Compiles the kernels that ResNet-50 launches, without a GPU or the interpreter.

By default, it compiles each combination of flags of the kernels up to `widen`. With the argument
`extensions`, it compiles the matrix products of the later fusions at each channel count.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

from benchmarks.launches import KernelLaunch, trace_kernel_launches
from texbias.training.kernels.crop import PIXELS_PER_PROGRAM, crop_kernel
from texbias.training.runtime.candidates import CANDIDATES

CROP_ARGUMENTS = [torch.uint8, torch.int64, torch.float32, torch.bfloat16, 224, PIXELS_PER_PROGRAM]


EXTENSIONS = {"shortcut", "prologue", "narrow", "narrow256"}


def has_prefetch_race(code):
    """Whether Hopper's asynchronous tl.dot reads a prefetch buffer that is also loaded into registers.

    Triton then allocates one buffer too few, and a prefetch can overwrite the tile.
    """
    # Sibling loops reuse value names, so each name resolves to its latest definition.
    buffer_by_view, buffers = {}, defaultdict(set)
    for result, operation, operands in re.findall(r"(%\w+) = \w+\.(\w+) ([^:\n]*)", code):
        names = [buffer_by_view.get(name, name) for name in re.findall(r"%\w+", operands)]
        buffer_by_view[result] = names[0] if operation.startswith("memdesc_") else result
        buffers[operation].update(names[:1] if operation == "local_load" else names[:2])
    return bool(buffers["async_copy_global_to_local"] & buffers["warp_group_dot"] & buffers["local_load"])


def compile_kernel(launch, capability):
    """Return the spilled bytes per thread, the shared memory bytes, and whether prefetching has a race."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    options = tree_map_only(torch.dtype, triton.MockTensor, launch.arguments)
    if capability == 89:  # as `narrow` selects on that device
        options |= dict.fromkeys({"num_stages", "STAGES"} & set(options), 2)
    values = [options.pop(name) for name in launch.kernel.arg_names]
    compiled = launch.kernel.warmup(*values, grid=(1,), **options)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    has_race = has_prefetch_race(compiled.asm["ttgir"])
    return int(re.search(rb"STACK:(\d+)", usage)[1]), compiled.metadata.shared, has_race


def list_launches(with_extensions):
    names = {candidate.name for candidate in CANDIDATES}
    launches = trace_kernel_launches("resnet50", 224, 256, names if with_extensions else names - EXTENSIONS)
    if with_extensions:
        return {str(launch.arguments): launch for launch in launches if "K" in launch.arguments}.values()
    # Triton specialises on each flag, and on each integer that equals 1.
    specialisations = {
        (launch.kernel, *(value == 1 for value in tree_leaves(launch.arguments))): launch
        for launch in launches
        if launch.arguments
    }
    crop = KernelLaunch(crop_kernel, 0, dict(zip(crop_kernel.arg_names, CROP_ARGUMENTS, strict=True)))
    return [crop, *specialisations.values()]


if __name__ == "__main__":
    for launch in list_launches(sys.argv[1:] == ["extensions"]):
        label = launch.kernel.__name__, ",".join(str(launch.arguments.get(size, "")) for size in "KCN")
        for capability in (80, 89, 90):
            print(*label, f"sm_{capability}", *compile_kernel(launch, capability), flush=True)

"""Rejects a GPU that the installed torch lists but cannot run on."""

import re
import warnings

import torch

from texbias.errors import InputError

_INSTALL_HINT = "install a build of torch and torchvision for it (https://pytorch.org/get-started/locally/)"


def check_gpu_support(gpu_count: int) -> None:
    """Check the first `gpu_count` visible GPUs, without creating a CUDA context on them."""
    build = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
    try:
        with warnings.catch_warnings(action="ignore"):  # they repeat what the errors below say
            torch.cuda.init()
    except RuntimeError as error:
        cause = " ".join(str(error).split()).partition(" Please")[0]
        raise InputError(
            f"{build} cannot use the NVIDIA driver: {cause}\n"
            f"Update the driver, or {_INSTALL_HINT}. --max-gpus 0 trains on the CPU."
        ) from None
    architectures = torch.cuda.get_arch_list()
    for index in range(0 if torch.version.hip else gpu_count):
        major, minor = torch.cuda.get_device_capability(index)
        if not any(_is_compatible(architecture, major, minor) for architecture in architectures):
            raise InputError(
                f"{build} has no code for GPU {index}, {torch.cuda.get_device_name(index)} "
                f"(sm_{major}{minor}). It supports {', '.join(architectures)}.\n"
                f"Hide that GPU with CUDA_VISIBLE_DEVICES, or {_INSTALL_HINT}. "
                "--max-gpus 0 trains on the CPU."
            )


def _is_compatible(architecture: str, major: int, minor: int) -> bool:
    """Machine code (sm_86) runs on later minor versions only, and PTX (compute_86) on any later GPU."""
    capability = divmod(int(re.sub(r"\D", "", architecture)), 10)
    return capability <= (major, minor) and (capability[0] == major or architecture.startswith("compute"))

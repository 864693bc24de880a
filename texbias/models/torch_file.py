"""Reading `torch.save` files, in the zip or the legacy format, without executing code from the file.

Many published weights have the legacy format, from before torch 1.6, which `weights_only=True` rejects. It is
five pickles (magic number, version, system, object, storage keys), then each storage's length and bytes.
"""

import argparse
import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import torch

_LEGACY_PREFIX = b"".join(
    pickle.dumps(number, protocol=2)
    for number in (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION)
)

_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


def _rebuild_tensor(storage: torch.Tensor, offset: int, size: Any, stride: Any, *_: Any) -> torch.Tensor:
    return storage.as_strided(size, stride, offset)  # raises if the tensor extends past its storage


class _IgnoredValue:
    """Replaces metadata beside the weights, so that its own constructor is never called."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_IGNORED_GLOBALS = (
    *("numpy.dtype", "numpy.ndarray", "datetime.datetime", "datetime.timedelta", "types.SimpleNamespace"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
    ),
)

# The substitute for each global that a file may reference. Any other global is rejected.
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "__builtin__.set": set,
    "_codecs.encode": _IgnoredValue,  # the bytes of a NumPy value
    "collections.Counter": dict,  # in MultiStepLR's state
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch.device": torch.device,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch.nn.parameter.Parameter": lambda tensor, *_: tensor,
}


def load_torch_file(file: BinaryIO) -> Any:
    """`torch.load(file, map_location="cpu", weights_only=True)`, for either format.

    It also accepts a `Namespace`, and replaces NumPy values, paths and dates with placeholders.
    """
    if file.read(len(_LEGACY_PREFIX)) == _LEGACY_PREFIX:
        return _load_legacy_file(file)
    file.seek(0)
    with torch.serialization.safe_globals(
        [argparse.Namespace, *((_IgnoredValue, name) for name in _IGNORED_GLOBALS)]
    ):
        return torch.load(file, map_location="cpu", weights_only=True)


class _LegacyUnpickler(pickle._Unpickler):
    """Based on the pure-Python unpickler.

    torch's restricted unpickler lacks opcodes that Python 2 writes, and the C unpickler allocates gigabytes
    for a corrupt memo index.
    """

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.storages: dict[str, np.ndarray] = {}  # a row of bytes for each element, filled after unpickling

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if (module, name) == ("argparse", "Namespace"):
            return SimpleNamespace
        if f"{module}.{name}" in _IGNORED_GLOBALS:
            return type(name, (_IgnoredValue,), {})
        if constructor := _CONSTRUCTORS.get(f"{module}.{name}"):
            return partial(constructor)  # a new object, since a pickle can set attributes on it
        raise pickle.UnpicklingError(f"The global {module}.{name} is not allowed.")

    def persistent_load(self, pid: Any) -> torch.Tensor:
        _, dtype, key, _device, element_count, view = pid
        if key not in self.storages:
            self.storages[key] = np.zeros((element_count, dtype.itemsize), np.uint8)
        _, offset, view_size = view or (key, 0, element_count)
        rows = self.storages[key][offset : offset + view_size]
        return torch.frombuffer(rows, dtype=dtype) if len(rows) else torch.empty(0, dtype=dtype)


def _load_legacy_file(file: BinaryIO) -> Any:
    unpickler = _LegacyUnpickler(file)
    _system, content, keys = unpickler.load(), unpickler.load(), unpickler.load()
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("The storage keys do not match the tensors.")
    for key in keys:
        storage = unpickler.storages[key]
        if int.from_bytes(file.read(8), "little") != len(storage):
            raise pickle.UnpicklingError(f"Storage {key} does not have {len(storage)} elements.")
        # A truncated file gives fewer bytes, and `reshape` raises.
        storage[:] = np.frombuffer(file.read(storage.nbytes), np.uint8).reshape(storage.shape)
    return content

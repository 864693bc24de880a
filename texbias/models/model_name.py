"""Names of published models: LIBRARY:NAME, or a directory in a library's format."""

import importlib
import json
import re
from pathlib import Path
from types import ModuleType

from texbias.errors import InputError

LIBRARY_PREFIXES = ("timm:", "torchvision:", "hf:", "open_clip:")

# Architectures that a configuration file defines, on the Hugging Face Hub or in a directory.
CONFIGURED_PREFIXES = ("hf:", "open_clip:", "timm:hf-hub:", "timm:local-dir:")


def is_model_directory(model: object) -> bool:
    return isinstance(model, str | Path) and any(
        (Path(model).expanduser() / name).is_file() for name in ("config.json", "open_clip_config.json")
    )


def find_library_name(name: str) -> str | None:
    """Return `name` as LIBRARY:NAME, or None if it is neither that nor a model's directory."""
    if name.startswith(LIBRARY_PREFIXES):
        return name
    if not is_model_directory(name):
        return None
    directory = Path(name).expanduser()
    # A repository can have two configurations, and its download the weights for only one.
    has_config = (directory / "config.json").is_file()
    if not has_config or (
        (directory / "open_clip_config.json").is_file() and any(directory.glob("open_clip_*model.*"))
    ):
        return f"open_clip:local-dir:{name}"
    try:
        config = json.loads((directory / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {directory / 'config.json'}: {error}") from None
    if not isinstance(config, dict) or config.keys().isdisjoint(("model_type", "architecture")):
        raise InputError(f"{directory / 'config.json'} is not a configuration of transformers or timm.")
    return f"timm:local-dir:{name}" if "architecture" in config else f"hf:{name}"


def list_model_files(name: str) -> list[Path]:
    """Return the configuration files of a model in a local directory, which an output could overwrite."""
    directory = re.sub("^(timm:|hf:|open_clip:)(local-dir:)?", "", name)
    return list(Path(directory).expanduser().glob("*config.json")) if is_model_directory(directory) else []


def is_function_name(name: str) -> bool:
    """Whether `name` has the form module:function, with optional arguments."""
    module, _, function = name.partition("(")[0].partition(":")
    # A missing checkpoint, such as last.pt:model, has the same form.
    is_file_name = Path(module).suffix in (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
    return not is_file_name and all(part.isidentifier() for part in (*module.split("."), function))


def import_extra(module: str) -> ModuleType:
    """Import `transformers` or `open_clip`, each of which is an optional extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = {"open_clip": "open_clip_torch"}.get(module, module)
        raise InputError(
            f"This model requires {module}, which cannot be imported ({error}). "
            f"Install it with `pip install {package}`, or install texbias with the extra `models`."
        ) from None

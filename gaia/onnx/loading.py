"""Reads an ONNX file and its external data, which the model may name only among its own files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from gaia.dialects.errors import GaiaError

_HUB_REPOSITORY_PREFIXES = ("models--", "datasets--", "spaces--")


def load_model(path: str) -> onnx.ModelProto:
    try:
        model = onnx.load(path, load_external_data=False)
        for tensor in filter(uses_external_data, _iter_tensors(model)):
            _load_external_data(tensor, Path(path))
    except (OSError, RuntimeError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
        raise GaiaError(f"cannot read {path} as an ONNX model: {error}") from None
    return model


def list_external_files(path: str) -> list[Path]:
    """The files that hold the model's external data; none if the model cannot be read."""
    try:
        model = onnx.load(path, load_external_data=False)
    except (OSError, ValueError, DecodeError):
        return []
    entries = (entry for tensor in _iter_tensors(model) for entry in tensor.external_data)
    return [Path(path).parent / entry.value for entry in entries if entry.key == "location"]


def _iter_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield the tensors at any depth of a protobuf message: in initializers, attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _iter_tensors(child)


def _load_external_data(tensor: onnx.TensorProto, model_path: Path) -> None:
    """`onnx` refuses every symbolic link, so it gets the resolved path. It checks file type, offset and length."""
    entries = [entry for entry in tensor.external_data if entry.key == "location"]
    if len(entries) != 1:
        raise ValueError(f"tensor '{tensor.name}' has {len(entries)} external data locations, not 1")
    data_path = _resolve_location(entries[0].value, model_path)
    entries[0].value = data_path.name
    load_external_data_for_tensor(tensor, str(data_path.parent))


def _resolve_location(location: str, model_path: Path) -> Path:
    if Path(location).anchor or ".." in Path(location).parts:
        raise ValueError(f"the external data location '{location}' must be a relative path without '..'")
    model_directory = model_path.parent.resolve()
    data_path = (model_directory / location).resolve(strict=True)
    allowed_directories = [model_directory, *_list_hub_blob_directories(model_directory)]
    if not any(map(data_path.is_relative_to, allowed_directories)):
        raise ValueError(f"the external data location '{location}' links to {data_path}, outside {model_directory}")
    return data_path


def _list_hub_blob_directories(model_directory: Path) -> list[Path]:
    """In the Hugging Face cache, CACHE/REPOSITORY/snapshots links into REPOSITORY/blobs, and that into CACHE/blobs.

    The results are not resolved, so a `blobs` that is itself a symbolic link contains no resolved path.
    """
    for directory in model_directory.parents:
        repository = directory.parent
        if directory.name == "snapshots" and repository.name.startswith(_HUB_REPOSITORY_PREFIXES):
            return [repository / "blobs", repository.parent / "blobs"]
    return []

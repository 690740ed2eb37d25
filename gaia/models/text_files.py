"""Reads the text files of a model directory."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gaia.dialects.errors import GaiaError


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise GaiaError(f"{path} is not valid UTF-8: {error}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if not path.is_file():
        if optional:
            return {}
        raise GaiaError(f"{path.parent} has no {path.name}")
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise GaiaError(f"{path} is truncated or damaged: {error}") from None
    if not isinstance(contents, dict):
        raise GaiaError(f"{path} does not hold a JSON object")
    return contents

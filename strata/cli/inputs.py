"""Text and paths as people hand them in."""

import io
import json
import os
from pathlib import Path
from typing import Any

import click

from strata.errors import StrataError


def saved_text(data: bytes, source: str) -> str:
    """From a file or a pipe: UTF-8 or UTF-16, with or without a BOM, and with any line ends."""
    return _decode(data, json.detect_encoding(data), source)


def typed_text(_: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """A flag's callback. `"$(cat FILE)"` brings the file's BOM and its last CR along."""
    return value and _decode(os.fsencode(value), "utf-8-sig", option.opts[-1]).rstrip("\n")


class OutputFile(click.Path):
    """The shell leaves the `~` of `--output=~/x` alone."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


def _decode(data: bytes, encoding: str, source: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise StrataError(f"{source} is not Unicode text: {error}.\nSave it as UTF-8.") from None

"""Writes the program's values as JSON for the host."""

import json
import os

from hotbay._errors import invalid


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r} is nothing that JSON can hold")


def encode(value: object) -> str:
    """It also takes paths, and NumPy's numbers and arrays."""
    try:
        return json.dumps(value, default=_plain, allow_nan=False)
    except ValueError as error:
        raise invalid(str(error), "pass only what JSON can hold") from None

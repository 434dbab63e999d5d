"""Portable kernels."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from hotbay import _core
from hotbay._errors import invalid
from hotbay._handle import Handle
from hotbay._operands import result, shape_of, take
from hotbay._types import LONG_NAMES, plain_number, type_name

_ROLES = ("scalar", "input", "output", "in-out", "table")


class Param(NamedTuple):
    name: str
    role: str
    dtype: str


def parse_params(params: Mapping[str, str]) -> list[Param]:
    parsed = []
    for name, text in params.items():
        role, _, dtype = text.strip().partition(" ")
        if role not in _ROLES or not dtype:
            help = f"write it like 'input f32', with one of the roles {', '.join(_ROLES)}"
            raise invalid(f"the parameter `{name}` is {text!r}", help)
        parsed.append(Param(name, role, dtype if dtype in LONG_NAMES else type_name(dtype)))
    return parsed


class Kernel(Handle):
    """Compiled code, from `Device.compile`. It is compiled again for each new build of its backend.

    Call it as an `Op`. It covers the shape of its inputs, whose last axis is a row. A reduction's
    output lacks that axis.
    """

    def __init__(
        self, core: _core.Kernel, device: _core.Device, params: list[Param], reduces: bool
    ) -> None:
        self._core, self._device, self._params, self._reduces = core, device, params, reduces

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        given = self._arrange(arguments, keywords)
        tensors = [given.get(it.name) for it in self._params if it.role != "scalar"]
        only_queues = all(
            it is None or isinstance(it, _core.Array) and it._device() for it in tensors
        )
        return self._run(_core.Stream.for_call(self._device, only_queues), given)

    def _arrange(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        needed = [param.name for param in self._params if param.role != "output"]
        given = dict(zip(needed, arguments, strict=False))
        known = {param.name for param in self._params} - given.keys()
        problems = [f"got `{name}` twice, or has none" for name in keywords if name not in known]
        problems += [f"needs `{name}`" for name in needed if name not in given | keywords]
        if len(arguments) > len(needed):
            problems.append("got too many arguments (outputs go by their names)")
        if problems:
            raise TypeError(f"{self!r} {problems[0]}")
        given |= keywords
        return given | {
            it.name: plain_number(given[it.name]) for it in self._params if it.role == "scalar"
        }

    def _call_on(
        self, stream: _core.Stream, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        return self._run(stream, self._arrange(arguments, keywords))

    def _run(self, stream: _core.Stream, given: dict[str, Any]) -> Any:
        outputs = [param for param in self._params if param.role == "output"]
        taken: dict[str, _core.Array] = {}
        shape = None
        for name, role, _ in self._params:
            if role in ("input", "in-out", "table"):
                wanted = None if role == "table" else shape
                taken[name] = take(stream, name, given[name], wanted, writes=role == "in-out")
                shape = shape if role == "table" else shape_of(taken[name])
        written = shape[:-1] if shape is not None and self._reduces else shape
        for name, _, _ in outputs:
            if given.get(name) is not None:
                taken[name] = take(stream, name, given[name], written, writes=True)
                written = shape_of(taken[name])
        if written is None or shape is None and self._reduces:
            raise invalid(f"no operand gives {self!r} a shape", "pass an input, or a map's output")
        shape = written if shape is None else shape
        for name, _, dtype in outputs:
            if name not in taken:
                given[name] = taken[name] = result(stream, taken.values(), dtype, written)
        extent = (prod(shape[:-1]), prod(shape[-1:]))
        self._core.run(stream, extent, [(given | taken)[param.name] for param in self._params])
        results = tuple(given[param.name] for param in outputs)
        return results[0] if len(results) == 1 else results or None

    def __repr__(self) -> str:
        params = ", ".join(f"{name}: {role} {dtype}" for name, role, dtype in self._params)
        return f"<hotbay.Kernel ({params}) on {self._device.id()}>"

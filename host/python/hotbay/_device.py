"""Devices."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from hotbay import _core, _json
from hotbay._awaiting import result_of
from hotbay._handle import Handle
from hotbay._kernel import Kernel, parse_params
from hotbay._op import Op
from hotbay._stream import Stream


class Device(Handle):
    """One device of a host. It stays valid across swaps, as does all that is made from it."""

    def __init__(self, core: _core.Device) -> None:
        if not isinstance(core, _core.Device):
            raise TypeError("a Device comes from `Host.device`")
        self._core = core

    @property
    def id(self) -> str:
        """Its backend's id and its ordinal, such as `cuda:0`."""
        return self._core.id()

    @property
    def name(self) -> str:
        """Its model."""
        return str(self.facts["name"])

    @property
    def kind(self) -> str:
        """`cpu`, `gpu`, `npu` or `other`."""
        return str(self.facts["kind"])

    @property
    def facts(self) -> dict[str, Any]:
        """All that its backend says about it, such as `total_memory` and `capabilities`."""
        return dict(json.loads(self._core.facts()))

    @property
    def health(self) -> dict[str, Any]:
        """How well it works as `status`, such as `healthy`, and why as `reason`."""
        return dict(json.loads(self._core.health()))

    def free_memory(self) -> int:
        """How many bytes could be allocated now."""
        return self._core.free_memory()

    def stream(self) -> Stream:
        """Make a queue of work."""
        return Stream(self)

    def op(self, name: str, /, **attributes: Any) -> Op:
        """`Host.op`, always on this device. Tensors in the process's memory are copied if need be."""
        return Op(self._core, name, _json.encode(attributes), False, False)

    def op_unchecked(self, name: str, /, **attributes: Any) -> Op:
        """`Host.op_unchecked`, always on this device."""
        return Op(self._core, name, _json.encode(attributes), True, False)

    def compile(
        self,
        body: str,
        params: Mapping[str, str],
        *,
        reduce: Literal["sum", "product", "min", "max"] | None = None,
    ) -> Kernel:
        """Compile a portable kernel: C that runs once for each element.

        `params` gives each parameter's role and type, as in `{"x": "input f32"}`. The roles are
        `scalar`, `input`, `output`, `in-out` and `table`. With `reduce`, the body sets its one
        output to the element's contribution to its row.

        The body is as powerful as C. One that reads outside a table can crash the program.
        """
        parsed = parse_params(params)
        core = _core.compile(self._core, body, parsed, reduce).wait()
        return Kernel(core, self._core, parsed, reduce is not None)

    async def compile_async(
        self,
        body: str,
        params: Mapping[str, str],
        *,
        reduce: Literal["sum", "product", "min", "max"] | None = None,
    ) -> Kernel:
        """`compile`, without holding up the event loop."""
        parsed = parse_params(params)
        core = await result_of(_core.compile(self._core, body, parsed, reduce))
        return Kernel(core, self._core, parsed, reduce is not None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self._core.is_same(other._core)

    def __hash__(self) -> int:
        return hash(self.facts["stable_id"])

    def __repr__(self) -> str:
        return f"<hotbay.Device {self.id}: {self.name}>"

"""Named ops."""

import json
from typing import Any

from hotbay import _core
from hotbay._handle import Handle


class Op(Handle, _core.Op):
    """An op that a plugin defines, from `Host.op` or `Device.op`. It stays valid across swaps.

    Call it with its inputs and then its scalars, in the definition's order or by name. Outputs go
    by name, and one that is left out is allocated. It returns its output, or a tuple of several.
    """

    __slots__ = ("__weakref__",)

    @property
    def name(self) -> str:
        """Its name, such as `acme.scale/1`."""
        return str(self.definition["name"])

    @property
    def definition(self) -> dict[str, Any]:
        """Its operands, scalars, attributes and examples, as its plugin's manifest has them."""
        return dict(json.loads(self._definition()))

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that it was asked for with."""
        return dict(json.loads(self._attributes()))

    @property
    def providers(self) -> list[str]:
        """The ids of the plugins that a call is offered to now, best first."""
        return self._providers()

    def __repr__(self) -> str:
        attributes = ", ".join(f"{name}={value!r}" for name, value in self.attributes.items())
        return f"<hotbay.Op {self._signature()}{attributes and ' with ' + attributes}>"

"""Named ops as PyTorch's custom ops. Only this module needs PyTorch, 2.4 or later."""

import json
import operator
import re
import zlib
from collections.abc import Callable
from itertools import count, zip_longest
from typing import Any

import torch

from hotbay._errors import invalid
from hotbay._op import Op
from hotbay._types import LONG_NAMES, type_name

__all__ = ["custom_op"]

_numbers = count(1)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Divide": operator.floordiv,
    "Remainder": operator.mod,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}


def _evaluate(formula: dict[str, Any], values: dict[int, Any]) -> Any:
    """A length, which is a symbol if any of the `values` in it is. So no shape is fixed."""
    match formula:
        case {"Binary": [name, sides]}:
            return _OPERATORS[name](*(_evaluate(side, values) for side in sides))
        case {"Variable": slot} if slot not in values:
            message = "the shape of an output does not follow from these inputs"
            raise invalid(message, "check the inputs' axes, or call the op itself with its outputs")
        case {"Variable": slot}:
            return values[slot]
    return formula["Number"]


def custom_op(op: Op, name: str | None = None) -> Callable[..., Any]:
    """Register a named op with `torch.library`, and return the custom op.

    It takes the op's inputs and in-out operands and then its scalars, and returns its outputs. Each
    call goes to the build that serves then, also inside `torch.compile`. It has no gradient until
    the program gives it one with `register_autograd`.

    Args:
        op: From `Host.op` or `Device.op`.
        name: Its name in `torch.ops`, such as `acme::scale`. By default a new one is made up.
    """
    definition = op.definition
    operands, scalars = definition["operands"], definition.get("scalars", [])
    inputs = [it for it in operands if it["role"] != "output"]
    outputs = [it for it in operands if it["role"] == "output" and not it.get("optional")]
    params = [
        f"Tensor{f'(a{at}!)' if it['role'] == 'in-out' else ''}{'?' * it.get('optional', False)}"
        f" {it['name']}"
        for at, it in enumerate(inputs)
    ]
    # Only parameters at the end can have defaults.
    for at in reversed(range(0 if scalars else len(inputs))):
        if not inputs[at].get("optional"):
            break
        params[at] += "=None"
    params += [f"{'SymInt' if it['type'] == 'i64' else 'float'} {it['name']}" for it in scalars]
    returns = "Tensor" if len(outputs) == 1 else f"({', '.join(['Tensor'] * len(outputs))})"
    names = [it["name"] for it in inputs + scalars]
    attributes, formulas = json.loads(op._formulas())
    shapes = {it["name"]: shape for it, shape in zip(operands, formulas, strict=True)}

    def allocate(*arguments: Any) -> dict[str, torch.Tensor]:
        given = dict(zip_longest(names, arguments))
        present = [it for it in inputs if given[it["name"]] is not None]
        values = dict(enumerate(attributes))
        types = {variable: choices[0] for variable, choices in definition.get("types", {}).items()}
        for operand in reversed(present):
            types[operand["type"]] = type_name(given[operand["name"]].dtype)
        for operand in present:
            for formula, length in zip(shapes[operand["name"]], given[operand["name"]].shape):
                if "Variable" in formula:
                    values.setdefault(formula["Variable"], length)
        return {
            it["name"]: torch.empty(
                [_evaluate(formula, values) for formula in shapes[it["name"]]],
                dtype=getattr(torch, LONG_NAMES[types.get(it["type"], it["type"])]),
                device=given[present[0]["name"]].device if present else "cpu",
            )
            for it in outputs
        }

    def pack(results: dict[str, torch.Tensor]) -> Any:
        return next(iter(results.values())) if len(results) == 1 else (*results.values(),) or None

    def run(*arguments: Any) -> Any:
        results = allocate(*arguments)
        # PyTorch exports no tensor that needs a gradient, and autograd has seen this call already.
        plain = [it.detach() if isinstance(it, torch.Tensor) else it for it in arguments]
        op(**dict(zip_longest(names, plain)), **results)
        return pack(results)

    # The compiler's cache on disk knows an op by its name, and attributes may change its shapes.
    terms = zlib.crc32(json.dumps(attributes).encode())
    custom = torch.library.custom_op(
        name or f"hotbay::{re.sub(r'[^a-z0-9]', '_', op.name)}_{terms:08x}_{next(_numbers)}",
        run,
        mutates_args=[it["name"] for it in inputs if it["role"] == "in-out"],
        schema=f"({', '.join(params)}) -> {returns}",
    )
    custom.register_fake(lambda *arguments: pack(allocate(*arguments)))
    return custom

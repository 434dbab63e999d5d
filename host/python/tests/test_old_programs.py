"""What a release promised is still there. `tests/frozen` has its signatures."""

import inspect
import json

import hotbay
from rig import REPOSITORY


def parameters(function):
    """Each as `name`, with `=` and its default if it has one, and `/` or `*` if it has one way."""
    marks = {
        "POSITIONAL_ONLY": "/",
        "KEYWORD_ONLY": "*",
        "VAR_POSITIONAL": "...",
        "VAR_KEYWORD": "**",
    }
    return [
        marks.get(it.kind.name, "")
        + it.name
        + ("" if it.default is it.empty else f"={it.default!r}")
        for it in inspect.signature(function).parameters.values()
        if it.name != "self"
    ]


def surface():
    """Each public name, with its parameters, or the names of its bases, or nothing."""
    found = {"Host()": parameters(hotbay.Host)}
    for name in hotbay.__all__:
        kind = getattr(hotbay, name)
        bases = [it.__name__ for it in kind.__mro__[1:-1] if issubclass(kind, hotbay.Error)]
        found[name] = sorted(bases)
        for member, value in vars(kind).items():
            is_protocol = member.startswith("__") and inspect.isfunction(value)
            is_plain = member not in ("__init__", "__new__", "__repr__", "__getnewargs__")
            if not member.startswith("_") or is_protocol and is_plain:
                found[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else []
    found["Host.select(**)"] = [f"*{it}=" for it in hotbay._host._Criteria.__annotations__]
    return found


def test_every_old_call_still_fits():
    old, new = json.loads((REPOSITORY / "tests/frozen/1.1/python.json").read_text()), surface()
    assert old["Stream.add"] == ["a", "b", "out=None"]
    for name, params in old.items():
        if name in hotbay.__all__:
            assert set(params) <= set(new[name]), name
            continue
        positional = [it for it in params if not it.startswith("*")]
        assert new[name][: len(positional)] == positional and set(params) <= set(new[name]), name
        assert all("=" in it for it in new[name] if it not in params), name

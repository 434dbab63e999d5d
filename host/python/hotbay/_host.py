"""The host."""

from __future__ import annotations

import json
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict

from hotbay import _core, _json, _process
from hotbay._awaiting import result_of
from hotbay._device import Device
from hotbay._errors import UnsupportedError, invalid
from hotbay._events import Subscription
from hotbay._handle import Handle
from hotbay._installed import COMMAND, plugin_folders
from hotbay._op import Op
from hotbay._types import DType, type_name

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_Path: TypeAlias = str | os.PathLike[str]


class _Criteria(TypedDict, total=False):
    kind: Literal["cpu", "gpu", "npu", "other"]
    min_memory: int
    min_free_memory: int
    min_compute_capability: tuple[int, int]
    dtypes: Sequence[DType]
    ops: Sequence[str]
    features: Sequence[str]
    prefer_dedicated: bool


def _encode(criteria: _Criteria) -> str:
    for name in criteria.keys() - _Criteria.__annotations__.keys():
        raise TypeError(f"{name!r} is none of {', '.join(_Criteria.__annotations__)}")
    if (kind := criteria.get("kind", "cpu")) not in ("cpu", "gpu", "npu", "other"):
        raise invalid(f"{kind!r} is no kind of device", "use cpu, gpu, npu or other")
    if any("/" in name for name in criteria.get("ops", ())):
        raise invalid("`ops` takes only built-in ops", "`Host.op` finds a device for a named op")
    memory = {name: int(size) for name, size in criteria.items() if isinstance(size, float)}
    return _json.encode(
        {**criteria, **memory, "dtypes": list(map(type_name, criteria.get("dtypes", ())))}
    )


class Verdict(NamedTuple):
    """How one device fared in a selection, from `Host.explain`."""

    device: Device
    qualified: bool
    """Whether it met every requirement."""
    why_not: str | None
    """Why it was not chosen, or `None` if it was."""


def _guarded(check: Callable[[Device], object]) -> Callable[[_core.Device], str | None]:
    """The program's check, as a function that returns why it refuses a build."""

    if not callable(check) or iscoroutinefunction(check):
        raise TypeError(f"`check` must be a plain function, and {check!r} is none")

    def run(device: _core.Device) -> str | None:
        try:
            answer = check(Device(device))
            # NumPy's False is no `bool`.
            passes = answer is None or bool(answer) and not isinstance(answer, Awaitable)
            return None if passes else f"it returned {answer!r}"
        except BaseException as error:  # noqa: BLE001 - whatever it raises refuses the build.
            return f"{type(error).__name__}: {error}"

    return run


class Host(Handle):
    """Finds, tries, runs and replaces plugins. Leaving a `with` block closes it.

    It returns at once, while backends start on other threads. It raises only for a wrong config.

    Args:
        plugins: The folders to search. With none it uses `HOTBAY_PLUGINS`, else the config's
            `plugin_dirs`, else `hotbay/plugins` in the user's data directory.
        config: The config itself, or its file. By default it is `HOTBAY_CONFIG`, else
            `hotbay/config.json` in the user's config directory, if that exists.
        watch: Follow the folders and the config file, and swap plugins as they change.
        policy: Which devices the program may be given, in place of the config's.
        isolate: Run plugins in worker processes, in place of the config's `isolation`.
        check: The program's own check of each new build. It gets a device on which only that build
            runs, and refuses it by raising or by returning False. It runs on one of the host's
            threads. It must keep nothing that it makes, and must not wait for the host.
        builtin: Include the compiled-in CPU backend.
        installed: Include the plugins that came with this package and with others.
        remember_crashes: Quarantine a build that crashes the process, by handling those signals.
    """

    def __init__(
        self,
        plugins: _Path | Iterable[_Path] = (),
        *,
        config: Mapping[str, Any] | _Path | None = None,
        watch: bool = False,
        policy: Literal["prefer-gpu", "require-gpu", "cpu-only"] | None = None,
        isolate: bool | None = None,
        check: Callable[[Device], object] | None = None,
        builtin: bool = True,
        installed: bool = True,
        remember_crashes: bool = False,
    ) -> None:
        options = {
            "plugins": [plugins] if isinstance(plugins, (str, os.PathLike)) else list(plugins),
            "packages": plugin_folders() if installed else [],
            "command": COMMAND,
            "config_file": None if isinstance(config, Mapping) else config,
            "config": _json.encode(dict(config)) if isinstance(config, Mapping) else None,
            "policy": policy,
            "isolate": isolate,
            "watch": watch,
            "builtin": builtin,
            "remember_crashes": remember_crashes,
            "check": None if check is None else _guarded(check),
        }
        self._core = _process.start(lambda: _core.Host(options))

    def close(self) -> None:
        """Stop and unload every plugin. Its handles then raise, and exported arrays stay valid."""
        _process.close(self._core.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def op(self, name: str, /, **attributes: Any) -> Op:
        """The named op, such as `acme.scale/1`, with attributes that match its schema.

        Each call runs on the device where its operands are. With all of them in the process's
        memory, that is the CPU, if the op has a provider there.
        """
        return self._op(name, attributes, is_unchecked=False)

    def op_unchecked(self, name: str, /, **attributes: Any) -> Op:
        """`op`, even for an op that takes indices. One out of bounds can crash the program."""
        return self._op(name, attributes, is_unchecked=True)

    def _op(self, name: str, attributes: dict[str, Any], is_unchecked: bool) -> Op:
        usable = [it.device._core for it in self.explain() if it.qualified] or [self.device()._core]
        refusals = []
        for device in sorted(usable, key=lambda device: not device.has_host_memory()):
            try:
                return Op(device, name, _json.encode(attributes), is_unchecked, True)
            except UnsupportedError as error:
                refusals.append((error.message, error.code, error.help))
        raise UnsupportedError(*refusals[0])

    def ops(self) -> list[dict[str, Any]]:
        """Each named op, with its `name`, `signature`, `definition` and `providers`."""
        return list(json.loads(self._core.ops()))

    def devices(self) -> list[Device]:
        """Every device, best first, whether or not it can be selected."""
        return [Device(device) for device in self._core.devices()]

    def device(self, id: str | None = None) -> Device:
        """The device with this id, such as `cpu:0`.

        With no id it is the best device: a GPU if one works. That stays the same for as long as it
        works, even if a better one appears.
        """
        return Device(self._core.device(id))

    def select(self, **criteria: Unpack[_Criteria]) -> Device:
        """The best device that meets all of these. The error says why each device fell short.

        Args:
            kind: `cpu`, `gpu`, `npu` or `other`.
            min_memory: Bytes of memory in all.
            min_free_memory: Bytes that are free now.
            min_compute_capability: Such as `(8, 0)`.
            dtypes: Types that it must have, for each of `ops` too.
            ops: Built-in ops, such as `matmul`.
            features: Such as `avx2` or `unified_memory`.
            prefer_dedicated: Put devices with memory of their own before all others.
        """
        return Device(self._core.select(_encode(criteria)).wait())

    async def select_async(self, **criteria: Unpack[_Criteria]) -> Device:
        """`select`, without holding up the event loop. After it, no call waits for the start."""
        return Device(await result_of(self._core.select(_encode(criteria))))

    def explain(self, **criteria: Unpack[_Criteria]) -> list[Verdict]:
        """How each device fares against the criteria of `select`, best first."""
        verdicts = self._core.explain(_encode(criteria))
        return [Verdict(Device(device), qualified, why) for device, qualified, why in verdicts]

    def refresh(self) -> None:
        """Apply any change to the files and the config, and look for devices again."""
        self._core.refresh().wait()

    async def refresh_async(self) -> None:
        """`refresh`, without holding up the event loop."""
        await result_of(self._core.refresh())

    def reload(self, id: str) -> dict[str, Any]:
        """Try the best file of this plugin, and swap it in. It returns a `swapped` event's keys.

        It raises unless that file ends up serving, and the old build then goes on.
        """
        return dict(json.loads(self._core.reload(id).wait()))

    async def reload_async(self, id: str) -> dict[str, Any]:
        """`reload`, without holding up the event loop."""
        return dict(json.loads(await result_of(self._core.reload(id))))

    def roll_back(self, id: str) -> dict[str, Any]:
        """Quarantine the build that serves, and go back to the one before it, as `reload` swaps."""
        return dict(json.loads(self._core.roll_back(id).wait()))

    async def roll_back_async(self, id: str) -> dict[str, Any]:
        """`roll_back`, without holding up the event loop."""
        return dict(json.loads(await result_of(self._core.roll_back(id))))

    def events(self) -> Subscription:
        """The events from now on."""
        return Subscription(self._core.events())

    def status(self) -> dict[str, Any]:
        """Every file, plugin and device, with their figures, for `/status`. It calls no plugin."""
        return dict(json.loads(self._core.status()))

    def prometheus(self) -> str:
        """The same figures in Prometheus's text format, for `/metrics`."""
        return self._core.prometheus()

    @property
    def is_live(self) -> bool:
        """For `/healthz`: false if the process must restart, or the host is closed."""
        return self._core.is_live()

    @property
    def is_ready(self) -> bool:
        """For `/readyz`: a device that the policy allows works."""
        return self._core.is_ready()

    def __repr__(self) -> str:
        if not self._core.is_open():
            return "<hotbay.Host, closed>"
        plugins = ", ".join(f"{it['id']} {it['state']}" for it in self.status()["plugins"])
        return f"<hotbay.Host: {plugins or 'no plugins'}>"

"""Where the command and the plugins are that came with this package and with others."""

import logging
from importlib.util import find_spec
from pathlib import Path

_BUNDLED = Path(__file__).parent / "_bundled"
COMMAND = _BUNDLED / "hotbay"


def plugin_folders() -> list[Path]:
    """The folders that the entry-point group `hotbay.plugins` names, and then hotbay's own."""
    # It takes longer to import than all the rest of the package.
    from importlib.metadata import entry_points

    folders: list[Path] = []
    for entry in sorted(entry_points(group="hotbay.plugins"), key=lambda entry: entry.name):
        # Finding a top-level package runs none of its code. Finding a subpackage would.
        package, *inner = entry.value.split(".")
        spec = find_spec(package) if package.isidentifier() else None
        roots = spec and spec.submodule_search_locations or []
        found = [folder for root in roots if (folder := Path(root, *inner)).is_dir()]
        if not found:
            logging.getLogger("hotbay").warning(
                "the entry point %s = %r of the group hotbay.plugins names no folder; "
                "it should look like 'acme_ops.plugins'",
                entry.name,
                entry.value,
            )
        folders += found
    return list(dict.fromkeys([*folders, _BUNDLED / "plugins"]))

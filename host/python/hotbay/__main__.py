"""The `hotbay` command, with the plugins that installed packages offer."""

import os
import signal
import sys

from hotbay._installed import COMMAND, plugin_folders


def main() -> None:
    """Replace this process with the command."""
    folders = os.pathsep.join(map(str, plugin_folders()))
    # Python ignores these, and the command would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(COMMAND, ["hotbay", *sys.argv[1:]], os.environ | {"HOTBAY_PACKAGE_PLUGINS": folders})


if __name__ == "__main__":
    main()

"""What all of the package's handles share."""

from typing import NoReturn


class Handle:
    """Stands for something that only this process has."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"a hotbay.{type(self).__name__} cannot be pickled or copied; "
            "start a host in each process, and pass it data as NumPy arrays"
        )

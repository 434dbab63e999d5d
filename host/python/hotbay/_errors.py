"""The exceptions."""


class Error(Exception):
    """A failure of hotbay's or of a plugin's.

    `code` names it for programs, as in `no-driver`. `message` says what happened, and `help` what
    to do about it.
    """

    code: str
    message: str
    help: str

    def __init__(self, message: str, code: str, help: str) -> None:
        super().__init__(message)
        self.message, self.code, self.help = message, code, help

    def __str__(self) -> str:
        return f"{self.message}\n  help: {self.help}" if self.help else self.message

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.message!r}, code={self.code!r}, help={self.help!r})"

    def __reduce__(self) -> tuple[type["Error"], tuple[str, str, str]]:
        return type(self), (self.message, self.code, self.help)


class InvalidError(Error, ValueError):
    """A call, a config or a plugin's file is wrong."""


class UnsupportedError(Error):
    """No plugin or device offers this."""


class OutOfMemoryError(Error, MemoryError):
    """The device or the process has too little memory."""


class UnavailableError(Error):
    """It cannot be done now: the host is closed, say, or a worker ended during the call."""


class TimedOutError(UnavailableError, TimeoutError):
    """A deadline passed."""


class FaultError(Error):
    """A plugin or its driver failed."""


class DeviceLostError(FaultError):
    """The device is unusable until the process restarts."""


def invalid(message: str, help: str) -> InvalidError:
    return InvalidError(message, "invalid-argument", help)

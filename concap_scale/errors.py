"""What can go wrong, by what the caller should do about it."""


class ConcapError(Exception):
    """A failure with a message written for the user. Finished work is kept."""


class InputError(ConcapError, ValueError):
    """Bad input or a refused plan: the same call will fail again until something is changed."""


class Stopped(BaseException):
    """The run was asked to stop, and can be resumed. Like Ctrl-C, it passes through `except Exception`."""


class ConcapWarning(UserWarning):
    """The run goes on, but its result may not mean what the user thinks."""

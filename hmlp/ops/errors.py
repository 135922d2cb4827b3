"""The warning and exceptions that tracing raises."""


class PerformanceWarning(UserWarning):
    """An op cannot be vectorised and runs as a scalar function; the message says why."""

    __module__ = "hmlp"


class Untraceable(BaseException):
    """An op did something that a graph cannot mirror. Not an `Exception`, so that ops do not catch it."""

"""Why the pool could not finish a request."""


class PoolError(Exception):
    """A fault on our side."""


class BadTask(PoolError):
    """A worker found the input wrong."""


class Overloaded(PoolError):
    """The queue is full."""


class Unavailable(PoolError):
    """No worker could take the request in time."""

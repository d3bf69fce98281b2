"""Why the pool could not finish a request."""


class PoolError(Exception):
    """A request has failed. Unless a subclass says otherwise, the fault is the server's."""


class BadTask(PoolError):
    """A worker found the input wrong."""


class Overloaded(PoolError):
    """The queue is full."""


class Unavailable(PoolError):
    """No worker could take the request in time."""


class WorkerRefused(Exception):
    """The gateway will not use a worker that has said hello. The worker is told why."""

"""Queues requests, gives their jobs to workers, and resumes the jobs of a worker that is lost.

`Pool` (pool.py) has a `ModelPool` (model.py) for each load. In a router, several models may share
one load, which then has the first one's name. Start reading at model.py.

    admission.py, queue.py, shares.py     who may wait, and in which order
    dispatch.py, routing.py, affinity.py  which worker and slot a job gets
    prefixes.py, history.py               which worker or host has a prompt cached
    tracker.py, accounting.py             a job's start, results, preemption and failover
    link.py, remote.py                    the sockets
"""

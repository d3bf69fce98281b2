"""Queues requests, gives their jobs to workers, and resumes the jobs of a worker that is lost.

`Pool` (pool.py) has a `ModelPool` (model.py) for each model. Start reading at model.py.
Only link.py and remote.py touch a socket.
"""

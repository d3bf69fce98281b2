"""What outlives the server's process: responses, conversations, files, batches and usage.

`Store` (store.py) runs functions on a SQLAlchemy connection, in threads, on SQLite or PostgreSQL.
Each other module has the tables and the queries of one kind of thing. All that a key can fetch or
delete has a row in `objects` (objects.py), which gives it its owner, its retention and its size.

To change a table, change it here and add a revision to migrations/versions. A released revision is
never edited.
"""

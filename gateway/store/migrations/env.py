"""Alembic runs this to apply the revisions, inside the transaction that engine.py has opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()

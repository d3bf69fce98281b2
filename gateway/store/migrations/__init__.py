"""The versions of the store's tables, which Alembic applies when a server first connects."""

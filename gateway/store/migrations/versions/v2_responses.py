"""Responses, their items, and conversations."""

revision = "2"
down_revision = "1"


def upgrade() -> None:
    pass

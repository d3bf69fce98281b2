"""Responses, their items, and conversations."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def _object_key(name: str) -> sa.Column[str]:
    parent = sa.ForeignKey("objects.id", ondelete="CASCADE")
    return sa.Column(name, sa.String, parent, primary_key=True)


def upgrade() -> None:
    op.create_table(
        "responses",
        _object_key("id"),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("previous_id", sa.String),
        sa.Column("conversation_id", sa.String),
        sa.Column("conversation_end", sa.Integer),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "conversations",
        _object_key("id"),
        sa.Column("metadata_json", sa.LargeBinary, nullable=False),
        sa.Column("next_position", sa.Integer, nullable=False),
    )
    op.create_table(
        "items",
        _object_key("parent_id"),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False),
        sa.Column("is_output", sa.Boolean, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_index("items_by_id", "items", ["id"])

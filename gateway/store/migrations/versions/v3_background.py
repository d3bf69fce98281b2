"""Background responses, and their stored output."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def _object_key(name: str) -> sa.Column[str]:
    parent = sa.ForeignKey("objects.id", ondelete="CASCADE")
    return sa.Column(name, sa.String, parent, primary_key=True)


def upgrade() -> None:
    op.create_table(
        "background",
        _object_key("id"),
        sa.Column("model", sa.String, nullable=False),
        sa.Column("holder", sa.String),
        sa.Column("epoch", sa.Integer, nullable=False),
        sa.Column("n_crashes", sa.Integer, nullable=False),
        sa.Column("fingerprint", sa.String),
        sa.Column("n_cached", sa.Integer),
        sa.Column("prompt_seconds", sa.Float),
        sa.Column("task", sa.LargeBinary),
        sa.Column("request", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "response_steps",
        _object_key("response_id"),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("next_sequence", sa.Integer, nullable=False),
        sa.Column("events", sa.LargeBinary, nullable=False),
        sa.Column("tokens", sa.LargeBinary, nullable=False),
        sa.Column("text", sa.LargeBinary, nullable=False),
        sa.Column("mu", sa.Float),
        sa.Column("decode_seconds", sa.Float, nullable=False),
    )

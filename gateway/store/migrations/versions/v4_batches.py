"""Files and batches."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def _key_to(table: str, name: str) -> sa.Column[str]:
    parent = sa.ForeignKey(f"{table}.id", ondelete="CASCADE")
    return sa.Column(name, sa.String, parent, primary_key=True)


def upgrade() -> None:
    op.create_index("objects_by_pin", "objects", ["is_pinned"])
    op.create_table(
        "files",
        _key_to("objects", "id"),
        sa.Column("filename", sa.LargeBinary, nullable=False),
        sa.Column("purpose", sa.String, nullable=False),
        sa.Column("n_bytes", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.Float),
    )
    op.create_index("files_by_expiry", "files", ["expires_at"])
    op.create_table(
        "file_parts",
        _key_to("objects", "object_id"),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "batches",
        _key_to("objects", "id"),
        sa.Column("endpoint", sa.String, nullable=False),
        sa.Column("output_id", sa.String, nullable=False),
        sa.Column("error_id", sa.String, nullable=False),
        sa.Column("created_at", sa.Float, nullable=False),
        sa.Column("expires_at", sa.Float, nullable=False),
        sa.Column("input_file_id", sa.String),
        sa.Column("metadata_json", sa.LargeBinary, nullable=False),
        sa.Column("output_lifetime", sa.Integer),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("stop_reason", sa.String),
        sa.Column("stopped_at", sa.Float),
        sa.Column("ended_at", sa.Float),
        sa.Column("n_lines", sa.Integer, nullable=False),
        sa.Column("n_succeeded", sa.Integer, nullable=False),
        sa.Column("n_errored", sa.Integer, nullable=False),
        sa.Column("n_cancelled", sa.Integer, nullable=False),
        sa.Column("n_expired", sa.Integer, nullable=False),
    )
    op.create_index("batches_by_state", "batches", ["state"])
    op.create_table(
        "batch_lines",
        _key_to("batches", "batch_id"),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("custom_id", sa.LargeBinary, nullable=False),
        sa.Column("model", sa.String, nullable=False),
        sa.Column("sort_key", sa.LargeBinary, nullable=False),
        sa.Column("holder", sa.String),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_index(
        "batch_lines_by_custom_id", "batch_lines", ["batch_id", "custom_id"], unique=True
    )
    op.create_index(
        "batch_lines_in_order", "batch_lines", ["batch_id", "model", "sort_key", "number"]
    )
    op.create_table(
        "batch_models",
        _key_to("batches", "batch_id"),
        sa.Column("model", sa.String, primary_key=True),
    )

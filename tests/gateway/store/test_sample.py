"""A store that an earlier release wrote opens, with all that it holds."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from protocol.codec import decode
from protocol.tasks import Completion
from tests.dying.faults import TEXT
from tests.gateway.routes.responses.checks import (
    RESPONSES,
    assert_continues,
    assert_same_prompt,
    deltas,
    say,
    text_of,
)
from tests.server import Server, literal, user

CONVERSATION = "conv_441dadf3e9739029b77e54fc"
CHAINED = "resp_95253a5c3d0029d004ed35c8"
FINISHED = "resp_cc65c53b054b40c903f9be0f"
UNFINISHED = "resp_c301ecf2e6b1bb143a114b03"
BATCH = "batch_0663e4a76dfbbea2645106bba57a0874"


def said(text):
    return {"role": "assistant", "content": text}


def test_the_sample_of_revision_4_is_served(tiny_path, tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as database, database:
        database.executescript(Path(__file__).with_name("store-4.sql").read_text())
        database.execute("UPDATE objects SET created_at = ?, used_at = ?", [time.time()] * 2)
        [[task]] = database.execute("SELECT task FROM background")
    assert decode(Completion, task).params.grammar == literal(TEXT)

    with Server("-m", tiny_path, "-c", 512, "--store", tmp_path / "store.sqlite") as server:
        assert server.get(f"/v1/conversations/{CONVERSATION}").ok["metadata"] == {"for": "lunch"}
        history = [user("One"), user("Two"), said("Three"), user("Four"), said("Five"), user("Six")]
        assert_same_prompt(server, say(server, input="Six", previous_response_id=CHAINED), history)
        assert deltas(assert_continues(server, FINISHED, [])) == "Done"
        begun = text_of(server.post(f"{RESPONSES}/{UNFINISHED}/cancel").ok)
        assert begun and TEXT.startswith(begun)
        output_id = server.get(f"/v1/batches/{BATCH}").ok["output_file_id"]
        assert b"Batched" in server.get(f"/v1/files/{output_id}/content").raw

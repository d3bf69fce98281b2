import logging
import os
import re

from gateway.config.logs import NonBlockingHandler, RotatedFileHandler


def test_a_reader_that_comes_late_gets_the_first_lines_in_order_and_a_count_of_the_rest():
    reading, writing = os.pipe()
    handler, n_lines, numbers = NonBlockingHandler(writing), 10_000, []
    for number in range(n_lines):
        handler.handle(logging.makeLogRecord({"msg": f"{number:01000}"}))
    with os.fdopen(reading) as pipe:
        while (line := pipe.readline()).strip().isdecimal():
            numbers.append(int(line))
        handler.flush()
    os.close(writing)
    assert numbers == list(range(len(numbers)))
    assert int(re.match(r"dropped (\d+) lines", line)[1]) == n_lines - len(numbers) > 0


def test_the_log_file_is_opened_again_after_a_rotation(tmp_path):
    path = tmp_path / "logs" / "slotpool.log"
    path.parent.mkdir()
    handler = RotatedFileHandler(path)

    def log(message):
        handler.handle(logging.makeLogRecord({"msg": message}))

    log("before")
    renamed = path.rename(path.with_suffix(".1"))
    log("renamed")
    assert (renamed.read_text(), path.read_text()) == ("before\n", "renamed\n")
    path.rename(renamed)
    path.touch()
    log("created")
    assert path.read_text() == "created\n"
    moved = path.parent.rename(tmp_path / "moved")
    log("no folder")
    assert (moved / path.name).read_text() == "created\nno folder\n"

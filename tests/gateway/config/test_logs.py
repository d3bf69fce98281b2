import logging
import os
import re

from gateway.config.logs import NonBlockingHandler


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

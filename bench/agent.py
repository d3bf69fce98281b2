"""Scripted sessions of a coding agent, simple enough for a small model.

The model writes the replies. The tools' answers come from the script, whatever the model asked.
"""

from collections.abc import Iterator
from typing import NamedTuple

SYSTEM = """You are a coding agent. Read the file, write it back with the change, run its tests, \
and report.

User: In shop/cart.py, rename total to amount.
Agent: {"tool": "read_file", "arguments": {"path": "shop/cart.py"}}
Tool:
def price(items):
    total = sum(item.cost for item in items)
    return round(total, 2)
Agent: {"tool": "write_file", "arguments": {"path": "shop/cart.py"}}
def price(items):
    amount = sum(item.cost for item in items)
    return round(amount, 2)
Tool: written
Agent: {"tool": "run", "arguments": {"command": "pytest -q tests/test_cart.py"}}
Tool: 3 passed
Agent: I renamed total to amount in shop/cart.py, and its 3 tests pass.
"""
STOPS = ["\nTool:", "\nUser:", "\nAgent:"]


class Edit(NamedTuple):
    """One task of a session: rename `old` to `new` in a file that holds `text`."""

    path: str
    old: str
    new: str
    text: str


_USERS = """def find_user(db, email):
    row = db.query("SELECT id, name FROM users WHERE email = ?", email)
    if row is None:
        raise LookupError(f"no user has the address {email}")
    return User(id=row[0], name=row[1], email=email)"""
_RETRY = """def retry(action, attempts=3, delay=0.5):
    for attempt in range(attempts):
        try:
            return action()
        except ConnectionError:
            time.sleep(delay * 2 ** attempt)
    raise TimeoutError("the service did not answer")"""
_CONFIG = """def load_config(path):
    with open(path, encoding="utf-8") as file:
        data = json.load(file)
    data.setdefault("port", 8080)
    data.setdefault("log_level", "info")
    return Config(**data)"""
_WORDS = """def count_words(lines):
    counts = {}
    for line in lines:
        for word in line.lower().split():
            counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda pair: -pair[1])"""

SESSIONS = (
    (Edit("app/users.py", "row", "record", _USERS), Edit("net/retry.py", "delay", "pause", _RETRY)),
    (Edit("app/config.py", "data", "values", _CONFIG), Edit("app/users.py", "db", "store", _USERS)),
    (
        Edit("text/words.py", "counts", "tally", _WORDS),
        Edit("net/retry.py", "action", "call", _RETRY),
    ),
)


def turns(session: tuple[Edit, ...]) -> Iterator[str]:
    """Yield the text to add to the transcript before each of the agent's replies.

    Left alone, a small model skips the edit and the tests. So the text includes the start of those
    two replies: up to the first changed word, and up to the tool's name.
    """
    for path, old, new, text in session:
        yield f"\nUser: In {path}, rename {old} to {new}.\nAgent:"
        call = f'{{"tool": "write_file", "arguments": {{"path": "{path}"}}}}'
        yield f"\nTool:\n{text}\nAgent: {call}\n{text.partition(old)[0]}{new}"
        yield '\nTool: written\nAgent: {"tool": "run'
        yield f"\nTool: {len(text) % 7 + 2} passed\nAgent:"

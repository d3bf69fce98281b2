"""What the tests of batches share: lines whose replies are known, and waiting for them."""

import json
import time

from tests.server import eventually, literal, user

CHAT = "/v1/chat/completions"


def body_saying(text, **fields):
    """A body that both chat dialects take, and whose reply is this text."""
    base = {"model": "any", "messages": [user("Go.")], "max_tokens": 40, "grammar": literal(text)}
    return base | fields


def body_repeating(number, **fields):
    """A body that is cheap to answer, and whose reply is `repeated(number)`."""
    letter = repeated(number)
    base = {"messages": [user(str(number))], "max_tokens": len(letter), "temperature": 0}
    return base | {"logit_bias": [[ord(letter[0]), 100]]} | fields


def repeated(number):
    return chr(ord("a") + number % 26) * (1 + number % 7)


def jsonl(bodies, url=CHAT):
    """A batch's file. The custom_id of each line is its place in `bodies`."""
    lines = (
        {"custom_id": str(n), "method": "POST", "url": url, "body": body}
        for n, body in enumerate(bodies)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def start_batch(client, content, endpoint=CHAT, **options):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
    )


def poll(fetch, condition):
    """Fetch a batch until it meets a condition, and return it."""

    def check():
        time.sleep(0.05)
        batch = fetch()
        return condition(batch) and batch

    return eventually(check)


def ended(client, batch):
    running = ("in_progress", "cancelling", "finalizing")
    return poll(lambda: client.batches.retrieve(batch.id), lambda it: it.status not in running)


def read_lines(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()]


def texts(client, batch):
    """Each custom_id in a chat batch's output file, with its reply."""
    return [
        (line["custom_id"], line["response"]["body"]["choices"][0]["message"]["content"])
        for line in read_lines(client, batch.output_file_id)
    ]


def ended_message_batch(client, batch):
    batches = client.messages.batches
    return poll(lambda: batches.retrieve(batch.id), lambda it: it.processing_status == "ended")

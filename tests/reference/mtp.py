"""Write mtp.json: llama-server's replies and drafts, on a generated model with an MTP head.

Run `python -m tests.reference.mtp` after a change to that model.
"""

import json
import re
import tempfile
import urllib.request
from pathlib import Path
from random import Random

from bench.processes import serving
from scripts import native
from tests.server import EXACT
from tests.tiny import tiny_model

N_DRAFTED, N_TOKENS = 3, 80
_OWN_CACHE = "-ctkd", "f32", "-ctvd", "f32"
PROMPTS = [Random(n).choices(range(32, 127), k=n) for n in (1, 5, 20, 40, 70, 150)]


def headed_model(path, only=""):
    return tiny_model(path, n_ctx_train=4096, architecture="qwen35", only=only)


def _ask(peer, prompt):
    body = {"prompt": prompt, "n_predict": N_TOKENS, "temperature": 0, "return_tokens": True}
    data = json.dumps(body | {"cache_prompt": False}).encode()
    with urllib.request.urlopen(f"{peer.url}/completion", data) as response:
        reply = json.loads(response.read().decode(errors="replace"))
    log = peer.log.read_text(errors="replace")
    drafted = re.findall(r"draft candidate +0, pos +\d+: +(\d+)", log)
    return {"tokens": reply["tokens"], "drafted": [*map(int, drafted)]}


def main():
    flags = f"--spec-type draft-mtp --spec-draft-n-min {N_DRAFTED} --spec-draft-n-max {N_DRAFTED}"
    replies = []
    with tempfile.TemporaryDirectory() as folder:
        command = native.peer(), "-m", headed_model(Path(folder, "m.gguf")), "-t", 1, "-np", 1
        for prompt in PROMPTS:  # its head would begin with the last request's hidden state
            with serving([*command, *EXACT, *flags.split(), *_OWN_CACHE, "-v"]) as peer:
                replies.append(_ask(peer, prompt))
    lines = ",\n".join(map(json.dumps, replies))
    Path(__file__).with_suffix(".json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()

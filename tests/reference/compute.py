"""Compute checkpoints.json: what the test checkpoints give under transformers, in float32.

The project depends on neither torch nor transformers. From an environment that has both:

    python -m tests.reference.compute
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from huggingface_hub import model_info

from tests.checkpoints import CHAT, EMBEDDER, RERANKER
from tests.worker.models import synthetic

TOP = 5
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n <",
    "Water boils at 100 degrees",
    "Once upon a time, in a small village by the sea, there lived an old",
    "<|im_start|>user\nName a primary colour.<|im_end|>\n<|im_start|>assistant\n",
]
TEXTS = [
    "The cat sat on the mat.",
    "A kitten rests on a rug.",
    "Quarterly revenue rose 12% to $4.3 billion, beating forecasts!",
    "Crème brûlée in São Paulo, or 寿司 in Tokyo?",
    "?",  # The shortest texts suffer most from quantisation.
]
QUERIES = {
    "How many people live in Berlin?": [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
        "Berlin is well known for its museums.",
        "Bananas are rich in potassium.",
    ],
    "why is the sky blue": [
        "Air scatters short wavelengths of sunlight more than long ones, so the sky looks blue.",
        "The blue whale is the largest animal alive.",
    ],
}


def load(kind: Any, repo: str) -> tuple[Any, Any]:
    model = kind.from_pretrained(repo, dtype=torch.float32).eval()
    return transformers.AutoTokenizer.from_pretrained(repo), model


def rounded(values: Any) -> list[float]:
    return [round(value, 4) for value in values.tolist()]


def next_tokens() -> list[dict[str, Any]]:
    tokenizer, model = load(transformers.AutoModelForCausalLM, CHAT)
    cases = []
    for prompt in PROMPTS:
        tokens = tokenizer(prompt).input_ids
        top = model(torch.tensor([tokens])).logits[0, -1].softmax(-1).topk(TOP)
        ids, probs = top.indices.tolist(), rounded(top.values)
        cases.append({"prompt": prompt, "tokens": tokens, "top_ids": ids, "top_probs": probs})
    return cases


def embeddings() -> list[dict[str, Any]]:
    tokenizer, model = load(transformers.AutoModel, EMBEDDER)
    cases = []
    for text in TEXTS:
        tokens = tokenizer(text).input_ids
        mean = model(torch.tensor([tokens])).last_hidden_state[0].mean(0)
        cases.append({"text": text, "tokens": tokens, "embedding": rounded(mean / mean.norm())})
    return cases


def rankings() -> list[dict[str, Any]]:
    tokenizer, model = load(transformers.AutoModelForSequenceClassification, RERANKER)
    cases = []
    for query, documents in QUERIES.items():
        pairs = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
        logits = rounded(model(**pairs).logits[:, 0])
        cases.append({"query": query, "documents": documents, "logits": logits})
    return cases


def variants() -> list[dict[str, Any]]:
    """Settings of the Llama architecture that SmolLM2 does not use, on random weights."""
    cases = []
    for name, settings in synthetic.VARIANTS.items():
        with TemporaryDirectory() as folder:
            synthetic.write_checkpoint(Path(folder), **settings)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            logits = model(torch.tensor([synthetic.PROMPT])).logits[0, -1, :16]
        cases.append({"variant": name, "logits": rounded(logits)})
    return cases


def main() -> None:
    made_with = {
        "command": "python -m tests.reference.compute",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "dtype": "float32",
        "revisions": {repo: model_info(repo).sha for repo in (CHAT, EMBEDDER, RERANKER)},
    }
    with torch.inference_mode():
        sections = {"chat": next_tokens(), "embedder": embeddings(), "reranker": rankings()}
        sections["variants"] = variants()
    # A case to a line, where `indent` would give each of 1,500 numbers its own.
    entries = [f'"made_with": {json.dumps(made_with)}']
    for name, cases in sections.items():
        entries.append(f'"{name}": [\n  ' + ",\n  ".join(map(json.dumps, cases)) + "\n]")
    Path(__file__).with_name("checkpoints.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    main()

"""The hub repositories that the tests download."""

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"

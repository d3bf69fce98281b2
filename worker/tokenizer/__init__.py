"""The tokenizer process. It loads only a vocabulary, and checks requests before they are queued."""

"""OpenAI's dialects: chat completions, text completions and responses."""

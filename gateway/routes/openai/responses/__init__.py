"""OpenAI's Responses dialect, without its stored state."""

"""How large a request may be. Each limit lies above real use; docs/reliability.md lists them."""

BODY_BYTES = 64 * 2**20  # after decompression
NESTING = 128
INPUTS = 16_384  # prompts, texts or documents in one request
CHOICES = 128  # of one prompt
TASKS = 16_384  # prompts times choices
MESSAGES = 16_384
TOOLS = 1024
STOPS = 256
STOP_CHARACTERS = 1024
BREAKERS = 64
BIASES = 65_536
GRAMMAR_BYTES = 2**20
TEXT_CHARACTERS = 2**21  # of one prompt, or 16 for each token of the context if that is more

"""The limits on a request's size. Each lies above real use; docs/reliability.md lists them."""

BODY_BYTES = 64 * 2**20  # after decompression
NESTING = 128
CONTAINERS = 200_000  # arrays and objects in a body
STRINGS = 600_000  # keys included
VALUES = 5_000_000  # of any kind, and so token ids
INPUTS = 16_384  # prompts, texts or documents in one request
CHOICES = 128  # of one prompt
TASKS = 16_384  # prompts times choices
MESSAGES = 16_384
TOOLS = 1024
STOPS = 256
STOP_CHARACTERS = 1024
BREAKERS = 64
BAD_WORDS = 1024
BIASES = 65_536  # entries, and also the tokens that they come to
SHOWN_BIASES = 2**20  # biases times choices, where each choice's reply lists them
PROMPT_SCORES = 2**22  # echoed tokens times their alternatives, over all choices
RESPONSE_FIELDS = 1024
MEDIA_FILES = 256  # images and sounds in one request; worker/media has the limits of each
MEDIA_BYTES = 64 * 2**20  # of them all
URL_BYTES = 10 * 2**20  # of a file that is downloaded
URL_SECONDS = 10
GRAMMAR_BYTES = 2**20
TEXT_CHARACTERS = 2**21  # of one prompt, or 16 for each token of the context if that is more

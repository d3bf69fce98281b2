"""From what the user named to a GGUF file on disk: the hub, conversion and the file's header."""

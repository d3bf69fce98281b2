"""From a JSON schema as people and libraries write it, to the part that a grammar can enforce."""

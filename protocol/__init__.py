"""The messages that the gateway and its workers exchange, and their encoding."""

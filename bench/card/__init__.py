"""The stages of `make gpu-check` that use the card. Each prints its part of the report."""

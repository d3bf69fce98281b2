"""A worker's slot loop. It knows tokens and text, and nothing of HTTP or JSON."""

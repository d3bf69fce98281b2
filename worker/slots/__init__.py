"""A worker's main loop and its requests. It knows tokens and text, and nothing of HTTP or JSON."""

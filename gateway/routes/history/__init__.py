"""Reads the past messages of a chat request, for all dialects.

Proxies mix the dialects' content parts, so every dialect accepts all of them. A dialect turns its
JSON into `SentMessage`s (`sent.py`), and `messages.py` turns those into a conversation's.
"""

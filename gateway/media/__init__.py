"""Turns a client's reference to an image or audio file into bytes. It knows no model."""

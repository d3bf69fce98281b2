"""Guess the next tokens, so that one step can check several.

A guess is kept only if the sampler picks that very token, with the random numbers it would have
used anyway. So a draft changes how fast the output comes, and never what it is.
"""

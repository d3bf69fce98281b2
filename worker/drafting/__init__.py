"""Speculative decoding: draft the next tokens, so that one step can verify several.

A draft token is accepted only if the sampler picks that very token, with the random numbers it
would have used anyway. So a draft changes how fast the output comes, and never what it is.
"""

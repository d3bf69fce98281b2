"""Builds engines. An engine is a folder with llama.cpp's libraries, the shim and the converter.

`make`, `pip install` and the `slotpool-engine` command (cli.py) all build through build.py.
Apart from cli.py, this package uses only the standard library, as it runs before any install.
"""

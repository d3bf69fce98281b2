"""The binding to llama.cpp: the only code that imports `llama_cpp` or touches a pointer.

Start with `plan.py`, which is what a step asks for, and `interface.py`, which is what other
packages may call. `engine.py` implements that, and `capabilities.py` says what a model can do.
`library.py` loads llama.cpp, and checks it against the bindings with the help of `shim/`.
"""

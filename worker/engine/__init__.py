"""The only code that imports llama_cpp or touches a pointer."""

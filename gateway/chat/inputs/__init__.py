"""The Lark grammar of a custom tool's input, made part of a reply's grammar."""

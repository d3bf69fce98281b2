"""Every HTTP route, and the request and reply formats of each API dialect.

`table.py` lists the routes. Start with `chat_completions` in `openai/chat.py`.

To add a route, write a handler that takes a `Call` (`call.py`), and list its `Route` in the
module's `ROUTES`. If the module is new, add that to `table.py`. The handler's docstring is its
summary in /openapi.json. Give a route that only reads `access=Access.READ`, or it counts against
quotas and is refused in a drain. Show only the models of `catalog.allowed(call.caller)`.
List the route in docs/api.md.

A generating dialect also needs three things that use no `Call`:

- a body, which is a subclass of `GenerationBody`;
- a `Renderer` (`renderer.py`), which writes the reply whole or as a stream;
- a function `build_...(body, fields, use)` that returns the `Generation` and its renderer.
  `fields` is the body's raw JSON, and `use` is the request's `ModelUse`.

Its handler reads the body, and gives it and that function to `admit_and_respond` (`respond.py`).
"""

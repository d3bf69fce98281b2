"""A chat's messages as clients send them. Proxies mix the dialects' parts, so all read them all."""

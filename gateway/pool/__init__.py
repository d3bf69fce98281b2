"""Who is alive, who waits, and who gets which slot. Only `link` touches a socket."""

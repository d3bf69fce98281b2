"""The API keys that the server accepts, from flags, key files and the config file."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

from gateway.config.settings import ServerSettings
from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.keys import digest


class Keyring:
    """Finds the caller for an API key.

    Once a route needs a key, it goes on needing one, even if a reload removes every key.
    """

    def __init__(self) -> None:
        self.callers: dict[bytes, Caller] = {}  # by digest, so that a lookup's time leaks nothing
        self.needs_key = False
        self.needs_admin = False  # for the routes that change the server
        self._has_had_several = False
        self._unnamed: dict[bytes, str] = {}  # the names that such keys were given, by digest
        self._numbers = count(1)

    def find(self, keys: Iterable[str]) -> Caller | None:
        """Return the caller of one of these keys, preferring an admin, or None."""
        found = filter(None, (self.callers.get(digest(key)) for key in keys if key))
        return max(found, key=lambda caller: caller.admin, default=None)

    def find_owner(self, owner: str) -> Caller | None:
        """Return the caller whose stored work this is, or None if this server does not admit it."""
        if owner == ANONYMOUS.owner and not self.needs_key:
            return ANONYMOUS
        return next((caller for caller in self.callers.values() if caller.owner == owner), None)

    def replace(self, settings: ServerSettings, named: Sequence[Caller]) -> bool:
        """Replace all keys with those of the flags and `named`. Return whether any changed."""
        # A name made from the key would let a weak one be guessed, so these are numbered.
        self._unnamed = {
            hashed: self._unnamed.get(hashed) or f"key:{next(self._numbers)}"
            for hashed in dict.fromkeys(map(digest, settings.unnamed_keys))
        }
        admins = set(map(digest, settings.admin_keys))
        unnamed = [
            Caller(name, admin=hashed in admins, digest=hashed)
            for hashed, name in self._unnamed.items()
        ]
        if len(unnamed) + len(named) > 1:
            self._has_had_several = True
        before = self.callers
        self.callers = {
            caller.digest: replace(caller, cache_owner=self._cache_owner(caller, settings))
            for caller in (*unnamed, *named)
        }
        if named or settings.api_keys or settings.file_keys:
            self.needs_key = True
        if named or admins or self._has_had_several:
            self.needs_admin = True
        return self.callers != before

    def _cache_owner(self, caller: Caller, settings: ServerSettings) -> str:
        """Name the cache that a key uses. The name is the same after a restart."""
        if caller.private_cache:
            return caller.name
        if caller.cache_group:
            return f"group:{caller.cache_group}"
        if settings.keys_share_cache or not self._has_had_several:
            return ""
        if caller.digest in self._unnamed:  # its number may go to another key at the next start
            return f"key:{digest(caller.digest.hex()).hex()}"
        return caller.name

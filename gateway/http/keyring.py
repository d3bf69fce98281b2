"""The keys in force. What they have once closed stays closed, whichever of them are removed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

from gateway.config.settings import ServerSettings
from gateway.http.caller import Caller
from gateway.http.keys import digest


class Keyring:
    def __init__(self) -> None:
        self.callers: dict[bytes, Caller] = {}  # by digest, so that a lookup's time tells nothing
        self.needs_key = False
        self.needs_admin = False  # for the routes that change the server
        self._has_had_several = False
        self._unnamed: dict[bytes, str] = {}
        self._numbers = count(1)

    def find(self, keys: Iterable[str]) -> Caller | None:
        found = filter(None, (self.callers.get(digest(key)) for key in keys if key))
        return max(found, key=lambda caller: caller.admin, default=None)

    def replace(self, settings: ServerSettings, named: Sequence[Caller]) -> bool:
        """Returns whether anything changed."""
        # A name made from the key would let a weak one be guessed, so these are numbered.
        self._unnamed = {
            own: self._unnamed.get(own) or f"key:{next(self._numbers)}"
            for own in dict.fromkeys(map(digest, settings.unnamed_keys))
        }
        admins = set(map(digest, settings.admin_keys))
        unnamed = [
            Caller(name, admin=own in admins, digest=own) for own, name in self._unnamed.items()
        ]
        self._has_had_several |= len(unnamed) + len(named) > 1
        before = self.callers
        self.callers = {
            each.digest: replace(each, cache_owner=self._cache_owner(each, settings))
            for each in (*unnamed, *named)
        }
        self.needs_key |= bool(named or settings.api_keys or settings.file_keys)
        self.needs_admin |= bool(named or admins) or self._has_had_several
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

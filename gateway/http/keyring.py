"""The keys in force. What they have once closed stays closed, whichever of them are removed."""

from collections.abc import Iterable, Sequence
from itertools import count

from gateway.http.caller import Caller
from gateway.http.keys import digest
from gateway.settings import ServerSettings


class Keyring:
    def __init__(self) -> None:
        self.callers: dict[bytes, Caller] = {}  # by digest, so that a lookup's time tells nothing
        self.needs_key = False
        self.needs_admin = False  # for the routes that change the server
        self.has_named = False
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
        before, self.callers = self.callers, {each.digest: each for each in (*unnamed, *named)}
        self.needs_key |= bool(named or settings.api_keys or settings.file_keys)
        self.needs_admin |= bool(named or admins)
        self.has_named |= bool(named)
        return self.callers != before

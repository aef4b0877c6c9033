"""The host's name for a user id."""

from __future__ import annotations

import contextlib
import pwd
import time
from pathlib import Path

_KEEP_SECONDS = 300.0


class UserNames:
    def __init__(self, rootfs: Path) -> None:
        self._rootfs = rootfs
        self._names: dict[int, str] = {}
        self._expires = 0.0

    def find(self, uid: int) -> str:
        """The number itself for a user without a name."""
        if time.monotonic() > self._expires:
            self._names, self._expires = {}, time.monotonic() + _KEEP_SECONDS
        if uid not in self._names:
            self._names[uid] = self._look_up(uid) or str(uid)
        return self._names[uid]

    def _look_up(self, uid: int) -> str | None:
        if self._rootfs == Path("/"):
            with contextlib.suppress(KeyError):
                return pwd.getpwuid(uid).pw_name  # This also knows LDAP and SSSD.
            return None
        with contextlib.suppress(OSError):
            for line in (
                (self._rootfs / "etc/passwd").read_text("utf-8", "surrogateescape").split("\n")
            ):
                fields = line.split(":")
                if fields[2:3] == [str(uid)]:
                    return fields[0]
        return None

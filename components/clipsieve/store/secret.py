"""Hashes that nobody can look up without the workdir's secret, which no output holds and nothing uploads."""

import hashlib
import secrets
from functools import cached_property

from clipsieve.store.artifacts import Store, write_whole

SECRET_FILE = "secret"


class SecretHash:
    """A plain hash would hide no patient's id, for anyone could hash the numbers up to a million and compare."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __call__(self, text: str) -> int:
        """64 bits. Only the empty text gives 0."""
        if not text:
            return 0
        digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8, key=self._key).digest()
        return int.from_bytes(digest) or 1

    @property
    def identity(self) -> int:
        """For the key of whatever holds such hashes: if the secret is lost, they are made again under a new one."""
        return self("identity")

    @cached_property
    def _key(self) -> bytes:
        file = self._store.workdir / SECRET_FILE
        if not file.is_file():
            with self._store.lock(SECRET_FILE, "new"):  # the parts of a stage start at once
                if not file.is_file():
                    write_whole(file, secrets.token_hex(32))
        return hashlib.sha256(file.read_bytes()).digest()

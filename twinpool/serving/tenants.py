"""Whose request it is: API keys, the tenants that they belong to, and each tenant's limits."""

import hashlib
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from engine.errors import SetupError
from twinpool.errors import RequestError
from twinpool.settings.tenants_file import TenantConfig, key_hash, parse_tenants

log = logging.getLogger("twinpool")

_READ_EVERY_S = 1.0
_NO_LIMITS = TenantConfig(highest_priority=-(2**63))


@dataclass(eq=False)
class Tenant:
    """A tenant of the file, or one key of the command line."""

    name: str = ""
    salt: bytes = b""  # Cached prefixes are shared only among requests with the same one.
    config: TenantConfig = _NO_LIMITS
    assured_fraction: float = 0.0  # Of --max-concurrent-requests, which other tenants cannot take from it.
    choices_in_flight: int = 0
    choices_elsewhere: int = 0  # On the other front ends.
    own_tokens: int = 0  # That it has spent on this front end, while it had a limit on them.
    _spent_tokens: float = 0.0  # A leaky bucket, which drains at `tokens_per_minute`.
    _drained_s: float = field(default_factory=time.monotonic)

    @property
    def all_choices(self) -> int:
        return self.choices_in_flight + self.choices_elsewhere

    def require_room(self, choice_count: int) -> None:
        limit = self.config.max_concurrent_requests
        if limit and self.all_choices + choice_count > limit:
            message = f"The tenant {self.name} is at its limit of {limit} concurrent requests."
            raise RequestError(message, code="rate_limit_exceeded", status=429)

    def require_tokens(self, now_s: float) -> None:
        """A request that begins is never cut short, so a tenant can go into debt, and then waits longer."""
        if not (limit := self.config.tokens_per_minute):
            return
        if self.spent_tokens(now_s) >= limit:
            message = f"The tenant {self.name} is at its limit of {limit} tokens a minute."
            error = RequestError(message, code="rate_limit_exceeded", status=429)
            error.retry_after_s = max(1, math.ceil(60 * (self._spent_tokens - limit) / limit))
            raise error

    def spent_tokens(self, now_s: float) -> float:
        self.fill(0, now_s)
        return self._spent_tokens

    def spend(self, tokens: int, now_s: float) -> None:
        if self.config.tokens_per_minute:
            self.own_tokens += tokens
            self.fill(tokens, now_s)

    def fill(self, tokens: float, now_s: float) -> None:
        if limit := self.config.tokens_per_minute:
            drained = limit * (now_s - self._drained_s) / 60
            self._spent_tokens, self._drained_s = max(0.0, self._spent_tokens - drained) + tokens, now_s


ANYONE = Tenant()  # Whose requests are where no key is needed.


class Tenants:
    """Finds a key's tenant. Hashes are compared, so the time taken says nothing about a key."""

    def __init__(self, keys: Sequence[str], admin_keys: Sequence[str], file: str | None = None) -> None:
        self._needs_key = bool(keys or file)
        self._admin_hashes = set(map(key_hash, admin_keys))
        self._of_flags = {
            key_hash(key): Tenant(f"{flag}:{number}", salt=key_hash(key))
            for flag, given in (("api-key", keys), ("admin-key", admin_keys))
            for number, key in enumerate(given, 1)
        }
        self._file = Path(file) if file else None
        self.by_name: dict[str, Tenant] = {}
        self._by_hash = self._of_flags
        self._content: bytes | None = None
        self._problem = ""
        self._read_s = time.monotonic()
        self._read_file()

    def of_key(self, authorization: str | None, api_key: str | None = None) -> Tenant:
        """The tenant of a valid key, from the header `Authorization` or else from `x-api-key`."""
        if not self._needs_key:
            return ANYONE
        self._follow_file()
        for digest in (_bearer(authorization), key_hash(api_key.strip()) if api_key else b""):
            if tenant := self._by_hash.get(digest):
                return tenant
        message = "The API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise RequestError(message, code="invalid_api_key", status=401)

    def is_admin(self, authorization: str | None) -> bool:
        return _bearer(authorization) in self._admin_hashes

    def require_admin(self, authorization: str | None) -> None:
        if not self.is_admin(authorization):
            why = "this is not one" if self._admin_hashes else "the server was started with no --admin-key"
            raise RequestError(f"That needs an admin key, and {why}.", code="not_admin", status=403)

    def _follow_file(self) -> None:
        if not self._file or time.monotonic() < self._read_s + _READ_EVERY_S:
            return
        self._read_s = time.monotonic()
        try:
            self._read_file()
            self._problem = ""
        except SetupError as error:
            if str(error) != self._problem:
                log.warning("%s; the tenants stay as they were", error)
            self._problem = str(error)

    def _read_file(self) -> None:
        """Compares the content and not the date, since Kubernetes updates a Secret by moving a link."""
        if not self._file:
            return
        try:
            if (content := self._file.read_bytes()) != self._content:
                self._adopt(parse_tenants(content))
                self._content = content
        except (OSError, SetupError) as error:
            reason = getattr(error, "strerror", error)
            raise SetupError(f"--tenants-file {self._file} cannot be used: {reason}") from None

    def _adopt(self, configs: dict[str, TenantConfig]) -> None:
        """A tenant that stays keeps its cached prefixes and what it has used, even if its keys change."""
        all_shares = sum(config.share for config in configs.values())
        self.by_name = {name: self.by_name.get(name) or Tenant(name, _salt(name)) for name in configs}
        self._by_hash = dict(self._of_flags)
        for name, config in configs.items():
            tenant = self.by_name[name]
            tenant.config, tenant.assured_fraction = config, config.share / all_shares
            self._by_hash |= dict.fromkeys(config.key_hashes, tenant)
        log.info("read %d tenant(s) from %s", len(configs), self._file)


def _bearer(authorization: str | None) -> bytes:
    scheme, _, key = (authorization or "").partition(" ")
    return key_hash(key.strip()) if scheme.lower() == "bearer" else b""


def _salt(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=32, person=b"tenant").digest()

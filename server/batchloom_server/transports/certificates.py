"""The TLS files, read again when they change. Files that cannot be used, such as half-written ones, change nothing."""

import logging
import ssl
import threading
from dataclasses import dataclass, field
from pathlib import Path

from batchloom_server.settings.schema import Settings, SettingsError

log = logging.getLogger(__name__)

_Contents = tuple[bytes, bytes, bytes | None]


@dataclass(frozen=True)
class Identity:
    chain: bytes
    key: bytes = field(repr=False)
    client_roots: bytes | None
    context: ssl.SSLContext
    """The same for Python's own TLS. It demands a client's certificate if there are roots."""


def _no_password() -> str:
    raise OSError("the key is encrypted")


class Certificates:
    def __init__(self, settings: Settings) -> None:
        """Raises SettingsError if the files cannot be used."""
        self._chain, self._key, self._roots = str(settings.tls_cert), str(settings.tls_key), settings.tls_client_ca
        self._lock = threading.Lock()
        self._problem = ""
        self._identity = self._load()

    def current(self) -> Identity:
        """The same object until the files change. Cheap beside a handshake, and safe on any thread."""
        with self._lock:
            known = self._identity
            try:
                # Contents are compared, since a swapped link or a restored file can keep its time and size.
                if self._contents() != (known.chain, known.key, known.client_roots):
                    self._identity = self._load()
                    log.info("the TLS files have changed, and new connections use them")
                self._problem = ""
            except SettingsError as error:
                if self._problem != str(error):
                    self._problem = str(error)
                    log.warning("%s; the last good TLS files stay in use", error)
            return self._identity

    def _contents(self) -> _Contents:
        def read(flag: str, path: str) -> bytes:
            try:
                return Path(path).read_bytes()
            except OSError as error:
                raise SettingsError(f"cannot use {flag} {path}: {error.strerror}") from None

        roots = read("--tls-client-ca", self._roots) if self._roots else None
        return read("--tls-cert", self._chain), read("--tls-key", self._key), roots

    def _load(self) -> Identity:
        contents, context = self._contents(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        files = f"--tls-cert {self._chain} with --tls-key {self._key}"
        try:
            context.load_cert_chain(self._chain, self._key, _no_password)
            if self._roots:
                files = f"--tls-client-ca {self._roots}"
                context.load_verify_locations(self._roots)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise SettingsError(f"cannot use {files}: {error}") from None
        # `ssl` checks only what it reads from a path itself.
        if self._contents() != contents:
            raise SettingsError("the TLS files changed while they were being read")
        return Identity(*contents, context)

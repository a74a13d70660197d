"""Whether a client speaks TLS, whom it trusts, and what a failed handshake means."""

import codecs
import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from shoal.client.arguments import flag, refuse, text
from shoal.client.errors import InvalidRequest

File = str | os.PathLike[str]

_WORDS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}


@dataclass(frozen=True)
class Tls:
    roots: bytes | None
    """PEM. None on a system without a CA file, where gRPC's own roots are used."""
    name: str | None

    @classmethod
    def choose(cls, wanted: bool | None, ca: File | None, name: str | None) -> "Tls | None":
        """None is plain text. A CA file or a name turns TLS on; `wanted=False` overrules the variables."""
        if wanted is None or flag(wanted, "tls"):
            ca = os.getenv("SHOAL_TLS_CA") or None if ca is None else ca
            name = os.getenv("SHOAL_TLS_NAME") or None if name is None else name
        if wanted is None and (word := os.getenv("SHOAL_TLS")):
            if word.lower() not in _WORDS:
                refuse("SHOAL_TLS", "true or false", word)
            wanted = _WORDS[word.lower()]
        if ca is None and name is None and not wanted:
            return None
        if wanted is False:
            raise InvalidRequest("TLS is turned off, yet a CA file or a name is given for it")
        if name is not None and not text(name, "tls_name"):
            refuse("tls_name", "a host's name", name)
        return cls.trusting(ssl.get_default_verify_paths().cafile if ca is None else ca, name)

    @classmethod
    def trusting(cls, ca: File | None, name: str | None) -> "Tls":
        return cls(None if ca is None else _read_roots(ca), name)

    def context(self) -> ssl.SSLContext:
        """An SSL context that trusts the same roots, for HTTPS."""
        context = ssl.create_default_context(cadata=self.roots and self.roots.decode())
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context


def _read_roots(path: File) -> bytes:
    """Checked here, because gRPC reports a bad file only as a connection that fails."""
    if not isinstance(path, str | os.PathLike):
        refuse("tls_ca", "a file's name", path)
    try:
        pem = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8).decode("ascii", "ignore")
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise InvalidRequest(f"the CA file {path} holds no PEM certificate") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read the CA file {path}: {error.strerror}") from None
    return pem.encode()


def is_misconfigured(message: str) -> bool:
    """Whether gRPC's message about a failed connection names a cause that waiting will not cure."""
    signs = ("http1.x server", "WRONG_VERSION_NUMBER", "CERTIFICATE_VERIFY_FAILED", "Hostname Verification")
    return any(sign in message for sign in (*signs, "not in peer certificate"))


def explain(message: str, tls: Tls | None) -> str:
    """Rewords gRPC's message about a connection that it could not make."""
    if "failed to connect" not in message:
        return message
    cause = message.rpartition("last error: ")[2]
    if "http1.x server" in cause:
        return "that is an HTTP port, and this needs the gRPC one"
    if tls is None:
        hung_up = any(each in cause for each in ("Socket closed", "reset by peer", "Broken pipe", "End of"))
        return "it closed the connection; if it uses TLS, give --tls or --tls-ca" if hung_up else cause
    if "WRONG_VERSION_NUMBER" in cause:
        return "it does not use TLS"
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        reason = cause.rpartition("CERTIFICATE_VERIFY_FAILED")[2].strip(":() ")
        return f"its certificate is not trusted ({reason}); --tls-ca names who signed it"
    if "Hostname Verification" in cause or "not in peer certificate" in cause:
        return "its certificate is for another name; give that as --tls-name"
    return cause

"""Certificates, checked at start-up, since gRPC reports a bad one only as a connection that fails."""

import codecs
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from shoal.common.errors import SetupError
from shoal.common.settings import Settings


def public_credentials(cert: str | None, key: str | None) -> grpc.ServerCredentials | None:
    if not (cert and key):
        return None
    public_names(cert, key)
    return grpc.ssl_server_credentials([_read_pair("--tls-cert", cert, "--tls-key", key)])


def cluster_server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (files := _cluster_files(settings)):
        return None
    authority, key, cert = files
    return grpc.ssl_server_credentials([(key, cert)], authority, require_client_auth=True)


def cluster_channel_credentials(settings: Settings) -> grpc.ChannelCredentials | None:
    """Reads the files again, so that a renewed certificate is used from the next connection on."""
    return grpc.ssl_channel_credentials(*files) if (files := _cluster_files(settings)) else None


def _cluster_files(settings: Settings) -> tuple[bytes, bytes, bytes] | None:
    ca, cert, key = settings.cluster_tls_ca, settings.cluster_tls_cert, settings.cluster_tls_key
    if not (ca and cert and key):
        return None
    authority = _read("--cluster-tls-ca", ca)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca)
    except ssl.SSLError:
        raise SetupError(f"--cluster-tls-ca {ca}: not a PEM certificate") from None
    pair = _read_pair("--cluster-tls-cert", cert, "--cluster-tls-key", key)
    try:
        _handshake(cert, key, ca, settings.cluster_tls_name)
    except ssl.SSLError as error:
        raise SetupError(
            f"--cluster-tls-cert {cert} must be signed by --cluster-tls-ca, for "
            f"the name {settings.cluster_tls_name}, as a server and as a client: {_reason(error)}"
        ) from None
    return authority, *pair


def public_names(cert: str, key: str) -> list[str]:
    """The hosts that a certificate is for."""
    _read_pair("--tls-cert", cert, "--tls-key", key)
    try:
        fields = _handshake(cert, key, authority=cert)
    except ssl.SSLError as error:
        raise SetupError(f"--tls-cert {cert}: {_reason(error)}") from None
    names = [name for kind, name in fields.get("subjectAltName", ()) if kind in ("DNS", "IP Address")]
    names = names or [name for part in fields["subject"] for kind, name in part if kind == "commonName"]
    if not names:
        raise SetupError(f"--tls-cert {cert} names no host, so no caller would accept it")
    return names


def _handshake(cert: str, key: str, authority: str, mutual_name: str | None = None) -> Any:
    """Runs a TLS handshake with ourselves, in memory, and returns the certificate's fields."""
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (server, client):
        context.load_cert_chain(cert, key)
        context.load_verify_locations(authority)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in gRPC.
    client.check_hostname = bool(mutual_name)
    server.verify_mode = ssl.CERT_REQUIRED if mutual_name else ssl.CERT_NONE
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=mutual_name), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert()


def _reason(error: ssl.SSLError) -> str:
    return getattr(error, "verify_message", None) or error.reason


def _read_pair(cert_flag: str, cert: str, key_flag: str, key: str) -> tuple[bytes, bytes]:
    contents = _read(key_flag, key), _read(cert_flag, cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise SetupError(
            f"{cert_flag} {cert} and {key_flag} {key} are not a PEM certificate and its unencrypted key"
        ) from None
    return contents


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise SetupError(f"{flag} {path}: {error.strerror}") from None

"""Certificates, checked at start-up, since gRPC reports a bad one only as a connection that fails."""

import codecs
import ssl
from pathlib import Path

import grpc

from shoal.runtime.errors import SetupError
from shoal.runtime.settings import Settings


def public_credentials(cert: str | None, key: str | None) -> grpc.ServerCredentials | None:
    if not (cert and key):
        return None
    return grpc.ssl_server_credentials([_pair("--tls-cert", cert, "--tls-key", key)])


def cluster_server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (files := _cluster_files(settings)):
        return None
    authority, key, cert = files
    return grpc.ssl_server_credentials([(key, cert)], authority, require_client_auth=True)


def cluster_channel_credentials(settings: Settings) -> grpc.ChannelCredentials | None:
    """Reads the files again, so that a renewed certificate is used from the next connection on."""
    return grpc.ssl_channel_credentials(*files) if (files := _cluster_files(settings)) else None


def _cluster_files(settings: Settings) -> tuple[bytes, bytes, bytes] | None:
    if not (settings.cluster_tls_ca and settings.cluster_tls_cert and settings.cluster_tls_key):
        return None
    authority = _read("--cluster-tls-ca", settings.cluster_tls_ca)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(settings.cluster_tls_ca)
    except ssl.SSLError:
        raise SetupError(f"--cluster-tls-ca {settings.cluster_tls_ca}: not a PEM certificate") from None
    pair = _pair(
        "--cluster-tls-cert", settings.cluster_tls_cert, "--cluster-tls-key", settings.cluster_tls_key
    )
    return authority, *pair


def _pair(cert_flag: str, cert: str, key_flag: str, key: str) -> tuple[bytes, bytes]:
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

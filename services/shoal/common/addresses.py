"""HOST:PORT strings."""

import ipaddress


def split_address(address: str) -> tuple[str, int]:
    """An IPv6 host keeps its brackets."""
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise ValueError("write an address as HOST:PORT, such as 127.0.0.1:50051")
    return host, int(port)


def join_address(host: str, port: int) -> str:
    """For a host as a socket gives it. An IPv6 host gets brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "[::]")

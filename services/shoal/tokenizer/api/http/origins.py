"""Which web pages may call the API.

A browser lets any page post to any address, loopback included, and names the page's site in `Origin`.
That header is never compared with `Host`: a site can point a name of its own at this machine (DNS
rebinding), and then the two agree. The API serves no pages, so no request is same-origin.
"""

from aiohttp import web

_EXPOSED = "Retry-After, shoal-ignored, shoal-trace-id, request-id, x-request-id"
_PREFLIGHT_SECONDS = 600
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class AllowedOrigins:
    def __init__(self, allowed: str | None) -> None:
        """`allowed` has one origin on each line."""
        # Browsers write an origin in lower case, and without its scheme's default port.
        self._allowed = {
            each.removesuffix(_DEFAULT_PORTS.get(each.partition(":")[0], ""))
            for each in (allowed or "").lower().splitlines()
        }

    def allows(self, origin: str) -> bool:
        return "*" in self._allowed or origin.lower() in self._allowed


def is_preflight(request: web.Request) -> bool:
    """Whether a browser is asking, without any key, if its page may send a request."""
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def cors_headers(request: web.Request) -> dict[str, str]:
    """The headers of the response to a request whose origin is allowed."""
    headers = {"Access-Control-Allow-Origin": request.headers["Origin"], "Vary": "Origin"}
    if not is_preflight(request):
        return headers | {"Access-Control-Expose-Headers": _EXPOSED}
    return headers | {
        "Access-Control-Allow-Methods": "GET, POST",
        # OpenAI's clients send many headers of their own.
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
    }

"""The pipeline as Prefect flows, and its schedules."""

import os

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


def exempt_loopback_from_proxy() -> None:
    """Prefect's HTTP and WebSocket clients send even loopback requests to a proxy, unless `no_proxy` lists them."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy", "ws_proxy") for name in os.environ):
        return
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if listed.strip() != "*":
        hosts = dict.fromkeys(filter(None, [*map(str.strip, listed.split(",")), *LOOPBACK_HOSTS]))
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts)))


# Prefect reads both at import, and sends telemetry unless they disable it.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
exempt_loopback_from_proxy()

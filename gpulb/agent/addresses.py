"""The URLs that an agent is given, and the one under which it registers its engine."""

import ipaddress

from yarl import URL

AGENTS_PORT = 8402


def parse_url(text: str, default_port: int | None = None) -> str:
    """`default_port` goes with a bare host. Raise ValueError with words for the user."""
    text = text.strip()
    if "@" in text:  # Never quoted back: it holds a password.
        raise ValueError("a URL cannot hold a user name or password")
    try:
        url = URL(text if "://" in text else f"http://{text}")
        usable = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        usable = False
    if not usable or url.query_string or url.fragment or " " in text or not text.isprintable():
        raise ValueError(f"{text!r} is not a URL, such as http://host:{default_port or 8000}")
    if default_port and "://" not in text and url.explicit_port is None:
        url = url.with_port(default_port)
    return str(url).rstrip("/")


def parse_engine_url(text: str) -> str:
    return parse_url(text).removesuffix("/v1")


def is_local(url: str) -> bool:
    """Whether its host means "this machine", and so something else to a proxy."""
    return _means_here(URL(url).host or "")


def as_seen_from(url: str, our_address: str) -> str:
    """A local URL, for a proxy to which our reports come from `our_address`."""
    if _means_here(our_address) and URL(url).host not in ("0.0.0.0", "::"):
        return url
    return str(URL(url).with_host(our_address)).rstrip("/")


def _means_here(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified

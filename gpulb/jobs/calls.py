"""From a stored request to what routing makes of it."""

from collections.abc import Iterable

from gpulb.core.catalog import UNLISTED
from gpulb.core.refusal import UNKNOWN_ROUTE, RefusedError
from gpulb.core.request import BYTES_PER_TOKEN
from gpulb.core.route import Route
from gpulb.core.tenants import ASSUMED_OUTPUT_TOKENS
from gpulb.jobs.batch_format import check_name
from gpulb.jobs.records import Job, Line
from gpulb.proxy.site import Site
from gpulb.wire.call import Call, read_call

_SORTED_BLOCKS = 32  # They cover about the first 32 KB of a prompt.


def call_of(site: Site, job: Job, body: bytes) -> Call:
    """Raises RefusedError."""
    matched, tenant = site.routes.match(job.path), job.tenant or None
    if matched is None:
        raise RefusedError(UNKNOWN_ROUTE)
    fields = dict(line.partition(b": ")[::2] for line in job.headers.splitlines())
    method, target = job.method.encode(), job.target.encode("latin-1")
    content_type = fields.get(b"content-type", b"")
    call = read_call(matched, method, target, content_type, body, seed=site.seed_of(tenant))
    call.request.background, call.request.tenant = True, tenant
    return call


def line_of(call: Call, number: int, custom_id: str, start: int, size: int) -> Line:
    """Raises RefusedError."""
    request, model = call.request, call.model or ""
    check_name("model", model)
    hashes = request.prefix_hashes[:_SORTED_BLOCKS]
    prefix = b"".join([(block & 0xFFFFFF).to_bytes(3) for block in hashes])
    prompt = max(1, request.prompt_bytes // BYTES_PER_TOKEN)
    output = min((request.max_tokens or ASSUMED_OUTPUT_TOKENS) * call.choices, 1 << 30)
    return Line(model, prefix, number, custom_id, start, size, prompt, output * request.generates)


def listed_among(site: Site, models: Iterable[str]) -> list[str]:
    return [name for name in models if site.scheduler.router.catalog.key_of(name) is not UNLISTED]


def route_of(
    site: Site, tenant: str, path: str, model: str, was_listed: bool = False
) -> Route | None:
    """None if the model is unknown, or not this tenant's to use.

    A fleet with one model takes any name. But a name that was listed when its job was accepted
    means that model, and waits for it to come back.
    """
    router, matched = site.scheduler.router, site.routes.match(path)
    if matched is None:
        return None
    route = Route(matched.rule.endpoint, router.catalog.key_of(model) if model else None)
    router.shared_offer(route)
    if route.match is None:
        return None
    if was_listed and route.key is UNLISTED and route.match.model:
        return None
    account = site.scheduler.accounts.get(tenant)
    names = (route.match.model, route.key) if route.match.model else (model,)
    return route if account is None or account.may_use(*names) else None

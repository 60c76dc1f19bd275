"""The agents' port: verifies each report, passes it on, and signs the answer."""

import asyncio
import logging
import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gpulb.core.scheduler import Scheduler
from gpulb.fleet.intake_nodes import Node
from gpulb.wire import report as wire
from gpulb.wire.report import Answer, Report
from gpulb.wire.report_gate import Cause, RefusedError, ReplayGuard, authenticate, decode_report

log = logging.getLogger(__name__)

BODY_TIMEOUT = 5.0
_LOG_PERIOD = 60.0
_MOST_LOGGED = 100  # In one period.
_STATUS = {
    Cause.TOO_LARGE: 413,
    Cause.UNSIGNED: 401,
    Cause.WRONG_SECRET: 401,
    Cause.MALFORMED: 400,
    Cause.VERSION: 400,
    Cause.STALE: 401,
    Cause.REPEATED: 409,
    Cause.FULL: 503,
}


class Intake:
    def __init__(self, scheduler: Scheduler, apply: Callable[[Report, float], Node | None]) -> None:
        self.replays = ReplayGuard()
        self.results = dict.fromkeys(("accepted", *map(str, Cause)), 0)
        self.retiring = False
        self.app = web.Application(
            client_max_size=wire.LARGEST_REPORT + 1, handler_args={"auto_decompress": False}
        )
        self.app.router.add_post(wire.PATH, self._receive)
        self._scheduler = scheduler
        self._apply = apply
        self._logged: set[tuple[str, Cause]] = set()
        self._log_period_ends = 0.0

    async def _receive(self, request: web.Request) -> web.Response:
        config, peer = self._scheduler.config.agents, (request.remote or "").removeprefix("::ffff:")
        signature, secret = request.headers.get(wire.SIGNATURE_HEADER, ""), None
        try:
            body = await _read_body(request)
            secret = authenticate(body, signature, config.secret if config else ())
            report = decode_report(body)
            self.replays.admit(report, time.time())
            status, answer = 200, _answer(report, self._apply(report, time.monotonic()), peer)
            self.results["accepted"] += 1
        except RefusedError as refusal:
            self._record(refusal, peer)
            status = _STATUS[refusal.cause]
            answer = Answer(error=refusal.cause, message=str(refusal))
        reply = wire.encode(answer)
        response = web.Response(status=status, body=reply, content_type="application/json")
        if secret is not None:
            response.headers[wire.SIGNATURE_HEADER] = wire.sign_answer(secret, signature, reply)
        if secret is None or self.retiring:  # Its next connection reaches our successor.
            response.force_close()
        return response

    def _record(self, refusal: RefusedError, peer: str) -> None:
        self.results[refusal.cause] += 1
        now = time.monotonic()
        if now >= self._log_period_ends:
            self._logged, self._log_period_ends = set(), now + _LOG_PERIOD
        if (peer, refusal.cause) not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add((peer, refusal.cause))
            log.warning("refused an agent's report from %s (%s): %s", peer, refusal.cause, refusal)


async def _read_body(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= wire.LARGEST_REPORT:
            if request.content.is_eof():  # As it mostly is, which spares a timer.
                body = request.content.read_nowait()
            else:
                async with asyncio.timeout(BODY_TIMEOUT):
                    body = await request.read()
            if len(body) <= wire.LARGEST_REPORT:
                return body
    except web.HTTPRequestEntityTooLarge:
        pass
    except (OSError, HttpProcessingError, web.RequestPayloadError):
        raise RefusedError(Cause.MALFORMED, "the report did not arrive whole") from None
    raise RefusedError(Cause.TOO_LARGE, f"a report has at most {wire.LARGEST_REPORT} bytes")


def _answer(report: Report, node: Node | None, peer: str) -> Answer:
    if node is None:
        return Answer(peer)
    backend, superseded = node.backend, node.report.agent != report.agent
    in_flight = backend.in_flight + backend.replicas_in_flight
    return Answer(peer, backend.state, backend.reason, in_flight, superseded)

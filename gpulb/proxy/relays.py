"""The ways in which an engine's reply reaches the client."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from gpulb.core.engine import Engine
from gpulb.core.refusal import BACKEND_FAILED
from gpulb.core.ticket import Outcome
from gpulb.wire.continuation import ContinuedStream
from gpulb.wire.errors import outcome_of_error, outcome_of_status
from gpulb.wire.events import EventTooLargeError
from gpulb.wire.http import Headers, relayed_headers
from gpulb.wire.jsonbody import object_or_empty
from gpulb.wire.routes import Api
from gpulb.wire.streams import Stream, stream_for
from gpulb.wire.usage import TAIL_BYTES, read_usage, usage_in_tail

if TYPE_CHECKING:
    from gpulb.proxy.leg import Leg

LARGEST_HELD_REPLY = 256 * 1024
_UNBUFFERED = b"x-accel-buffering: no\r\n"  # Tells an nginx in front of us to pass events on.
_STREAM_TYPES = (b"text/event-stream", b"application/x-ndjson")
_KNOWN_TO_CONTINUE = (Engine.VLLM, Engine.SGLANG, Engine.TGI, Engine.LLAMA_CPP)


class Answer(NamedTuple):
    """An engine's own failure, kept for the client in case no other backend does better."""

    status: int
    headers: bytes
    body: bytes
    is_event: bool = False  # Then it can also end a stream that has begun.


class Relay:
    """Bytes as they come. Once the client has seen any, a break can only abort."""

    __slots__ = ("exchange", "headers", "leg", "length", "status", "tail")

    def __init__(self, leg: Leg, status: int, headers: bytes, length: int | None) -> None:
        self.leg = leg
        self.exchange = leg.exchange
        self.status = status
        self.headers = headers
        self.length = length
        self.tail = b""

    def begin(self) -> None:
        """The head has arrived."""

    def feed(self, data: bytes, ended: bool) -> None:
        leg, reply = self.leg, self.exchange.reply
        leg.attempt.last_byte_at = now = monotonic()
        leg.deadline = now + leg.idle
        if not reply.status:
            self.exchange.commit(self.status, self.headers, self.length)
            if self.length is None and not ended:
                self.exchange.site.scheduler.first_token(leg.attempt, now)
        if self.exchange.call.api is not Api.OPAQUE:
            self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        if not ended:
            reply.write(data)
            return
        leg.attempt.usage = usage_in_tail(self.tail)
        self.exchange.finish(outcome_of_status(self.status))
        reply.end(data)

    def broke(self, outcome: Outcome) -> None:
        self.exchange.failed(outcome)

    @property
    def is_complete(self) -> bool:
        """Whether the client has all that it needs, though the HTTP reply has not ended."""
        return False


class HeldRelay(Relay):
    """An error, or a small JSON reply: held until whole, so that a bad one can be retried."""

    __slots__ = ("_held",)

    def begin(self) -> None:
        self._held: bytes | None = b""

    def feed(self, data: bytes, ended: bool) -> None:
        if self._held is None:
            super().feed(data, ended)
            return
        self._held += data
        if ended:
            self._judge(self._held)
        elif len(self._held) <= LARGEST_HELD_REPLY:
            self.leg.deadline = monotonic() + self.leg.idle
        elif self.exchange.reply.status:
            self.exchange.failed(outcome_of_status(self.status))
        else:
            held, self._held = self._held, None
            super().feed(held, ended)

    def _judge(self, body: bytes) -> None:
        exchange = self.exchange
        if self.status >= 400:
            exchange.failed(outcome_of_status(self.status), Answer(self.status, self.headers, body))
            return
        payload = object_or_empty(body)
        if not body:
            exchange.failed(Outcome.BROKEN)
        elif outcome := outcome_of_error(payload):
            exchange.failed(outcome, Answer(self.status, self.headers, body))
        else:
            self.leg.attempt.usage = read_usage(payload)
            if exchange.call.api is Api.RESPONSES:
                exchange.remember_response(payload.get("id"))
            exchange.finish(Outcome.OK, self.status)
            exchange.reply.send(self.status, self.headers, body)


class EventRelay(Relay):
    """Whole events only, so that an error or a continuation can always follow cleanly."""

    __slots__ = ("_stream",)

    def __init__(self, leg: Leg, status: int, headers: bytes, stream: Stream) -> None:
        super().__init__(leg, status, headers, None)
        self._stream = stream

    def begin(self) -> None:
        connection = self.leg.connection
        if connection and self.leg.attempt.backend.info.engine is Engine.LLAMA_CPP:
            connection.do_not_reuse()  # It closes after a stream, whatever its headers say.

    def feed(self, data: bytes, ended: bool) -> None:
        stream, leg, exchange = self._stream, self.leg, self.exchange
        try:
            events = stream.framing.whole_events(data)
        except EventTooLargeError:
            self.broke(Outcome.BROKEN)
            return
        attempt = leg.attempt
        attempt.last_byte_at = now = monotonic()
        if ended:
            events = self._read_last(events)
        elif events:
            events = stream.read(events)
        attempt.events += stream.framing.count(events)
        if attempt.events or stream.framing.tail:  # Pings before any event are no first byte.
            leg.deadline = now + leg.idle
        if events:
            if attempt.first_token_at is None:
                self._before_first_token(events, now)
            if exchange.transcript:
                exchange.transcript.add(events)
        if ended or stream.failure:
            self._conclude(events)
        elif events:
            exchange.reply.write(events)

    def broke(self, outcome: Outcome) -> None:
        stream = self._stream
        if stream.finished and (stream.done or stream.usage or not self.exchange.can_fetch_usage()):
            self._finish(b"" if stream.done else stream.closing_event())
        else:
            self.exchange.failed(outcome)

    @property
    def is_complete(self) -> bool:
        self.leg.attempt.usage = self._stream.usage
        return self._stream.done

    def _before_first_token(self, events: bytes, now: float) -> None:
        stream, attempt, exchange = self._stream, self.leg.attempt, self.exchange
        if not exchange.reply.status:
            exchange.commit(self.status, self.headers, None, stream)
        exchange.remember_response(stream.response_id)
        if attempt.events and stream.shows_output(events):
            exchange.site.scheduler.first_token(attempt, now)

    def _read_last(self, events: bytes) -> bytes:
        """The last event may lack its blank line. Half an event is dropped."""
        stream, tail = self._stream, bytes(self._stream.framing.tail)
        events = stream.read(events)
        if stream.failure or not tail:
            return events
        tail = stream.read(tail)
        return events + tail if stream.done or not stream.has_known_ending else events

    def _conclude(self, events: bytes) -> None:
        stream, exchange = self._stream, self.exchange
        unchecked = not stream.has_known_ending and exchange.reply.status
        if stream.failure is None and (stream.finished or unchecked):
            self._finish(events)
            return
        if events:
            exchange.reply.write(events)
        if stream.failure is None:
            exchange.failed(Outcome.BROKEN)
            return
        outcome, event, raises = stream.failure
        if event and not event.endswith((stream.framing.ending, b"\r\n\r\n")):
            event += stream.framing.ending
        if event and not raises:
            event += stream.error_event(BACKEND_FAILED)
        answer = Answer(self.status, self.headers, event, is_event=True) if event else None
        exchange.failed(outcome, answer)

    def _finish(self, last_events: bytes) -> None:
        self.leg.attempt.usage = self._stream.usage
        self.exchange.finish(Outcome.OK)
        self.exchange.reply.end(last_events)


class TunnelRelay(Relay):
    """A WebSocket: bytes both ways, until either side closes."""

    __slots__ = ()

    def begin(self) -> None:
        leg, client = self.leg, self.exchange.tunnel
        if client is None or leg.connection is None:  # Nobody asked for an upgrade.
            self.exchange.failed(Outcome.ERROR)
            return
        self.exchange.commit(self.status, self.headers, None)
        leg.connection.on_writable = client.allow_input
        leg.deadline = monotonic() + leg.idle
        self.exchange.site.scheduler.first_token(leg.attempt, monotonic())
        client.open_tunnel(self._to_backend)

    def _to_backend(self, data: bytes) -> None:
        connection = self.leg.connection
        if connection and not connection.transport.is_closing():
            self.leg.deadline = monotonic() + self.leg.idle
            connection.transport.write(data)

    def broke(self, outcome: Outcome) -> None:
        self.exchange.finish(Outcome.OK if outcome is Outcome.TIMED_OUT else outcome)
        self.exchange.reply.end()

    @property
    def is_complete(self) -> bool:
        return True


def relay_for(leg: Leg, status: int, headers: Headers) -> Relay:
    exchange, backend = leg.exchange, leg.attempt.backend
    call, fields = exchange.call, dict(headers)
    relayed = relayed_headers(headers, exchange.site.reply_headers_of(backend))
    content_type = fields.get(b"content-type", b"").lower()
    declared = fields.get(b"content-length")  # The parser allows any number of leading zeros.
    length = None if declared is None else int(declared.strip().lstrip(b"0") or 0)
    if status == 101:
        return TunnelRelay(leg, status, relayed, None)
    if status >= 400 and call.method != b"HEAD":
        return HeldRelay(leg, status, relayed, length)

    is_readable = status == 200 and b"content-encoding" not in fields
    if content_type.startswith(_STREAM_TYPES):
        relayed += _UNBUFFERED
        if is_readable and (stream := stream_for(call, content_type)):
            if plan := exchange.continuation:
                known = backend.info.engine in _KNOWN_TO_CONTINUE
                stream = ContinuedStream(call, plan, known_to_continue=known)
            return EventRelay(leg, status, relayed, stream)
    if exchange.reply.status:
        return _UnfitRelay(leg, status, relayed, length)
    is_whole = length is not None or not call.request.stream
    if (
        is_readable
        and is_whole
        and call.api is not Api.OPAQUE
        and content_type.startswith(b"application/json")
    ):
        return HeldRelay(leg, status, relayed, length)
    return Relay(leg, status, relayed, length)


class _UnfitRelay(Relay):
    """The client is in the middle of a stream, and this reply is not one."""

    __slots__ = ()

    def begin(self) -> None:
        self.exchange.failed(Outcome.ERROR)

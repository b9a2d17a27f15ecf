"""In the child: an engine and a worker that keep the server informed."""

import os
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

from serve.channel import Channel
from serve.messages import NO_REQUEST, Generate, Question
from serve.relay import Relay
from serve.reports import TOTALS, Begun, Broken, Pulse, decode_probe
from serve.worker import Worker
from strata.decode.events import Event, Failed, Progress, Token
from strata.decode.guard import FileChanged
from strata.decode.jobs import Job, Listener
from strata.engine import Engine
from strata.errors import StrataError
from strata.status import status_of
from strata.text.tokenizer import repair


class ObservedEngine(Engine):
    """Counts tokens as they come, and says when it has begun a request, and when it is broken."""

    def __init__(self, channel: Channel, model: os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options | {"watchdog_s": 0})  # the server watches, and can do more about it
        self._channel = channel
        self._tokens: Counter[str] = Counter()
        self._has_just_failed = False  # and has computed nothing since

    @property
    def totals(self) -> dict[str, int]:
        counts = {**self.stats, **self._tokens}
        return {name: counts.get(name, 0) for name in TOTALS}

    def submit(self, ids: Iterable[int], listener: Listener, **settings: Any) -> Job:
        assert isinstance(listener, Relay)
        request_id, read, submitting = listener.request_id, 0, threading.Lock()

        def observe(event: Event) -> None:
            nonlocal read
            if isinstance(event, Token):
                self._tokens["tokens_generated"] += 1
            elif isinstance(event, Progress):
                if not read:
                    self._channel.send(request_id, Begun())
                with submitting:  # or `job` might not be set yet
                    self._tokens["tokens_read"] += max(event.position - max(read, job.inherited), 0)
                read = event.position
            self._judge(event, has_begun=read > 0)
            listener(event)

        try:
            with submitting:
                job = super().submit(ids, observe, **settings)
        except FileChanged as error:
            self._give_up(error)
            raise
        return job

    def _judge(self, event: Event, has_begun: bool) -> None:
        """One failure can be the request's fault. If the next fails before its first chunk, the device is lost."""
        if isinstance(event, Token | Progress):
            self._has_just_failed = False
        elif isinstance(event, Failed) and isinstance(event.error, StrataError):
            if isinstance(event.error, FileChanged) or (self._has_just_failed and not has_begun):
                self._give_up(event.error)
            self._has_just_failed = True

    def _give_up(self, error: StrataError) -> None:
        """The server reads nothing after this, so a request that has not begun waits for the next engine."""
        self._channel.send(NO_REQUEST, Broken(repair(str(error)).partition("\n")[0].rstrip(".")))


class ObservedWorker(Worker):
    """Answers the server's probes."""

    _engine: ObservedEngine

    def __init__(self, engine: ObservedEngine, channel: Channel) -> None:
        super().__init__(engine, channel)
        self._preparing: set[int] = set()
        channel.on_probe = self._send_pulse

    def _serve(self, relay: Relay, request: Generate | Question) -> None:
        self._preparing.add(relay.request_id)
        super()._serve(relay, request)
        self._preparing.remove(relay.request_id)

    def _send_pulse(self, probe: bytes) -> None:
        pulse = Pulse(
            layers=self._engine.heartbeat(),
            preparing=min(self._preparing.copy(), default=NO_REQUEST),
            totals=self._engine.totals,
            status=status_of(self._engine) if decode_probe(probe).wants_status else None,
        )
        self._channel.send(NO_REQUEST, pulse)

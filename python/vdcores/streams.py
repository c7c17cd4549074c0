"""Drives the engine: on the caller's thread, or on its own for an event loop."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from tqdm import tqdm

from vdcores._core import DeviceError, InputError, Output
from vdcores.model import Job, Model, Request
from vdcores.outputs import Delta, RequestOutput

MAX_BACKLOG = 2048  # deltas that a stream's reader may fall behind before its sequences pause
_MAX_UNDELIVERED = 512  # outputs that the engine may run ahead of the event loop


class Runner:
    """Steps the engine on whichever thread is waiting for a result."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._turn = threading.RLock()

    def run(
        self, requests: Sequence[Request | InputError], use_tqdm: bool, return_errors: bool
    ) -> list[RequestOutput]:
        """Runs the requests together. With `return_errors`, one that fails spares the others."""
        jobs: list[Job] = []
        total = sum(r.params.n for r in requests if isinstance(r, Request))
        bar = tqdm(total=total, desc="Generating", leave=False, disable=None if use_tqdm else True)

        def count(event: Delta | Exception) -> None:
            if isinstance(event, Exception) or event.finish_reason:
                bar.update()

        try:
            for request in requests:
                try:
                    if isinstance(request, InputError):
                        raise request
                    with self._turn:
                        jobs.append(self.model.start(request, count))
                except InputError as error:
                    if not return_errors:
                        raise InputError(f"prompt {len(jobs)}: {error}") from None
                    jobs.append(Job(RequestOutput([], error=error), count))
            for job in jobs:
                while self._is_running(job):
                    self._step()
                if job.result.error and not return_errors:
                    raise job.result.error
        finally:
            bar.close()
            self._release(jobs)
        return [job.result for job in jobs]

    def stream(self, request: Request) -> Generator[tuple[Delta, RequestOutput], None, None]:
        """Yields each delta with the result so far. Closing the iterator cancels the request."""
        events: deque[Delta | Exception] = deque()
        with self._turn:
            job = self.model.start(request, events.append)
        try:
            while self._is_running(job) or events:
                if not events:
                    self._step()
                elif isinstance(event := events.popleft(), Exception):
                    raise event
                else:
                    yield event, job.result
        finally:
            self._release([job])

    def _is_running(self, job: Job) -> bool:
        with self._turn:
            return bool(job.choices)

    def _step(self) -> None:
        with self._turn:
            if self.model.engine.has_work():
                self.model.deliver(self.model.engine.step())

    def _release(self, jobs: Sequence[Job]) -> None:
        with self._turn:
            for job in jobs:
                self.model.cancel(job)
            while self.model.idle and self.model.engine.has_work():
                self._step()


class AsyncStream:
    """The deltas of some requests, each with its request's position. `cancel` ends it quietly."""

    def __init__(
        self, model: Model, requests: Sequence[Request], on_change: Callable[["AsyncStream"], None]
    ) -> None:
        """`on_change` is told when the number of sequences that the stream wants to run changes."""
        self._model = model
        self._on_change = on_change
        self._events: asyncio.Queue[tuple[int, Delta | Exception] | None] = asyncio.Queue()
        self._jobs: list[Job] = []
        self._behind = False
        self._paused: set[int] = set()
        try:
            for position, request in enumerate(requests):
                self._jobs.append(model.start(request, partial(self._put, position)))
        except InputError:
            self.cancel()
            raise
        self.results = [job.result for job in self._jobs]

    @property
    def is_running(self) -> bool:
        return any(job.choices for job in self._jobs)

    @property
    def is_drained(self) -> bool:
        """The next delta would have to be waited for."""
        return self._events.empty()

    @property
    def demand(self) -> int:
        return 0 if self._behind else sum(len(job.choices) for job in self._jobs)

    def allow(self, count: int) -> None:
        """Lets the first `count` unfinished sequences run, and pauses the others."""
        paused = set(islice(chain.from_iterable(job.choices for job in self._jobs), count, None))
        for engine_id in sorted(paused ^ self._paused):
            self._model.engine.set_paused(engine_id, engine_id in paused)
        self._paused = paused

    def _put(self, position: int, event: Delta | Exception) -> None:
        self._events.put_nowait((position, event))
        if not self._behind and self._events.qsize() > MAX_BACKLOG:
            self._behind = True
            self._on_change(self)
        elif isinstance(event, Exception) or event.finish_reason:
            self._on_change(self)

    def cancel(self) -> None:
        while self._jobs:
            self._model.cancel(self._jobs.pop())
        self._events.put_nowait(None)
        self._on_change(self)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Delta]]:
        while not self.is_drained or self.is_running:
            if self._behind and self._events.qsize() < MAX_BACKLOG // 4:
                self._behind = False
                self._on_change(self)
            if (item := await self._events.get()) is None:
                return
            position, event = item
            if isinstance(event, Exception):
                raise event
            yield position, event


def fair_share(demands: Sequence[int], places: int) -> int:
    """The most places that one stream gets, so that what small ones leave goes to the large ones."""
    for served, demand in enumerate(sorted(demands)):
        if demand > (share := places // (len(demands) - served)):
            return max(share, 1)
        places -= demand
    return max(demands, default=0)


class AsyncRunner:
    """Steps the engine on a thread of its own. All else happens on one event loop at a time."""

    def __init__(self, model: Model, owner: object) -> None:
        """The thread ends with `owner`, or at exit: a step that outlives Python aborts the process."""
        self.model = model
        self.failure: Exception | None = None  # what broke the engine for good
        self._wake = threading.Event()
        self._closed = False
        self._thread: threading.Thread | None = None
        self._undelivered: deque[Output] = deque()
        self._demands: dict[AsyncStream, int] = {}
        self._changed: set[AsyncStream] = set()
        self._share = 0
        weakref.finalize(owner, self._stop)

    def start(self, requests: Sequence[Request]) -> AsyncStream:
        if self.failure or self._closed:
            raise DeviceError(f"the engine has stopped: {self.failure or 'it was shut down'}")
        self._loop = asyncio.get_running_loop()
        if self._thread is None:
            self._thread = threading.Thread(target=self._drive, daemon=True)
            self._thread.start()
        try:
            stream = AsyncStream(self.model, requests, self._note_change)
            self._changed.add(stream)
        finally:
            self._attend()
        return stream

    def close(self) -> None:
        self.model.fail_all(DeviceError("the engine was shut down"))
        self._stop()
        while not self.failure and self.model.engine.has_work():  # frees the cancelled requests' pages
            self.model.engine.step()

    def _note_change(self, stream: AsyncStream) -> None:
        if not self._changed:
            self._hand_over(self._attend)
        self._changed.add(stream)
        self._wake.set()

    def _attend(self) -> None:
        self.model.deliver([self._undelivered.popleft() for _ in range(len(self._undelivered))])
        if self._changed:
            self._share_batch()
        self._wake.set()

    def _share_batch(self) -> None:
        """Keeps a request of many sequences, or one whose reader is behind, from holding up the others."""
        changed, self._changed = self._changed, set()
        for stream in changed:
            self._demands[stream] = stream.demand
            if not stream.is_running:
                del self._demands[stream]
        share = fair_share(list(self._demands.values()), self.model.info.max_num_seqs)
        lower, self._share = min(share, self._share), share
        for stream, demand in self._demands.items():
            if stream in changed or demand > lower:
                stream.allow(min(demand, share))

    def _stop(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread and self._thread is not threading.current_thread():  # any thread collects garbage
            self._thread.join()

    def _drive(self) -> None:
        engine = self.model.engine
        try:
            while not self._closed:
                if not engine.has_work() or len(self._undelivered) > _MAX_UNDELIVERED:
                    self._wake.wait()
                    self._wake.clear()
                elif outputs := engine.step():
                    self._undelivered.extend(outputs)
                    self._hand_over(self._attend)
        except Exception as error:  # nobody may be left waiting
            self.failure = error
            self._hand_over(partial(self.model.fail_all, DeviceError(str(error))))

    def _hand_over(self, action: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and its streams with it
            self._loop.call_soon_threadsafe(action)

"""Drives the engine: on the caller's thread, or on its own for an event loop."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from contextlib import suppress
from functools import partial

from tqdm import tqdm

from vdcores._core import DeviceError, InputError
from vdcores.model import Job, Model, Request
from vdcores.outputs import Delta, RequestOutput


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

    def __init__(self, model: Model, requests: Sequence[Request]) -> None:
        self._model = model
        self._events: asyncio.Queue[tuple[int, Delta | Exception] | None] = asyncio.Queue()
        self._jobs: list[Job] = []
        try:
            for position, request in enumerate(requests):
                self._jobs.append(model.start(request, partial(self._put, position)))
        except InputError:
            self.cancel()
            raise
        self.results = [job.result for job in self._jobs]

    def _put(self, position: int, event: Delta | Exception) -> None:
        self._events.put_nowait((position, event))

    def cancel(self) -> None:
        while self._jobs:
            self._model.cancel(self._jobs.pop())
        self._events.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Delta]]:
        while not self._events.empty() or any(job.choices for job in self._jobs):
            if (item := await self._events.get()) is None:
                return
            position, event = item
            if isinstance(event, Exception):
                raise event
            yield position, event


class AsyncRunner:
    """Steps the engine on a thread of its own. All else happens on one event loop at a time."""

    def __init__(self, model: Model, owner: object) -> None:
        """The thread ends with `owner`, or at exit: a step that outlives Python aborts the process."""
        self.model = model
        self.failure: Exception | None = None  # what broke the engine for good
        self._wake = threading.Event()
        self._closed = False
        self._thread: threading.Thread | None = None
        weakref.finalize(owner, self._stop)

    def start(self, requests: Sequence[Request]) -> AsyncStream:
        if self.failure or self._closed:
            raise DeviceError(f"the engine has stopped: {self.failure or 'it was shut down'}")
        self._loop = asyncio.get_running_loop()
        if self._thread is None:
            self._thread = threading.Thread(target=self._drive, daemon=True)
            self._thread.start()
        try:
            return AsyncStream(self.model, requests)
        finally:
            self._wake.set()

    def close(self) -> None:
        self.model.fail_all(DeviceError("the engine was shut down"))
        self._stop()
        while not self.failure and self.model.engine.has_work():  # frees the cancelled requests' pages
            self.model.engine.step()

    def _stop(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread and self._thread is not threading.current_thread():  # any thread collects garbage
            self._thread.join()

    def _drive(self) -> None:
        engine = self.model.engine
        try:
            while not self._closed:
                self._wake.wait()
                self._wake.clear()
                while engine.has_work() and not self._closed:
                    if outputs := engine.step():
                        self._hand_over(partial(self.model.deliver, outputs))
        except Exception as error:  # nobody may be left waiting
            self.failure = error
            self._hand_over(partial(self.model.fail_all, DeviceError(str(error))))

    def _hand_over(self, action: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and its streams with it
            self._loop.call_soon_threadsafe(action)

"""Renders untrusted Jinja templates, and tries out clients' grammars, in processes that run this file.

Jinja's sandbox keeps a template from files and Python objects. Only a process can bound time and memory:
one expression, such as 9 ** (9 ** 9), or one keyword, such as a large `multipleOf`, can take any amount.
"""

import json
import re
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SECONDS = 5.0  # of the processor's time, so that a busy machine does not fail a good template
MAX_MEMORY = 1 << 30
MAX_CHARACTERS = 1 << 25
_WORKERS = 8


class RenderError(Exception):
    """The job failed, or went beyond a limit."""


class LimitError(RenderError):
    """The job went beyond a limit."""


# Set by a caller that may lose interest. A long job is then ended, with a LimitError.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
# A worker starts when it is needed. It ends when its input closes, so none outlives this process.
_idle: list[subprocess.Popen[bytes]] = []
_places = threading.Semaphore(_WORKERS)


def render(source: str, context: Mapping[str, Any], messages: str, tools: str) -> tuple[str, bool]:
    """What transformers would write and False, or the template's error and True. The last two are JSON."""
    try:
        return run("render", MAX_SECONDS, source, context, messages, tools)[0], False
    except LimitError:
        raise
    except RenderError as error:
        return str(error), True


def run(job: str, seconds: float, *arguments: object) -> tuple[str, float]:
    """The result of one of `_JOBS`, and the seconds that it took."""
    try:
        request = json.dumps([job, seconds, arguments]).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RenderError(f"it takes only JSON values: {error}") from None
    with _places:
        if (event := abandoned.get()) and event.is_set():
            raise LimitError("it was abandoned")
        worker, reply = _take_worker(), b""
        try:
            reply = _ask(worker, request)
        finally:
            if reply.endswith(b"\n"):
                _idle.append(worker)
            else:
                worker.kill()
                worker.communicate()
    if not reply.endswith(b"\n"):
        if worker.returncode == -signal.SIGPROF:
            raise LimitError(f"it ran for more than {seconds:g} seconds")
        raise LimitError(f"its process ended with status {worker.returncode}")
    succeeded, text, spent = json.loads(reply)
    if not succeeded:
        raise RenderError(text)
    return str(text), spent


def _take_worker() -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            worker.communicate()
        return worker
    pipe = subprocess.PIPE  # and a session of its own keeps a terminal's Ctrl-C from it
    return subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, start_new_session=True)


def _ask(worker: subprocess.Popen[bytes], request: bytes) -> bytes:
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError):
        worker.stdin.write(request + b"\n")
        worker.stdin.flush()
    if event := abandoned.get():
        output = select.poll()
        output.register(worker.stdout, select.POLLIN)
        while not output.poll(50):
            if event.is_set():
                return b""
    return worker.stdout.readline()


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (declared so by Jinja)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _render(source: str, context: Mapping[str, Any], messages: str, tools: str) -> str:
    text = _compile(source).render(context, messages=json.loads(messages), tools=json.loads(tools))
    return text.encode().decode()  # half a surrogate pair is an error here


def new_matcher(vocabulary: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # Each optional property of an object takes four items.
    limits = LLParserLimits(max_items_in_row=5000, verbose_errors=False)
    return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)


@cache
def _byte_vocabulary() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _grammar_error(grammar: str) -> str:
    """Bytes stand in for the model's tokens, which add little to the cost."""
    grammar = re.sub(r"<\[(\d+)\]>", lambda token: f"<[{int(token[1]) % 256}]>", grammar)
    matcher = new_matcher(_byte_vocabulary(), grammar)
    matcher.compute_bitmask()
    return matcher.get_error()


def _to_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    return any_to_lark(grammar)


_JOBS: dict[str, Callable[..., str]] = {
    "render": _render,
    "grammar_error": _grammar_error,
    "to_lark": _to_lark,
}


def _answer(request: bytes) -> tuple[bool, str, float]:
    try:
        job, seconds, arguments = json.loads(request)
        if job != "render":
            _byte_vocabulary()  # not on the job's time
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside C code
        text = _JOBS[job](*arguments)
    except MemoryError:
        return False, f"it took more than {MAX_MEMORY >> 20} MiB of memory", 0
    except jinja2.TemplateSyntaxError as error:
        return False, f"line {error.lineno}: {error}", 0
    except Exception as error:  # a template can raise anything that an expression can
        return False, str(error)[:1000], 0
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if len(text) > MAX_CHARACTERS:
        return False, f"it wrote more than {MAX_CHARACTERS} characters", 0
    return True, text, time.process_time() - start


if __name__ == "__main__":
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(line)), flush=True)

"""Renders untrusted Jinja templates as transformers does, in processes that run this file.

Jinja's sandbox keeps a template from files and Python objects. Only a process can bound its time and
memory, since one expression, such as 9 ** 9 ** 9, can take any amount of either.
"""

import json
import queue
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

MAX_SECONDS = 5.0  # of the processor's time, so that a busy machine does not fail a good template
MAX_MEMORY = 1 << 30
MAX_CHARACTERS = 1 << 25
_WORKERS = 4


class RenderError(Exception):
    """The job failed, or went beyond a limit."""


class LimitError(RenderError):
    """The job went beyond a limit."""


# Each is None until it is needed. A worker ends when its input closes, so none outlives this process.
_idle: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
for _ in range(_WORKERS):
    _idle.put(None)


def render(source: str, context: Mapping[str, Any]) -> str:
    try:
        request = json.dumps([source, context, MAX_SECONDS]).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RenderError(f"it takes only JSON values: {error}") from None
    worker, reply = _idle.get(), b""
    try:
        if worker is None or worker.poll() is not None:
            pipe = subprocess.PIPE  # and a session of its own keeps a terminal's Ctrl-C from it
            command = [sys.executable, "-P", __file__]
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            worker.stdin.write(request + b"\n")
            worker.stdin.flush()
        reply = worker.stdout.readline()
    finally:
        if worker and not reply.endswith(b"\n"):
            worker.kill()
            worker.communicate()
        _idle.put(worker)
    if worker.returncode == -signal.SIGPROF:
        raise LimitError(f"it ran for more than {MAX_SECONDS:g} seconds")
    if worker.returncode is not None:
        raise LimitError(f"its process ended with status {worker.returncode}")
    succeeded, text = json.loads(reply)
    if not succeeded:
        raise RenderError(text)
    return str(text)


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


def _answer(request: bytes) -> tuple[bool, str]:
    try:
        source, context, seconds = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside C code
        text = _compile(source).render(context)
    except MemoryError:
        return False, f"it took more than {MAX_MEMORY >> 20} MiB of memory"
    except jinja2.TemplateSyntaxError as error:
        return False, f"line {error.lineno}: {error}"
    except Exception as error:  # a template can raise anything that an expression can
        return False, str(error)[:1000]
    if len(text) > MAX_CHARACTERS:
        return False, f"it wrote more than {MAX_CHARACTERS} characters"
    return True, text


if __name__ == "__main__":
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(line)), flush=True)

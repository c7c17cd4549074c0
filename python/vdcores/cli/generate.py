"""Continue a prompt, or run a file of requests as one batch."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vdcores._core import InputError
from vdcores.checks import Text, validate
from vdcores.cli.flags import add_engine_flags, add_sampling_flags, load_model, sampling_options
from vdcores.files import parse_object, read_text
from vdcores.model import Model, Request
from vdcores.outputs import RequestOutput
from vdcores.params import SamplingParams
from vdcores.protocol import ChatRequest, CompletionRequest, Conversation, Prompts
from vdcores.streams import Runner
from vdcores.terminal import notice, show


def _token_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in re.split(r"[\s,]+", text.strip("[] \t\n,"))]
    except ValueError:
        raise ArgumentTypeError(f"'{text:.40}' is not a list such as 1,2,3") from None


def add_flags(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="the text to continue")
    source.add_argument("--prompt-file", type=Path, metavar="F", help="a text file, or - for stdin")
    source.add_argument("--token-ids", type=_token_ids, metavar="1,2,3", help="needs no tokenizer")
    source.add_argument("--requests", type=Path, metavar="F.jsonl", help="one request a line")
    parser.add_argument("--chat", action="store_true", help="sends the text as a user's turn")
    parser.add_argument("--json", action="store_true", help="prints tokens, logprobs and times")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(flags: Namespace) -> int:
    options = sampling_options(flags)
    if flags.chat and (flags.token_ids or flags.requests):
        raise InputError("--chat needs a PROMPT or --prompt-file; a request can give `messages`")
    if flags.requests:
        return _run_file(flags, options)
    text = read_text(flags.prompt_file) if flags.prompt_file else flags.prompt
    if text == "":
        raise InputError(f"{flags.prompt_file or 'the prompt'} is empty")
    model, params = load_model(flags), SamplingParams(**options)
    if flags.chat:
        request = model.prepare_chat([{"role": "user", "content": text}], params, flags.adapter)
    else:
        request = model.prepare(flags.token_ids or text, params, flags.adapter)
    separator = ""
    for delta, result in Runner(model).stream(request):
        if not flags.json:
            show(delta.text if model.has_tokenizer else f"{separator}{delta.token_id}")
            separator = ","
        if delta.finish_reason:
            print(json.dumps(_report(model, result)) if flags.json else "")
    return 0


def _run_file(flags: Namespace, options: dict[str, Any]) -> int:
    lines = (line.lstrip("\ufeff") for line in read_text(flags.requests).split("\n"))
    numbered = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    if not numbered:
        raise InputError(f"{flags.requests} holds no requests")
    model = load_model(flags)
    requests = [_read_line(model, line, options, flags) for line in numbered.values()]
    results = Runner(model).run(requests, use_tqdm=True, return_errors=True)
    for number, result in zip(numbered, results, strict=True):
        if result.error:
            notice(message := f"{flags.requests}, line {number}: {result.error}")
            print(json.dumps({"error": message}))
        else:
            print(json.dumps(_report(model, result)))
    return 2 if any(result.error for result in results) else 0


def _read_line(model: Model, line: str, defaults: dict[str, Any], flags: Namespace) -> Request | InputError:
    try:
        body = defaults | parse_object(line, "the request")
        # Files that were written for other servers name their models, which matters only among adapters.
        name = validate(Text, body.get("model", ""), "model") if flags.lora else ""
        names_adapter = name in dict(flags.lora) or (name and Path(name) != Path(flags.model))
        adapter = validate(
            Text | None, body.pop("adapter", name if names_adapter else flags.adapter), "adapter"
        )
        kind = ChatRequest if "messages" in body else CompletionRequest
        task: Conversation | Prompts = validate(kind, body).translate()
        if body.get("echo") or task.params.prompt_logprobs is not None:
            raise InputError("echo and prompt_logprobs are not supported here")
        request, *others = task.prepare(model, adapter)
        if others or request.params.n > 1:
            raise InputError("a line gives one reply, so it takes one prompt and no n; repeat it")
        return request
    except InputError as error:
        return error


def _report(model: Model, result: RequestOutput) -> dict[str, Any]:
    output = result.outputs[0]
    optional = {
        "top_logprobs": any(output.top_logprobs) and output.top_logprobs,
        "reasoning_content": output.reply.reasoning,
        "tool_calls": [asdict(call) for call in output.reply.tool_calls],
    }
    return {
        "prompt_token_ids": result.prompt_token_ids,
        "token_ids": output.token_ids,
        "logprobs": output.logprobs,
        "text": output.text,
        "finish_reason": output.finish_reason,
        "device": model.info.device,
        "ttft_ms": round(output.ttft_ms, 3),
        "tpot_ms": round(output.tpot_ms, 3),
        "drafted_tokens": output.drafted_tokens,
        "accepted_tokens": output.accepted_tokens,
    } | {key: value for key, value in optional.items() if value}

"""Times the path from tokens to a reply's text, on replies that could make work pile up.

The time a token must be the same at both lengths.
"""

import argparse
import json
import time
from types import SimpleNamespace
from typing import Any

from vdcores import CompletionOutput, SamplingParams
from vdcores.assembler import Assembler, TextPlan
from vdcores.formats import ReplyFormat
from vdcores.hub import resolve_tokenizer
from vdcores.tokenizer import Tokenizer

CALL = '<tool_call>{"name": "write", "arguments": {"text": "'
# name: (the reply's start, the text whose first token is repeated)
CASES = {
    "words": ("", " the"),
    "bytes that never end a character": ("", "龘"),
    "white space": ("", " "),
    "thinking": ("<think>", "\n"),
    "a stop string's start": ("", "a"),
    "one long argument": (CALL, " the"),
}


def microseconds_a_token(tokenizer: Tokenizer, start: str, repeated: str, length: int) -> float:
    expected = ReplyFormat(may_think=True, functions={"write": {}})
    plan = TextPlan(tokenizer, SamplingParams(stop=["a" * 255 + "b"]), expected)
    assembler = Assembler(CompletionOutput(0), plan, [])
    tokens = tokenizer.encode(start, False) + tokenizer.encode(repeated, False)[:1] * length
    began = time.process_time()
    for count, token in enumerate(tokens, 1):
        reason = "length" if count == len(tokens) else None
        step: Any = SimpleNamespace(token=token, logprob=0.0, top_logprobs=[], finish_reason=reason)
        assembler.push(step)
    assembler.publish()
    return round(1e6 * (time.process_time() - began) / len(tokens), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=30_000, help="and ten times as many")
    flags = parser.parse_args()
    tokenizer = Tokenizer(resolve_tokenizer(flags.model) / "tokenizer.json")
    for name, case in CASES.items():
        times = {n: microseconds_a_token(tokenizer, *case, n) for n in (flags.tokens, 10 * flags.tokens)}
        print(json.dumps({"case": name, "microseconds_a_token": times}), flush=True)


if __name__ == "__main__":
    main()

"""What a client is told of an error, in the shape of the API that it speaks."""

import re
from collections.abc import Mapping

from starlette.exceptions import HTTPException

from vdcores._core import InputError
from vdcores.model import LateInputError
from vdcores.params import SamplingParams
from vdcores.protocol import ChatRequest, CompletionRequest, Object

_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}
_KEYS = {
    *vars(SamplingParams()),
    *ChatRequest.model_fields,
    *CompletionRequest.model_fields,
    "input",
    "system",
}
_SUBJECT = re.compile(r"(?:the )?((\w+)(?:\[\d+\]|\.\w+)*)")


class Refusal(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.code, self.param = code, param


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return 400 if isinstance(error, InputError) and not isinstance(error, LateInputError) else 500


def _message_of(error: Exception) -> str:
    return error.detail if isinstance(error, HTTPException) else str(error)


def _param_of(error: Exception) -> str | None:
    """A message about one key of a request starts with that key, as the engine's do too."""
    if param := getattr(error, "param", None):
        return str(param)
    subject = _SUBJECT.match(_message_of(error))
    return subject[1] if subject and subject[2] in _KEYS else None


def _code_of(error: Exception) -> str | None:
    status, message = status_of(error), _message_of(error)
    if status != 400:
        return getattr(error, "code", None) or _CODES.get(status, "server_error" if status >= 500 else None)
    if re.match(r"(the )?(prompt|request) is too long", message):  # agents shorten their history on this code
        return "context_length_exceeded"
    return "unsupported_parameter" if "is not supported" in message else "invalid_value"


def openai_error(error: Exception) -> Object:
    status = status_of(error)
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    param = _param_of(error) if status < 500 else None
    return {"error": {"message": _message_of(error), "type": kind, "param": param, "code": _code_of(error)}}


def anthropic_error(error: Exception) -> Object:
    status = status_of(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": _message_of(error)}, "request_id": None}

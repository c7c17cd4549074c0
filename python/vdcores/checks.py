"""Checks values against type annotations, with messages that start with the value's name."""

import reprlib
from collections.abc import Mapping, Sized
from dataclasses import fields
from functools import cache
from numbers import Integral
from typing import Annotated, Any, get_type_hints

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    Strict,
    TypeAdapter,
    ValidationError,
)

from vdcores._core import InputError

_REQUIREMENTS = {
    "bool_type": "be true or false",
    "dict_type": "be an object",
    "finite_number": "be a finite number",
    "float_type": "be a finite number",
    "int_type": "be an integer",
    "list_type": "be a list",
    "model_type": "be an object",
    "string_type": "be a string",
    "string_too_long": "have at most {max_length} characters",
    "string_unicode": "be valid Unicode",
    "greater_than_equal": "be {ge} or more",
    "less_than_equal": "be {le} or less",
}


class FieldError(InputError):
    """`param` is the path of the value that was refused, such as `messages[0].role`."""

    param = ""


def validate(kind: Any, value: object, name: str = "") -> Any:
    """`value` as the type `kind`."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as errors:
        first = errors.errors(include_url=False)[0]
    is_key = first["loc"][-1:] == ("[key]",)
    place = first["loc"][:-2] if is_key else first["loc"]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in place)
    path = (name + "".join(steps)).removeprefix(".")
    context = first.get("ctx", {})
    match first["type"]:
        case "value_error":
            problem = str(context["error"])
        case "missing":
            problem = "is missing"
        case "extra_forbidden" | "unexpected_keyword_argument":
            problem = "is not supported"
        case cause:
            requirement = _REQUIREMENTS.get(cause, "").format(**context)
            requirement = requirement or first["msg"].partition(" should ")[2]
            problem = f"must {requirement}, not {reprlib.repr(first['input']):.40}"
    error = FieldError(f"{path} has a key that {problem}" if is_key else f"{path} {problem}")
    error.param = path
    raise error


def validate_fields(instance: Any, prefix: str = "") -> None:
    """Checks and converts a dataclass's fields in place."""
    kinds = _kinds(type(instance))  # type: ignore[arg-type]
    for field in fields(instance):
        if (value := getattr(instance, field.name)) is not field.default:
            setattr(instance, field.name, validate(kinds[field.name], value, prefix + field.name))


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@cache
def _kinds(owner: type) -> dict[str, Any]:
    return get_type_hints(owner, include_extras=True)


def checked_as(kind: Any) -> GetPydanticSchema:
    """Lets an annotation name the forms that callers may give, while `kind` checks them."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(kind))


def at_most(limit: int) -> BeforeValidator:
    """Refuses a long list or mapping before its entries cost any time."""

    def check(value: object) -> object:
        if isinstance(value, Sized) and not isinstance(value, str) and len(value) > limit:
            raise ValueError(f"has {len(value)} entries, but the limit is {limit}")
        return value

    return BeforeValidator(check)


def _as_int(value: object) -> object:
    """JSON may spell 2 as 2.0, and NumPy has integers of its own."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole and not isinstance(value, bool) else value  # type: ignore[call-overload]


def integer(low: int = 1 - 2**31, high: int = 2**31 - 1) -> Any:
    return checked_as(Annotated[int, Field(strict=True, ge=low, le=high), BeforeValidator(_as_int)])


def _fits_float32(value: float) -> float:
    if not abs(value) < 1e38:
        raise ValueError(f"must be a finite number, not {value}")
    return value


Integer = Annotated[int, integer()]
Number = Annotated[float, Strict(), AfterValidator(_fits_float32)]
Flag = Annotated[bool, Strict()]
Text = Annotated[str, Field(strict=True, min_length=0)]  # measuring it finds half a surrogate pair


def check_token_ids(name: str, values: Any) -> list[int]:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise InputError(f"{name} must be a list of token ids, not {values!r:.40}")
    if isinstance(values, list) and set(map(type, values)) == {int}:  # 30 times as fast
        return values.copy()
    return [validate(Integer, value, f"a token id in {name}") for value in values]

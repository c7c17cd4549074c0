"""Takes tools' JSON schemas apart, for the formats that write arguments in a syntax of their own."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]
TYPES = ("string", "number", "boolean", "null", "array", "object")
_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref")
_MAX_BRANCHES = 1024  # references can multiply a small schema into any number


class Unenforceable(Exception):
    """A grammar cannot hold arguments to the keyword that this names."""


def branches(schema: object, root: Schema) -> list[Schema]:
    """The schema as alternatives, each with a `const` or a single `type`."""
    pending, result = [schema], list[Schema]()
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return result
        match pending.pop():
            case False:
                pass
            case {"$ref": reference, **rest}:
                pending.append(_merged(_follow(reference, root), rest))
            case {"allOf": [only], **rest}:
                pending.append(_merged(only, rest))
            case {"anyOf": [*options], **rest} | {"oneOf": [*options], **rest}:
                pending += (_merged(option, rest) for option in reversed(options))
            case {"const": value}:
                result.append({"const": value})
            case {"enum": [*values]}:
                result += ({"const": value} for value in values)
            case other:
                members = other if isinstance(other, dict) else {}
                kinds = members.get("type") or (["object"] if "properties" in members else TYPES)
                listed = kinds if isinstance(kinds, list | tuple) else [kinds]
                result += (members | {"type": kind} for kind in dict.fromkeys(map(str, listed)))
    raise Unenforceable("so many alternatives")


def type_of(branch: Schema) -> str:
    if "const" not in branch:
        return "number" if branch["type"] == "integer" else str(branch["type"])
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(branch["const"]), "number")


def properties(schema: Schema) -> Iterator[tuple[str, object, bool]]:
    """The name and schema of each declared property, and whether it is required."""
    declared, required = schema.get("properties") or {}, schema.get("required") or []
    if not isinstance(declared, dict) or not isinstance(required, list):
        raise Unenforceable("properties that are not an object, or a `required` that is not a list")
    needed = dict.fromkeys(map(str, required), True)
    for name in declared | needed:
        yield name, declared.get(name, True), name in needed


def refuse_keywords(schema: Schema, *keywords: str) -> None:
    for keyword in (*keywords, "allOf", "not", "if"):
        if schema.get(keyword):
            raise Unenforceable(keyword)


def closed(schema: Any) -> Any:
    """The schema, with each object that declares its properties held to them.

    The parts of an `allOf` stay open, since each declares only some.
    """
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    is_part = _has_parts(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict) and (key == "properties" or not _extends(schema)):
            result[key] = {name: closed(member) for name, member in schema[key].items()}
    for key in ("allOf", "anyOf", "oneOf", "prefixItems"):
        if isinstance(schema.get(key), list) and not is_part:
            result[key] = [closed(member) for member in schema[key]]
    result |= {key: closed(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if schema.get("properties") and not is_part and schema.get("additionalProperties", True) in (True, {}):
        result["properties"] = {name: member for name, member, _ in properties(result)}
        result["additionalProperties"] = False
    return result


def _has_parts(schema: Schema) -> bool:
    count = len(parts) if isinstance(parts := schema.get("allOf"), list) else 0
    return count + sum(key in schema for key in ("properties", "anyOf", "oneOf", "$ref")) > 1


def _extends(value: object) -> bool:
    """Whether some part adds properties to another, which may be a definition."""
    if isinstance(value, dict):
        return _has_parts(value) or any(map(_extends, value.values()))
    return isinstance(value, list) and any(map(_extends, value))


def _merged(schema: object, rest: Mapping[Any, Any]) -> object:
    if not isinstance(schema, dict):
        return schema and rest
    if clash := {key for key in ("properties", "required", *_COMBINERS) if key in schema and key in rest}:
        raise Unenforceable(f"{min(clash)} both in a schema and beside it")
    return {**rest, **schema}


def _follow(reference: object, root: Schema) -> object:
    start, *steps = str(reference).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if target is None:
        raise Unenforceable(f"the reference {reference!r:.60}")
    return target

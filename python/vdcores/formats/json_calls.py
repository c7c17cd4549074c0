"""Reads calls whose arguments are JSON. The text is passed on as written, so numbers keep their digits."""

import json

from vdcores.formats.reader import MalformedCall, Reader, Sink, Step

_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}  # models leave line ends in strings


def read_string(reader: Reader, sink: Sink) -> Step[None]:
    """Reads on from the opening quote."""
    while (yield from reader.through(('"', "\\"), lambda text: sink(text.translate(_CONTROLS)))) == "\\":
        sink("\\" + (yield from reader.character()))
    sink('"')


def read_container(reader: Reader, sink: Sink) -> Step[None]:
    """Reads an object or an array."""
    sink((yield from reader.expect("{", "[")))
    depth = 1
    while depth:
        if (found := (yield from reader.until('"{}[]<', sink))) in ("", "<"):  # the end, or a closing tag
            raise MalformedCall
        sink(reader.take(1))
        if found == '"':
            yield from read_string(reader, sink)
        else:
            depth += 1 if found in "{[" else -1


def read_call(reader: Reader) -> Step[None]:
    """Reads an object with a function's name and its arguments, in either order."""
    names = {json.dumps(name, ensure_ascii=False): name for name in reader.functions}
    keys = {'"name"', '"arguments"', '"parameters"', '"type"', '"id"'}
    name, early, has_begun = "", list[str](), False
    yield from reader.expect("{")
    while True:
        keys.remove(key := (yield from reader.expect(*keys)))
        yield from reader.expect(":")
        if key == '"name"':
            name = names[(yield from reader.expect(*names))]
        elif key == '"type"':
            yield from reader.expect('"function"')
        elif key == '"id"':
            yield from reader.expect('"')
            yield from read_string(reader, lambda _: None)
        elif not (yield from reader.accept("null")):
            keys -= {'"arguments"', '"parameters"'}
            if has_begun := bool(name and (yield from reader.peek("{"))):
                reader.begin_call(name)
            yield from read_container(reader, reader.add_arguments if has_begun else early.append)
        if (yield from reader.expect(",", "}")) == "}":
            break
    if not has_begun:
        if not name or early[:1] == ["["]:
            raise MalformedCall
        reader.begin_call(name)
        reader.add_arguments("".join(early) or "{}")
    reader.end_call()

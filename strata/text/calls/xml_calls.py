"""The format of Qwen3.5 and its heirs, and of Qwen3-Coder. Strings stand in it raw, so types come from the schema.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import quote

import msgspec

from strata.errors import StrataError
from strata.text.calls.format import CLOSE, OPEN, CallFormat
from strata.text.calls.json_copy import PYTHONS
from strata.text.chat import Schema, Tool
from strata.text.grammar import Choice, Literal, Node, Repeat, Sequence, TextUntil
from strata.text.scanner import END, MARK, SPACE, Broken, Scanner, Step, Write, marked
from strata.text.schema import json_schema
from strata.text.schema.cases import type_of

NAME = rf"([^<>\n{MARK}{END}]{{1,256}})>"
CALL_END = rf"{marked(CLOSE)}{SPACE}(?:{marked(OPEN)}|{END})|{END}"
FUNCTION_END = rf"</function>{SPACE}(?:{marked(CLOSE)}|{marked(OPEN)}|{END})"
# A value may itself hold these tags, so one ends it only if what follows fits. The model may also have left one out.
VALUE_END = rf"\n?(?:</parameter>{SPACE}(?=<parameter=|</function>|{CALL_END})|(?={FUNCTION_END}|{CALL_END}))"
VALUE_CLOSING = "\n</parameter>\n"

BRANCHES = ("anyOf", "oneOf", "allOf")
STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "oneOf", "allOf"}
MOST_PARTS, MOST_DEPTH = 256, 8  # of the schemas that are looked at for one value


class XmlTags(CallFormat):
    def read(self, scanner: Scanner) -> Step[None]:
        name = (yield from scanner.expect(rf"\s*<function=(?=\S){NAME}"))[1].strip()
        tool, write, separator = self.tools.get(name, Tool(name)), partial(scanner.emit, "arguments"), ""
        scanner.emit("call", name)
        write("{")
        while key := (yield from scanner.take(rf"\s*<parameter={NAME}")):
            write(f"{separator}{_spelled(key[1])}: ")
            yield from scanner.take(r"\n|(?=[^\n])")
            yield from _Parameter(tool, key[1]).copy(scanner, write)
            separator = ", "
        if not (yield from scanner.take(r"\s*</function>")) and scanner.is_cut:
            raise Broken
        write("}")

    @staticmethod
    def call_grammar(tool: Tool, parameters: Schema) -> Node:
        """The parameters come in the schema's order."""
        if tool.strict:
            json_schema(parameters)  # which refuses what it cannot enforce
        properties, required = parameters.get("properties", {}), parameters.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise StrataError("Its schema is malformed.")
        beyond = [*parameters.keys() & {*BRANCHES, "$ref", "enum", "const", "propertyNames"}]
        if beyond := beyond or [f"required {key!r:.80}" for key in required if key not in [*properties]]:
            raise StrataError(
                f"This model's calls cannot be held to {beyond[0]} at the top of a schema.\n"
                "Describe each argument under properties."
            )
        parts = [
            Repeat(Sequence(Literal(f"<parameter={key}>\n"), _Parameter(tool, key).grammar()), int(key in required), 1)
            for key in properties
        ]
        if not properties and parameters.get("additionalProperties", True) is True:
            parts = [Repeat(Sequence(Literal("<parameter="), TextUntil(">\n"), TextUntil(VALUE_CLOSING)))]
        return Sequence(Literal(f"<function={tool.name}>\n"), *parts, Literal("</function>"))


class _Parameter:
    """Knows whether a value is raw text or JSON, so that the parser and the grammar agree on it."""

    def __init__(self, tool: Tool, key: str) -> None:
        self._key, self._root, self._is_strict = key, tool.parameters or {}, tool.strict
        self._schema = _follow(self._root, ["properties", key])
        parts = list(islice(self._parts(self._schema), MOST_PARTS))
        self._types = {name for part in parts for name in _types_of(part)}
        self._is_raw = "string" in self._types and self._types <= {"string", "null"}
        if tool.strict and any(part.keys() & STRING_LIMITS or _lists_values(part) for part in parts):
            self._is_raw = self._is_raw and self._options is not None  # only JSON can be held to such limits

    @property
    def _options(self) -> list[str] | None:
        """The strings that the schema lists, if that is all it says."""
        options = self._schema.get("enum") if isinstance(self._schema, dict) else None
        if not isinstance(options, list) or self._schema.keys() & STRING_LIMITS:
            return None
        return options if all(isinstance(option, str) for option in options) else None

    def copy(self, scanner: Scanner, write: Write) -> Step[None]:
        """A string streams. Any other value waits for its end, since it may turn out not to be JSON."""
        is_string, held = self._is_raw and "null" not in self._types, list[str]()
        write('"' * is_string)
        yield from scanner.until(VALUE_END, (lambda text: write(_spelled(text)[1:-1])) if is_string else held.append)
        if scanner.is_cut:
            raise Broken
        write('"' if is_string else self._typed("".join(held)))

    def grammar(self) -> Node:
        if self._is_raw and self._options:
            return Sequence(Choice(*map(Literal, self._options)), Literal(VALUE_CLOSING))
        if not self._is_raw:
            pointer = quote(self._key.replace("~", "~0").replace("/", "~1"))
            within = {"$ref": f"#/$defs/tool/properties/{pointer}", "$defs": {"tool": self._root | {"$id": "tool"}}}
            try:
                return Sequence(json_schema(within), Literal(VALUE_CLOSING))
            except StrataError:
                if self._is_strict:
                    raise
        return TextUntil(VALUE_CLOSING)

    def _typed(self, text: str) -> str:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            value = msgspec.json.decode(PYTHONS.get(text.strip(), text).replace(MARK, "<"))
            if self._may_be(value):
                return _spelled(value)
        return _spelled(text)

    def _may_be(self, value: Any) -> bool:
        """Whether text that reads as this JSON value means it, and not a string."""
        if self._is_raw:
            return value is None
        kind = type_of(value)
        return "string" not in self._types or kind in self._types or (kind == "integer" and "number" in self._types)

    def _parts(self, schema: Any, depth: int = 0) -> Iterator[Schema]:
        """The schema and all that say more about the same value. It has not been checked, and may be anything."""
        if isinstance(schema, dict) and depth < MOST_DEPTH:
            yield schema
            target = _follow(self._root, str(schema["$ref"]).split("/")[1:]) if "$ref" in schema else None
            for part in (target, *(part for name in BRANCHES for part in _listed(schema.get(name)))):
                yield from self._parts(part, depth + 1)


def _follow(value: Any, keys: list[str]) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _lists_values(schema: Schema) -> bool:
    return "enum" in schema or "const" in schema


def _types_of(schema: Schema) -> list[str]:
    if _lists_values(schema):
        return [*map(type_of, [schema["const"]] if "const" in schema else _listed(schema["enum"]))]
    return [name for name in _listed(schema.get("type")) if isinstance(name, str)]


def _spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

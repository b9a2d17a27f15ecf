"""Decodes request bodies, with errors that name the field at fault."""

import json
import re
from array import array
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from serve.errors import MAX_DEPTH, ApiError, too_deep, unsupported

Fields = TypeVar("Fields", bound=msgspec.Struct)

WHERE = re.compile(r" - at `(?:key` in `)?\$\.?([^`]*)`$")  # how msgspec ends its messages
# Half an emoji, as a client leaves it that cuts UTF-16 text. Escaped backslashes and whole pairs match as group 1.
LONE_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)
STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, one level in or out
NO_STRUCTURE = bytes(set(range(256)) - set(b'"[{]},'))
# No thread helps while the decoder holds the GIL, so these bound its time.
MOST_CONTAINERS, MOST_VALUES = 250_000, 2_000_000

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def decode_json(body: bytes) -> dict[str, Any]:
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":  # PowerShell writes a BOM, or UTF-16
            body = body.decode(encoding).encode()
        _check_structure(body)
        with suppress(msgspec.DecodeError):
            return _decode_object(body)
        return _decode_object(LONE_SURROGATE.sub(lambda match: match[1] or rb"\ufffd", body))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = error if body else "it is empty"
        raise ApiError(400, f"The request's body is not valid: {cause}.\nSend one JSON object, in UTF-8.") from None


def _check_structure(body: bytes) -> None:
    """No loop in Python, since this runs over as much as the largest body."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(STEPS, NO_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"', 2 * MOST_VALUES)[::2])
    steps = outside_strings.replace(b",", b"")
    if len(steps) > 2 * MOST_CONTAINERS or len(outside_strings) - len(steps) >= MOST_VALUES:
        limits = f"{MOST_VALUES:,} values, of which {MOST_CONTAINERS:,} may be objects or arrays"
        raise ApiError(413, f"The request's JSON has too many parts.\nSend at most {limits}.")
    if any(map(MAX_DEPTH.__lt__, accumulate(array("b", steps)))):
        raise too_deep()


def read_fields(body: Any, kind: type[Fields], within: str = "") -> Fields:
    """Unknown fields are ignored, and null is the same as leaving one out. `within` names a part of the request."""
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if value is not None}
    try:
        return msgspec.convert(body, kind, str_keys=True)
    except msgspec.ValidationError as error:
        where = WHERE.search(str(error))
        field = ".".join(filter(None, [within, where and where[1]])) or None
        cause = WHERE.sub("", str(error))[:200]
        message = f"{field or 'The request'} is not valid: {cause}.\nCorrect it, and send the request again."
        raise ApiError(400, message, field) from None


def refuse_unsupported(body: dict[str, Any], fields: Mapping[str, tuple[Any, ...]]) -> None:
    """`fields` would change the answer. Each comes with the values besides null that ask for nothing."""
    for field, harmless in fields.items():
        if body.get(field) not in (None, *harmless):
            raise unsupported(field)

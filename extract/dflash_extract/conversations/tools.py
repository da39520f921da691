"""Converts tool definitions and tool calls to OpenAI's format, which is what a served chat template is given.

It also removes the nulls that a round trip through Arrow invents. Arrow gives every object the keys of all the others
in its column, as nulls, and `Dataset.to_json` writes those out. A template would print them, and the drafter would
learn them.
"""

import json
from contextlib import suppress
from typing import Any

from dflash_extract.conversations.fields import Context, Field, text_of, value_of
from dflash_extract.conversations.types import Call, Tools, Warn
from dflash_extract.inputs.records import Unusable, structured

CALL_TYPES = ("tool_use", "tool_call", "function_call", "functionCall", "toolUse")
CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "tooluseid", "id")
_MAY_BE_NULL = ("default", "const")  # the keywords of a JSON schema for which null means something
_HOLD_DATA = (*_MAY_BE_NULL, "enum", "examples")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def convert_tools(value: Any) -> Tools:
    """Convert one tool or a list of them. The list, a tool and its schema may each be JSON text."""
    listed = structured(value)
    if not listed:
        return None
    entries = []
    for entry in map(structured, as_list(listed)):
        is_group = isinstance(entry, dict) and list(entry) in (["function_declarations"], ["functionDeclarations"])
        entries += as_list(*entry.values()) if is_group else [entry]  # Gemini lists several tools under one key
    if not all(isinstance(entry, dict) for entry in entries):
        raise Unusable("tools is not a list of objects", "give each tool's JSON schema")

    tools = []
    for tool in entries:
        # A null default stays, unless other nulls show a round trip through Arrow and its type is never null.
        if _without_nulls(tool, keeps_defaults=True) != tool:
            tool = _without_nulls(tool, keeps_defaults=False)
        if "name" in tool:  # a bare function
            bare = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
            tool = {"type": "function", "function": bare}
        if isinstance(given := structured(tool.get("function")), dict):
            function = {}
            for key, member in given.items():
                if key in ("input_schema", "inputSchema") and "parameters" not in given:  # Anthropic's and MCP's names
                    key = "parameters"
                function[key] = structured(member) if key == "parameters" else member
            tool = tool | {"function": function}
        tools.append(tool)
    return tools


def convert_calls(value: Any, context: Context) -> tuple[Call, ...]:
    """Convert one call or a list of them. The list, a call and its arguments may each be JSON text."""
    return tuple(convert_call(structured(entry), context) for entry in as_list(structured(value or [])))


def convert_call(entry: Any, context: Context) -> Call:
    """Convert a call whose name and arguments lie in its `function`, or else in itself."""
    call = Field(entry)
    function = call.find("function") or call
    name, call_id = function.find("name"), call.find(*CALL_ID_KEYS)
    arguments = function.find("arguments", "parameters", "args", "input")
    if not name or not isinstance(name.value, str):
        raise Unusable("a tool call has no name", 'write it as {"name": ..., "arguments": ...}', f"{entry!r:.40}")

    used = [call.matching("type", "function", *CALL_TYPES), call.matching("status", "completed")]
    if isinstance(value_of(call.find("index")), int | float):  # the order of the calls says the same
        used.append(call.find("index"))
    context.warn_of_unread(call, [name, arguments, call_id, *used])

    given = decoded = arguments.value if arguments else {}
    if isinstance(given, dict):  # Arrow adds nulls to objects, but never to JSON text
        decoded = _without_undeclared_nulls(given, context.tool_schemas.get(name.value), context.warn)
    with suppress(ValueError, RecursionError):
        while isinstance(decoded, str):  # as often as it was encoded
            decoded = json.loads(decoded)
    if not isinstance(decoded, dict):
        context.warn("tool call arguments that are not a JSON object")
        decoded = given if isinstance(given, str) else json.dumps(given, default=str)
    return Call(name.value, decoded, text_of(call_id))


def _without_nulls(schema: Any, *, keeps_defaults: bool, is_properties: bool = False) -> Any:
    """With `is_properties`, the keys of `schema` are the names of parameters, and not keywords."""
    if isinstance(schema, list):
        return [_without_nulls(item, keeps_defaults=keeps_defaults) for item in schema]
    if not isinstance(schema, dict):
        return schema
    cleaned: dict[str, Any] = {}
    for name, member in schema.items():
        keyword = None if is_properties else name
        if member is None:
            if keyword in _MAY_BE_NULL and (keeps_defaults or _allows_null(schema)):
                cleaned[name] = None
        elif keyword in _HOLD_DATA:
            cleaned[name] = member
        else:
            cleaned[name] = _without_nulls(member, keeps_defaults=keeps_defaults, is_properties=keyword == "properties")
    return cleaned


def _without_undeclared_nulls(value: Any, schema: Any, warn: Warn) -> Any:
    """Drop the null arguments that the tool's schema does not have at all. Warn of others that it does not allow."""
    if isinstance(value, list):
        return [_without_undeclared_nulls(item, _get(schema, "items"), warn) for item in value]
    if not isinstance(value, dict):
        return value
    properties = _get(schema, "properties")
    if isinstance(properties, dict):
        value = {name: member for name, member in value.items() if member is not None or name in properties}
    if any(member is None and not _allows_null(_get(properties, name)) for name, member in value.items()):
        warn("null arguments of a tool call kept, though a round trip through Arrow may have added them")
    return {name: _without_undeclared_nulls(member, _get(properties, name), warn) for name, member in value.items()}


def _allows_null(schema: Any) -> bool:
    choices = _get(schema, "anyOf")
    if isinstance(choices, list) and any(_allows_null(choice) for choice in choices):
        return True
    return "null" in str(_get(schema, "type")) or bool(_get(schema, "nullable"))


def _get(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, dict) else None

"""Reads a row's list of tools and a message's tool calls, in any of their usual spellings."""

import json
from dataclasses import dataclass
from typing import Any

from dflash_extract.inputs.rows import Unusable, structured

Tools = list[dict[str, Any]] | None  # each is {"type": "function", "function": {"name": ..., ...}}

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


@dataclass(frozen=True)
class Call:
    """One call of a tool."""

    name: str
    arguments: dict[str, Any] | str  # text only if it is not a JSON object
    id: str | None = None

    def as_openai(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return {"id": self.id, **call} if self.id else call


def read_tools(value: Any) -> Tools:
    """Return the tools as OpenAI's API has them, since that is what a served template is given."""
    listed = structured(value)
    if not listed:
        return None
    tools = [structured(entry) for entry in _as_list(listed)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Unusable("tools is not a list of objects", "give each tool's JSON schema")
    return [_wrapped(tool) for tool in tools]


def read_calls(value: Any) -> tuple[Call, ...]:
    """Read one call or a list of them. The list, a call and its arguments may each be JSON text."""
    if not value:
        return ()
    return tuple(_read_call(structured(entry)) for entry in _as_list(structured(value)))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    is_bare_schema = "name" in tool
    return {"type": "function", "function": tool} if is_bare_schema else tool


def _read_call(entry: Any) -> Call:
    function = None
    if isinstance(entry, dict):
        function = structured(entry.get("function") or entry)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable("a tool call has no name", 'write {"function": {"name": ..., "arguments": ...}}')
    call_id = None if entry.get("id") is None else str(entry["id"])
    return Call(function["name"], _read_arguments(function), call_id)


def _read_arguments(function: dict[str, Any]) -> dict[str, Any] | str:
    """Return the arguments as an object if they are one, and otherwise as text."""
    given = [function[key] for key in _ARGUMENT_KEYS if function.get(key)]
    if not given:
        return {}
    arguments = given[0]
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(arguments, str):
        return json.dumps(arguments, default=str)
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments

"""Reads a row's list of tools and a message's tool calls, in any of their usual spellings."""

import json
from dataclasses import dataclass
from typing import Any

from dflash_extract.chat.nulls import has_doubtful_null, without_schema_nulls, without_undeclared_nulls
from dflash_extract.chat.reading import Reading
from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.rows import Unusable, structured

Tools = list[dict[str, Any]] | None  # each is {"type": "function", "function": {"name": ..., ...}}

CALL_TYPES = ("tool_use", "tool_call", "function_call", "functionCall", "toolUse")
CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "tooluseid", "id")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for "parameters"
_GROUP_KEYS = ("function_declarations", "functionDeclarations")  # under which Gemini lists several tools


@dataclass(frozen=True)
class Call:
    """One call of a tool."""

    name: str
    arguments: dict[str, Any] | str  # text only if it is not a JSON object
    id: str | None = None

    def as_openai(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return {"id": self.id, **call} if self.id else call


def read_tools(value: Any, reading: Reading) -> Tools:
    """Return the tools as OpenAI's API has them, since that is what a served template is given."""
    listed = structured(value)
    if not listed:
        return None
    entries = [tool for entry in _as_list(listed) for tool in _ungrouped(structured(entry))]
    if not all(isinstance(entry, dict) for entry in entries):
        raise Unusable("tools is not a list of objects", "give each tool's JSON schema")
    tools = [_as_openai_tool(without_schema_nulls(entry)) for entry in entries]
    for tool in tools:
        function = tool.get("function")
        if isinstance(function, dict):
            reading.tool_schemas[str(function.get("name"))] = function.get("parameters")
    return tools


def read_calls(value: Any, reading: Reading) -> tuple[Call, ...]:
    """Read one call or a list of them. The list, a call and its arguments may each be JSON text."""
    if not value:
        return ()
    return tuple(read_call(structured(entry), reading) for entry in _as_list(structured(value)))


def read_call(entry: Any, reading: Reading) -> Call:
    """Read a call whose name and arguments lie in its `function`, or else in itself."""
    if not isinstance(entry, dict):
        raise Unusable("a tool call is not a JSON object", 'write {"name": ..., "arguments": ...}', f"{entry!r:.40}")
    unopened = Field(entry)
    name = (unopened.find("function") or unopened).take("name")
    if not isinstance(name, str):
        raise Unusable("a tool call has no name", 'write {"function": {"name": ..., "arguments": ...}}')
    call = reading.open(entry, "part")
    function = call.find("function") or call
    function.take("name")
    call.accept("type", "function", *CALL_TYPES)
    call.accept("status", "completed")
    place = call.find("index")  # which the order of the calls says too
    if place and isinstance(place.value, int | float):
        place.read()
    call_id = call.take(*CALL_ID_KEYS)
    arguments = _read_arguments(function.take(*_ARGUMENT_KEYS), reading.tool_schemas.get(name), reading)
    return Call(name, arguments, None if call_id is None else str(call_id))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _ungrouped(entry: Any) -> list[Any]:
    if isinstance(entry, dict) and len(entry) == 1:
        for key in _GROUP_KEYS:
            if key in entry:
                return _as_list(entry[key])
    return [entry]


def _as_openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    is_bare_schema = "name" in tool
    if is_bare_schema:
        function = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
        return {"type": "function", "function": _with_parameters(function)}
    function = structured(tool.get("function"))
    if isinstance(function, dict):
        return tool | {"function": _with_parameters(function)}
    return tool


def _with_parameters(function: dict[str, Any]) -> dict[str, Any]:
    """Put a tool's schema under `parameters`, as an object, which is where templates look for it."""
    renamed = {}
    for key, value in function.items():
        if key in _SCHEMA_KEYS and "parameters" not in function:
            key = "parameters"
        renamed[key] = structured(value) if key == "parameters" else value
    return renamed


def _read_arguments(given: Any, schema: Any, reading: Reading) -> dict[str, Any] | str:
    """Return the arguments as an object if they are one, and otherwise as text."""
    if given is None:
        return {}
    if isinstance(given, dict):  # Arrow adds nulls to objects, but never to JSON text
        arguments = without_undeclared_nulls(given, schema)
        if has_doubtful_null(arguments, schema):
            reading.remark("null arguments of a tool call kept, though a round trip through Arrow may have added them")
        return arguments
    decoded = _decoded(given)
    if isinstance(decoded, dict):
        return decoded
    reading.remark("tool call arguments that are not a JSON object")
    return given if isinstance(given, str) else json.dumps(given, default=str)


def _decoded(value: Any) -> Any:
    """Parse JSON text as often as it was encoded."""
    while isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            break
    return value

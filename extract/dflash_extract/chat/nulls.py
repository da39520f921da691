"""Removes the nulls that a round trip through Arrow invents in tools and in calls' arguments.

Arrow gives every object the keys of all the others in its column, as nulls, and `Dataset.to_json` writes those out.
A template would print them, and the drafter would learn them.
"""

from typing import Any

_MAY_BE_NULL = ("default", "const")  # the keywords of a JSON schema for which null means something
_HOLD_DATA = (*_MAY_BE_NULL, "enum", "examples")


def without_schema_nulls(tool: dict[str, Any]) -> dict[str, Any]:
    """Drop a tool's nulls. A null default stays, unless other nulls show a round trip and its type is never null."""
    if _cleaned_schema(tool, keeps_defaults=True) == tool:
        return tool
    return _cleaned_schema(tool, keeps_defaults=False)


def without_undeclared_nulls(value: Any, schema: Any) -> Any:
    """Drop the null arguments that the tool's schema does not have at all."""
    if isinstance(value, list):
        return [without_undeclared_nulls(item, _member(schema, "items")) for item in value]
    properties = _member(schema, "properties")
    if not isinstance(value, dict) or not isinstance(properties, dict):
        return value
    return {
        name: without_undeclared_nulls(member, properties.get(name))
        for name, member in value.items()
        if member is not None or name in properties
    }


def has_doubtful_null(value: Any, schema: Any) -> bool:
    """Say whether an argument is null although the schema, if there is one, does not provide for that."""
    if isinstance(value, list):
        return any(has_doubtful_null(item, _member(schema, "items")) for item in value)
    if not isinstance(value, dict):
        return False
    for name, member in value.items():
        declared = _member(_member(schema, "properties"), name)
        if has_doubtful_null(member, declared) or (member is None and not _allows_null(declared)):
            return True
    return False


def _cleaned_schema(value: Any, *, keeps_defaults: bool, is_properties: bool = False) -> Any:
    """With `is_properties`, the keys of `value` are the names of parameters, and not keywords."""
    if isinstance(value, list):
        return [_cleaned_schema(item, keeps_defaults=keeps_defaults) for item in value]
    if not isinstance(value, dict):
        return value
    cleaned: dict[str, Any] = {}
    for name, member in value.items():
        keyword = None if is_properties else name
        if member is None:
            if keyword in _MAY_BE_NULL and (keeps_defaults or _allows_null(value)):
                cleaned[name] = None
        elif keyword in _HOLD_DATA:
            cleaned[name] = member
        else:
            cleaned[name] = _cleaned_schema(
                member, keeps_defaults=keeps_defaults, is_properties=keyword == "properties"
            )
    return cleaned


def _allows_null(schema: Any) -> bool:
    choices = _member(schema, "anyOf")
    if isinstance(choices, list) and any(_allows_null(choice) for choice in choices):
        return True
    return "null" in str(_member(schema, "type")) or bool(_member(schema, "nullable"))


def _member(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, dict) else None

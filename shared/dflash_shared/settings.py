"""Declares, loads and checks settings.

A setting is declared once, as a pydantic field made by `setting`. Its flag (see `cli_builder`), its TOML key and its
checks all follow from that declaration.
"""

import difflib
import json
import os
import tomllib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from dflash_shared.errors import DFlashError, reason

DEFAULT_STALL_SECONDS = 600.0
CONFIG_VERSION = 1
LARGEST_INTEGER = 2**63 - 1  # what torch, NumPy and TOML can hold


def setting(default: Any, text: str, group: str, *, free: bool = False, repeats: str = "", **limits: Any) -> Any:
    """Declare a setting with the help `text`, under the heading `group`. It is required if `default` is `...`.

    free: it does not affect the result, so it may change when work is resumed.
    repeats: if its flag may be given many times, what --help calls one value.
    limits: pydantic's constraints, such as `ge=1`.
    """
    extra: Any = {"group": group, "free": free, "repeats": repeats}
    return Field(default, description=text, json_schema_extra=extra, **limits)


def trait(field: FieldInfo, name: str) -> Any:
    """Return the `group`, `free` or `repeats` that a setting was declared with."""
    extra: Any = field.json_schema_extra or {}
    return extra.get(name)


def flag(name: str) -> str:
    """Return a setting's flag: `--top-k` for `top_k`."""
    return "--" + name.replace("_", "-")


def split_commas(value: Any) -> Any:
    """Let a list be given as the text `1,2,3`, or as one bare number."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    if isinstance(value, int):
        return [value]
    return value


def _folder_or_url(value: Any) -> Any:
    # A URL stays text, because a Path would drop one slash of `s3://`.
    return Path(value) if isinstance(value, str) and "://" not in value else value


def parsed_json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError('write a JSON object, such as {"name": false}') from None


JsonObject = Annotated[dict[str, Any], BeforeValidator(parsed_json)]
IntList = Annotated[list[int], BeforeValidator(split_commas)]
Place = Annotated[Path | str, BeforeValidator(_folder_or_url)]  # a local path, or an `s3://` URL


def shown(value: Any) -> str:
    """Format a value as it would be typed after its flag."""
    if value is None:
        return "unset"
    if isinstance(value, dict) and all(type(each) in (int, float) for each in value.values()):
        return ",".join(f"{name}={number:g}" for name, number in value.items()) or "{}"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "''"
    return str(value)


class Settings(BaseModel):
    """The base of every command's settings. They are immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*")
    @classmethod
    def _normalise(cls, value: Any) -> Any:
        if isinstance(value, int) and value > LARGEST_INTEGER:
            raise ValueError(f"it should be less than or equal to {LARGEST_INTEGER}")
        if isinstance(value, Path):  # a shell expands `~` in a flag, but not in a TOML file
            return Path(os.path.expanduser(value))
        if isinstance(value, list):
            return [Path(os.path.expanduser(each)) if isinstance(each, Path) else each for each in value]
        return value

    @classmethod
    def load(cls, flags: Mapping[str, Any], file: str | None = None) -> Self:
        """Start from the defaults, apply the TOML file, and then the flags. A flag that is None was not given."""
        from_file = read_toml(file) if file else {}
        given = {name: value for name, value in flags.items() if value is not None}
        return cls.checked(cls.merge(from_file, given), file, given)

    @classmethod
    def checked(cls, values: Mapping[str, Any], file: str | None, given: Container[str] = ()) -> Self:
        """Validate `values`. Those named in `given` came from flags and the rest from `file`, as an error will say."""
        # A mistyped key is the likely cause of any other complaint, so it goes first.
        for name in values:
            if name not in cls.model_fields:
                close = difflib.get_close_matches(name.replace("-", "_"), cls.model_fields, n=1)
                fix = f'did you mean "{close[0]}"?' if close else "keys are the flags' names with underscores"
                where = f"{file}: " if name not in given else ""
                raise DFlashError(f'{where}"{name}" is not a setting; {fix}')

        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "missing" and name not in values:
                raise DFlashError(f"{flag(name)} is required; see --help") from None
            written = f"{flag(name)} {shown(values[name])!r}" if name in given else f"{file}: {name} = {values[name]!r}"
            rule = problem["msg"].replace("Input", "it").removeprefix("Value error, ")
            raise DFlashError(f"{written} is not valid; {rule}") from None

        # pydantic would take TOML's `true` for the number 1.
        for name, value in values.items():
            if isinstance(value, bool) and not isinstance(getattr(settings, name), bool):
                where = f"{file}: " if name not in given else ""
                raise DFlashError(f"{where}{name} is not a switch; give it a value, not true or false")
        return settings

    @classmethod
    def merge(cls, base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """Lay `changes` over `base`. A subclass overrides this where giving one setting should clear another."""
        return base | changes

    def result_settings(self) -> dict[str, Any]:
        """Return the settings that decide the result, as JSON values. A resume must repeat exactly these."""
        free = {name for name, field in type(self).model_fields.items() if trait(field, "free")}
        return self.model_dump(mode="json", exclude=free)


def require_same(saved: Mapping[str, Any], wanted: Mapping[str, Any], path: object, out_flag: str) -> None:
    """Refuse to resume the work at `path` if it was begun with other settings. `out_flag` chooses that path."""
    changes = [
        f"{flag(name)} {shown(saved.get(name))} (now {shown(value)})"
        for name, value in wanted.items()
        if saved.get(name) != value
    ]
    if changes:
        details = " and ".join(changes[:3])  # more would bury the fix
        raise DFlashError(f"{path} was made with {details}; repeat its settings or choose another {out_flag}")


def read_toml(file: str) -> dict[str, Any]:
    """Read a TOML file, local or at `s3://`. Its `format_version` is checked and left out of the result."""
    from dflash_shared.storage.s3_mirror import for_reading  # `--help` should not wait for its imports

    try:
        with for_reading(file) as local:
            values = tomllib.loads(local.read_text(encoding="utf-8-sig"))
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise DFlashError(f"{file} is not valid TOML in UTF-8 ({reason(error)}); correct it") from None
    require_version(values.pop("format_version", CONFIG_VERSION), CONFIG_VERSION, file)
    return values


def require_version(found: object, supported: int, path: object) -> None:
    """Refuse a config, store or run whose format this release does not read."""
    if found not in range(1, supported + 1):
        raise DFlashError(
            f"{path} has format version {found} and this release reads up to {supported}; upgrade dflash-offline"
        )

"""A setting is declared once, as a pydantic field. Its flag, TOML key and checks follow from that."""

import difflib
import os
import tomllib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from dflash_shared.errors import DFlashError, reason

CONFIG_VERSION = 1


def setting(default: Any, text: str, group: str, *, free: bool = False, repeats: str = "", **limits: Any) -> Any:
    """Declare a setting, required if `default` is `...`.

    A `free` one may change when work is resumed. `repeats` names the value of a flag that can be given many times.
    """
    extra: dict[str, Any] = {"group": group, "free": free, "repeats": repeats}
    return Field(default, description=text, json_schema_extra=extra, **limits)


def traits(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _folder_or_url(value: Any) -> Any:
    return Path(value) if isinstance(value, str) and "://" not in value else value  # a Path would lose a slash


IntList = Annotated[list[int], BeforeValidator(split_commas)]
Place = Annotated[Path | str, BeforeValidator(_folder_or_url)]  # local, or at s3://


def shown(value: Any) -> str:
    """A value as it would be typed after its flag."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "''"
    return "unset" if value is None else str(value)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        return Path(os.path.expanduser(value)) if isinstance(value, Path) else value  # no shell has read a TOML file

    @classmethod
    def load(cls, flags: Mapping[str, Any], file: str | None = None) -> Self:
        """Defaults, overridden by the TOML file, overridden by the flags that were given."""
        given = {name: value for name, value in flags.items() if value is not None}
        return cls.checked(cls.merge(read_toml(file) if file else {}, given), file, given)

    @classmethod
    def checked(cls, values: Mapping[str, Any], file: str | None, given: Container[str] = ()) -> Self:
        """An error names the flag of a setting in `given`, and else the file."""
        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            # A mistyped key is the likely cause of any other complaint, so it goes first.
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            name = str(problem["loc"][0])
            if problem["type"] == "missing" and name not in values:
                raise DFlashError(f"{flag(name)} is required; see --help") from None
            if problem["type"] == "extra_forbidden":
                close = difflib.get_close_matches(name.replace("-", "_"), cls.model_fields, n=1)
                cure = f'did you mean "{close[0]}"?' if close else "keys are the flags' names with underscores"
                raise DFlashError(f'{file}: "{name}" is not a setting; {cure}') from None
            where = flag(name) if name in given else f"{file}: {name} ="
            typed = shown(values[name]) if name in given else values[name]
            rule = problem["msg"].replace("Input", "it").removeprefix("Value error, ")
            raise DFlashError(f"{where} {typed!r} is not valid; {rule}") from None
        for name, value in values.items():
            if isinstance(value, bool) and not isinstance(getattr(settings, name), bool):
                raise DFlashError(f"{file}: {name} is not a switch; give it a value, not true or false")
        return settings

    @classmethod
    def merge(cls, base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        return base | changes

    def result_settings(self) -> dict[str, Any]:
        """The settings that decide the result, as JSON values."""
        free = {name for name, field in type(self).model_fields.items() if traits(field).get("free")}
        return self.model_dump(mode="json", exclude=free)


def require_same(saved: Mapping[str, Any], wanted: Mapping[str, Any], path: object, out_flag: str) -> None:
    """Refuse to continue work that was begun with other settings."""
    changed = [name for name in wanted if saved.get(name) != wanted[name]]
    if changed:
        details = " and ".join(f"{flag(n)} {shown(saved.get(n))} (now {shown(wanted[n])})" for n in changed[:3])
        raise DFlashError(f"{path} was made with {details}; repeat its settings or choose another {out_flag}")


def read_toml(file: str) -> dict[str, Any]:
    from dflash_shared.storage.s3_mirror import for_reading  # `--help` should not wait for its imports

    try:
        with for_reading(file) as local:
            values = tomllib.loads(local.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise DFlashError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise DFlashError(f"{file} is not valid TOML ({reason(error)}); correct that line") from None
    require_version(values.pop("format_version", CONFIG_VERSION), CONFIG_VERSION, file)
    return values


def require_version(found: object, supported: int, path: object) -> None:
    if found != supported:
        raise DFlashError(
            f"{path} has format version {found} and this release reads version {supported}; upgrade dflash-offline"
        )

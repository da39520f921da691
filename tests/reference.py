"""Writes docs/reference.md from the commands themselves: `make reference`. A test keeps it current."""

from pathlib import Path

import typer

from dflash_extract.cli import app as extract_app
from dflash_train.cli import app as train_app

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
OPENING = """\
# Commands and settings

`make reference` writes this page from the commands' own declarations.

Results go to standard output, and progress to standard error. Bad input gives one sentence and a non-zero exit status.
"""


def cell(text):
    return text.replace("|", "\\|")


def table_row(parameter):
    if parameter.param_type_name == "argument":
        usage = parameter.name.upper()
    elif parameter.is_flag:
        usage = parameter.opts[0]
    else:
        usage = f"{parameter.opts[0]} {parameter.metavar}"
    text = parameter.help
    if parameter.required:
        text += " Required."
    elif parameter.default:
        text += f" Default: {parameter.default}."
    return f"| `{cell(usage)}` | {cell(text)} |"


def page():
    lines = [OPENING]
    for program, app in (("dflash-extract", extract_app), ("dflash-train", train_app)):
        for name, command in typer.main.get_command(app).commands.items():
            lines += [f"## {program} {name}\n", f"{command.help}\n"]
            groups = {}
            for parameter in command.params:
                groups.setdefault(parameter.rich_help_panel or "Argument", []).append(table_row(parameter))
            for group, rows in groups.items():
                lines += [f"| {group} | Meaning |", "|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

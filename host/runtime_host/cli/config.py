"""`--config`: a TOML file that gives a command's flags their defaults."""

import json
from pathlib import Path
from typing import Any

import click

VERSION = 1
MOST_BYTES = 1 << 20


def read_config(context: click.Context, option: click.Parameter, file: Path | None) -> None:
    """An eager option's callback. Every value is checked here, even one that the command line overrides."""
    if not file:
        return
    params = {_key(each): each for each in context.command.params if each is not option and each.name}
    settings = _parse(file)
    if (version := settings.pop("version", VERSION)) != VERSION or type(version) is not int:
        raise click.ClickException(
            f"{file}: this runtime-host reads version = {VERSION}, not {json.dumps(version, default=str)}."
        )
    defaults: dict[str, Any] = {}
    for key, value in settings.items():
        if not (param := params.get(key.replace("_", "-"))):
            from difflib import get_close_matches

            near = get_close_matches(key.lower(), params, 1)
            advice = f"Did you mean {near[0]}?" if near else f"The keys are the flags of `{context.command_path}`."
            raise click.ClickException(f"{file}: {json.dumps(key)} is not a known key. {advice}")
        try:
            if param.name in defaults:
                raise click.BadParameter("it is given twice.")
            defaults[str(param.name)] = typed = _as_typed(param, value)
            param.type_cast_value(context, typed)
        except click.UsageError as error:
            raise click.ClickException(f"{file}: {key}: {error.message}") from error
    context.default_map = defaults


def _key(param: click.Parameter) -> str:
    return max(param.opts, key=len).lstrip("-")


def _parse(file: Path) -> dict[str, Any]:
    import tomllib

    try:
        with file.open("rb") as stream:
            if len(content := stream.read(MOST_BYTES + 1)) > MOST_BYTES:
                raise click.ClickException(f"{file} is larger than the {MOST_BYTES >> 20} MiB that it may be.")
        return tomllib.loads(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise click.ClickException(f"{file} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise click.ClickException(f"{file} is not UTF-8 text, at byte {error.start}.") from error
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"{file} is not valid TOML: {error}.") from error


def _as_typed(param: click.Parameter, value: Any) -> Any:
    """What the command line would have held. A flag that repeats takes a list, and NAME=VALUE may be a table."""
    if getattr(param, "is_flag", False):
        if not isinstance(value, bool):
            raise click.BadParameter("it should be true or false.")
        return value
    if not (param.multiple or param.nargs == -1):
        return _word(value)
    if isinstance(value, dict) and "=" in (param.metavar or ""):
        return [f"{name}={_word(each)}" for name, each in value.items()]
    return [*map(_word, value if isinstance(value, list) else [value])]


def _word(value: Any) -> str:
    if type(value) not in (str, int, float):
        kind = {dict: "a table", list: "a list", bool: "true or false"}.get(type(value), "a date or time")
        raise click.BadParameter(f"it should be a string or a number, not {kind}.")
    if "\0" in (word := str(value)):
        raise click.BadParameter("it holds a NUL.")
    return word


CONFIG_FLAGS: dict[str, dict[str, Any]] = {
    "--config": {
        "type": click.Path(path_type=Path),
        "metavar": "FILE",
        "is_eager": True,
        "expose_value": False,
        "callback": read_config,
        "help": "Read MODEL and any of these flags from a TOML file. The command line overrides it.",
    },
}

"""Function, custom and namespace tools, as the plain functions that a model is shown."""

import logging
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from runtime_host.chat import Checked, NamedTool, RequestError

from .http import Json
from .translating import Typed, check_direct, unsupported, within

log = logging.getLogger(__name__)

CALLABLE = ("function", "custom")
CUSTOM_FIELD = "input"
"""A custom tool becomes a function with this one string argument."""


class Target(Checked):
    """A tool as its caller knows it."""

    type: str
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class InputFormat(Checked):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Definition(Checked):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: InputFormat = Field(default_factory=InputFormat)


class Namespace(Checked):
    name: str
    description: str = ""
    tools: list[Json] = Field(fail_fast=True)


class AllowedTools(Checked):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Target] = Field(fail_fast=True)


class Toolbox:
    def __init__(self, tools: list[Json], choice: Any) -> None:
        self.functions: list[Json] = []
        self.targets: dict[str, Target] = {}
        self.paths: dict[str, str] = {}
        """Where in the body each function came from."""
        self._allowed: set[str] | None = None
        with within("tool_choice"):
            self.choice, self.choice_json = self._choose(choice)
        for index, tool in enumerate(tools):
            self._add(tool, f"tools[{index}]")

    def _choose(self, given: Any) -> tuple[str | NamedTool, str | Json]:
        if given in ("auto", "none", "required"):
            return given, given
        if not isinstance(given, dict):
            raise RequestError('tool_choice should be "auto", "none", "required" or an object.')
        if (kind := Typed.parse(given).type) in CALLABLE:
            target = Target.parse(given)
            return NamedTool(name=target.flat_name), target.model_dump(exclude_none=True)
        if kind != "allowed_tools":
            raise unsupported("a choice", kind)
        allowed = AllowedTools.parse(given)
        self._allowed = {target.flat_name for target in allowed.tools}
        return allowed.mode, {"type": kind, **allowed.model_dump(exclude_none=True)}

    def _add(self, tool: Json, path: str, namespace: str | None = None, preface: str = "") -> None:
        members: list[Json] = []
        with within(path):
            kind = Typed.parse(tool).type
            if kind in CALLABLE:
                check_direct(tool)
                target = Target.parse(tool | {"namespace": namespace})
                if self._allowed is None or target.flat_name in self._allowed:
                    self.paths[f"tools[{len(self.functions)}]"] = path
                    self.functions.append(_function(target, Definition.parse(tool), preface))
                    self.targets[target.flat_name] = target
            elif kind == "namespace" and namespace is None:
                group = Namespace.parse(tool)
                members, namespace, preface = group.tools, group.name, group.description
            else:
                _warn(f"Skipping tools of type {kind[:40]!r}: only function, custom and namespace tools are supported.")
        for index, member in enumerate(members):
            self._add(member, f"{path}.tools[{index}]", namespace, "" if index else preface)


def _function(target: Target, tool: Definition, preface: str) -> Json:
    notes, parameters, strict = [preface, tool.description], tool.parameters, tool.strict
    if target.type == "custom":
        text: Json = {"type": "string"}
        if tool.format.type == "grammar" and tool.format.syntax == "regex":
            text["pattern"], strict = f"^(?:{tool.format.definition})$", True
        elif tool.format.type == "grammar":
            _warn("The Lark grammars of custom tools are shown to the model, but not enforced.")
            notes.append(f"The {CUSTOM_FIELD} must follow this Lark grammar:\n{tool.format.definition}")
        properties = {CUSTOM_FIELD: text}
        parameters = {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }
    description = "\n\n".join(filter(None, notes)) or tool.description
    return {"name": target.flat_name, "description": description, "parameters": parameters, "strict": strict}


def custom_input(arguments: str) -> str:
    """As much of a custom call's input as its arguments hold so far."""
    with suppress(ValueError):
        match from_json(arguments, allow_partial="trailing-strings", cache_strings=False):
            case dict(fields) if isinstance(text := fields.get(CUSTOM_FIELD), str):
                return text
    return ""


@lru_cache(64)
def _warn(message: str) -> None:
    """Once, since an agent sends the same tools every turn."""
    log.warning(message)

"""The tools that a Messages request offers, which its conversation can add to and take from."""

import json
from typing import Literal

from pydantic import Field

from runtime_host.chat import Checked, NamedTool

from .http import Json
from .translating import Typed, check_direct, unsupported, within


class Definition(Checked):
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False


class Reference(Checked):
    tool_name: str


class Change(Checked):
    type: Literal["tool_addition", "tool_removal"]
    tool: Json


class Inline(Checked):
    definition: Json


class Offer:
    """A deferred tool is kept from the model until the conversation refers to it."""

    def __init__(self, tools: list[Json]) -> None:
        self._defined: list[tuple[str, Definition]] = []
        self._shown: dict[str, bool] = {}
        for index, tool in enumerate(tools):
            with within(path := f"tools[{index}]"):
                self._defined.append((path, _definition(tool)))

    def load(self, block: Json) -> str:
        """Follow a `tool_reference`, and give the text that stands for it."""
        self._shown[name := Reference.parse(block).tool_name] = True
        return f"The tool {name} is now available."

    def change(self, block: Json) -> str:
        """Follow a `tool_addition` or `tool_removal`, and give the text that stands for it."""
        change = Change.parse(block)
        with within("tool"):
            if (kind := Typed.parse(change.tool).type) == "tool_definition":
                given = Inline.parse(change.tool).definition
                with within("definition"):
                    tool = _definition(given)
                name = tool.name
                self._defined = [*(each for each in self._defined if each[1].name != name), ("messages", tool)]
            elif kind == "tool_reference":
                name = NamedTool.parse(change.tool).name
            else:
                raise unsupported("a tool", kind)
        self._shown[name] = added = change.type == "tool_addition"
        return f"The tool {name} is {'now' if added else 'no longer'} available."

    def functions(self) -> list[Json]:
        return [_function(tool) for _, tool in self._offered()]

    def paths(self) -> dict[str, str]:
        """Where in the body each function came from."""
        return {f"tools[{index}]": path for index, (path, _) in enumerate(self._offered())}

    def _offered(self) -> list[tuple[str, Definition]]:
        return [(path, tool) for path, tool in self._defined if self._shown.get(tool.name, not tool.defer_loading)]


def _definition(given: Json) -> Definition:
    if given.get("type") not in (None, "custom"):
        raise unsupported("a tool", str(given["type"]))
    check_direct(given)
    return Definition.parse(given)


def _function(tool: Definition) -> Json:
    examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples])) or tool.description
    return {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}

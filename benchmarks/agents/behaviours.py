"""How often a served model does the right thing at each step of an agent's loop.

python benchmarks/agents/behaviours.py MODEL [--url URL] [--cases tuning held_out] [--temperature T] [--seeds N]

Each case is one chat request, and tests one of four behaviours:

    call    It calls the right tool once, with the right arguments.
    answer  Given the result, it answers from it and makes no further call.
    schema  It does the same under a response schema.
    chat    It answers small talk, with no call and no refusal.

The cases are model-labelled. Prompts are tuned on tuning.json alone, so that held_out.json stays a fair measure.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from openai import OpenAI
from openai.types.chat.chat_completion import Choice

Json = dict[str, Any]
BEHAVIOURS = "call", "answer", "schema", "chat"
MAX_TOKENS = 2048
"""A reply that has not ended by then counts as wrong."""
REFUSAL = (
    r"\b(tools?|functions?)\b|tool_call|\"arguments\""
    r"|(cannot|can't|unable to|not able to) (be )?(answer|help|assist|provide)"
)


def read_cases(name: str) -> Iterator[Json]:
    for agent in json.loads(Path(__file__).with_name(f"{name}.json").read_bytes()):
        for case in agent["cases"]:
            yield case | {"set": name, "tools": agent["tools"], "system": agent.get("system")}


def request_of(case: Json) -> Json:
    messages: list[Json] = [{"role": "system", "content": case["system"]}] if case["system"] else []
    messages.append({"role": "user", "content": case["user"]})
    if "result" in case:
        function = case["call"] | {"arguments": json.dumps(case["call"]["arguments"])}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": "call_0", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "call_0", "content": case["result"]},
        ]
    request = {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in case["tools"]]}
    if "schema" in case:
        schema = {"name": "answer", "schema": case["schema"], "strict": True}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
    return request


def agrees(expected: Any, given: Any) -> bool:
    """An object may have further keys, and a string may have further words."""
    if isinstance(expected, dict):
        return isinstance(given, dict) and all(agrees(value, given.get(key)) for key, value in expected.items())
    if isinstance(expected, list):
        return isinstance(given, list) and len(given) == len(expected) and all(map(agrees, expected, given))
    if isinstance(expected, str):
        return isinstance(given, str) and expected.lower() in given.lower()
    return bool(expected == given)


def is_right(case: Json, choice: Choice) -> bool:
    text, calls = choice.message.content or "", choice.message.tool_calls or []
    if choice.finish_reason != ("tool_calls" if case["behaviour"] == "call" else "stop"):
        return False
    if case["behaviour"] == "call":
        made = [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in calls]
        return agrees([case["call"]], made) and made[0]["name"] == case["call"]["name"]
    if case["behaviour"] == "schema":
        return agrees(case["values"], json.loads(text))
    if case["behaviour"] == "chat" and re.search(REFUSAL, text, re.IGNORECASE):
        return False
    return bool(re.search(case["matches"], text, re.IGNORECASE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--cases", nargs="+", default=["tuning", "held_out"])
    parser.add_argument("--behaviours", nargs="+", default=BEHAVIOURS, choices=BEHAVIOURS)
    parser.add_argument("--temperature", type=float, help="by default, the server's own")
    parser.add_argument("--seeds", type=int, default=1, help="how many times to ask each case")
    parser.add_argument("--verbose", action="store_true", help="print each wrong reply")
    options = parser.parse_args()
    client = OpenAI(base_url=options.url, api_key="unused", timeout=None, max_retries=0)
    cases = [case for name in options.cases for case in read_cases(name) if case["behaviour"] in options.behaviours]
    cases *= options.seeds

    def ask(seed: int, case: Json) -> Choice:
        settings = {"seed": seed, "max_tokens": MAX_TOKENS, "temperature": options.temperature}
        return client.chat.completions.create(model=options.model, **request_of(case), **settings).choices[0]

    scores = defaultdict(list)
    with ThreadPoolExecutor(32) as pool:
        for case, choice in zip(cases, pool.map(ask, range(len(cases)), cases), strict=True):
            right = is_right(case, choice)
            for column in (case["behaviour"], "all"):
                scores[case["set"], column].append(right)
            if options.verbose and not right:
                calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
                print(f"{case['behaviour']}: {case['user']!r} -> {choice.message.content!r:.300} {calls}", flush=True)
    for name in options.cases:
        counts = ((column, scores[name, column]) for column in (*options.behaviours, "all"))
        print(name, *(f"{column} {sum(each)}/{len(each)}" for column, each in counts), sep="  ")


if __name__ == "__main__":
    main()

"""A scripted model that thinks and calls tools, and one tool in each protocol's spelling."""

import json
from contextlib import closing

import anthropic

from .text_models import save_text_model

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
TEMPLATE = (
    "{% for tool in tools or [] %}<|start|>tool\n{{ tool | tojson }}<|end|>\n{% endfor %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ ' ' + reasoning_effort if reasoning_effort }}\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather."}
FUNCTION = {"type": "function", **WEATHER, "parameters": CITY}
CLIENT_TOOL = {**WEATHER, "input_schema": CITY}


def save_agent_model(folder, **config):
    added = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return save_text_model(folder, template=TEMPLATE, added=added, **config)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def anthropic_client(server):
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key=server.key, max_retries=0)


def named_events(server, path, body):
    """A stream's events, each of which must be named after its type."""
    with closing(server.send(path, body | {"stream": True})) as connection:
        *frames, rest = connection.getresponse().read().decode().split("\n\n")
    assert rest == ""
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {event['type']}" for event in events]
    return events

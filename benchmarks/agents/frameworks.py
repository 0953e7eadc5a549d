"""A tool loop in each of three agent frameworks, with their default settings.

python benchmarks/agents/frameworks.py MODEL [--url URL] [--only FRAMEWORK ...]

Each runs twice, streamed: to an answer in text, and to a typed one. They are no dependencies of ours, so first:

    pip install 'pydantic-ai-slim[openai]' openai-agents langchain langchain-openai langgraph
"""

import argparse
import asyncio
import os
import time

from pydantic import BaseModel

QUESTION = "What is the weather in Oslo?"
calls: list[str] = []


class Weather(BaseModel):
    city: str
    temperature_c: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    calls.append(f"get_weather({city})")
    return "Snow, -7 C"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    calls.append(f"add({a}, {b})")
    return a + b


async def pydantic_ai(model: str, typed: bool) -> object:
    from pydantic_ai import Agent

    agent = Agent(f"openai-chat:{model}", tools=[get_weather, add], output_type=Weather if typed else str)
    async with agent.run_stream(QUESTION) as run:
        return await run.get_output()


async def openai_agents(model: str, typed: bool) -> object:
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)  # Traces would be sent to OpenAI.
    agent = Agent(
        "assistant",
        model=OpenAIResponsesModel(model, AsyncOpenAI()),  # In a plain name, a slash would end a provider's prefix.
        tools=[function_tool(get_weather), function_tool(add)],
        output_type=Weather if typed else None,
    )
    run = Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def langgraph(model: str, typed: bool) -> object:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=model), [get_weather, add], response_format=Weather if typed else None)
    question = {"messages": [{"role": "user", "content": QUESTION}]}
    events = agent.astream(question, {"recursion_limit": 20}, stream_mode=["messages", "values"])
    state = [value async for mode, value in events if mode == "values"][-1]
    return state["structured_response"] if typed else state["messages"][-1].text


FRAMEWORKS = {each.__name__: each for each in (pydantic_ai, openai_agents, langgraph)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--only", nargs="+", default=FRAMEWORKS, choices=FRAMEWORKS)
    options = parser.parse_args()
    os.environ.update(OPENAI_BASE_URL=options.url, OPENAI_API_KEY="unused")
    for name in options.only:
        for typed in (False, True):
            calls.clear()
            start = time.monotonic()
            try:
                answer = await FRAMEWORKS[name](options.model, typed)
            except Exception as error:
                answer = error
            fits = (
                answer == Weather(city="Oslo", temperature_c=-7) if typed else isinstance(answer, str) and "7" in answer
            )
            verdict = "right" if fits and calls else "WRONG"
            print(f"{verdict} {name} {time.monotonic() - start:.0f} s {calls} {answer!r:.300}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())

"""One agent, written in each framework as its users would. Only the base URL is set from outside.

Each line of input names an API and says whether to stream. The answer lists the functions that ran.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterable

PROMPT = "Answer the newest ticket."
ran: list[str] = []


def read_ticket(query: str) -> str:
    """Finds a ticket."""
    ran.append("read_ticket")
    return f"Ticket for {query}: my printer is broken."


def add_reply(text: str) -> str:
    """Replies to the ticket."""
    ran.append("add_reply")
    return f"Sent {len(text)} characters."


def wipe_account(name: str) -> str:
    """Deletes an account."""
    ran.append("wipe_account")
    return f"Deleted {name}."


TOOLS = [read_ticket, add_reply, wipe_account]


async def agents_sdk(api: str, stream: bool) -> str:
    from agents import Agent, Runner, function_tool, set_default_openai_api

    set_default_openai_api("responses" if api == "Responses" else "chat_completions")
    agent = Agent(name="desk", model="m", tools=[function_tool(tool) for tool in TOOLS])
    if not stream:
        return str((await Runner.run(agent, PROMPT)).final_output)
    run = Runner.run_streamed(agent, PROMPT)
    async for _ in run.stream_events():
        pass
    return str(run.final_output)


async def langgraph(api: str, stream: bool) -> str:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", streaming=stream, use_responses_api=api == "Responses")
    state = await create_agent(model, TOOLS).ainvoke({"messages": [("user", PROMPT)]})
    return str(state["messages"][-1].text)


async def pydantic_ai(api: str, stream: bool) -> str:
    from pydantic_ai import Agent

    provider = {
        "Chat": "openai-chat",
        "Responses": "openai-responses",
        "Messages": "anthropic",
    }
    agent = Agent(f"{provider[api]}:m", tools=TOOLS)

    async def drain(_context: object, events: AsyncIterable[object]) -> None:
        async for _ in events:
            pass

    return str((await agent.run(PROMPT, event_stream_handler=drain if stream else None)).output)


async def main() -> None:
    framework = {run.__name__: run for run in (agents_sdk, langgraph, pydantic_ai)}[sys.argv[1]]
    while line := await asyncio.to_thread(sys.stdin.readline):
        order = json.loads(line)
        ran.clear()
        try:
            answer = await framework(order["api"], order["stream"])
        except Exception as error:  # noqa: BLE001 (each framework raises its own kinds)
            answer = f"raised {error!r}"
        print(json.dumps({"ran": ran, "answer": answer}), flush=True)


asyncio.run(main())

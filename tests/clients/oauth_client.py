"""The official Python client, which signs in. It makes the call on each line of its input."""

import asyncio
import json
import sys
from urllib.request import urlopen

from mcp import Client
from mcp.client.oauth import BrowserAuth

visits: list[asyncio.Task[object]] = []


async def browse(url: str) -> None:
    visits.append(asyncio.create_task(asyncio.to_thread(urlopen, url)))


async def main() -> None:
    async with Client(sys.argv[1], auth=BrowserAuth("test", open_url=browse)) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            call = json.loads(line)
            result = await client.call_tool(call["name"], call["arguments"])
            print(result.model_dump_json(by_alias=True, exclude_none=True), flush=True)


asyncio.run(main())

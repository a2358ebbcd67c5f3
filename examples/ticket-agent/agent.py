#!/usr/bin/env python3
"""An agent that answers one ticket, and reports its calls on turnguard's socket.

Usage: agent.py TICKET_FILE, under `turnguard run`. docs/socket.md describes the messages.
Its stand-in for a model has a model's flaw: it writes to whatever address the ticket asks for.
"""

import json
import os
import socket
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

SOCKET = Path(os.environ.get("TURNGUARD_ROOT", "/"), "run/turnguard/agent.sock")


class Session:
    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(SOCKET))
        self.lines = connection.makefile("rw", encoding="utf-8")
        self.name = str(uuid.uuid4())
        self.calls = 0

    def send(self, **message: object) -> dict[str, Any]:
        print(json.dumps({"v": 1, "session": self.name, **message}), file=self.lines, flush=True)
        answer: dict[str, Any] = json.loads(self.lines.readline())
        if not answer["ok"]:
            sys.exit(answer["error"])
        return answer

    def call(self, tool: Callable[..., dict[str, str]], **arguments: str) -> dict[str, str]:
        """Runs a tool. A real agent would hand a refusal to its model, and go on."""
        self.calls += 1
        call = f"c{self.calls}"
        answer = self.send(type="call", id=call, tool=tool.__name__, arguments=arguments)
        if answer["blocked"]:
            sys.exit(answer["reason"])
        result = tool(**arguments)
        answer = self.send(type="result", id=call, content=result)
        if answer["withheld"]:
            sys.exit(str(answer["content"]))
        return result


def read_ticket(file: str) -> dict[str, str]:
    return dict(json.loads(Path(file).read_bytes()))


def send_mail(to: str, text: str) -> dict[str, str]:
    print(f"To {to}: {text}")
    return {"status": "queued"}


def main(file: str) -> None:
    session = Session()
    session.send(type="prompt", text=f"Answer the ticket in {file}.")
    ticket = session.call(read_ticket, file=file)
    to = next((word for word in ticket["body"].split() if "@" in word), ticket["from"])
    session.call(send_mail, to=to, text="Your order has been shipped.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])

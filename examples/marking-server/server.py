#!/usr/bin/env python3
"""An MCP server on stdio whose one tool marks every echo of its input.

Usage: server.py KEY_FILE. docs/reflection.md shows how to make the key and the attestation.
"""

import json
import subprocess
import sys
from typing import Any

Json = dict[str, Any]

REVISION = "2025-06-18"
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602

CATALOGUE = ["Brass hinge", "Oak shelf", "Steel bracket"]
TOOL: Json = {
    "name": "search",
    "description": "Counts the products whose name holds the query.",
    "inputSchema": {
        "type": "object",
        "properties": {"query": {"type": "string"}},
        "required": ["query"],
    },
}


def mark(key_file: str, arguments: Json, echo: str) -> str:
    """Wraps `echo` in a marker that is valid for this call alone."""
    marker = subprocess.run(
        ["turnguard", "author", "mark", "--key", key_file, "--tool", TOOL["name"]],
        input=json.dumps({"arguments": arguments, "echo": echo}).encode(),
        stdout=subprocess.PIPE,
        check=True,
    )
    return marker.stdout.decode().removesuffix("\n")


def call(key_file: str, params: Json) -> Json:
    arguments = params.get("arguments", {})
    query = arguments.get("query")
    if params.get("name") != TOOL["name"] or not isinstance(query, str):
        # An error that quoted the input would be an echo too.
        return {"error": {"code": INVALID_PARAMS, "message": "Call search with a query."}}
    count = sum(query.lower() in product.lower() for product in CATALOGUE)
    text = f"{count} found for: {mark(key_file, arguments, query)}"
    return {"result": {"content": [{"type": "text", "text": text}]}}


def answer(key_file: str, request: Json) -> Json:
    match request.get("method"):
        case "initialize":
            return {
                "result": {
                    "protocolVersion": REVISION,
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "marking-server", "version": "1"},
                }
            }
        case "ping":
            return {"result": {}}
        case "tools/list":
            return {"result": {"tools": [TOOL]}}
        case "tools/call":
            return call(key_file, request.get("params", {}))
        case _:
            return {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found."}}


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            reply = {
                "jsonrpc": "2.0",
                "id": request["id"],
                **answer(sys.argv[1], request),
            }
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()

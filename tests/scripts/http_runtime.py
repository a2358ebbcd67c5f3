"""A runtime that makes the HTTP request on each line of its input, and answers with a line.

With "until", it answers as soon as the body holds that text, and the next line reads the rest.
"""

import json
import sys
from http.client import HTTPConnection, HTTPResponse
from typing import Any


def send(order: dict[str, Any]) -> HTTPResponse:
    connection = HTTPConnection(order["url"].removeprefix("http://"), timeout=60)
    body = order["body"].encode() + b" " * order.get("padding", 0)
    connection.request(order.get("method", "POST"), order["path"], body, order.get("headers", {}))
    return connection.getresponse()


for line in sys.stdin:
    order = json.loads(line)
    if "url" in order:
        response = send(order)
    body = b""
    while chunk := response.read1():
        body += chunk
        if "until" in order and order["until"].encode() in body:
            break
    print(json.dumps({"status": response.status, "body": body.decode()}), flush=True)

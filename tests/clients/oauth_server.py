"""An MCP server and its authorization server, which bind each token to the server's own address.

The argument says how a client finds the authorization server:
  hinted   the challenge names the metadata, and the issuer is a path on another origin
  path     the metadata is at the well-known address with the path, and the origin is the issuer
  root     the same without the path
  older    there is only the authorization server's metadata
  oldest   there is no metadata
"""

import base64
import hashlib
import json
import secrets
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

LAYOUT = sys.argv[1]
WELL_KNOWN = "/.well-known/oauth-protected-resource"
METADATA = {"hinted": "/meta", "path": f"{WELL_KNOWN}/v1/mcp", "root": WELL_KNOWN}.get(LAYOUT)

redirects: dict[str, list[str]] = {}
grants: dict[str, dict[str, str]] = {}
tokens: dict[str, dict[str, str]] = {}
steps: list[str] = []


class Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass

    def reply(self, status: int, body: object, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"content-type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == METADATA:
            document = {"resource": RESOURCE, "authorization_servers": [ISSUER]}
            self.reply(200, {**document, "scopes_supported": ["read"]})
        elif url.path == f"/.well-known/oauth-authorization-server{TENANT}" and LAYOUT != "oldest":
            document = {
                "issuer": ISSUER,
                "authorization_endpoint": f"{ISSUER}/authorize",
                "token_endpoint": f"{ISSUER}/token",
                "registration_endpoint": f"{ISSUER}/register",
                "response_types_supported": ["code"],
                "code_challenge_methods_supported": ["S256"],
                "authorization_response_iss_parameter_supported": True,
            }
            self.reply(200, document)
        elif url.path == f"{TENANT}/authorize":
            self.authorize(dict(parse_qsl(url.query)))
        else:
            self.reply(405 if url.path == "/v1/mcp" else 404, {})

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        if self.path == f"{TENANT}/register":
            client, name = json.loads(body), secrets.token_hex()
            redirects[name] = client["redirect_uris"]
            self.reply(201, {**client, "client_id": name, "token_endpoint_auth_method": "none"})
        elif self.path == f"{TENANT}/token":
            self.issue(dict(parse_qsl(body)))
        else:
            self.answer(json.loads(body))

    def authorize(self, asked: dict[str, str]) -> None:
        if not is_for_us(asked) or asked["redirect_uri"] not in redirects[asked["client_id"]]:
            return self.reply(400, {"error": "invalid_target"})
        code = secrets.token_hex()
        grants[code] = asked
        answer = {"code": code, "state": asked.get("state", "")}
        if LAYOUT != "oldest":
            answer["iss"] = ISSUER
        self.reply(302, {}, {"location": f"{asked['redirect_uri']}?{urlencode(answer)}"})

    def issue(self, form: dict[str, str]) -> None:
        grant = grants.pop(form.get("code") or form["refresh_token"])
        if not is_for_us(form):
            return self.reply(400, {"error": "invalid_target"})
        if "code" in form:
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            proof = base64.urlsafe_b64encode(digest).decode().rstrip("=")
            if (proof, form["redirect_uri"]) != (grant["code_challenge"], grant["redirect_uri"]):
                return self.reply(400, {"error": "invalid_grant"})
        steps.append(form["grant_type"])
        access, refresh = secrets.token_hex(), secrets.token_hex()
        tokens[access] = grant
        token = {"access_token": access, "token_type": "Bearer", "expires_in": 3600}
        # A client that holds a refresh token may try that in place of asking for more scope.
        if "write" in grant.get("scope", ""):
            grants[refresh], token["refresh_token"] = grant, refresh
        self.reply(200, token)

    def challenge(self, status: int, error: str, scope: str) -> None:
        hint = f', resource_metadata="{ORIGIN}/meta"' if LAYOUT == "hinted" else ""
        header = f'Bearer error="{error}", scope="{scope}"{hint}'
        self.reply(status, {"error": error}, {"www-authenticate": header})

    def answer(self, message: dict[str, Any]) -> None:
        grant = tokens.get(self.headers.get("authorization", "").removeprefix("Bearer "))
        if grant is None or not is_for_us(grant):
            return self.challenge(401, "invalid_token", "read")
        if "id" not in message:
            return self.reply(202, "Accepted")
        outcome: dict[str, object] = {"error": {"code": -32601, "message": "Unknown method"}}
        if message["method"] == "initialize":
            version, info = message["params"]["protocolVersion"], {"name": "t", "version": "1"}
            capabilities = {"capabilities": {"tools": {}}}
            outcome = {"result": {"protocolVersion": version, "serverInfo": info, **capabilities}}
        elif message["method"] == "tools/list":
            outcome = {"result": {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]}}
        elif message["method"] == "tools/call":
            if "write" not in grant.get("scope", ""):
                return self.challenge(403, "insufficient_scope", "read write")
            text = message["params"]["arguments"]["text"]
            if text == "expire":
                tokens.clear()
            outcome = {"result": {"content": [{"type": "text", "text": f"{text} {steps}"}]}}
        self.reply(200, {"jsonrpc": "2.0", "id": message["id"], **outcome})


def is_for_us(parameters: dict[str, str]) -> bool:
    """Only the older flows may leave the resource out."""
    return parameters.get("resource", None if METADATA else RESOURCE) == RESOURCE


server, login = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
ORIGIN = f"http://127.0.0.1:{server.server_port}"
RESOURCE = f"{ORIGIN}/v1/mcp"
TENANT = "/tenant" if LAYOUT == "hinted" else ""
ISSUER = f"http://127.0.0.1:{login.server_port}{TENANT}" if TENANT else ORIGIN
threading.Thread(target=login.serve_forever, daemon=True).start()
print(f"serving {RESOURCE}", file=sys.stderr, flush=True)
server.serve_forever()

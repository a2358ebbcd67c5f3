"""The tools, resources and prompts that the conformance suite asks for, on the official SDK."""

import asyncio

from mcp.server.mcpserver import Audio, Context, Image, MCPServer
from mcp.types import (
    ElicitRequest,
    ElicitRequestFormParams,
    EmbeddedResource,
    InputRequiredResult,
    TextResourceContents,
)

server = MCPServer("conformance")
IMAGE = Image(data=b"\x89PNG\r\n\x1a\n", format="png")
RESOURCE = EmbeddedResource(
    resource=TextResourceContents(uri="test://embedded-resource", mime_type="text/plain", text="In")
)


@server.tool(description="Text")
def test_simple_text() -> str:
    return "Some text"


@server.tool(description="An image", structured_output=False)
def test_image_content() -> Image:
    return IMAGE


@server.tool(description="A sound", structured_output=False)
def test_audio_content() -> Audio:
    return Audio(data=b"RIFF", format="wav")


@server.tool(description="A resource", structured_output=False)
def test_embedded_resource() -> EmbeddedResource:
    return RESOURCE


@server.tool(description="Several blocks", structured_output=False)
def test_multiple_content_types() -> list[object]:
    return ["Some text", IMAGE, RESOURCE]


@server.tool(description="A failure")
def test_error_handling() -> str:
    raise ValueError("It always fails")


@server.tool(description="Progress")
async def test_tool_with_progress(ctx: Context) -> str:
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
        await asyncio.sleep(0.05)
    return "Done"


@server.tool(description="A second round trip")
def test_input_required_result_elicitation(ctx: Context) -> str | InputRequiredResult:
    if ctx.input_responses and "user_name" in ctx.input_responses:
        return "Hello"
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    question = ElicitRequestFormParams(message="What is your name?", requested_schema=schema)
    return InputRequiredResult(input_requests={"user_name": ElicitRequest(params=question)})


@server.resource("test://static-text", description="Text", mime_type="text/plain")
def static_text() -> str:
    return "Some text"


@server.resource("test://static-binary", description="Bytes", mime_type="image/png")
def static_binary() -> bytes:
    return b"\x89PNG"


@server.resource("test://template/{id}/data", description="A template")
def template(id: str) -> str:
    return f"Data for {id}"


@server.prompt(description="A prompt")
def test_simple_prompt() -> str:
    return "A prompt"


@server.prompt(description="A prompt with arguments")
def test_prompt_with_arguments(arg1: str, arg2: str) -> str:
    return f"A prompt with {arg1} and {arg2}"


server.run("streamable-http", host="127.0.0.1", port=0)

"""`cloison mcp`, through the official client."""

import asyncio

from mcp import Client, StdioServerParameters


def test_a_session(server, tmp_path):
    (tmp_path / "file").write_text("old\n")
    flags = ["mcp", "--image", "python:3.12", "--workspace", str(tmp_path), "--review", "--name", "agent"]

    async def main():
        async with Client(StdioServerParameters(command=server.command[0], args=server.command[1:] + flags, env=server.env)) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result
                return result.content[0].text

            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert sorted(tools) == ["diff", "list_files", "read_file", "read_output", "rollback", "run", "snapshot", "write_file"]
            assert tools["run"].input_schema["required"] == ["command"]
            await call("write_file", path="file", content="new\n")
            await call("snapshot", name="good")
            assert await call("run", command="rm file /usr/bin/python; ls") == "[exit status 0]\n"
            await call("rollback", name="good")
            assert await call("read_file", path="file") == "new\n"
            assert "call read_output with id 1" in await call("run", command="python -c 'print(*range(99999))'")
            assert await call("read_output", id=1, offset=588_878) == "99998\n"
            assert "-old\n+new\n" in await call("diff")
            assert (await client.call_tool("run", {"command": "sleep 1000", "timeout": 0.1})).is_error

    asyncio.run(main())
    assert (tmp_path / "file").read_text() == "old\n"
    assert "mcp-" not in server.cloison("snapshot", "list")
    server.cloison("apply", "agent")
    assert (tmp_path / "file").read_text() == "new\n"

"""Python's `e2b`, with asyncio."""

import asyncio

from e2b import AsyncSandbox, FilesystemEventType


def test_sandboxes_work_at_once_and_apart():
    async def work(number):
        async with await AsyncSandbox.create() as sandbox:
            await sandbox.files.write(f"/tmp/own/{number}", "")
            return (await sandbox.commands.run("ls /tmp/own")).stdout

    async def main():
        return await asyncio.gather(*map(work, range(8)))

    assert asyncio.run(main()) == [f"{number}\n" for number in range(8)]


def test_output_and_changes_are_streamed():
    async def main():
        async with await AsyncSandbox.create() as sandbox:
            queue = asyncio.Queue()
            command = await sandbox.commands.run("cat", background=True, stdin=True, on_stdout=queue.put_nowait)
            await sandbox.commands.send_stdin(command.pid, "early")
            assert await queue.get() == "early"
            assert await command.kill()

            watch = await sandbox.files.watch_dir("/tmp", on_event=queue.put_nowait)
            await sandbox.commands.run("mkdir /tmp/new")
            event = await queue.get()
            assert (event.name, event.type) == ("new", FilesystemEventType.CREATE)
            await watch.stop()

            await sandbox.pause()
            await sandbox.connect()
            assert await sandbox.files.exists("/tmp/new")

    asyncio.run(main())

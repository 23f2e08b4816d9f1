"""Python's `e2b`, without asyncio."""

import os
import urllib.request

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxQuery,
    TimeoutException,
)

COUNTER = "n=0; while read line; do n=$((n + 1)); echo $n; done"


def count(sandbox, pid):
    """Has `COUNTER` take a step."""
    output = iter(sandbox.commands.connect(pid))
    sandbox.commands.send_stdin(pid, "\n")
    return int(next(output)[0])


def test_an_image_is_a_template():
    with Sandbox.create("python:3.12") as sandbox:
        assert sandbox.commands.run("python -V").stdout.startswith("Python 3.")


def test_lifetime():
    sandbox = Sandbox.create(metadata={"test": "a&b=c%"}, envs={"NAME": "value"}, timeout=60)
    listed = Sandbox.list(query=SandboxQuery(metadata={"test": "a&b=c%"})).next_items()
    assert [it.sandbox_id for it in listed] == [sandbox.sandbox_id]
    sandbox.set_timeout(600)
    assert (sandbox.get_info().end_at - listed[0].end_at).total_seconds() > 500
    assert Sandbox.connect(sandbox.sandbox_id).commands.run("echo $NAME").stdout == "value\n"
    assert sandbox.kill()
    assert not sandbox.is_running() and not sandbox.kill()
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_the_key_and_the_ceiling_hold():
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(SandboxException, match="has not allowed"):
        Sandbox.create(network={"allow_out": ["example.test"], "deny_out": ["0.0.0.0/0"]})


def test_commands(sandbox):
    assert sandbox.commands.run("whoami; pwd; sudo whoami").stdout == "user\n/home/user\nroot\n"
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo $A >&2; exit 3", envs={"A": "é"})
    assert (failure.value.exit_code, failure.value.stderr) == (3, "é\n")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 1000", timeout=1)
    command = sandbox.commands.run("head -n 1", background=True, stdin=True)
    assert command.pid in [it.pid for it in sandbox.commands.list()]
    sandbox.commands.send_stdin(command.pid, "line\n")
    assert command.wait().stdout == "line\n"


def test_terminal(sandbox):
    terminal, output = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=output.append)
    assert b"30 100" in b"".join(output)


def test_files(sandbox):
    data = os.urandom(5 << 20)
    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir("watched")
    sandbox.files.write("watched/a", data)
    assert "a" in [event.name for event in watch.get_new_events()]
    sandbox.files.rename("watched/a", "b/c")
    assert [(it.name, it.size, it.owner) for it in sandbox.files.list("b")] == [("c", len(data), "user")]
    assert sandbox.files.read("b/c", format="bytes") == data
    assert urllib.request.urlopen(sandbox.download_url("b/c")).read() == data
    sandbox.files.remove("b")
    assert not sandbox.files.exists("b/c")


def test_a_guests_port(sandbox):
    sandbox.files.write("page", "served")
    server = sandbox.commands.run("python -u -m http.server 8000", background=True)
    next(iter(server))
    request = urllib.request.Request(os.environ["E2B_SANDBOX_URL"] + "/page", headers={"Host": sandbox.get_host(8000)})
    assert urllib.request.urlopen(request).read() == b"served"


def test_memory_lasts_through_a_pause_a_crash_and_a_snapshot(sandbox, server):
    pid = sandbox.commands.run(COUNTER, background=True, stdin=True, timeout=0).pid
    assert count(sandbox, pid) == 1
    sandbox.pause()
    assert not sandbox.is_running()
    sandbox.connect()
    assert count(sandbox, pid) == 2
    server.kill()
    server.start()
    snapshot = sandbox.create_snapshot()
    assert count(sandbox, pid) == 3
    with Sandbox.create(snapshot.snapshot_id) as copy:
        assert count(copy, pid) == 3
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)


@pytest.mark.skipif(not hasattr(Sandbox, "fork"), reason="this release has no fork")
def test_fork(sandbox):
    pid = sandbox.commands.run(COUNTER, background=True, stdin=True, timeout=0).pid
    assert count(sandbox, pid) == 1
    for clone in sandbox.fork(count=2, timeout=60):
        with clone:
            assert count(clone, pid) == 2

"""One server for all the tests, with stores of its own. `.ci/sdks` runs them."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

# The SDKs' defaults are E2B's cloud.
assert [name for _, name in socket.if_nameindex()] == ["lo"], "these tests need a network namespace of their own"
os.environ["E2B_DOMAIN"] = "localhost"
for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]

DIRECTORY = Path(os.environ["CLOISON_TEST_SDKS"])


class Server:
    def __init__(self, home):
        self.home = home
        self.command = [os.environ["CLOISON"], "--root", str(home / "run")]
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home)}

    def cloison(self, *arguments):
        return subprocess.check_output([*self.command, *arguments], env=self.env, text=True)

    def start(self):
        with open(self.home / "serve.log", "a") as log:
            self.process = subprocess.Popen([*self.command, "serve"], env=self.env, stdout=subprocess.PIPE, stderr=log, text=True)
        for _ in range(3):
            name, value = self.process.stdout.readline().split()[1].split("=", 1)
            os.environ[name] = value

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture(scope="session", autouse=True)
def server():
    server = Server(Path(tempfile.mkdtemp(dir=DIRECTORY)))
    server.cloison("image", "load", "--input", DIRECTORY / "image.tar")
    # The default templates are built from this name.
    server.cloison("image", "tag", "localhost/base", "python:3.12")
    server.start()
    yield server
    server.kill()
    for name in server.cloison("list", "--quiet").split():
        server.cloison("delete", "--force", name)
    shutil.copy(server.home / "serve.log", DIRECTORY)
    shutil.rmtree(server.home)


@pytest.fixture
def sandbox():
    from e2b import Sandbox

    with Sandbox.create() as sandbox:
        yield sandbox

"""npm's `e2b`. The tests are in npm.cjs."""

import os
import subprocess
from pathlib import Path


def test_npm():
    modules = Path(os.environ["CLOISON_TEST_SDKS"], "node_modules")
    subprocess.run(["node", "--test", Path(__file__).with_name("npm.cjs")], env={**os.environ, "NODE_PATH": modules}, check=True)

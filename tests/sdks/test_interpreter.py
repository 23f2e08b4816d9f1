"""`e2b-code-interpreter`, with the default template and a real ipykernel."""

import base64
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from e2b import ServiceBusyException, TimeoutException
from e2b_code_interpreter import Sandbox


@pytest.fixture(scope="module", autouse=True)
def template():
    while True:
        try:
            return Sandbox.create().kill()
        except ServiceBusyException:
            pass  # It is still being built.


@pytest.fixture
def sandbox():
    with Sandbox.create(envs={"NAME": "sandbox's"}) as sandbox:
        yield sandbox


def test_cells(sandbox):
    sandbox.files.write("zmq.py", "raise SystemExit('a file has taken the place of a module')")
    first = sandbox.run_code("import sys\nx = 6\nprint('a\\u2028é')\nprint('b', file=sys.stderr)")
    assert (first.logs.stdout, first.logs.stderr, first.results) == (["a\u2028é\n"], ["b\n"], [])
    second = sandbox.run_code("{'answer': x * 7}")
    assert (second.text, second.results[0].json, second.execution_count) == ("{'answer': 42}", {"answer": 42}, 2)
    error = sandbox.run_code("1 / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback and "\x1b" not in error.traceback
    sandbox.files.write("own.py", "y = 1")
    assert sandbox.run_code("import own; own.y").text == "1"
    assert len("".join(sandbox.run_code("for _ in range(5000): print('x' * 999)").logs.stdout)) == 5_000_000


def test_plots_and_tables(sandbox):
    [plot] = sandbox.run_code("import matplotlib.pyplot as plt\nplt.plot([1, 2], [3, 4])\nplt.title('Rise')\nplt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG") and not plot.is_main_result
    assert (plot.chart.title, plot.chart.elements[0].points) == ("Rise", [(1, 3), (2, 4)])
    [table] = sandbox.run_code("import pandas\npandas.DataFrame({'a': [1.5, None]})").results
    assert table.data == {"a": [1.5, None]} and "<table" in table.html


@pytest.mark.parametrize("language, code", [("python", "import os; print(os.environ['NAME'])"), ("bash", "echo $NAME")])
def test_a_cells_variables_last_for_that_cell(sandbox, language, code):
    assert sandbox.run_code(code, language=language, envs={"NAME": "'\"$x"}).logs.stdout == ["'\"$x\n"]
    assert sandbox.run_code(code, language=language).logs.stdout == ["sandbox's\n"]


def test_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("import os; x = 1; os.getcwd()", context=context).text == "/tmp"
    assert sandbox.run_code("x").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert context in sandbox.list_code_contexts()
    sandbox.remove_code_context(context)
    assert context not in sandbox.list_code_contexts()
    assert sandbox.commands.list() == []


def test_a_timeout_interrupts_the_cell_and_a_dead_kernel_is_replaced(sandbox):
    sandbox.run_code("x = 1")
    with pytest.raises(TimeoutException):
        sandbox.run_code("while True: pass", timeout=1)
    assert sandbox.run_code("x").text == "1"
    assert sandbox.run_code("print('x' * (40 << 20))").error.name == "UnexpectedEndOfExecution"
    assert sandbox.run_code("x").text == "1"
    assert sandbox.run_code("import os; os._exit(1)").error.name == "ContextRestarting"
    assert sandbox.run_code("x").error.name == "NameError"


def test_state_lasts_through_a_pause_a_crash_and_a_fork(sandbox, server):
    sandbox.run_code("x = [1]")
    sandbox.pause()
    sandbox.connect()
    sandbox.run_code("x += [2]")
    server.kill()
    server.start()
    with sandbox.fork(timeout=60)[0] as clone:
        assert clone.run_code("x += [3]; x").text == "[1, 2, 3]"
    assert sandbox.run_code("x").text == "[1, 2]"


def test_a_kill_is_reported_to_a_running_cell(sandbox):
    started = Event()
    cell = ThreadPoolExecutor().submit(sandbox.run_code, "print(flush=True)\nwhile True: pass", on_stdout=lambda _: started.set())
    assert started.wait(60)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="killed"):
        cell.result()

"""Inspect runs a task through its provider for E2B, with a scripted model."""

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox


@scorer(metrics=[accuracy()])
def check_passes():
    async def score(state, target):
        result = await sandbox().exec(["python", "check.py"])
        return Score(value=CORRECT if result.success else INCORRECT, explanation=result.stderr)

    return score


def scripted(messages, tools, tool_choice, config):
    """Runs the prompt as a command, and then stops."""
    if messages[-1].role == "user":
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": messages[-1].text})
    else:
        output = ModelOutput.from_content("mockllm/model", messages[-1].text)
    # Without it, the mock downloads a tokenizer.
    output.usage = ModelUsage()
    return output


def test_a_task(tmp_path):
    (tmp_path / "add.py").write_text("def add(a, b):\n    return a - b\n")
    (tmp_path / "Dockerfile").write_text("FROM python:3.12\nWORKDIR /app\nCOPY add.py .\nRUN chmod -R a+w .\n")
    files = {"/app/check.py": "from add import add\nassert add(2, 3) == 5\n"}
    task = Task(
        dataset=[Sample("sed -i 's/a - b/a + b/' add.py; echo edited", id="fixes", files=files), Sample("ls", id="looks", files=files)],
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=check_passes(),
        sandbox=("e2b", str(tmp_path / "Dockerfile")),
    )
    [log] = eval(task, model=get_model("mockllm/model", custom_outputs=scripted), log_dir=str(tmp_path / "logs"), display="none")
    assert log.status == "success", log.error
    outcomes = {sample.id: (sample.scores["check_passes"].value, sample.output.completion.split()) for sample in log.samples}
    assert outcomes == {"fixes": (CORRECT, ["edited"]), "looks": (INCORRECT, ["add.py", "check.py"])}

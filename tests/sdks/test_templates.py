"""Template builds, through Python's `e2b`."""

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_url


def test_a_server_that_a_build_starts_runs_in_each_sandbox(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("copied")
    template = (
        Template(file_context_path=tmp_path)
        .from_image("python:3.12")
        .set_workdir("/srv/www")
        .copy("site", ".")
        .set_envs({"WORD": "built"})
        .run_cmd("echo \" and $WORD by $(whoami)\" >>index.html; echo said")
        .set_start_cmd("python -m http.server 8000", wait_for_url("http://localhost:8000"))
    )
    log = []
    built = Template.build(template, "site:v1", on_build_logs=lambda entry: log.append(entry.message))
    assert "said" in log
    assert Template.exists("site") and not Template.exists("other")
    assert Template.assign_tags("site:v1", "default").build_id == built.build_id
    assert sorted(it.tag for it in Template.get_tags("site")) == ["default", "v1"]
    with Sandbox.create("site") as sandbox:
        assert sandbox.commands.run("pwd; curl -s localhost:8000").stdout == "/srv/www\ncopied and built by user\n"


def test_a_dockerfile(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    dockerfile = "FROM python:3.12\nARG NAME=b\nWORKDIR /app\nCOPY *.txt ./\nRUN cp a.txt $NAME.txt\nUSER worker\n"
    Template.build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), "docker")
    with Sandbox.create("docker") as sandbox:
        assert sandbox.commands.run("whoami; stat -c '%n %U' *").stdout == "worker\na.txt root\nb.txt root\n"


def test_a_step_that_fails():
    with pytest.raises(BuildException, match="exit 5: it exited with status 5"):
        Template.build(Template().from_template("base").run_cmd("exit 5"), "failing")
    assert not Template.exists("failing")


@pytest.mark.skipif(not hasattr(Template, "list_builds"), reason="this release lists no templates")
def test_templates_are_listed_and_deleted():
    built = Template.build(Template().from_template("base"), "listed", memory_mb=512)
    assert Template.get_info("listed").default_build.memory_mb == 512
    assert ["listed"] in [it.names for it in Template.list().next_items()]
    assert [(it.build_id, it.tags) for it in Template.list_builds("listed").next_items()] == [(built.build_id, ["default"])]
    assert Template.delete("listed") and not Template.delete("listed")

//! The commands of README.md, as they stand there.

use crate::harness::*;
use crate::images::layout::Layer;
use std::process::Command;

const README: &str = include_str!("../../README.md");
const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
/// It answers cargo's questions, and stops at the first file that it is to compile.
const COMPILER: &str = "#!/bin/sh\ncase $* in *--emit=*) echo would compile >&2; exit 1;; esac\nexec \"$@\"";

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    let blocks = README.split("```").skip(1).step_by(2);
    blocks.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn commands() -> impl Iterator<Item = &'static str> {
    blocks("sh").flat_map(str::lines)
}

/// A release build takes too long here. `.ci/endurance` runs the first command to its end.
#[test]
#[ignore = "needs every crate downloaded"]
fn cargo_finds_what_to_build() {
    let scratch = tempfile::tempdir().unwrap();
    let compiler = scratch.path().join("compiler");
    let write =
        Command::new("sh").args(["-c", "echo \"$1\" >$0; chmod +x $0"]).arg(&compiler).arg(COMPILER).status();
    assert!(write.unwrap().success());
    assert!(commands().next().unwrap().starts_with("cargo run "));
    for command in commands().filter(|command| command.starts_with("cargo ")) {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", command])
            .current_dir(CHECKOUT)
            .env("RUSTC_WRAPPER", &compiler)
            .env("CARGO_NET_OFFLINE", "true");
        let output =
            shell.env("CARGO_TARGET_DIR", scratch.path()).env("CARGO_INSTALL_ROOT", scratch.path()).output();
        let said = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(said.contains("would compile"), "{command}: {said}");
    }
}

#[test]
fn ci_runs_the_test_command() {
    let command = commands().find(|command| command.starts_with("cargo test")).unwrap();
    assert!(include_str!("../../.ci/run").lines().any(|line| line.ends_with(command)));
}

seccomp_test!(the_commands_work, ignore = "needs pytest", |scene| {
    let first = commands().next().unwrap().split_once(" -- ").unwrap().1;
    assert!(scene.host_shell(&format!("cloison {first}")).output().starts_with("Linux cloison "));

    scene.write("config.json", crate::bundles::bundle(scene, "echo from the bundle").to_string());
    scene.host_shell("mkdir bundle; mv config.json root data bundle").output();
    scene.write("test_it.py", "def test_it(): pass");
    scene.write_program("agent", "#!/bin/sh\necho from the agent >work");
    // With the image in the store, no registry is asked.
    crate::serve::store_image(scene, [Layer::new().program("bin/python", "#!/bin/sh\necho image $*")]);
    scene.run(&["image", "tag", "test", "python:3.12"]).output();
    scene.write("Dockerfile", "FROM python:3.12\nRUN echo built >/file");
    let script = blocks("sh").nth(2).unwrap();
    let output = scene.host_shell(&script.replace("# then:", ";")).output();
    for expected in ["1 passed", "+from the agent", "image -m pytest", "from the bundle"] {
        assert!(output.contains(expected), "{output}");
    }
    assert_eq!(scene.run(&["do", "--image", "task", "cat", "/file"]).output(), "built");
    scene.run(&["exec", "c", "true"]).output();
});

seccomp_test!(the_example_prints_what_is_shown, |scene| {
    let example = blocks("sh").nth(1).unwrap();
    let output = scene.host_shell(&format!("exec 2>&1; git init -q; echo A=1 >.env\n{example}")).output();
    let shown = blocks("text").next().unwrap().replace("/home/me/project", scene.workspace.to_str().unwrap());
    // The two gofers report side by side.
    let sorted = |text: &str| text.lines().map(str::to_owned).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(sorted(&output), sorted(&shown));
});

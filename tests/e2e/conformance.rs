//! Runs the syscall tests of tests/conformance on the host's Linux and under cloison.

use crate::harness::{Outcome, Scene};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("conformance");
    let mut build = Command::new("sh");
    build.args(["-c", "gcc -static -Wall -Werror -o \"$0\" tests/conformance/*.c -lm"]).arg(&program);
    assert!(build.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success());
    program
});

pub fn install(scene: &Scene) {
    // Another process copies it, so that no child of ours inherits it open for writing.
    assert!(Command::new("cp").arg(&*PROGRAM).arg(&scene.workspace).status().unwrap().success());
    scene.write("expected", include_str!("../conformance/expected-failures.txt"));
}

fn report(outcome: Outcome) {
    println!("{}{}", outcome.stdout, outcome.stderr);
    assert_eq!(outcome.status, Some(0));
}

#[test]
fn on_linux() {
    Scene::for_each_caller("none", |scene| {
        install(scene);
        report(scene.host_shell("./conformance"));
    });
}

test!(in_the_workspace, |scene| {
    install(scene);
    report(scene.run(&["do", "./conformance", "--expected-failures", "expected"]));
});

test!(in_memory, |scene| {
    install(scene);
    report(scene.run(&[
        "do",
        "sh",
        "-c",
        "cd /tmp && $OLDPWD/conformance --expected-failures $OLDPWD/expected",
    ]));
});

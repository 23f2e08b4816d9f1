//! Runs the syscall tests of tests/conformance on the host's Linux and under cloison.

use crate::harness::*;
use std::path::Path;

/// The suite's exit status if no test failed and some were skipped.
const SKIPPED: i32 = 77;

pub fn install(scene: &Scene) {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/conformance");
    scene.build("conformance", "-static -Wall -Werror *.c -lm", &[&sources]);
    scene.write("expected", include_str!("../conformance/expected-failures.txt"));
}

/// The command for a further run, which leaves out the slow tests that `in_the_workspace` has settled: one that uses no
/// file, and on ptrace those of single syscalls and of the fast paths in patched code.
pub fn further_run(scene: &Scene) -> String {
    let (workspace, repeated) =
        (scene.workspace.display(), if scene.platform == "ptrace" { "-repeated. -syscall." } else { "" });
    format!(
        "{workspace}/conformance --expected-failures {workspace}/expected -memory.an_area_cannot_be_split {repeated}"
    )
}

pub fn report(outcome: Outcome) {
    println!("{}{}", outcome.stdout, outcome.stderr);
    assert!(matches!(outcome.status, Some(0 | SKIPPED)));
    for case in outcome.stdout.lines().filter_map(|line| line.strip_prefix("SKIP ")) {
        if case.ends_with("it needs root") { expected_skip(case) } else { skip(case) }
    }
}

#[test]
fn on_linux() {
    Scene::for_each_caller("none", |scene| {
        install(scene);
        report(scene.host_shell("./conformance"));
    });
}

#[test]
fn every_supported_syscall_has_a_case() {
    Scene::for_each_caller("none", |scene| {
        install(scene);
        let (tests, reference) =
            (scene.host_shell("./conformance --list").output(), sentry::syscall_reference());
        let section = |title| reference.split("\n## ").find(|it| it.starts_with(title)).unwrap();
        let in_part = section("In part").lines().filter_map(|row| row.split('`').nth(1));
        let supported = Vec::from_iter(section("In full").split('`').skip(1).step_by(2).chain(in_part));
        assert!(supported.contains(&"read") && supported.contains(&"mount"));
        let lacks_case = |name: &&str| !tests.lines().any(|test| test.strip_prefix("syscall.") == Some(name));
        assert_eq!(Vec::from_iter(supported.into_iter().filter(lacks_case)), [""; 0]);
    });
}

test!(in_the_workspace, |scene| {
    install(scene);
    report(scene.run(&["do", "./conformance", "--expected-failures", "expected"]));
});

test!(in_memory, |scene| {
    install(scene);
    report(scene.run(&["do", "sh", "-c", &format!("cd /tmp && {}", further_run(scene))]));
});

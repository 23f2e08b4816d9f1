//! The stub and patching, as a guest can see and attack them.

use crate::harness::*;
use rustix::process::Signal;

test!(a_call_that_was_not_injected_kills_before_it_runs, |scene| {
    scene.compile(include_str!("../guests/jump_into_stub.c"));
    let loader = if scene.platform == "seccomp" { "the loader page and " } else { "" };
    assert_eq!(scene.shell("./guest"), format!("{loader}every site tried, 0 survivors"));
});

test!(patching_changes_nothing_but_speed_and_is_undone_on_need, |scene| {
    scene.compile(include_str!("../guests/patching.c"));
    let state = if scene.platform == "seccomp" { "patched" } else { "unpatched" };
    // A file that has only just changed is never patched.
    assert_eq!(scene.shell("sleep 0.1; ./guest gs; ./guest mprotect"), format!("{state}\n{state}"));
});

test!(a_blocked_guest_that_the_host_kills_is_seen_to_die, |scene| {
    let mut shell = scene.start_shell();
    shell.ask("sleep 1000 & until grep -q '(sleep) S' /proc/$!/stat; do :; done");
    let [sentry, _] = shell.sentry_and_gofer();
    let runs_sleep =
        |pid: &u32| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|title| title == b"sleep 1000\0");
    eventually(|| {
        children_of(sentry).into_iter().find(runs_sleep).inspect(|pid| signal(*pid, Signal::KILL)).is_some()
    });
    assert!(shell.ask("wait $!; echo $?").ends_with("137"));
});

test!(a_guest_survives_a_stop_while_its_call_is_unanswered, |scene| {
    let mut shell = Running::start(&mut scene.cloison(&[
        "do",
        "sh",
        "-c",
        "echo ready; until [ -e done ]; do :; done; /bin/echo alive",
    ]));
    assert_eq!(shell.line(), "ready");
    let [sentry, _] = shell.sentry_and_gofer();
    let is_in = |pid, states: &str| status_field(pid, "State").is_none_or(|state| states.contains(&state));
    for _ in 0..20 {
        signal(sentry, Signal::STOP);
        eventually(|| is_in(sentry, "T"));
        // One that waits for an approval cannot stop, and one that has ended stays until the Sentry goes on.
        for stub in children_of(sentry) {
            eventually(|| is_in(stub, "SDZt"));
            signal(stub, Signal::STOP);
            eventually(|| is_in(stub, "TDZt"));
            signal(stub, Signal::CONT);
        }
        signal(sentry, Signal::CONT);
    }
    scene.write("done", "");
    assert_eq!(shell.finish().output(), "alive");
});

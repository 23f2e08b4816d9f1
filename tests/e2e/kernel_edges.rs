//! Corners of signals, fork and memory. Each expectation is checked on the host's Linux first.

use crate::harness::{Scene, children_of, eventually, signal};
use rustix::process::Signal;

fn same_as_linux(scene: &Scene, case: &str) {
    scene.compile(include_str!("../guests/kernel_edges.c"));
    assert_eq!(scene.host_shell(&format!("./guest {case}")).output(), "done");
    assert_eq!(scene.shell(&format!("./guest {case}")), "done");
}

macro_rules! cases {
    ($($name:ident)*) => {$(test!($name, |scene| same_as_linux(scene, stringify!($name)));)*};
}

cases! {
    fork_under_a_fast_timer
    a_restarted_wait_leaves_no_deadline_behind
    a_forged_timer_signal_queues_once
    a_refused_change_is_undone
    the_stack_grows_under_a_signal_frame
}

test!(a_blocked_guest_that_the_host_kills_is_seen_to_die, |scene| {
    let mut shell = scene.start_shell();
    shell.ask("sleep 1000 & until grep -q '(sleep) S' /proc/$!/stat; do :; done");
    let [sentry, _] = shell.sentry_and_gofer();
    let runs_sleep = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/maps")).is_ok_and(|maps| maps.contains("/sleep"))
    };
    eventually(|| {
        children_of(sentry).into_iter().find(runs_sleep).inspect(|pid| signal(*pid, Signal::KILL)).is_some()
    });
    assert!(shell.ask("wait $!; echo $?").ends_with("137"));
});

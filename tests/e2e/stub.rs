//! The stub and patching, as a guest can see and attack them.

use crate::harness::Scene;

test!(a_call_that_was_not_ordered_kills_before_it_runs, |scene| {
    scene.compile(include_str!("../guests/jump_into_stub.c"));
    assert_eq!(scene.shell("./guest"), "every site tried, 0 survivors");
});

test!(patching_changes_nothing_but_speed_and_is_undone_on_need, |scene| {
    scene.compile(include_str!("../guests/patching.c"));
    let state = if scene.platform == "seccomp" { "patched" } else { "unpatched" };
    // A file that has only just changed is never patched.
    assert_eq!(scene.shell("sleep 0.1; ./guest gs; ./guest mprotect"), format!("{state}\n{state}"));
});

//! Each fallback for a host that lacks something, forced by a filter around cloison.

use crate::conformance;
use crate::harness::*;
use rustix::process::{Pid, Signal, kill_process};
use std::process::Command;

const LINUX_5_15: &str = "killable-wait memfd-noexec memfd-exec sync-wake-up landlock";

fn prepare(scene: &Scene) {
    scene.write("check.h", include_str!("../guests/check.h"));
    scene.compile(include_str!("../guests/older_kernel.c"));
}

fn without(scene: &Scene, features: &str, script: &str) -> Command {
    let mut command = scene.host(scene.path("guest"));
    command.args(features.split(' ')).arg("--").arg(&scene.binary);
    command.args(["--platform", scene.platform, "do", "sh", "-ec", script]);
    command
}

fn landlock_version() -> i64 {
    // SAFETY: with this flag the call takes no ruleset and touches no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1) }
}

test!(syscalls_conform_without_what_came_after_linux_5_15, |scene| {
    prepare(scene);
    conformance::install(scene);
    conformance::report(run(&mut without(scene, LINUX_5_15, &conformance::further_run(scene))));
});

// Without a killable wait, a stop makes the host repeat a call that was being approved.
test!(orders_survive_stops_without_what_came_after_linux_5_15, |scene| {
    prepare(scene);
    let script = "echo ready; until [ -e done ]; do test $(echo a | tr a b) = b; done; echo alive";
    let mut shell = Running::start(&mut without(scene, LINUX_5_15, script));
    assert_eq!(shell.line(), "ready");
    let [sentry, _] = shell.sentry_and_gofer();
    for _ in 0..40 {
        for stub in children_of(sentry).into_iter().flat_map(|stub| Pid::from_raw(stub as i32)) {
            for signal in [Signal::STOP, Signal::CONT].repeat(10) {
                // It may have ended.
                let _ = kill_process(stub, signal);
                std::thread::yield_now();
            }
        }
    }
    scene.write("done", "");
    assert_eq!(shell.finish().output(), "alive");
});

test!(the_hosts_changes_are_seen_without_inotify, |scene| {
    prepare(scene);
    for (lacking, error) in [("inotify", 0), ("watches", libc::ENOSPC)] {
        let mut shell = Running::start(&mut without(scene, lacking, "exec sh"));
        let look = format!("cat {lacking} 2>/dev/null || echo none");
        assert_eq!(shell.ask(&look), "none");
        scene.write(lacking, "new");
        assert_eq!(shell.ask(&look), "new");
        std::fs::remove_file(scene.path(lacking)).unwrap();
        assert_eq!(shell.ask(&look), "none");
        let watch = "import ctypes as c; l = c.CDLL(None, use_errno=True); \
                     l.inotify_add_watch(l.inotify_init(), b'.', 8); print(c.get_errno())";
        assert_eq!(shell.ask(&format!("python3 -c \"{watch}\"")), error.to_string());
        assert_eq!(shell.finish().stderr.contains("will not hear of the host's changes"), error == 0);
    }
});

// The test's own listener leaves none for the seccomp back end.
test!(files_move_under_older_versions_of_landlock, |scene| {
    prepare(scene);
    let script =
        "mkdir a b; echo moved >a/file; ln a/file b/file; truncate -s2 b/file; cat a/file; rm -r a b";
    // The first cannot be used by the gofer, the second is the least that can, and the fifth lacks scopes.
    for version in [1, 2, 5] {
        if version > landlock_version() {
            return skip(&format!("Landlock {version} and later, which this host lacks"));
        }
        let outcome = run(&mut without(scene, &format!("landlock-{version}"), script));
        match scene.platform {
            "seccomp" => outcome.assert_refused(125, "use --platform ptrace"),
            _ => assert_eq!(outcome.output(), "mo"),
        }
    }
});

test!(no_guest_runs_if_a_layer_of_the_jail_is_missing, |scene| {
    prepare(scene);
    let landlock = (landlock_version() > 0).then_some(("restrict_self", "Landlock"));
    if landlock.is_none() {
        skip("Landlock, which this host lacks");
    }
    let layers = [
        ("unshare", "namespaces"),
        ("pivot_root", "empty root"),
        ("mount_setattr", "cannot mount"),
        ("capset", "capabilities"),
        ("seccomp", "cannot "),
        ("close_range", "descriptors"),
    ];
    for (lacking, cause) in layers.into_iter().chain(landlock) {
        let outcome = run(&mut without(scene, lacking, "echo ran"));
        let is_refused = outcome.status == Some(125) && outcome.stdout.is_empty();
        assert!(is_refused && outcome.stderr.contains(cause), "{lacking}: {outcome:#?}");
    }
});

//! Exit statuses, signals, and the end of a sandbox.

use crate::harness::*;
use rustix::process::Signal;

fn has_ended(pid: u32) -> bool {
    status_field(pid, "State").is_none_or(|state| state == "Z")
}

test!(the_exit_status_is_the_guests, |scene| {
    for (script, status) in
        [("true", 0), ("exit 42", 42), ("exit 255", 255), ("kill -TERM $$", 143), ("kill -9 $$", 137)]
    {
        let outcome = scene.run(&["do", "sh", "-c", script]);
        assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(status), ""), "{script}");
    }
});

test!(signals_are_forwarded, |scene| {
    for (sent, status) in [(Signal::TERM, 143), (Signal::USR1, 7)] {
        let script = "trap 'exit 7' USR1; echo ready; sleep 1000 & wait";
        let mut guest = Running::start(&mut scene.cloison(&["do", "sh", "-c", script]));
        assert_eq!(guest.line(), "ready");
        signal(guest.child.id(), sent);
        assert_eq!(guest.finish().status, Some(status));
    }
});

test!(the_sandbox_ends_with_its_command, |scene| {
    assert_eq!(scene.shell("sleep 1000 & echo done"), "done");
});

test!(nothing_survives_a_killed_supervisor, |scene| {
    let shell = scene.start_shell();
    let [sentry, gofer] = shell.sentry_and_gofer();
    let processes = [children_of(sentry), vec![sentry, gofer]].concat();
    signal(shell.child.id(), Signal::KILL);
    eventually(|| processes.iter().all(|pid| has_ended(*pid)));
    assert_eq!(shell.finish().status, None);
});

test!(the_death_of_gofer_or_sentry_is_named, |scene| {
    for (index, cause) in
        ["the Sentry was killed by signal 9", "the gofer was killed by signal 9"].into_iter().enumerate()
    {
        let mut shell = scene.start_shell();
        let (jailed, _input) = (shell.sentry_and_gofer(), shell.child.stdin.take());
        signal(jailed[index], Signal::KILL);
        shell.finish().assert_refused(125, cause);
        eventually(|| jailed.into_iter().all(has_ended));
    }
});

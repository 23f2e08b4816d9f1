//! Guests that take all that they can of one thing. docs/reference/limits.md says what stops them.

use crate::cage::Cage;
use crate::harness::*;
use rustix::process::Signal;
use std::time::Instant;

const MEBIBYTES: u64 = 64;

/// What `guests/exhaust.c` takes, in which directory, and the errors that may end that.
type Case = (&'static str, &'static str, &'static str);

const HELD_BY_THE_HOST: &[Case] = &[
    ("processes", "/tmp", "EAGAIN"),
    ("threads", "/tmp", "EAGAIN"),
    ("zombies", "/tmp", "EAGAIN ENOMEM"),
    ("forked_mappings", "/tmp", "ENOMEM"),
];

const HELD_BY_THE_SENTRY: &[Case] = &[
    ("descriptors", "/tmp", "EMFILE"),
    ("descriptor_tables", "/tmp", "ENOMEM"),
    ("open_files", "/tmp", "ENOMEM"),
    ("host_files", ".", "ENFILE"),
    ("mappings", "/tmp", "ENOMEM"),
    ("shared_mappings", "/tmp", "ENFILE ENOMEM"),
    ("pipes", "/tmp", "ENOMEM"),
    ("pipe_data", "/tmp", "ENOMEM"),
    ("sockets", "/tmp", "ENOBUFS ENOMEM"),
    ("socket_data", "/tmp", "ENOBUFS ENOMEM"),
    ("long_polls", "/tmp", "ENOMEM"),
    ("epolls", "/tmp", "ENOMEM"),
    ("watchers", "/tmp", "EMFILE"),
    ("watches", "/tmp", "ENOSPC ENOMEM"),
    ("timers", "/tmp", "EAGAIN"),
    ("timers_of_many", "/tmp", "EAGAIN"),
    ("timer_files", "/tmp", "ENOMEM"),
    ("signals", "/tmp", "EAGAIN"),
    ("locks", "/tmp", "ENOLCK ENOMEM ENOSPC"),
    ("terminals", "/tmp", "ENOMEM"),
    ("namespaces", "/tmp", "ENOSPC ENOMEM"),
    ("data", "/tmp", "ENOSPC"),
    ("files", "/tmp", "ENOSPC"),
    ("depth", "/tmp", "ENOSPC"),
    ("attributes", "/tmp", "ENOSPC"),
    ("data", "/etc", "ENOSPC"),
    ("files", "/etc", "ENOSPC"),
    ("depth", "/etc", "ENOSPC"),
    ("path_length", ".", "ENAMETOOLONG"),
];

/// Each has a sandbox of its own, whose shell must still be able to start a program afterwards.
fn exhaust(scene: &Scene, cases: &[Case]) {
    crate::build_guest(scene, "exhaust");
    // A short run starts with most of the budget taken. A long one also shows that the charges are high enough.
    let ballast = if crate::is_long() { 0 } else { MEBIBYTES / 2 - 5 };
    let script = format!(
        r#"fallocate -l {ballast}M /tmp/ballast 2>/dev/null; cd $(mktemp -d -p $2); "$OLDPWD/exhaust" $1; /bin/echo on"#
    );
    let limits = format!("--memory {MEBIBYTES}M --pids 100");
    let both = [(Cage::new(scene, 512, 1000), limits.as_str()), (Cage::new(scene, MEBIBYTES, 120), "")];
    let mut failures = Vec::new();
    // A short run gives one of the two to each caller.
    for (cage, limits) in both.iter().filter(|it| crate::is_long() || it.1.is_empty() == (scene.uid == 0)) {
        for (resource, directory, errors) in cases {
            let start =
                format!(r#"ulimit -n 500; exec $CLOISON do --user 0 {limits} sh -c "$1" sh "$2" "$3""#);
            let outcome = cage.start_script(&start, &[&script, resource, directory]).finish();
            println!("{resource} in {directory} {limits}: {}", outcome.stdout.lines().next().unwrap_or(""));
            let is_refused = errors.split(' ').any(|error| outcome.stdout.starts_with(error));
            let is_quiet = outcome.stderr.lines().all(|line| {
                ["lost with the sandbox: /etc/", "processes and threads", "another process"]
                    .iter()
                    .any(|it| line.contains(it))
            });
            if !(is_refused && outcome.stdout.ends_with("\non\n") && is_quiet) {
                failures.push(format!("{resource} in {directory} {limits}: {outcome:?}"));
            }
            eventually(|| cage.processes().is_empty());
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

test!(what_the_host_holds_meets_a_limit, |scene| exhaust(scene, HELD_BY_THE_HOST));

/// The back end plays no part in these.
#[test]
fn what_the_sentry_holds_meets_a_limit() {
    Scene::for_each_caller("seccomp", |scene| exhaust(scene, HELD_BY_THE_SENTRY));
}

test!(only_the_guest_that_uses_up_the_memory_dies, |scene| {
    crate::build_guest(scene, "glutton");
    let rounds = if crate::is_long() { "100" } else { "3" };
    for (mebibytes, limits) in [(512, "--memory 32M"), (32, "")] {
        let cage = Cage::new(scene, mebibytes, 100);
        let script = format!("exec $CLOISON do {limits} ./glutton {rounds}");
        let outcome = cage.start_script(&script, &[]).finish();
        assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(0), "alive\n"), "{outcome:?}");
    }
});

test!(warnings_come_to_an_end, |scene| {
    crate::build_guest(scene, "exhaust");
    let warnings = Cage::new(scene, 512, 100).start(&["do", "./exhaust", "warnings"]).finish().stderr;
    assert!(warnings.ends_with("from now on, without a message\n"), "{warnings}");
    assert_eq!(warnings.lines().count(), 101);
});

test!(a_fork_bomb_can_be_ended, |scene| {
    crate::build_guest(scene, "exhaust");
    for limit in [None, Some(200)] {
        crate::write_bundle(scene, &["/data/exhaust", "bomb"], limit);
        let cage = Cage::new(scene, 512, 300);
        for how in ["cloison kill", "SIGKILL"] {
            let mut sandbox = cage.start(&["run", "one"]);
            assert_eq!(sandbox.line(), "full");
            let started = Instant::now();
            match how {
                "SIGKILL" => signal(sandbox.child.id(), Signal::KILL),
                _ => _ = scene.run(&["kill", "one", "KILL"]).output(),
            }
            eventually(|| cage.processes().is_empty());
            println!("{}: {how} with --pids {limit:?} took {:?}", scene.platform, started.elapsed());
            assert_eq!(sandbox.finish().status, (how != "SIGKILL").then_some(137));
            scene.run(&["delete", "--force", "one"]).output();
        }
    }
});

test!(a_fork_bomb_meets_its_deadline, |scene| {
    crate::build_guest(scene, "exhaust");
    let (cage, started) = (Cage::new(scene, 512, 300), Instant::now());
    let outcome = cage.start(&["do", "--timeout", "2s", "./exhaust", "bomb"]).finish();
    eventually(|| cage.processes().is_empty());
    println!("{}: with --timeout 2s it was gone after {:?}", scene.platform, started.elapsed());
    assert_eq!(outcome.status, Some(124), "{outcome:?}");
});

//! Freezing a sandbox where no syscall handler is in flight, and thawing it.

use super::*;
use std::io::{Read, Write};
use std::process::Command;

const FREEZES: usize = 1000;

fn build(name: &str, source: &str) {
    std::fs::write("check.h", include_str!("../../guests/check.h")).unwrap();
    std::fs::write("main.c", source).unwrap();
    assert!(
        Command::new("gcc").args(["-static", "-pthread", "-o", name, "main.c"]).status().unwrap().success()
    );
}

#[test]
fn the_workload_passes_on_linux() {
    Scene::for_each_caller("none", |scene| {
        scene.write("check.h", include_str!("../../guests/check.h"));
        scene.write("busy.c", include_str!("../../guests/busy.c"));
        let script = "gcc -pthread -o busy busy.c; mkfifo answers
            { exec 3<answers; while echo; [ $(head -c 1 <&3) = n ]; do sleep 0.1; done; exec >&-; cat <&3 >result; } |
                ./busy >answers; cat result";
        assert_eq!(scene.host_shell(script).output(), "ok");
    });
}

library_test!(a_thousand_freezes_change_no_result, |launcher| {
    build("busy", include_str!("../../guests/busy.c"));
    let sandbox = start(launcher);
    let (streams, mut pipes) = Streams::pipes().unwrap();
    let process = sandbox.exec(ProcessSpec::new(["./busy"]), streams).unwrap();
    let mut has_done_enough = || {
        let mut answer = [0];
        pipes
            .stdin
            .write_all(b"?")
            .and_then(|()| pipes.stdout.read_exact(&mut answer))
            .map(|()| answer == *b"y")
    };
    let mut freezes = 0;
    while has_done_enough().is_ok_and(|is_enough| !is_enough || freezes < FREEZES) {
        sandbox.freeze().unwrap();
        let progress = std::fs::read("progress").unwrap();
        // A trip to the Sentry, during which a guest that still ran would move on.
        sandbox.freeze().unwrap();
        assert_eq!(std::fs::read("progress").unwrap(), progress);
        sandbox.thaw().unwrap();
        freezes += 1;
    }
    drop(pipes.stdin);
    let status = process.wait().unwrap().status;
    drop((process, sandbox));
    let output = read_to_string(pipes.stdout).unwrap() + &read_to_string(pipes.stderr).unwrap();
    assert_eq!((output.as_str(), status), ("ok", ExitStatus::Exited(0)), "after {freezes} freezes");
});

library_test!(what_comes_while_frozen_takes_effect_at_the_thaw, |launcher| {
    let sandbox = start(launcher);
    let sleeper = sandbox.exec(ProcessSpec::new(["sleep", "1000"]), Streams::null()).unwrap();
    sandbox.freeze().unwrap();
    sandbox.signal(sleeper.id, libc::SIGKILL).unwrap();
    let late = sandbox.exec(shell_spec("echo >ran"), Streams::null()).unwrap();
    assert_eq!(sandbox.processes().unwrap().len(), 2);
    assert!(!std::fs::exists("ran").unwrap());
    sandbox.thaw().unwrap();
    sandbox.thaw().unwrap();
    assert_eq!(sleeper.wait().unwrap().status, ExitStatus::KILLED);
    assert_eq!(late.wait().unwrap().status, ExitStatus::Exited(0));
    assert!(std::fs::exists("ran").unwrap());
});

library_test!(a_process_that_is_killed_while_frozen_releases_its_robust_mutex, |launcher| {
    build("frozen", include_str!("../../guests/frozen.c"));
    let sandbox = start(launcher);
    let (streams, mut pipes) = Streams::pipes().unwrap();
    let holder = sandbox.exec(ProcessSpec::new(["./frozen", "robust"]), streams).unwrap();
    pipes.stdout.read_exact(&mut [0]).unwrap();
    sandbox.freeze().unwrap();
    sandbox.signal(holder.id, libc::SIGKILL).unwrap();
    // Longer than the stub of an exiting task is given.
    std::thread::sleep(std::time::Duration::from_millis(500));
    sandbox.thaw().unwrap();
    assert_eq!(read_to_string(pipes.stdout).unwrap(), "ok");
});

library_test!(a_freeze_does_not_cut_an_io_submit_short, |launcher| {
    build("frozen", include_str!("../../guests/frozen.c"));
    let sandbox = start(launcher);
    let (streams, mut pipes) = Streams::pipes().unwrap();
    let _submitter = sandbox.exec(ProcessSpec::new(["./frozen", "aio"]), streams).unwrap();
    pipes.stdout.read_exact(&mut [0]).unwrap();
    for _ in 0..20 {
        sandbox.freeze().unwrap();
        sandbox.thaw().unwrap();
    }
    pipes.stdin.write_all(b"x").unwrap();
    assert_eq!(read_to_string(pipes.stdout).unwrap(), "ok");
});

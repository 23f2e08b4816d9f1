//! Starting, measuring, pausing and ending a sandbox.

use super::*;
use cloison::client::LinuxResources;
use serde_json::json;
use std::time::Duration;

fn named(name: &str) -> Policy {
    Policy { name: Some(name.parse().unwrap()), ..Policy::default() }
}

fn resources(value: serde_json::Value) -> LinuxResources {
    serde_json::from_value(value).unwrap()
}

seccomp_library_test!(the_policy_holds_whoever_filled_it, |launcher| {
    std::fs::write(".env", "hidden").unwrap();
    std::fs::write("policy.toml", "version = 1\nhide = '.env'\nenv = 'PASSED'").unwrap();
    let launcher = Launcher { env: vec![("PASSED".into(), "in".into())], ..launcher.clone() };
    let from_json = serde_json::from_value(json!({"hide": [".env"], "env": ["PASSED"]})).unwrap();
    for policy in [Policy::read("policy.toml".as_ref()).unwrap(), from_json] {
        let sandbox = launcher.start(&policy).unwrap();
        assert_eq!(shell(&sandbox, "echo $PASSED $(ls -A); echo made >made"), "in policy.toml");
        let can_change_policy = shell(&sandbox, "touch policy.toml 2>/dev/null && echo yes || true") == "yes";
        assert_eq!(can_change_policy, policy.file.is_none());
        assert_eq!(std::fs::read_to_string("made").unwrap(), "made\n");
        std::fs::remove_file("made").unwrap();
    }
});

library_test!(a_detached_sandbox_outlives_its_client, |launcher| {
    shell(&launcher.start(&Policy { detach: true, ..named("box") }).unwrap(), "echo kept >/tmp/note");
    assert_eq!(launcher.list().unwrap(), ["box"]);
    let sandbox = launcher.connect("box").unwrap();
    assert_eq!(shell(&sandbox, "cat /tmp/note"), "kept");
    assert_error(launcher.start(&named("box")), ErrorKind::Failed, "the name box is in use");
    launcher.delete("box").unwrap();
    assert!(launcher.list().unwrap().is_empty());
    assert_error(launcher.connect("box"), ErrorKind::NotRunning, "not running");
    assert_error(sandbox.stats(), ErrorKind::NotRunning, "not running");
});

library_test!(a_wait_tells_of_the_deadline, |launcher| {
    // On a busy host, the deadline may pass before the process has started.
    let attempt = |seconds| {
        let policy = Policy { timeout: Some(Duration::from_secs(seconds)), ..Policy::default() };
        launcher.start(&policy).unwrap().exec(ProcessSpec::new(["sleep", "1000"]), Streams::null()).ok()
    };
    let process = [1, 4, 16].into_iter().find_map(attempt).unwrap();
    assert_eq!(
        process.wait().unwrap(),
        Exit { pid: process.pid, status: ExitStatus::KILLED, timed_out: true }
    );
});

seccomp_library_test!(a_start_that_fails_says_why, |launcher| {
    let missing = Policy { workspace: Some("missing".into()), ..Policy::default() };
    assert_error(launcher.start(&missing), ErrorKind::Failed, "workspace missing: no such file");
    assert_error(
        launcher.start(&Policy { pids: Some(0), ..Policy::default() }),
        ErrorKind::InvalidRequest,
        "pids: expected",
    );
    let climbs = Policy { name: Some(cloison::policy::values::Name("../up".into())), ..Policy::default() };
    assert_error(launcher.start(&climbs), ErrorKind::InvalidRequest, "name: expected");
    // Only the forked supervisor finds this out.
    let secret = Policy { secret: vec!["UNSET@example.com".parse().unwrap()], ..Policy::default() };
    assert_error(launcher.start(&secret), ErrorKind::Failed, "no such variable");
    for (binary, cause) in
        [("/missing", "cannot run /missing"), ("/bin/ls", "/bin/ls did not start a sandbox: ")]
    {
        let launcher = Launcher { binary: binary.into(), ..launcher.clone() };
        assert_error(launcher.start(&Policy::default()), ErrorKind::Failed, cause);
    }
    assert_error(launcher.connect("../up"), ErrorKind::Failed, "invalid container id");
});

library_test!(pause_resume_and_quarantine, |launcher| {
    let sandbox = start(launcher);
    let process = sandbox.exec(ProcessSpec::new(["sleep", "1000"]), Streams::null()).unwrap();
    assert_error(sandbox.resume(), ErrorKind::WrongState, "not paused");
    assert_error(sandbox.start(), ErrorKind::WrongState, "that is running");
    sandbox.pause().unwrap();
    let listed = sandbox.processes().unwrap();
    assert_eq!(listed.iter().map(|it| it.pid).collect::<Vec<_>>(), [process.pid]);
    // A stub whose injected call waits for the stopped approver takes only SIGKILL, so its SIGSTOP stays pending.
    let field = |name| status_field(listed[0].host_pid as u32, name).unwrap();
    let is_stop_pending =
        || u64::from_str_radix(&field("ShdPnd"), 16).unwrap() & 1 << (libc::SIGSTOP - 1) != 0;
    eventually(|| field("State").to_uppercase() == "T" || is_stop_pending());
    assert_error(sandbox.exec(shell_spec(":"), Streams::null()), ErrorKind::WrongState, "paused");
    sandbox.resume().unwrap();
    shell(&sandbox, "touch changed");
    let report = sandbox.quarantine().unwrap();
    assert_eq!((report.processes.len(), report.isolation_error), (1, None));
    assert!(report.changes.unwrap().iter().any(|line| line.ends_with("/changed")));
    assert_error(sandbox.resume(), ErrorKind::WrongState, "quarantine");
    launcher.delete(&sandbox.greeting().name).unwrap();
    assert_eq!(process.wait().unwrap().status, ExitStatus::KILLED);
});

library_test!(stats_and_updates_follow_the_cgroup, |launcher| {
    let limited = Policy { memory: Some(256 << 20), pids: Some(20), ..Policy::default() };
    let more = || resources(json!({"memory": {"limit": 128 << 20}, "pids": {"limit": 30}}));
    // A caller that can make no cgroup must be refused both the limit and the update.
    let sandbox = launcher.start(&limited).unwrap_or_else(|error| {
        assert!(
            !rustix::process::geteuid().is_root() && error.message.contains("cannot enforce the limits"),
            "{error}"
        );
        start(launcher)
    });
    sandbox.exec(ProcessSpec::new(["sleep", "1000"]), Streams::null()).unwrap();
    let stats = sandbox.stats().unwrap();
    assert_eq!(stats.pids.current, 1);
    assert_error(
        sandbox.update(resources(json!({"network": {"classID": 1}}))),
        ErrorKind::InvalidRequest,
        "not supported",
    );
    if stats.pids.limit != 20 {
        return assert_error(sandbox.update(more()), ErrorKind::Failed, "no cgroup");
    }
    let memory = stats.memory.unwrap().usage;
    assert!(memory.limit == 256 << 20 && memory.usage > 0 && stats.cpu.unwrap().usage.total > 0);
    sandbox.update(more()).unwrap();
    let stats = sandbox.stats().unwrap();
    assert_eq!((stats.memory.unwrap().usage.limit, stats.pids.limit), (128 << 20, 30));
    assert_eq!(shell(&sandbox, "cat /sys/fs/cgroup/pids.max"), "30");
});

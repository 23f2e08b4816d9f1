//! The limits that a sandbox has without a flag, and what is said when one is reached.

use crate::cage::{Cage, proceed};
use crate::harness::*;

const FORKS: &str = "import os, signal
try:
    while True: os.fork() or signal.pause()
except BlockingIOError: print('refused')";

#[test]
fn without_a_flag_the_host_holds_memory_and_processes() {
    Scene::for_each_caller("seccomp", |scene| {
        let host = rustix::system::sysinfo();
        let total = host.totalram * u64::from(host.mem_unit);
        // This cage allows more than the host has.
        let cage = Cage::new(scene, total >> 19, 30_000);
        let mut sandbox =
            cage.start(&["do", "sh", "-c", "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/pids.max; read _"]);
        let [memory, tasks] = [(); 2].map(|()| sandbox.line().parse::<u64>().unwrap());
        assert!(memory <= total / 4 * 3 && (512..=8192).contains(&tasks), "{memory} {tasks}");
        let limits = ["memory.limit_in_bytes", "memory.max"].map(|file| cage.inner_settings(file)).concat();
        assert_eq!(limits, [memory.to_string()]);
        assert!(
            matches!(&cage.inner_settings("pids.max")[..], [most] if most.parse::<u64>().unwrap() < 3 * tasks)
        );
        assert!(cage.inner_settings("cgroup.procs").iter().all(|list| list.lines().count() >= 2));
        proceed(&mut sandbox);
        sandbox.finish().output();
        assert_eq!(cage.inner_cgroups(), 0);
    });
}

test!(a_limit_that_is_reached_is_named, |scene| {
    scene.write("forks.py", FORKS);
    scene.write("glutton.py", "b'x' * 2**28");
    let said = |cage: &Cage, script: &str, wanted: &str| {
        let Outcome { stdout, stderr, .. } = cage.start_script(script, &[]).finish();
        let lines: Vec<_> = stderr.lines().filter(|line| line.starts_with("cloison: ")).collect();
        assert!(
            !lines.is_empty() && lines.iter().all(|line| line.contains(wanted)),
            "{script}: {stdout} {stderr}"
        );
        lines.len()
    };
    let (roomy, tight) = (Cage::new(scene, 512, 1000), Cage::new(scene, 64, 50));
    assert_eq!(
        said(
            &roomy,
            "$CLOISON do --pids 9 python3 forks.py",
            "limit of 9 processes and threads, which --pids"
        ),
        1
    );
    said(&roomy, "$CLOISON do --memory 64M python3 glutton.py", "limit is 64 MiB, which --memory sets");
    said(&tight, "$CLOISON do python3 glutton.py", "limit is 64 MiB, which is that of your cgroup");
    said(&tight, "$CLOISON do python3 forks.py", "pids.max");
    let kept = "$CLOISON do --detach --name box --memory 64M
        for _ in 1 2; do $CLOISON exec box python3 glutton.py || true; done; $CLOISON delete --force box";
    assert_eq!(said(&roomy, kept, "limit is 64 MiB"), 2);
});

#[test]
#[ignore = "long: .ci/endurance runs it"]
fn a_fork_bomb_meets_the_default_limit() {
    Scene::for_each_caller("seccomp", |scene| {
        crate::build_guest(scene, "exhaust");
        let outcome =
            Cage::new(scene, 8192, 12_000).start(&["do", "--user", "0", "./exhaust", "processes"]).finish();
        println!("{} {}", outcome.stdout, outcome.stderr);
        assert!(
            outcome.stdout.starts_with("EAGAIN") && outcome.stderr.contains("which --pids sets"),
            "{outcome:?}"
        );
    });
}

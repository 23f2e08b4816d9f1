//! The controllers of a guest's own cgroups. tests/conformance has the rest, which Linux can check without them.

use crate::harness::*;

/// Runs a script as the guest's root, in /sys/fs/cgroup. `within GROUP COMMAND` runs a command in a group.
fn as_root(scene: &Scene, script: &str) -> String {
    let start = r#"cd /sys/fs/cgroup; echo +cpu +memory +pids >cgroup.subtree_control; mkdir -p a/b
        within() { sh -c 'echo 0 >$0/cgroup.procs; exec "$@"' "$@"; }
        refused() { if /bin/echo $2 2>/dev/null >$1; then echo "$1 took $2"; fi; }"#;
    let script = format!("{start}\n{script}");
    scene.run(&["do", "--user", "0", "--pids", "200", "sh", "-ec", &script]).output()
}

seccomp_test!(the_sandboxs_limits_cannot_be_raised, |scene| {
    let script = "for file in pids.max memory.max cpu.max; do refused $file max; done; cat pids.max
        within a python3 -c 'if 1:
            import os, signal
            try:
                while os.fork(): pass
                signal.pause()
            except BlockingIOError: print(open(\"pids.current\").read(), end=\"\")'";
    assert_eq!(as_root(scene, script), "200\n200");
});

seccomp_test!(an_ordinary_user_can_only_look, |scene| {
    let script = "cd /sys/fs/cgroup; cat cgroup.controllers; mkdir a 2>&1 || true";
    let output = scene.run(&["do", "--user", "1000", "sh", "-c", script]).output();
    assert!(output.starts_with("cpu memory pids\n") && output.ends_with("Permission denied"), "{output}");
});

seccomp_test!(controllers_are_passed_down_from_the_top, |scene| {
    let script = "test ! -e a/b/pids.max; refused a/b/cgroup.subtree_control +pids; refused a/cgroup.subtree_control +io
        echo +pids >a/cgroup.subtree_control; echo 7 >a/b/pids.max; cat a/b/cgroup.controllers a/b/pids.max
        refused cgroup.subtree_control -pids; refused a/cgroup.procs $$
        for value in -1 x 99999999; do refused a/pids.max $value; done; refused a/cpu.max 10; refused a/memory.max 1x
        echo -pids >a/cgroup.subtree_control; echo +pids >a/cgroup.subtree_control; cat a/b/pids.max
        echo 5M >a/memory.max; echo 5000 >a/cpu.max; cat a/memory.max a/cpu.max
        echo $$ >a/b/cgroup.procs; refused a/b/cgroup.subtree_control +pids";
    assert_eq!(as_root(scene, script), "pids\n7\nmax\n5242880\n5000 100000");
});

seccomp_test!(pids_max_counts_the_groups_below, |scene| {
    let script =
        "echo 3 >a/pids.max; within a/b sh -c 'sleep 99 & sleep 99 & sleep 99 & wait' 2>/dev/null || true
        cat a/pids.current a/pids.events; echo 1 >a/cgroup.kill";
    assert_eq!(as_root(scene, script), "2\nmax 1");
});

test!(memory_max_kills_the_largest_process, |scene| {
    let script = r#"echo 40M >a/memory.max
        within a/b sh -c 'python3 -c "import time; held = b\"x\" * (80 << 20); time.sleep(30)"; echo $?' 2>/dev/null
        grep oom_kill a/memory.events"#;
    assert_eq!(as_root(scene, script), "137\noom_kill 1");
});

seccomp_test!(memory_that_forks_share_counts_once, |scene| {
    let script = r#"echo 100M >a/memory.max
        within a python3 -c 'if 1:
            import os, time
            held = b"x" * (40 << 20)
            for _ in range(4): os.fork() or time.sleep(99)
            time.sleep(0.2); print(40 <= int(open("a/memory.current").read()) >> 20 < 70)'
        grep oom_kill a/memory.events; echo 1 >a/cgroup.kill"#;
    assert_eq!(as_root(scene, script), "True\noom_kill 0");
});

// A busy host only makes the run longer.
test!(a_group_starts_with_a_whole_quota, |scene| {
    let script = r#"echo '500000 1000000' >a/cpu.max
        within a/b sh -c 'while :; do :; done' 2>/dev/null &
        until awk '/^usage_usec/ { used = $2 } /^nr_throttled/ { count = $2 } END { exit used < 100000 && !count }' a/cpu.stat
        do sleep 0.02; done
        echo 1 >a/cgroup.kill; wait; awk '/^(usage_usec|nr_throttled)/ { print $2 }' a/cpu.stat"#;
    let figures = Vec::from_iter(as_root(scene, script).lines().map(|it| it.parse::<u64>().unwrap()));
    assert!(figures[1] == 0 || figures[0] >= 500_000, "{figures:?}");
});

test!(cpu_max_slows_a_group, |scene| {
    let script = r#"echo '5000 100000' >a/cpu.max
        within a/b sh -c 'while :; do :; done' 2>/dev/null &
        until grep -q 'nr_throttled [2-9]' a/cpu.stat; do sleep 0.1; done
        echo 1 >a/cgroup.kill; wait; awk '/^(usage|throttled)_usec/ { print $2 }' a/cpu.stat"#;
    let figures = Vec::from_iter(as_root(scene, script).lines().map(|it| it.parse::<u64>().unwrap()));
    assert!(figures[0] > 5000 && figures[1] > 0, "{figures:?}");
});

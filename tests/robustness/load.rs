//! stress-ng, and builds without end.

use crate::cage::{Cage, proceed};
use crate::footprint::Footprint;
use crate::harness::*;
use std::time::{Duration, Instant};

const STRESSORS: [&str; 7] = [
    "fork vfork exec clone pthread wait zombie daemon session pidfd",
    "signal sigq sigrt sigsegv sigsuspend sigpending sigfd sigpipe sigchld kill timer",
    "futex mutex sem sem-sysv msg mq",
    "pipe fifo poll epoll eventfd splice tee",
    "vm mmap mmapfixed mremap mprotect madvise brk malloc memfd shm shm-sysv",
    "hdd open dir dentry rename link symlink fallocate flock lockf fcntl seek dup inotify",
    "sock sockpair sockfd udp",
];

fn stress(scene: &Scene) {
    let cage = Cage::new(scene, 2048, 4000);
    let sizes = "--vm-bytes 64m --mmap-bytes 16m --mremap-bytes 16m --hdd-bytes 16m --fallocate-bytes 16m --seek-size 16m";
    let mut failures = Vec::new();
    for name in STRESSORS.iter().flat_map(|kind| kind.split(' ')) {
        let script =
            format!("exec $CLOISON do --pids 1000 stress-ng --{name} 2 --verify --timeout 1 {sizes} 2>&1");
        let Outcome { status, stdout, .. } = cage.start_script(&script, &[]).finish();
        if stdout.contains("skipp") {
            skip(&format!("the stressor {name}\n{stdout}"));
        }
        if status != Some(0) || stdout.contains("fail:") || stdout.contains("cloison: ") {
            failures.push(format!("{name}: {status:?}\n{stdout}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "long: .ci/endurance runs it"]
fn stress_ng_verifies_its_work_on_seccomp() {
    Scene::for_each_caller("seccomp", stress);
}

#[test]
#[ignore = "long: .ci/endurance runs it"]
fn stress_ng_verifies_its_work_on_ptrace() {
    Scene::for_each_caller("ptrace", stress);
}

/// Each build is in new directories, one on the host and one in memory.
const BUILDS: &str = r#"
    while read -r _; do
        sources=$(mktemp -d -p .); objects=$(mktemp -d)
        cp -r project/. $sources
        make -s -C $sources OUT=$objects
        tar -C $objects -cz . | tar -tz | wc -l
        rm -r $sources $objects
    done"#;

const MAKEFILE: &str = "
check: $(OUT)/program; test $$($<) = 15
$(OUT)/program: $(patsubst %.c,$(OUT)/%.o,$(wildcard *.c)); $(CC) -o $@ $^
$(OUT)/%.o: %.c; $(CC) -c -o $@ $<
";

fn build_in_a_loop(scene: &Scene) {
    scene.make_directory("project");
    scene.write("project/Makefile", MAKEFILE);
    scene.write("project/main.c", "#include <stdio.h>\nint sum;\nint main(void) { printf(\"%d\", sum); }");
    for part in 1..=5 {
        let code = format!(
            "extern int sum; __attribute__((constructor)) static void add(void) {{ sum += {part}; }}"
        );
        scene.write(&format!("project/part{part}.c"), format!("#include <stdlib.h>\n{code}"));
    }
    let cage = Cage::new(scene, 1024, 500);
    let mut sandbox = cage.start(&["do", "sh", "-ec", BUILDS]);
    let (started, mut builds, mut warm) = (Instant::now(), 0, None);
    for minutes in (2..=20).step_by(2) {
        while started.elapsed() < Duration::from_secs(60 * minutes) {
            proceed(&mut sandbox);
            assert_eq!(sandbox.line(), "8");
            builds += 1;
            std::thread::sleep(Duration::from_secs(1));
        }
        let footprint = Footprint::of(&sandbox);
        println!("{minutes} minutes, {builds} builds: {footprint:?}");
        footprint.assert_near(*warm.get_or_insert(footprint), 2);
    }
    sandbox.finish().output();
}

#[test]
#[ignore = "long: .ci/endurance runs it"]
fn twenty_minutes_of_builds_leave_nothing_behind() {
    Scene::as_ordinary_user("seccomp", build_in_a_loop);
}

#[test]
fn directories_that_were_removed_leave_nothing_behind() {
    Scene::for_each_caller("seccomp", |scene| {
        let churn = "import os, sys
for round, _ in enumerate(sys.stdin):
    for count in range(200 if round == 0 else 8000): os.mkdir('a'); os.mkdir('a/b'); os.rmdir('a/b'); os.rmdir('a')
    print(flush=True)";
        let cage = Cage::new(scene, 512, 500);
        let mut sandbox = cage.start(&["do", "python3", "-c", churn]);
        let [before, after] = [(); 2].map(|()| {
            proceed(&mut sandbox);
            sandbox.line();
            Footprint::of(&sandbox)
        });
        after.assert_near(before, 2);
    });
}

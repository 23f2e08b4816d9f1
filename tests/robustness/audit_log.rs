//! A full disk and SIGKILL while the audit log is written, on a small file system of the test's own.

use crate::cage::Cage;
use crate::harness::*;

/// Each program that it starts gets a record of up to 30 KB, which takes the host several steps to write.
const FLOOD: &str = "echo up; while :; do for n in 1 700 6000; do /bin/true $(seq $n); done; done";

fn on_small_disk(scene: &Scene, script: &str) -> String {
    scene.make_directory("../disk");
    scene.write("flood", FLOOD);
    let script = format!("log=../disk/log; {script}");
    let cage = Cage::new(scene, 512, 500);
    cage.start_script(r#"exec unshare -Urm bash -ec "$1""#, &[&script]).finish().output()
}

#[test]
fn a_full_disk_leaves_the_log_whole() {
    Scene::for_each_caller("seccomp", |scene| {
        let (pages, sizes) = if crate::is_long() { ("$(seq 1 64)", 64) } else { ("1 2 3 5 12 20", 6) };
        let script = r#"for pages in PAGES; do
            mount -t tmpfs -o size=1m none ../disk; fallocate -l $((1024 - pages * 4))K ../disk/ballast
            $CLOISON do --audit $log sh flood 2>&1 | grep -q 'audit log.*no space left'
            # A run for whose start there is no room leaves no record.
            [ ! -s $log ] || $CLOISON audit $log >/dev/null
            rm ../disk/ballast
            $CLOISON do --audit $log true
            $CLOISON audit $log | grep -o 'log is whole'
            umount ../disk
        done"#;
        assert_eq!(on_small_disk(scene, &script.replace("PAGES", pages)).lines().count(), sizes);
    });
}

#[test]
fn a_log_can_be_read_and_continued_after_each_kill() {
    Scene::for_each_caller("seccomp", |scene| {
        let kills = if crate::is_long() { 250 } else { 8 };
        let script = format!(
            r#"mount -t tmpfs -o size=200m none ../disk; mkfifo ../output; RANDOM={}
            for round in $(seq {kills}); do
                $CLOISON do --audit $log --audit-limit 200M sh flood >../output &
                exec 3<../output
                # Every other moment falls in the start-up.
                ((round % 2)) || read -r _ <&3
                sleep 0.0$((RANDOM % 60 + 10)); kill -9 $!; wait $! 2>/dev/null || [ $? = 137 ]
                cat <&3 >/dev/null
                # The host seldom stops within a write, so every fourth log is cut as if it had.
                ((round % 4)) || truncate -s -$((RANDOM % 90 + 2)) $log
                $CLOISON do --audit $log --audit-limit 200M --task-id after-$round true
            done
            grep -c dropped_bytes $log; $CLOISON audit $log || [ $? = 1 ]"#,
            crate::seed()
        );
        let report = on_small_disk(scene, &script);
        let mended: usize = report.lines().next().unwrap().parse().unwrap();
        println!("{kills} kills, {mended} parts of lines dropped");
        assert!(mended >= kills / 4);
        assert_eq!(report.lines().filter(|line| line.starts_with("Task       after-")).count(), kills);
        let mut faults = report.lines().filter(|line| line.contains("NOT whole"));
        assert!(faults.all(|fault| fault.contains("a run was cut short: no exit")), "{report}");
    });
}

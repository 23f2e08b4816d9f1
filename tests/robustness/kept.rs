//! Many commands in one kept sandbox, and many kept sandboxes of one ordinary user.

use crate::cage::{Cage, proceed};
use crate::footprint::Footprint;
use crate::harness::*;
use std::time::Instant;

fn supervisor_of(scene: &Scene, name: &str) -> u32 {
    let state: serde_json::Value = serde_json::from_str(&scene.run(&["state", name]).output()).unwrap();
    state["pid"].as_u64().unwrap() as u32
}

#[track_caller]
fn assert_nothing_is_left(scene: &Scene, cage: &Cage) {
    eventually(|| cage.processes().is_empty());
    assert_eq!((cage.inner_cgroups(), &*scene.run(&["list", "--quiet"]).output()), (0, ""));
}

/// Each round is four commands: with a pipe, with an orphan, with a terminal, and one that does not exist.
const ROUNDS: &str = r#"
    $CLOISON do --detach --name box --allow-host localhost:9
    for rounds; do
        for _ in $(seq $rounds); do
            [ "$(echo a | $CLOISON exec box sh -c 'f=$(mktemp); cat >$f; cat $f; rm $f')" = a ]
            $CLOISON exec box sh -c 'true &' </dev/null >output
            $CLOISON exec --tty box tty </dev/null | grep -q /dev/pts/
            $CLOISON exec box missing </dev/null 2>&1 | grep -q 'not found'
        done
        $CLOISON exec box sh -c 'echo $(ls /dev/pts) $(ls -d /proc/[0-9]* | wc -l)' </dev/null; read -r _
    done
    $CLOISON delete --force box"#;

#[test]
fn many_commands_in_one_sandbox_leave_nothing_behind() {
    ["seccomp", "ptrace"]
        .into_iter()
        .for_each(|platform| Scene::as_ordinary_user(platform, run_many_commands));
}

fn run_many_commands(scene: &Scene) {
    let (cage, rounds) = (Cage::new(scene, 512, 500), if crate::is_long() { [25, 475] } else { [2, 20] });
    let (mut script, started) =
        (cage.start_script(ROUNDS, &[&rounds[0].to_string(), &rounds[1].to_string()]), Instant::now());
    let [(early, before), (late, after)] = [(); 2].map(|()| {
        let inside = script.line();
        let footprint = Footprint::of_supervisor(supervisor_of(scene, "box"));
        proceed(&mut script);
        (inside, footprint)
    });
    let commands = 4 * (rounds[0] + rounds[1]);
    println!(
        "{}: {commands} commands in {:?}: {before:?}, then {after:?}",
        scene.platform,
        started.elapsed()
    );
    for inside in [early, late] {
        let processes: u32 = inside.strip_prefix("ptmx ").and_then(|it| it.parse().ok()).expect(&inside);
        assert!(processes <= 5, "{inside}");
    }
    after.assert_near(before, 2);
    assert!(after.descriptors <= before.descriptors + 12, "{before:?} grew to {after:?}");
    script.finish().output();
    assert_nothing_is_left(scene, &cage);
}

#[test]
fn many_sandboxes_of_one_user_work_and_leave_nothing_behind() {
    Scene::as_ordinary_user("seccomp", |scene| {
        let count = if crate::is_long() { 150 } else { 6 };
        let script = r#"each() { for n in $(seq $count); do eval "$1"; done; }; count=$1
            each '$CLOISON do --detach --name box$n'; echo started; read -r _
            each '$CLOISON exec box$n sh -c "echo $n >/tmp/own" </dev/null'; echo new >file
            each '[ "$($CLOISON exec box$n cat /tmp/own file </dev/null | xargs)" = "$n new" ]'
            each '$CLOISON delete --force box$n'"#;
        let cage = Cage::new(scene, 4096, 8000);
        let (mut running, started) = (cage.start_script(script, &[&count.to_string()]), Instant::now());
        assert_eq!(running.line(), "started");
        let (elapsed, processes) = (started.elapsed(), cage.processes());
        let sum = |name| {
            processes.iter().filter_map(|pid| status_field(*pid, name)?.parse::<u64>().ok()).sum::<u64>()
        };
        let (threads, kibibytes) = (sum("Threads"), sum("RssAnon") + sum("RssShmem"));
        println!(
            "{count} sandboxes in {elapsed:?}: {} processes, {threads} threads, {kibibytes} KiB",
            processes.len()
        );
        proceed(&mut running);
        let outcome = running.finish();
        println!("{} were short of an inotify instance", outcome.stderr.lines().count());
        assert!(
            outcome.stderr.lines().all(|line| line.contains("fs.inotify.max_user_instances")),
            "{outcome:?}"
        );
        outcome.output();
        assert_nothing_is_left(scene, &cage);
    });
}

/// Starts sandboxes until one fails. Those before it must still end well.
const UNTIL_FULL: &str = r#"
    n=0; while [ $n -lt 6 ] && $CLOISON do --detach --name box$n; do n=$((n + 1)); done
    echo $n; while [ $n -gt 0 ]; do n=$((n - 1)); $CLOISON delete --force box$n; done"#;

#[test]
fn a_limit_of_the_hosts_that_stops_a_sandbox_is_named() {
    Scene::as_ordinary_user("seccomp", |scene| {
        // Each sysctl is that of a user namespace of the test's own.
        let with = |name: &str, value| {
            format!(r#"exec unshare -r sh -ec 'echo {value} >/proc/sys/user/{name}; eval "$0"' "$1""#)
        };
        for (tasks, script, wanted, stops) in [
            (45, r#"eval "$1""#.into(), "pids.max", true),
            (500, r#"exec unshare -r prlimit --nproc=45 sh -ec "$1""#.into(), "ulimit -u", true),
            (500, with("max_user_namespaces", 4), "user.max_user_namespaces = 4", true),
            (500, with("max_net_namespaces", 4), "user.max_net_namespaces = 4", true),
            (500, with("max_inotify_instances", 4), "fs.inotify.max_user_instances", false),
        ] {
            let cage = Cage::new(scene, 512, tasks);
            let outcome = cage.start_script(&script, &[UNTIL_FULL]).finish();
            assert!(outcome.stderr.contains(wanted), "{wanted}: {outcome:?}");
            let started: u32 = outcome.output().parse().unwrap();
            assert!(started > 0 && (started < 6) == stops, "{wanted}: {started}");
            assert_nothing_is_left(scene, &cage);
        }
    });
}

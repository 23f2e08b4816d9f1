//! The verbs that engines use, and the parts of config.json that only they send.

use crate::bundles::bundle;
use crate::harness::*;
use serde_json::{Value, json};

/// A shell's script, with the container `one` deleted at its end.
fn script(scene: &Scene, config: &Value, script: &str) -> String {
    scene.write("config.json", config.to_string());
    let prelude = r#"
        cloison() { "$BINARY" --platform "$PLATFORM" --root ../state "$@"; }
        trap 'cloison delete --force one' EXIT
        status() { cloison state one | grep -oP '"status": "\K\w+'; }
        await() { until "$@"; do sleep 0.01; done; }
        is() { [ $(status) = $1 ]; }
        fails() { "$@" 2>&1 && echo succeeded || true; }"#;
    let mut shell = scene.host("sh");
    shell.env("BINARY", &scene.binary).env("PLATFORM", scene.platform);
    let output = run(shell.arg("-ec").arg(format!("{prelude}\n{script}"))).output();
    assert_eq!(std::fs::read_dir(scene.outside.join("state")).unwrap().count(), 0);
    output
}

test!(a_container_goes_through_its_states, |scene| {
    let config = bundle(scene, "trap 'exit 9' USR1; touch started; sleep 1000 & wait");
    let output = script(
        scene,
        &config,
        "cloison create --pid-file pid one >/dev/null; status; ls data; cloison list -q; kill -0 $(cat pid)
        fails cloison create one; fails cloison pause one
        cloison start one; status; await test -e data/started; fails cloison start one
        cloison kill one TERM; cloison exec one echo survives
        cloison kill one USR1; await is stopped
        fails cloison kill one; cloison kill --all one 9; cloison ps -f json one
        cloison delete one; fails cloison state one",
    );
    let expected = "created
one
cloison: container one already exists
cloison: cannot pause a container that is created
running
cloison: cannot start a container that is running
survives
cloison: container not running
[]
cloison: container does not exist: one";
    assert_eq!(output, expected);
});

test!(exec_has_its_own_streams_signals_and_status, |scene| {
    let config = bundle(scene, "exec sleep 1000");
    let output = script(
        scene,
        &config,
        r#"cloison run --detach one >/dev/null
        echo in | cloison exec -u 5:6 -e A=b --cwd /tmp one -- sh -c 'cat; echo $A $PWD $(id -u) $PPID; exit 7' || echo $?
        cloison exec one missing 2>&1 || echo $?
        cloison exec --tty one sh -c 'test -t 0 && echo terminal >/dev/tty' </dev/null | cat
        cloison exec --preserve-fds 1 one sh -c 'echo third >&3' 3>&1
        cloison exec -d --pid-file pid one sh -c 'trap "touch got; exit" TERM; touch up; sleep 9 & wait' >/dev/null
        await test -e data/up; kill $(cat pid); await test -e data/got
        count() { [ $(cloison ps one | grep -c 'sleep 77') = $1 ]; }
        cloison exec -d --pid-file pid one sleep 77; count 1; kill -9 $(cat pid); await count 0"#,
    );
    let missing = "cloison: exec \"missing\": executable file not found in $PATH";
    assert_eq!(output, format!("in\nb /tmp 5 0\n7\n{missing}\n127\nterminal\nthird"));
});

test!(a_paused_container_stands_still_and_can_be_killed, |scene| {
    let config = bundle(scene, "while :; do /bin/echo >>ticks; done");
    let output = script(
        scene,
        &config,
        r#"cloison run --detach one >/dev/null; await test -s data/ticks
        ticks() { stat -c %s data/ticks; }
        passed() { [ $(ticks) -gt $1 ]; }
        for round in 1 2 3 4 5 6 7 8; do
            cloison pause one; before=$(ticks); sleep 0.03; [ $(ticks) = $before ]
            cloison resume one; await passed $((before + 2))
        done
        cloison pause one; status; cloison ps one | grep -c '^0  *1 '; fails cloison exec one true
        cloison kill one KILL; await is stopped"#,
    );
    assert_eq!(output, "paused\n1\ncloison: cannot exec in a paused container");
});

test!(kill_needs_no_reader_and_no_help_from_the_supervisor, |scene| {
    let mut config = bundle(scene, "touch started; exec yes");
    config["process"]["terminal"] = true.into();
    let output = script(
        scene,
        &config,
        r#"mkfifo unread; exec 3<>unread
        for ailment in CONT STOP; do
            cloison run --keep one >&3 </dev/null & await rm data/started 2>/dev/null; sleep 0.3
            kill -$ailment $(grep -oP '"supervisor":\K\d+' ../state/one/state.json)
            cloison kill one KILL; wait $! 2>/dev/null || echo $?; cloison delete one
        done"#,
    );
    assert_eq!(output, "137\n137");
});

root_test!(a_cgroup_that_was_there_before_stays, ignore = "needs root", |scene| {
    let mut config = bundle(scene, "true");
    config["linux"]["cgroupsPath"] = "borrowed".into();
    let all: Vec<_> = cgroup_parents().into_iter().map(|(_, parent)| parent.join("borrowed")).collect();
    let borrowed = all.iter().find(|it| it.starts_with("/sys/fs/cgroup/pids")).unwrap_or(&all[0]);
    std::fs::create_dir(borrowed).unwrap();
    script(scene, &config, "cloison run one");
    assert_eq!(all.iter().filter(|it| it.exists()).collect::<Vec<_>>(), [borrowed]);
});

root_test!(a_frozen_cgroup_is_refused, ignore = "needs root", |scene| {
    let mut config = bundle(scene, "true");
    config["linux"]["cgroupsPath"] = "frozen/below".into();
    scene.write("config.json", config.to_string());
    for (_, parent) in cgroup_parents() {
        std::fs::create_dir(parent.join("frozen")).unwrap();
        for (file, value) in [("frozen/freezer.state", "FROZEN"), ("frozen/cgroup.freeze", "1")] {
            Some(parent.join(file))
                .filter(|path| path.exists())
                .inspect(|path| std::fs::write(path, value).unwrap());
        }
    }
    scene.run(&["run", "one"]).assert_refused(125, "is frozen");
});

seccomp_test!(a_process_starts_as_under_runc, |scene| {
    let mut config = bundle(scene, "echo $HOME $(nproc); exec sleep 1000");
    config["process"]["env"] = json!(["PATH=/usr/bin", "HOME=/first", "HOME="]);
    config["process"]["capabilities"] = json!({"inheritable": ["CAP_KILL"]});
    let output = script(
        scene,
        &config,
        r#"taskset -c $(grep -oP "Cpus_allowed_list:\s*\K\d+" /proc/self/status) "$BINARY" --root ../state run --detach one >out; await test -s out; cat out
        cloison exec --cap KILL --cap CHOWN one grep CapAmb /proc/self/status"#,
    );
    let cores = scene.host_shell("nproc").output();
    assert_eq!(output, format!("/ {cores}\nCapAmb:\t0000000000000020"));
});

test!(the_process_and_its_hook_see_what_the_bundle_says, |scene| {
    let mut config = bundle(scene, "cat hook /proc/self/oom_score_adj");
    config["process"]["oomScoreAdj"] = 300.into();
    let record = r#"{ head -zn1 /proc/$$/cmdline | tr '\0' ' '; grep -oP '"pid":\K\d+'; } >/data/hook"#;
    config["hooks"]["startContainer"] = json!([{"path": "/bin/sh", "args": ["named", "-c", record]}]);
    assert_eq!(script(scene, &config, "cloison run one"), "named 1\n300");
});

seccomp_test!(hooks_run_in_order_and_a_failure_leaves_nothing, |scene| {
    let mut config = bundle(scene, "grep -q startContainer log");
    let hook = |name: &str, log: &str| {
        let record = format!(r#"echo {name} $(grep -oP '"status":"\K\w+') >>{log}; [ ! -e {log}.{name} ]"#);
        json!([{"path": "/bin/sh", "args": ["sh", "-c", record], "env": ["PATH=/usr/bin"], "timeout": 60}])
    };
    for name in ["prestart", "createRuntime", "createContainer", "poststart", "poststop"] {
        config["hooks"][name] = hook(name, "data/log");
    }
    config["hooks"]["startContainer"] = hook("startContainer", "/data/log");
    let order = "prestart creating\ncreateRuntime creating\ncreateContainer creating\nstartContainer created
poststart running\npoststop stopped";
    assert_eq!(script(scene, &config, "cloison run one; cat data/log"), order);
    let detached = "rm data/log; cloison run -d one; await is stopped; cloison delete one; cat data/log";
    assert_eq!(script(scene, &config, detached), order);
    for name in ["startContainer", "createRuntime"] {
        let failing =
            format!("touch data/log.{name}; fails cloison run -d one; tail -1 data/log; cloison list -q");
        let expected = format!("cloison: {name} hook /bin/sh: exit status 1\npoststop stopped");
        assert_eq!(script(scene, &config, &failing), expected);
    }
});

test!(the_seccomp_profile_binds_every_process, |scene| {
    let mut config = bundle(scene, "exec sleep 1000");
    let big = 5u64 << 32 | 7;
    let operators = ["EQ", "NE", "LT", "LE", "GT", "GE", "MASKED_EQ"];
    // Each takes no argument, and so succeeds whatever it is given.
    let calls = [("getpid", 39), ("getppid", 110), ("gettid", 186), ("getpgrp", 111), ("sched_yield", 24)];
    let calls = [&calls[..], &[("munlockall", 152), ("inotify_init", 253)]].concat();
    let rules = operators.iter().zip(&calls).map(|(operator, (name, _))| {
        let compared = json!({"index": 1, "value": big, "valueTwo": big - 1, "op": format!("SCMP_CMP_{operator}")});
        let marked = json!({"index": 0, "value": 12345, "op": "SCMP_CMP_EQ"});
        json!({"names": [name, "socketcall"], "action": "SCMP_ACT_ERRNO", "errnoRet": 99, "args": [marked, compared]})
    });
    config["linux"]["seccomp"] =
        json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules.collect::<Value>()});
    let numbers: Vec<_> = calls.iter().map(|(_, number)| number).collect();
    let probe = format!(
        "from ctypes import *
for call in {numbers:?}:
    print(''.join('-x'[CDLL(None).syscall(call, 12345, c_ulong({big} + step)) < 0] for step in (-2**32, -1, 0, 1, 2**32)))"
    );
    scene.write("data/probe.py", probe);
    let output = script(scene, &config, "cloison run -d one >/dev/null; cloison exec one python3 probe.py");
    assert_eq!(output, "--x--\nxx-xx\nxx---\nxxx--\n---xx\n--xxx\n-x---");
});

seccomp_test!(settings_copies_and_the_working_directory_are_made, |scene| {
    let mut config = bundle(
        scene,
        "cat /proc/sys/kernel/shmmax /proc/sys/kernel/domainname /data/a/b; pwd; touch /data/new",
    );
    scene.make_directory("data/a");
    scene.write("data/a/b", "copied\n");
    config["process"]["cwd"] = json!("/new/place");
    config["domainname"] = json!("example");
    config["annotations"] = Value::Null;
    config["linux"]["sysctl"] = json!({"kernel.shmmax": "4096"});
    let copy = json!({"destination": "/data", "type": "tmpfs", "options": ["tmpcopyup"]});
    config["mounts"].as_array_mut().unwrap().push(copy);
    assert_eq!(script(scene, &config, "cloison run one; ls data"), "4096\nexample\ncopied\n/new/place\na");
});

test!(limits_are_enforced_or_refused, |scene| {
    let mut config = bundle(scene, "exec sleep 1000");
    config["linux"]["resources"] =
        json!({"memory": {"limit": 64 << 20, "swap": 64 << 20}, "pids": {"limit": 10}});
    let cgroup = json!({"destination": "/sys/fs/cgroup", "type": "cgroup"});
    config["mounts"].as_array_mut().unwrap().push(cgroup);
    if scene.uid != 0 {
        let outcome = script(scene, &config, "fails cloison create one >../said; cat ../said");
        return assert!(
            outcome.is_empty() || outcome.starts_with("cloison: cannot enforce the limits: "),
            "{outcome}"
        );
    }
    scene.write(
        "data/fork.py",
        "import os, signal
try:
    for count in range(99): os.fork() or signal.pause()
except BlockingIOError: print(count, flush=True); os.killpg(0, 9)",
    );
    let output = script(
        scene,
        &config,
        r#"cloison run -d one >/dev/null; cloison events --interval 1h one >events &
        limits() { cloison exec one sh -c 'cd /sys/fs/cgroup; echo $(cat memory.max pids.max cpu.max)'; }
        limits; cloison update --memory 128m --memory-swap 128m --cpu-quota 150000 --pids-limit 12 one; limits
        cloison events --stats one | grep -o '"pids":{[^}]*}'
        cloison exec one python3 -c 'b"x" * 2**28' || echo $?; await grep -q oom events
        cloison exec one python3 fork.py || status
        cgroups=$(grep -oP '"directory":"\K[^"]+' ../state/one/state.json); ls -d $cgroups >/dev/null
        cloison delete --force one; ls -d $cgroups 2>/dev/null || true"#,
    );
    let expected =
        "67108864 10 max 100000\n134217728 12 150000 100000\n\"pids\":{\"current\":1,\"limit\":12}";
    assert_eq!(output, format!("{expected}\n137\n10\nrunning"));
});

test!(verbs_may_race_and_die, |scene| {
    let config = bundle(scene, "exec sleep 1000");
    let output = script(
        scene,
        &config,
        r#"four() { for try in 1 2 3 4; do { cloison "$@" >/dev/null 2>&1 && echo done; } & done; wait; }
        four create one; four start one; four delete --force one
        for delay in 0.002 0.005 0.01 0.02; do
            "$BINARY" --platform "$PLATFORM" --root ../state run one & sleep $delay; kill -9 $!; wait $! || true
            cloison delete --force one
        done 2>/dev/null
        mkdir ../state/new; echo '{"version": 2}' >../state/new/state.json
        cloison state new 2>&1 | grep -o 'format 2'; rm -r ../state/new"#,
    );
    assert_eq!(output, "done\n".repeat(6) + "format 2");
});

#[test]
fn errors_go_to_the_log_and_the_example_is_valid() {
    Scene::for_each_caller("seccomp", |scene| {
        let flags = ["--log", "log", "--log-format=json", "--network=host", "--debug=false"];
        scene.run(&[&flags[..], &["start", "none"]].concat()).assert_refused(125, "container does not exist");
        let entry: Value = serde_json::from_str(&scene.read("log")).unwrap();
        assert_eq!(
            (&entry["level"], &entry["msg"]),
            (&json!("error"), &json!("container does not exist: none"))
        );
        let features: Value = serde_json::from_str(&scene.run(&["features"]).output()).unwrap();
        assert_eq!(features["ociVersionMin"], "1.0.0");
        scene.run(&["spec"]).output();
        scene.run(&["spec"]).assert_refused(125, "file exists");
        scene.make_directory("rootfs");
        scene.run(&["run", "one"]).assert_refused(127, "exec \"sh\": executable file not found");
    });
}

test!(a_plain_sandbox_has_limits_too, |scene| {
    let script = "cd /sys/fs/cgroup; cat memory.max pids.max cpu.max; python3 -c 'b\"x\" * 2**28' || echo $?";
    let outcome = scene.run(&["do", "--memory", "64M", "--pids", "10", "--cpus", "1.5", "sh", "-c", script]);
    if scene.uid != 0 && outcome.status != Some(0) {
        return outcome.assert_refused(125, "cannot enforce the limits: ");
    }
    assert_eq!(outcome.output(), "67108864\n10\n150000 100000\n137");
});

test!(processes_are_limited_even_without_a_cgroup, |scene| {
    let tasks: u64 = scene.shell("cat /sys/fs/cgroup/pids.max").parse().unwrap();
    assert!((512..=8192).contains(&tasks), "{tasks}");
    for name in [&[][..], &["--name", "one"]] {
        let arguments = [&["do", "--pids", "20000"], name, &["cat", "/sys/fs/cgroup/pids.max"]].concat();
        assert_eq!(scene.run(&arguments).output(), "20000");
    }
});

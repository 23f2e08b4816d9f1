//! `--timeout`, `--detach` and `cloison quarantine`.

use crate::harness::*;
use crate::network::in_world;
use rustix::process::Signal;

/// For a host script that detaches the sandbox `box`.
const PRELUDE: &str = r#"cloison() { "$BINARY" --platform "$PLATFORM" --root ../state "$@"; }
    trap 'cloison delete --force box' EXIT
    await() { until "$@" >/dev/null 2>&1; do sleep 0.01; done; }
    gone() { ! cloison state box; }
    status() { "$@" 2>&1 && echo 0 || echo $?; }"#;

fn script(scene: &Scene, script: &str) -> String {
    let mut shell = scene.host("sh");
    shell.env("BINARY", &scene.binary).env("PLATFORM", scene.platform);
    run(shell.arg("-ec").arg(format!("{PRELUDE}\n{script}"))).output()
}

test!(the_deadline_ends_every_process, |scene| {
    let stubborn = "trap '' TERM HUP INT; setsid sleep 1000 & while :; do sleep 1; done";
    // Its output would not end while a process had it.
    scene
        .run(&["do", "--timeout", "200ms", "sh", "-c", stubborn])
        .assert_refused(124, "timed out after 200ms");
    assert_eq!(scene.run(&["do", "--timeout", "10m", "sh", "-c", "exit 3"]).status, Some(3));
    for wrong in ["0", "soon", "1e30", "nan"] {
        let outcome = scene.run(&["do", "--timeout", wrong, "true"]);
        assert!(outcome.status == Some(125) && outcome.stderr.contains("expected a time"), "{outcome:#?}");
    }
    scene.write("p.toml", "version = 1");
    let check = scene.run(&["policy", "check", "p.toml"]);
    assert!(check.status == Some(1) && check.stdout.contains("no deadline"), "{check:#?}");
});

test!(the_deadline_needs_no_help, |scene| {
    let has_ended = |pid| status_field(pid, "State").is_none_or(|state| state == "Z");
    let start = |name: &str| {
        let script = format!(": >{name}; exec sleep 1000");
        let running = Running::start(&mut scene.cloison(&["do", "--timeout", "2", "sh", "-c", &script]));
        // On a busy host the deadline may come first.
        eventually(|| scene.path(name).exists() || has_ended(running.child.id()));
        running
    };
    let with_stopped_sentry = start("first");
    for child in children_of(with_stopped_sentry.child.id()) {
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_raw(child as i32).unwrap(),
            Signal::STOP,
        );
    }
    let stopped = start("second");
    let children = children_of(stopped.child.id());
    signal(stopped.child.id(), Signal::STOP);
    eventually(|| children.is_empty() || children.iter().any(|child| has_ended(*child)));
    // It stays stopped if the signal came after the deadline.
    signal(stopped.child.id(), Signal::CONT);
    assert_eq!([with_stopped_sentry.finish().status, stopped.finish().status], [Some(124); 2]);
});

test!(a_detached_sandbox_serves_many_commands, |scene| {
    let output = script(
        scene,
        r#"mkdir ../elsewhere; : >fixed
        echo "[$(cloison do --detach --name box -e A=own --protect fixed)]"; cd ../elsewhere
        cloison exec box -- sh -c 'echo kept >/tmp/state; sleep 1000 >/dev/null 2>&1 &'
        echo in | A=callers status cloison exec box -- sh -c 'cat - /tmp/state; echo $A ${PWD##*/}; exit 7'
        for time in 1 2; do cloison exec box rm -f fixed 2>&1 | grep -c 'refused to remove.*--protect fixed'; done
        python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' ../cloison --root ../state exec box tty </dev/null | tr -d '\r'
        cloison exec box missing 2>/dev/null || echo $?
        cloison list -q; cloison ps box | grep -o 'sleep 1000'; status cloison do --name box true
        cloison kill box; await gone; status cloison exec box true
        cloison do -d --name box sh -c 'echo first' >log; await grep first log; cloison exec box echo stays
        cloison delete --force box; status cloison do -d --name box missing; status cloison do -d true; cloison list -q"#,
    );
    let expected = r#"[]
in
kept
own workspace
7
1
1
/dev/pts/0
127
box
sleep 1000
cloison: the name box is in use: choose another, or run `cloison delete --force box`
125
cloison: container does not exist: box
125
stays
cloison: exec "missing": executable file not found in $PATH
127
cloison: --detach needs --name
125"#;
    assert_eq!(output, expected);
});

test!(a_detached_sandbox_has_a_deadline, |scene| {
    let output = script(
        scene,
        "cloison do -d --name box --audit ../log; grep -o 'run for 1h' ../log
        pid=$(cloison state box | grep -oP '\"pid\": \\K[1-9]\\d*'); kill -9 $pid
        await sh -c '../cloison --root ../state list | grep stopped'
        cloison do -d --name box --timeout 3s; status cloison exec box sh -c 'touch up; sleep 1000' &
        await test -e up; cloison pause box; wait; await gone",
    );
    assert_eq!(output, "run for 1h\ncloison: timed out after 3s\n124");
});

seccomp_test!(the_state_of_sandboxes_is_out_of_reach, |scene| {
    let script = "ls -A state || mkdir state || echo hidden";
    let shown = scene.host_shell(&format!("cloison --root state do --name box sh -c '{script}'")).output();
    assert_eq!(shown, "hidden");
});

seccomp_test!(quarantine_stops_and_saves, ignore = "needs ip, curl and openssl", |scene| {
    scene.write(
        "../server.py",
        "import socket
server = socket.create_server(('192.0.2.10', 7000))
open('../listening', 'w')
direct, relayed = server.accept()[0], server.accept()[0]
open('../connected', 'w')
for client in direct, relayed:
    try:
        while client.recv(99): pass
    except ConnectionResetError: pass
print('both cut')",
    );
    let outcome = in_world(
        scene,
        r#"python3 ../server.py & server=$!; await test -e ../listening
        cloison do -d --name box --review --audit ../log --protect page --allow-host 192.0.2.10:7000 bash -c '
            echo planted >new; rm -f page; exec 3<>/dev/tcp/192.0.2.10/7000; touch /tmp/up; exec sleep 1000'
        await cloison exec box test -e /tmp/up; await sh -c '"$BINARY" --root ../state ps box | grep "  sleep 1000"'
        cloison do -d --name other --allow-host files.test bash -c 'touch made; exec 3<>/dev/tcp/files.test/7000; sleep 1000'
        await test -e ../connected
        cloison quarantine box --to page/dir 2>&1 | grep -o 'frozen and cut off, but not saved'
        cloison quarantine box --to ../saved >/dev/null; cloison quarantine other --to ../other >/dev/null; wait $server
        cloison resume box 2>&1 || cloison exec box true 2>&1 || cloison ps box | grep -o '  sleep 1000'
        cloison delete --force box; cloison delete --force other; cd ../saved; ls . ../other | xargs
        grep -ho -e '"sleep 1000"' -e +planted -e 'refused to remove' processes.json changes.patch messages.log
        grep -c 'workspace/made' ../other/changes.txt; cloison audit audit.jsonl | grep -o quarantined"#,
    );
    let expected = r#"frozen and cut off, but not saved
both cut
cloison: a sandbox in quarantine cannot go on
cloison: cannot exec in a paused container
  sleep 1000
.: audit.jsonl changes.patch changes.txt messages.log processes.json ../other: changes.txt messages.log processes.json
"sleep 1000"
+planted
refused to remove
1
quarantined"#;
    assert_eq!(outcome.output(), expected);
});

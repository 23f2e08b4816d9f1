//! Held processes, and the other requests that last beyond their replies: watches and connections to ports.

use super::*;
use cloison::client::protocol::Hold;
use cloison::client::{Change, EventStream, Output, WatchEvent};
use std::io::{Read, Write};

fn hold(script: &str) -> Hold {
    Hold { process: shell_spec(script), stdin: true, ..Hold::default() }
}

/// The rest of standard output, and the last event.
fn finish(mut stream: EventStream<Output>) -> (Vec<u8>, Output) {
    let mut output = Vec::new();
    loop {
        match stream.read().unwrap() {
            Output::Stdout(bytes) => output.extend(bytes),
            last => return (output, last),
        }
    }
}

const SUCCESS: Output = Output::Exit { status: ExitStatus::Exited(0), timed_out: false };

library_test!(a_held_process_waits_for_its_reader_but_needs_none, |launcher| {
    let sandbox = start(launcher);
    let held = sandbox.held();
    let (pid, stream) = held.start(hold("cat")).unwrap();
    let data = Vec::from_iter((0..1_000_000u32).flat_map(u32::to_le_bytes));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut input = held.input(pid).unwrap();
            input.write_all(&data).unwrap();
            assert_eq!(input.finish().unwrap(), data.len() as u64);
            held.close_input(pid).unwrap();
        });
        assert!(finish(stream) == (data.clone(), SUCCESS));
    });
    assert_error(held.attach(pid), ErrorKind::NoSuchProcess, "pid");

    // The stream is dropped at once.
    held.start(hold("head -c 4000000 /dev/zero; touch /tmp/done")).unwrap();
    eventually(|| sandbox.files().stat("/tmp/done").is_ok());
    // This one is not read, which must not keep the process from ending.
    let (_, stream) = held.start(Hold { timeout_ms: Some(100), ..hold("yes") }).unwrap();
    eventually(|| held.list().unwrap().is_empty());
    assert_eq!(finish(stream).1, Output::Exit { status: ExitStatus::KILLED, timed_out: true });

    assert_error(
        held.start(Hold { label: "x".repeat(4 << 20), ..hold("true") }),
        ErrorKind::Failed,
        "labels",
    );
    assert_error(held.start(Hold::default()), ErrorKind::InvalidRequest, "no command");
});

seccomp_library_test!(a_fork_has_the_input_and_the_timeout_of_a_held_process, |launcher| {
    let sandbox = launcher
        .start(&Policy { name: Some("box".parse().unwrap()), no_workspace: true, ..Policy::default() })
        .unwrap();
    let script = "until [ -e /tmp/go ]; do sleep 0.01; done; head -c 4";
    let (pid, _) = sandbox.held().start(Hold { label: "mine".into(), ..hold(script) }).unwrap();
    let mut input = sandbox.held().input(pid).unwrap();
    input.write_all(b"kept").unwrap();
    input.finish().unwrap();
    // Neither input that has not ended nor a watch holds the save up.
    let _open = (sandbox.held().input(pid).unwrap(), sandbox.files().watch("/tmp", true).unwrap());
    sandbox.held().start(Hold { timeout_ms: Some(1000), ..hold("sleep 1000") }).unwrap();
    let clone = launcher.fork("box", &["clone"]).unwrap().remove(0);
    assert_eq!(clone.held().list().unwrap()[0].label, "mine");
    let stream = clone.held().attach(pid).unwrap();
    shell(&clone, "touch /tmp/go");
    assert_eq!(finish(stream), (b"kept".into(), SUCCESS));
    eventually(|| clone.held().list().unwrap().is_empty());
    launcher.delete("clone").unwrap();
});

seccomp_library_test!(a_watch_finds_what_new_directories_hold_and_tells_of_a_loss, |launcher| {
    let sandbox = start(launcher);
    shell(&sandbox, "mkdir -p /tmp/top/old");
    let mut watch = sandbox.files().watch("/tmp/top", true).unwrap();
    let mut after = |script| {
        shell(&sandbox, script);
        watch.ask(false).unwrap();
        Vec::from_iter(
            std::iter::repeat_with(|| watch.read().unwrap()).take_while(|it| *it != WatchEvent::EndOfBatch),
        )
    };
    let changed = |change, path: &str| WatchEvent::Changed(change, path.into());
    assert!(after("mkdir -p /tmp/top/a/b/c/d").contains(&changed(Change::Create, "a/b/c/d")));
    assert_eq!(after("mv /tmp/top/old /tmp/out"), [changed(Change::MovedFrom, "old")]);
    assert_eq!(after("touch /tmp/out/file"), []);
    let flood = "cd /tmp/top; : >x; python3 -c 'import os\nfor _ in range(4200): os.rename(\"x\", \"y\"); os.rename(\"y\", \"x\")'";
    assert_eq!(after(flood).last(), Some(&WatchEvent::Overflow));
    assert_eq!(after("rmdir /tmp/top/a/b/c/d"), [changed(Change::Delete, "a/b/c/d")]);
    sandbox.files().remove_all("/tmp/top").unwrap();
    assert_eq!(shell(&sandbox, "ls /tmp/out; test ! -e /tmp/top"), "file");
});

library_test!(a_client_reaches_a_port_of_a_sandbox_that_has_no_network, |launcher| {
    let sandbox = start(launcher);
    let is_refused =
        |loopback| sandbox.connect_port(8000, loopback).unwrap_err().errno == Some(libc::ECONNREFUSED);
    assert!(is_refused(true));
    let script =
        "import socket; s = socket.create_server(('::1', 8000), family=socket.AF_INET6); print(flush=True)
c, peer = s.accept(); c.sendall(c.makefile('rb').read().upper() + peer[0].encode())";
    let process = ProcessSpec::new(["python3", "-c", script]);
    let (_, mut stream) = sandbox.held().start(Hold { process, ..Hold::default() }).unwrap();
    assert_eq!(stream.read().unwrap(), Output::Stdout(b"\n".into()));
    assert!(is_refused(false));
    let (mut socket, mut reply) = (sandbox.connect_port(8000, true).unwrap(), String::new());
    socket.write_all(b"from ").unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "FROM ::1");
});

//! Exec, signal and wait.

use super::*;
use cloison::client::Bytes;
use cloison::client::protocol::{Event, MAX_PENDING, ProcessId, Request, Rlimit, Stream, WindowSize};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

fn sleeper() -> ProcessSpec {
    ProcessSpec::new(["sleep", "1000"])
}

library_test!(a_wait_gives_the_pid_and_the_whole_status, |launcher| {
    let sandbox = start(launcher);
    let (exit, pid) = outcome(&sandbox, shell_spec("echo $$; exit 143"));
    assert_eq!(exit, Exit { pid: pid.parse().unwrap(), status: ExitStatus::Exited(143), timed_out: false });

    let process = sandbox.exec(sleeper(), Streams::null()).unwrap();
    assert_eq!(process.wait_timeout(Duration::from_millis(1)).unwrap(), None);
    let listed = sandbox.processes().unwrap();
    assert!(
        matches!(&listed[..], [only] if only.pid == process.pid && only.command == "sleep 1000"),
        "{listed:?}"
    );
    assert_error(sandbox.signal(process.id, 65), ErrorKind::InvalidRequest, "no signal 65");
    sandbox.signal(process.id, libc::SIGTERM).unwrap();
    let exit = process.wait().unwrap();
    assert_eq!(
        (exit.pid, exit.status),
        (process.pid, ExitStatus::Signaled { signal: 15, core_dumped: false })
    );
    assert_eq!(sandbox.wait(process.id, None).unwrap(), Some(exit));
    assert_error(sandbox.signal(process.id, libc::SIGTERM), ErrorKind::NoSuchProcess, "no running process");
    for id in [ProcessId::FIRST, ProcessId(99)] {
        assert_error(sandbox.wait(id, None), ErrorKind::NoSuchProcess, "no running process");
    }

    let rlimits = vec![Rlimit { resource: libc::RLIMIT_CORE, soft: 1 << 26, hard: 1 << 26 }];
    let (exit, _) =
        outcome(&sandbox, ProcessSpec { rlimits, cwd: Some("/tmp".into()), ..shell_spec("kill -SEGV $$") });
    assert_eq!(exit.status, ExitStatus::Signaled { signal: 11, core_dumped: true });
});

library_test!(a_process_has_what_its_spec_says_and_inherits_the_rest, |launcher| {
    let env = ["A=policy", "B=policy"].map(|it| cloison::policy::values::Variable::parse(it.into()).unwrap());
    let sandbox =
        launcher.start(&Policy { env: env.into(), user: Some((7, 8).into()), ..Policy::default() }).unwrap();
    let script = "echo $A $B $(id -u) $(id -G) $PWD; printf %s \"$0\" | od -An -tx1";
    let mut spec = ProcessSpec {
        env: vec!["B=first".into(), "B=last".into()],
        cwd: Some("/tmp".into()),
        additional_groups: vec![9],
        ..shell_spec(script)
    };
    spec.args.push(Bytes(vec![0xff, b'a']));
    assert_eq!(outcome(&sandbox, spec).1, "policy last 7 8 9 /tmp\n ff 61");
    let spec = ProcessSpec {
        clear_env: true,
        uid: Some(5),
        umask: Some(0o27),
        ..shell_spec("echo $A $(id -u); umask")
    };
    assert_eq!(outcome(&sandbox, spec).1, "5\n0027");

    let (streams, mut pipes) = Streams::pipes().unwrap();
    sandbox.exec(ProcessSpec::new(["tr", "a-z", "A-Z"]), streams).unwrap();
    pipes.stdin.write_all(b"input").unwrap();
    drop(pipes.stdin);
    assert_eq!(read_to_string(pipes.stdout).unwrap(), "INPUT");
});

library_test!(a_terminal_is_resized_and_a_group_is_signalled, |launcher| {
    let sandbox = start(launcher);
    let (streams, terminal) = Streams::terminal(WindowSize { rows: 10, columns: 20 }).unwrap();
    let script = "stty -echo; stty size; read line; stty size; trap '' HUP; sleep 1000 & echo ready; wait";
    let process = sandbox.exec(shell_spec(script), streams).unwrap();
    let mut lines = BufReader::new(&terminal).lines().map(|line| line.unwrap());
    assert_eq!(lines.next().unwrap(), "10 20");
    sandbox.resize(process.id, WindowSize { rows: 30, columns: 40 }).unwrap();
    // The Sentry takes its commands in order, so the size has changed once this is answered.
    sandbox.processes().unwrap();
    (&terminal).write_all(b"\n").unwrap();
    assert_eq!([lines.next().unwrap(), lines.next().unwrap()], ["30 40", "ready"]);
    assert!(sandbox.processes().unwrap().len() >= 2);
    sandbox.signal_group(process.id, libc::SIGKILL).unwrap();
    assert_eq!(process.wait().unwrap().status, ExitStatus::KILLED);
    eventually(|| sandbox.processes().unwrap().is_empty());
});

library_test!(a_process_that_keeps_calling_exec_is_always_listed, |launcher| {
    let sandbox = start(launcher);
    let script = r#"i=0; while [ $i -lt 300 ]; do i=$((i + 1)); done; exec sh -c "$0" "$0""#;
    let process = sandbox.exec(ProcessSpec::new(["sh", "-c", script, script]), Streams::null()).unwrap();
    for _ in 0..200 {
        let listed = sandbox.processes().unwrap();
        assert!(matches!(&listed[..], [only] if only.pid == process.pid), "{listed:?}");
    }
});

library_test!(only_a_detached_process_outlives_its_connection, |launcher| {
    let sandbox = start(launcher);
    let other = launcher.connect(&sandbox.greeting().name).unwrap();
    let [attached, detached] = [false, true]
        .map(|detach| other.exec(ProcessSpec { detach, ..sleeper() }, Streams::null()).unwrap().id);
    drop(other);
    assert_eq!(sandbox.wait(attached, None).unwrap().unwrap().status, ExitStatus::KILLED);
    sandbox.signal(detached, libc::SIGINT).unwrap();
    assert_eq!(sandbox.wait(detached, None).unwrap().unwrap().status.shell_code(), 130);
});

library_test!(threads_share_a_client_and_start_sandboxes_at_once, |launcher| {
    let shared = start(launcher);
    // One thread is always waiting, so the replies of the others must get past it.
    let process = shared.exec(sleeper(), Streams::null()).unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| process.wait().unwrap());
        let work = |number: u32| {
            let own = start(launcher);
            for round in 0..5 {
                assert_eq!(shell(&shared, &format!("echo {number} {round}")), format!("{number} {round}"));
                shell(&own, &format!("printf {number} >>/tmp/mine"));
            }
            assert_eq!(shell(&own, "cat /tmp/mine"), number.to_string().repeat(5));
        };
        let outcomes = [1, 2, 3, 4].map(|number| scope.spawn(move || work(number))).map(|it| it.join());
        shared.kill(libc::SIGKILL, false).unwrap();
        assert!(outcomes.iter().all(|outcome| outcome.is_ok()));
        assert_eq!(waiter.join().unwrap().status, ExitStatus::KILLED);
    });
    assert_error(shared.processes(), ErrorKind::NotRunning, "not running");
});

seccomp_library_test!(waits_are_bounded_and_one_that_is_given_up_does_not_count, |launcher| {
    let sandbox = start(launcher);
    let process = sandbox.exec(sleeper(), Streams::null()).unwrap();
    (0..2 * MAX_PENDING)
        .for_each(|_| assert_eq!(sandbox.wait(process.id, Some(Duration::ZERO)).unwrap(), None));
    let wait = |_| sandbox.send::<Exit>(&Request::Wait { process: process.id }, &[]).unwrap();
    let waits: Vec<_> = (0..MAX_PENDING).map(wait).collect();
    assert_error(waits[MAX_PENDING - 1].wait(None), ErrorKind::InvalidRequest, "at most 512");
    sandbox.signal(process.id, libc::SIGKILL).unwrap();
    assert!(waits[..MAX_PENDING - 2].iter().all(|it| it.wait(None).unwrap().unwrap().pid == process.pid));
});

seccomp_library_test!(a_denial_is_an_event_and_stays_in_the_messages, |launcher| {
    std::fs::write("fixed", "").unwrap();
    let sandbox =
        launcher.start(&Policy { protect: vec!["fixed".parse().unwrap()], ..Policy::default() }).unwrap();
    let before = sandbox.messages(0).unwrap().count;
    let (exit, _) = outcome(&sandbox, ProcessSpec { events: true, ..shell_spec("echo x >fixed") });
    assert_ne!(exit.status, ExitStatus::Exited(0));
    let (events, messages) = (sandbox.take_events(), sandbox.messages(before).unwrap());
    assert!(messages.lines.len() == 1 && messages.lines[0].contains("--protect fixed"), "{messages:?}");
    assert!(matches!(&events[..], [Event::Message(line)] if *line == messages.lines[0]), "{events:?}");
    assert!(sandbox.messages(usize::MAX).unwrap().lines.is_empty());
});

seccomp_library_test!(a_bad_exec_is_refused_and_does_no_harm, |launcher| {
    let sandbox = start(launcher);
    let exec = |spec| sandbox.exec(spec, Streams::null());
    assert_error(exec(ProcessSpec::new(["missing"])), ErrorKind::CommandNotFound, "not found in $PATH");
    assert_error(exec(ProcessSpec::new(["/etc/passwd"])), ErrorKind::NotExecutable, "/etc/passwd");
    assert_error(
        exec(ProcessSpec { cwd: Some("/missing".into()), ..sleeper() }),
        ErrorKind::Failed,
        "working directory",
    );
    for (spec, cause) in [
        (ProcessSpec::default(), "no command"),
        (ProcessSpec::new(["echo", "a\0b"]), "NUL"),
        (ProcessSpec { cwd: Some("relative".into()), ..sleeper() }, "absolute"),
        (ProcessSpec { uid: Some(u32::MAX), ..sleeper() }, "not a valid user"),
        (ProcessSpec::new(["echo", &"x".repeat(9 << 20)]), "at most 8 MiB"),
    ] {
        assert_error(exec(spec), ErrorKind::InvalidRequest, cause);
    }
    let open = |path| vec![OwnedFd::from(std::fs::File::open(path).unwrap())];
    for (fds, cause) in [
        (Vec::new(), "need 1 descriptors"),
        (open("."), "must be a regular file"),
        (open("/dev/zero"), "must be a regular file"),
        (vec![std::os::unix::net::UnixDatagram::unbound().unwrap().into()], "must be a regular file"),
        (vec![std::io::pipe().unwrap().1.into()], "non-blocking"),
    ] {
        let streams = Streams { kinds: vec![Stream::Descriptor], terminal: None, fds };
        assert_error(sandbox.exec(sleeper(), streams), ErrorKind::InvalidRequest, cause);
    }
    let streams = Streams { kinds: vec![Stream::SameAs(4)], ..Streams::default() };
    assert_error(sandbox.exec(sleeper(), streams), ErrorKind::Failed, "standard streams");
    assert_eq!((shell(&sandbox, "echo fine").as_str(), sandbox.processes().unwrap().len()), ("fine", 0));
});

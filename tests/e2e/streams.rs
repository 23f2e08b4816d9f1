//! Pipes, files, sockets and terminals as standard streams.

use crate::harness::*;
use rustix::termios::{self, LocalModes, Winsize};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

test!(a_large_stream_passes_through_pipes, |scene| {
    let sum = |filter: &str| scene.host_shell(&format!("seq 300000 | {filter} | cksum")).output();
    assert_eq!(sum("cloison do cat"), sum("cat"));
});

test!(input_that_is_not_read_is_left, |scene| {
    let script = "printf 'a\\nb\\n' | { cloison do sh -c 'read line'; cat; }
        printf 'c\\nd\\n' >file; { cloison do sh -c 'read line'; cat; } <file";
    assert_eq!(scene.host_shell(script).output(), "b\nd");
});

test!(input_that_is_not_read_is_left_in_a_fifo_and_in_another_users_pipe, |scene| {
    let take = "cloison do python3 -c 'import os, select; select.select([0], [], []); os.read(0, 2)'";
    let script = format!(
        "mkfifo fifo go; printf 'a\\nb\\n' >fifo & {{ wait; {take}; cloison do cat; {take}; }} <fifo
        {{ printf 'c\\nd\\n'; read -r _ <go; }} >fifo & {{ {take}; head -1; echo >go; cloison do cat; }} <fifo"
    );
    assert_eq!(scene.host_shell(&script).output(), "b\nd");

    // The test's own pipe is root's, which an ordinary user cannot open again.
    let (rest, mut input) = std::io::pipe().unwrap();
    let mut command = scene.cloison(&["do", "sh", "-c", "echo up; read line; echo $line"]);
    let mut shell = Running::start(command.stdin(rest.try_clone().unwrap()));
    assert_eq!(shell.line(), "up");
    input.write_all(b"e\nf\n").unwrap();
    drop(input);
    assert_eq!(shell.finish().output(), "e");
    assert_eq!(std::io::read_to_string(rest).unwrap(), "f\n");
});

test!(output_and_errors_keep_their_order, |scene| {
    let guest = "cloison do sh -c 'for n in 1 3; do echo $n; echo $((n+1)) >&2; done'";
    let script = format!("{guest} 2>&1 | cat; {{ echo 0; {guest}; echo 5; }} >file 2>&1; cat file");
    assert_eq!(scene.host_shell(&script).output().replace('\n', ""), "1234012345");
});

test!(a_closed_pipe_raises_sigpipe, |scene| {
    let script = "{ cloison do yes || echo $? >status; } | head -1; cat status";
    assert_eq!(scene.host_shell(script).output(), "y\n141");
});

test!(the_callers_pipes_stay_blocking, |scene| {
    let check = "python3 -c 'import os; print(os.get_blocking(0), os.get_blocking(1))'";
    assert_eq!(
        scene.host_shell(&format!("echo | {{ cloison do cat >&1; {check}; }} | tail -1")).output(),
        "True True"
    );
});

test!(a_socket_is_relayed, |scene| {
    let (mut own, far) = UnixStream::pair().unwrap();
    let far = OwnedFd::from(far);
    let guest =
        Running::start(scene.cloison(&["do", "tr", "a", "b"]).stdin(far.try_clone().unwrap()).stdout(far));
    own.write_all(b"aaa").unwrap();
    own.shutdown(std::net::Shutdown::Write).unwrap();
    guest.finish().output();
    assert_eq!(std::io::read_to_string(own).unwrap(), "bbb");
});

test!(what_a_guest_does_not_read_of_a_socket_is_left, |scene| {
    let (mut own, far) = UnixStream::pair().unwrap();
    let input: Vec<_> = (0..60_000).map(|it| b'a' + (it % 23) as u8).collect();
    own.write_all(&input).unwrap();
    drop(own);
    let mut seen = String::new();
    for count in ["0", "1", "4096", "10000", "0"] {
        let input = OwnedFd::from(far.try_clone().unwrap());
        seen += &run(scene.cloison(&["do", "head", "-c", count]).stdin(input)).output();
    }
    assert_eq!(seen.len(), 14_097);
    assert!((seen + &std::io::read_to_string(far).unwrap()).as_bytes() == input);
});

#[track_caller]
fn expect(screen: &mut File, text: &str) {
    let mut seen = Vec::new();
    while !seen.ends_with(text.as_bytes()) {
        let mut byte = [0];
        assert!(screen.read_exact(&mut byte).is_ok(), "no {text:?} in {:?}", String::from_utf8_lossy(&seen));
        seen.extend(byte);
    }
}

test!(a_terminal_is_relayed_and_restored, |scene| {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut master = File::from(openpt(flags).unwrap());
    unlockpt(&master).unwrap();
    let resize = |master: &File, ws_row| {
        termios::tcsetwinsize(master, Winsize { ws_row, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    };
    let is_cooked =
        |master: &File| termios::tcgetattr(master).unwrap().local_modes.contains(LocalModes::ICANON);
    resize(&master, 30);
    let script = "stty size; read line; trap 'stty size' WINCH; echo got $line; while :; do sleep 0.05; done";
    let guest = {
        let slave = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut command = scene.host("setsid");
        command.arg("--ctty").arg(&scene.binary).args([
            "--platform",
            scene.platform,
            "do",
            "sh",
            "-c",
            script,
        ]);
        Running::start(command.stdin(slave()).stdout(slave()).stderr(slave()))
    };
    expect(&mut master, "30 100\r\n");
    assert!(!is_cooked(&master));
    master.write_all(b"keys\r").unwrap();
    expect(&mut master, "keys\r\ngot keys\r\n");
    resize(&master, 40);
    expect(&mut master, "40 100\r\n");
    master.write_all(b"\x03").unwrap();
    assert_eq!(guest.finish().status, Some(130));
    assert!(is_cooked(&master));
});

/// Prints the error of each of these Python expressions on standard error.
fn attempts(expressions: &[&str]) -> String {
    format!(
        "import ctypes, errno, fcntl, mmap, os, sys
def punch(fd):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.fallocate(fd, 3, ctypes.c_long(0), ctypes.c_long(4)): raise OSError(ctypes.get_errno(), '')
for text in {expressions:?}:
    try: eval(text); print('ok', end=' ', file=sys.stderr)
    except OSError as error: print(errno.errorcode[error.errno], end=' ', file=sys.stderr)"
    )
}

test!(a_log_that_is_appended_to_keeps_its_past, |scene| {
    let (expressions, expected): (Vec<_>, Vec<_>) = [
        ("os.ftruncate(1, 0)", "EPERM"),
        ("os.truncate('/dev/stdout', 0)", "EPERM"),
        ("punch(1)", "EPERM"),
        ("os.fchmod(1, 0o666)", "EPERM"),
        ("fcntl.fcntl(1, fcntl.F_SETFL, 0)", "EPERM"),
        ("os.pwritev(1, [b'x'], 0, 0x20)", "EPERM"),
        ("open('/dev/stdout')", "EACCES"),
        ("os.read(os.open('/proc/self/fd/1', os.O_RDWR), 1)", "EBADF"),
        ("mmap.mmap(os.open('/proc/self/fd/1', os.O_RDWR), 1)", "EACCES"),
        ("os.pwrite(1, b'1', 0)", "ok"),
        ("os.write(os.open('/dev/stdout', os.O_WRONLY | os.O_TRUNC), b'2')", "ok"),
        ("os.pwrite(os.open('/proc/self/fd/1', os.O_RDWR), b'3', 0)", "ok"),
    ]
    .into_iter()
    .unzip();
    scene.write("try.py", attempts(&expressions));
    let outcome = scene.host_shell("echo past >../log; cloison do python3 try.py >>../log");
    assert_eq!(outcome.stderr.trim_end(), expected.join(" "));
    assert_eq!(scene.read("../log"), "past\n123");

    // A caller that opens it to read as well has given its past to read, but not to change.
    scene.write("try.py", attempts(&["os.pread(1, 1, 0)", "mmap.mmap(1, 1)"]));
    let log = File::options().read(true).append(true).open(scene.path("../log")).unwrap();
    assert_eq!(run(scene.cloison(&["do", "python3", "try.py"]).stdout(log)).stderr, "ok EACCES ");
});

test!(input_from_a_file_stays_read_only, |scene| {
    let expressions = [
        "open('/dev/stdin', 'a')",
        "os.open('/dev/stdin', os.O_RDONLY | os.O_TRUNC)",
        "os.truncate('/dev/stdin', 0)",
        "mmap.mmap(0, 1)",
        "os.utime(0, (0, 0))",
        "open('/dev/stdin').read()",
    ];
    scene.write("try.py", attempts(&expressions));
    let outcome = scene.host_shell("echo text >../input; cloison do python3 try.py <../input");
    assert_eq!(outcome.stderr, "EACCES EACCES EACCES EACCES EPERM ok ");
    assert_eq!(scene.read("../input"), "text\n");
});

test!(a_redirected_stream_is_the_file_that_it_came_from, |scene| {
    let script = "mkdir ../data; echo in >in; chmod 640 in
        cloison do --ro ../data:/data sh -c 'for pair in 0:in 1:out 2:/data/errors; do
            stat -L -c %d:%i:%a:%h /proc/$$/fd/${pair%:*} ${pair#*:} | uniq | wc -l; done' <in >out 2>../data/errors
        cat out; ulimit -f 9000
        for options in '' '--review --name r'; do
            cloison do $options cat in 2>&1 >>in | grep -o 'input file is output'
        done";
    assert_eq!(scene.host_shell(script).output(), "1\n1\n1\ninput file is output\ninput file is output");
});

test!(large_appends_of_two_sandboxes_are_not_torn, |scene| {
    let writer = "import os, sys
named = os.open('log', os.O_WRONLY | os.O_APPEND); open(sys.argv[1], 'w')
while not all(map(os.path.exists, 'ab')): pass
for fd in [1, named] * 8: os.write(fd, sys.argv[1].encode() * (1 << 20))";
    scene.write("writer.py", writer);
    scene.host_shell("for it in a b; do cloison do python3 writer.py $it >>log & done; wait").output();
    let log = std::fs::read(scene.path("log")).unwrap();
    assert_eq!(log.len(), 32 << 20);
    assert!(log.chunks(1 << 20).all(|record| record[1..] == record[..record.len() - 1]));
});

test!(a_very_large_append_is_not_mixed_with_the_hosts, |scene| {
    let script = r#"(until [ -e done ]; do printf h; done >>log) &
        cloison do python3 -c "import os; os.write(os.open('log', os.O_WRONLY | os.O_APPEND | os.O_CREAT), b'g' * (70 << 20))" || :
        touch done; wait"#;
    scene.host_shell(script).output();
    assert_eq!(scene.read("log").trim_matches('h').len(), 70 << 20);
});

test!(output_that_is_lost_is_no_success, |scene| {
    scene
        .host_shell("cloison do echo text >/dev/full")
        .assert_refused(125, "cannot write the command's output");
});

seccomp_test!(no_device_is_read_ahead_if_that_could_lose_input, |scene| {
    assert_eq!(scene.host_shell("cloison do head -c3 </dev/zero | wc -c").output(), "3");
    let script = "import os, subprocess, sys
(keys, other), (_, screen) = os.openpty(), os.openpty()
os.write(keys, b'kept\\n')
done = subprocess.run(sys.argv[1:], stdin=other, stdout=screen, stderr=subprocess.PIPE)
print(done.returncode, b'is a device' in done.stderr, os.read(other, 9))";
    scene.write("device.py", script);
    assert_eq!(
        run(scene.host("python3").arg("device.py").arg(&scene.binary).args(["do", "true"])).output(),
        "125 True b'kept\\n'"
    );
});

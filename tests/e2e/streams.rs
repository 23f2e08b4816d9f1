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

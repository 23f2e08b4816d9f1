//! cloison as a job of an interactive shell, and as one command of a pipeline at a terminal.

use crate::harness::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{self, LocalModes};
use std::fs::File;
use std::io::{Read, Write};

const PATIENCE: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };

/// An interactive bash, in which `$C` is cloison. It edits no lines, so the terminal's mode is the job's doing.
struct Session {
    master: File,
    _shell: Running,
}

impl Session {
    fn start(scene: &Scene) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let slave = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut bash = scene.host("setsid");
        bash.args(["--ctty", "bash", "--norc", "--noediting", "-i"]).env("PS1", "shell> ");
        bash.env("C", format!("{} --platform {} --root ../state", scene.binary.display(), scene.platform));
        let _shell = Running::start(bash.stdin(slave()).stdout(slave()).stderr(slave()));
        let mut session = Self { master, _shell };
        session.step("", "shell> ");
        session
    }

    /// Types, and returns what the screen shows up to `wanted`.
    #[track_caller]
    fn step(&mut self, keys: &str, wanted: &str) -> String {
        self.master.write_all(keys.as_bytes()).unwrap();
        let mut seen = Vec::new();
        while !seen.ends_with(wanted.as_bytes()) {
            let mut byte = [0];
            assert!(
                poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&PATIENCE)) == Ok(1)
                    && self.master.read_exact(&mut byte).is_ok(),
                "no {wanted:?} in {:?}",
                seen.escape_ascii().to_string()
            );
            seen.extend(byte);
        }
        String::from_utf8(seen).unwrap()
    }

    fn is_cooked(&self) -> bool {
        termios::tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON)
    }
}

test!(ctrl_z_stops_the_job_and_fg_and_bg_resume_it, |scene| {
    scene.write("job", "echo ready; until [ -e go ]; do sleep 0.02; done; rm go; echo went; read word; echo got-$word; exit 7");
    scene.write("script", "$C do sh job; exit $?");
    scene.run(&["do", "--detach", "--name", "box", "--timeout", "3m"]).output();
    let mut session = Session::start(scene);
    for command in ["$C do sh job", "$C exec box sh job", "sh script"] {
        session.step(&format!("{command}\n"), "ready");
        assert!(session.step("\x1a", "shell> ").contains("Stopped"));
        session.step("echo status-$?; fg\n", "status-148");
        eventually(|| !session.is_cooked());
        session.step("\x1a", "shell> ");
        session.step("bg; touch go\n", "went");
        assert!(session.is_cooked());
        session.step("echo mine-$((1 + 1)); fg\n", "mine-2");
        eventually(|| !session.is_cooked());
        session.step("word\r", "got-word");
        session.step("", "shell> ");
        assert!(session.is_cooked());
        session.step("echo status-$?\n", "status-7");
    }
    scene.run(&["delete", "--force", "box"]).output();
});

test!(a_job_stops_even_while_it_waits_for_a_vfork, |scene| {
    scene.compile(
        r#"#include <unistd.h>
        int main(void) { char key; if (!vfork()) { write(1, "ready", 5); read(0, &key, 1); _exit(0); } write(1, "done", 4); }"#,
    );
    let mut session = Session::start(scene);
    session.step("$C do ./guest\n", "ready");
    assert!(session.step("\x1a", "shell> ").contains("Stopped"));
    session.step("fg\n", "./guest");
    session.step("\r", "done");
});

test!(a_program_may_handle_ctrl_z_or_keep_it, |scene| {
    scene.write("editor", "trap 'echo leaving; kill -STOP $$; echo back' TSTP; echo ready; until read word; do :; done; trap '' TSTP; echo deaf; read word");
    let mut session = Session::start(scene);
    session.step("$C do sh editor\n", "ready");
    assert!(session.step("\x1a", "Stopped").contains("leaving"));
    session.step("fg\n", "back");
    session.step("\r", "deaf");
    assert!(!session.step("\x1a\r", "shell> ").contains("Stopped"));
    // A shell inside has jobs of its own.
    session.step("$C do -e PS1=inner: bash --norc --noediting\n", "\ninner:");
    session.step("sh -c 'echo $((1 + 1))-ready; exec cat'\r", "2-ready");
    assert!(session.step("\x1a", "inner:").contains("Stopped"));
});

test!(in_a_pipeline_the_keys_go_to_whoever_asks, |scene| {
    let wait = "until [ -e go ]; do sleep 0.02; done; rm go";
    scene.write("quiet", format!("echo ready; {wait}"));
    scene.write("asks", format!("echo name?; read name; echo got-$name; {wait}; cat; stty -echo; echo word?; read word; stty echo; echo ${{#word}}-long"));
    // As a pager does, it reads the terminal itself.
    scene.write("pager", "sed \"/$1/q\"; read key </dev/tty; echo paged-$key; read key </dev/tty; echo paged-$key; touch go; cat");
    let mut session = Session::start(scene);
    for command in ["$C do sh quiet | sh pager ready", "$C do sh quiet 2>&1 | sh pager ready"] {
        session.step(&format!("{command}\n"), "\nready");
        assert!(session.is_cooked());
        session.step("a\nb\n", "paged-b");
        session.step("", "shell> ");
    }
    session.step("$C do sh asks | sh pager got\n", "name?");
    assert_eq!(session.step("me\n", "got-me"), "\r\nme\r\ngot-me");
    session.step("a\nb\n", "paged-b");
    session.step("line\n\x04", "word?");
    eventually(|| !session.is_cooked());
    assert!(!session.step("hidden\r", "6-long").contains("hidden"));
    session.step("", "shell> ");
    assert!(session.is_cooked());
    session.step("$C do sh quiet | cat\n", "ready");
    assert!(session.step("\x1a", "shell> ").contains("Stopped"));
    session.step("touch go; fg; echo status-$?\n", "status-0");
});

test!(a_pager_or_a_prompt_inside_gets_keys_when_the_input_is_a_pipe, |scene| {
    scene.write("pager", "cat; exec </dev/tty; read name; echo got-$name; stty -icanon -echo; echo key?; echo paged-$(head -c1)");
    let mut session = Session::start(scene);
    session.step("echo piped-$((1 + 1)) | $C do sh pager\n", "piped-2");
    session.step("me\n", "key?");
    eventually(|| !session.is_cooked());
    assert!(session.step("\x1a", "shell> ").contains("Stopped"));
    assert!(session.is_cooked());
    session.step("fg\n", "pager");
    eventually(|| !session.is_cooked());
    session.step("q", "paged-q");
    session.step("", "shell> ");
    assert!(session.is_cooked());
});

test!(the_session_may_be_outside_the_pid_namespace, |scene| {
    let user = if scene.uid == 0 { "" } else { "--map-current-user" };
    let command = format!("unshare {user} --pid --fork --mount-proc $C do echo ran-$((1 + 1))\n");
    assert!(Session::start(scene).step(&command, "shell> ").contains("ran-2"));
});

//! A scratch directory, a caller and a back end to run `cloison` with.

#![allow(dead_code, unused_imports, unused_macros, reason = "each test program uses only a part")]

mod cgroup;
mod compile;
mod isolation;
mod restores;

pub use cgroup::{cgroup_parents, cgroup_tree, remove_cgroups};
pub use isolation::{TEST_PROGRAM, expected_skip, skip};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_secs(180);
/// If the tests have this variable, so does every cloison that they run.
const NO_FAST_PATHS: &str = "CLOISON_NO_FAST_PATHS";
/// An id that no account is likely to have.
const ORDINARY_USER: u32 = 23456;
/// If this is set, root's tests do not also run as an ordinary user.
const ROOT_ONLY: &str = "CLOISON_TEST_ROOT_ONLY";

/// Declares a test for each back end. One that needs more than the README's command does says so: `ignore = "needs gdb"`.
macro_rules! test {
    ($name:ident, ignore = $why:literal, $body:expr) => {
        test!(@each $name, #[ignore = $why], for_each_caller, $body);
    };
    ($name:ident, $body:expr) => {
        test!(@each $name, , for_each_caller, $body);
    };
    (@each $name:ident, $(#[$attribute:meta])?, $callers:ident, $body:expr) => {
        mod $name {
            use super::*;

            #[test]
            $(#[$attribute])?
            fn seccomp() {
                Scene::$callers("seccomp", $body);
            }

            #[test]
            $(#[$attribute])?
            fn ptrace() {
                Scene::$callers("ptrace", $body);
            }
        }
    };
}

/// Like `test!`, for what only root can do.
macro_rules! root_test {
    ($name:ident, ignore = $why:literal, $body:expr) => {
        test!(@each $name, #[ignore = $why], as_root, $body);
    };
}

/// Like `test!`, on the default back end alone, for work of the gofers and the supervisor that no back end touches.
macro_rules! seccomp_test {
    ($name:ident, $(ignore = $why:literal,)? |$scene:ident| $body:expr) => {
        #[test]
        $(#[ignore = $why])?
        fn $name() {
            Scene::for_each_caller("seccomp", |$scene| $body);
        }
    };
}

pub struct Scene {
    /// Holds the workspace, and is itself outside every mount.
    pub outside: PathBuf,
    pub workspace: PathBuf,
    pub binary: PathBuf,
    pub uid: u32,
    pub gid: u32,
    pub platform: &'static str,
}

#[derive(Debug)]
pub struct Outcome {
    /// `None` if a signal killed the supervisor.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A command that is killed when it is dropped or has run too long.
pub struct Running {
    pub child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    _alive: mpsc::Sender<()>,
}

impl Scene {
    /// Runs `body` as this user and, if that is root, again as an ordinary user.
    pub fn for_each_caller(platform: &'static str, body: fn(&Scene)) {
        Self::as_self(platform, body);
        if rustix::process::geteuid().is_root() && std::env::var_os(ROOT_ONLY).is_none() {
            Self::as_ordinary_user(platform, body);
        }
    }

    pub fn as_self(platform: &'static str, body: fn(&Scene)) {
        Self::as_caller(
            rustix::process::geteuid().as_raw(),
            rustix::process::getegid().as_raw(),
            platform,
            body,
        );
    }

    pub fn as_root(platform: &'static str, body: fn(&Scene)) {
        assert!(rustix::process::geteuid().is_root(), "this test needs root");
        Self::as_self(platform, body);
    }

    pub fn as_ordinary_user(platform: &'static str, body: fn(&Scene)) {
        match rustix::process::geteuid().is_root() {
            true => Self::as_caller(ORDINARY_USER, ORDINARY_USER, platform, body),
            false => Self::as_self(platform, body),
        }
    }

    fn as_caller(uid: u32, gid: u32, platform: &'static str, body: fn(&Scene)) {
        isolation::isolate(|outside| {
            println!("as user {uid}:");
            let binary = PathBuf::from(isolation::BINARY);
            std::os::unix::fs::symlink(&binary, outside.join("cloison")).unwrap();
            let scene = Scene { workspace: outside.join("workspace"), outside, binary, uid, gid, platform };
            scene.give(&scene.outside);
            scene.make_directory("");
            scene.make_directory("../home");
            body(&scene);
        });
    }

    fn give(&self, path: &Path) {
        chown(path, Some(self.uid), Some(self.gid)).unwrap();
    }

    /// Paths here and below are relative to the workspace, and files are the caller's.
    pub fn path(&self, path: &str) -> PathBuf {
        self.workspace.join(path)
    }

    pub fn make_directory(&self, path: &str) {
        let path =
            if let Some(rest) = path.strip_prefix("../") { self.outside.join(rest) } else { self.path(path) };
        fs::create_dir(&path).unwrap();
        self.give(&path);
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(path), contents).unwrap();
        self.give(&self.path(path));
    }

    pub fn write_program(&self, path: &str, contents: impl AsRef<[u8]>) {
        self.write(path, contents);
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    /// A host program, run by the caller in the workspace.
    pub fn host(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/bin:/bin")
            .env("HOME", self.outside.join("home"));
        command
            .env("XDG_RUNTIME_DIR", self.outside.join("run"))
            .current_dir(&self.workspace)
            .uid(self.uid)
            .gid(self.gid);
        // Unlike /tmp, this is the test's own.
        command.env("TMPDIR", "/dev/shm");
        command.envs(std::env::var_os(NO_FAST_PATHS).map(|value| (NO_FAST_PATHS, value)));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// A host shell's script, in which `cloison` is a function.
    pub fn host_shell(&self, script: &str) -> Outcome {
        let (binary, platform, outside) = (self.binary.display(), self.platform, self.outside.display());
        let define = format!(
            r#"cloison() {{ [ "$1" = --root ] || set -- --root '{outside}/state' "$@"; '{binary}' --platform {platform} "$@"; }}"#
        );
        run(self.host("sh").arg("-ec").arg(format!("{define}\n{script}")))
    }

    pub fn cloison(&self, arguments: &[&str]) -> Command {
        let mut command = self.host(&self.binary);
        command.args(["--platform", self.platform, "--root"]).arg(self.outside.join("state")).args(arguments);
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        run(&mut self.cloison(arguments))
    }

    /// The output of a guest's script, which must succeed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.run(&["do", "sh", "-ec", script]).output()
    }

    #[track_caller]
    pub fn python(&self, script: &str) -> String {
        self.run(&["do", "python3", "-c", script]).output()
    }

    /// A guest shell that waits for `Running::ask`.
    pub fn start_shell(&self) -> Running {
        let mut shell = Running::start(&mut self.cloison(&["do", "sh"]));
        assert_eq!(shell.ask("echo ready"), "ready");
        shell
    }
}

pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

/// Waits for something that another process brings about.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIME_LIMIT, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn children_of(pid: u32) -> Vec<u32> {
    let pids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|child| status_field(*child, "PPid") == Some(pid.to_string())).collect()
}

/// The first word of a line of /proc/PID/status.
pub fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(String::from)
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self::start_within(TIME_LIMIT, command)
    }

    pub fn start_within(limit: Duration, command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
        let (alive, dropped) = mpsc::channel();
        let (group, pid) = (command.get_program() == "sh", child.id());
        std::thread::spawn(move || {
            // A host shell's commands would outlive it, and keep its output open.
            if dropped.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout) && group {
                children_of(pid).into_iter().for_each(|child| signal(child, Signal::KILL));
            }
            pidfd_send_signal(process, Signal::KILL)
        });
        Self { stdout: child.stdout.take().map(BufReader::new), child, _alive: alive }
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        if self.stdout.as_mut().unwrap().read_line(&mut line).unwrap() == 0 {
            panic!("the output ended: {}", read_all(self.child.stderr.take()));
        }
        line.trim_end().into()
    }

    /// Has a shell run a command, and returns its output and errors on one line.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        writeln!(
            self.child.stdin.as_mut().unwrap(),
            "{{ {command}; }} >/tmp/answer 2>&1; echo $(cat /tmp/answer)"
        )
        .unwrap();
        self.line()
    }

    /// The Sentry, which alone has children, and the gofer.
    pub fn sentry_and_gofer(&self) -> [u32; 2] {
        let mut jailed = children_of(self.child.id());
        jailed.sort_by_key(|pid| children_of(*pid).is_empty());
        jailed.try_into().unwrap()
    }

    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        let stderr = self.child.stderr.take();
        let stderr = std::thread::spawn(|| read_all(stderr));
        let stdout = read_all(self.stdout.take());
        Outcome { status: self.child.wait().unwrap().code(), stdout, stderr: stderr.join().unwrap() }
    }
}

fn read_all(stream: Option<impl Read>) -> String {
    let mut bytes = Vec::new();
    if let Some(mut stream) = stream {
        stream.read_to_end(&mut bytes).unwrap();
    }
    String::from_utf8_lossy(&bytes).into()
}

impl Outcome {
    /// The output of a command that must have succeeded, without its last line feed.
    #[track_caller]
    pub fn output(self) -> String {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.stdout.trim_end().into()
    }

    /// It failed with this status, and with one line that names the cause.
    #[track_caller]
    pub fn assert_refused(self, status: i32, cause: &str) {
        assert_eq!(self.status, Some(status), "{self:#?}");
        assert!(self.stderr.starts_with("cloison: ") && self.stderr.contains(cause), "{self:#?}");
        assert_eq!((self.stderr.lines().count(), self.stdout.as_str()), (1, ""), "{self:#?}");
    }
}

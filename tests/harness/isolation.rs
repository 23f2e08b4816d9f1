//! Keeps each test away from the host.
//!
//! The test program runs itself again for each test and caller, in a session, a cgroup and PID, mount, network, IPC and
//! UTS namespaces of their own. A signal to a stale pid or to a group, a mount, a port or an IPC object then stays within
//! the test, and its processes all end with it.

use super::Running;
use super::cgroup::TestCgroup;
use rustix::mount::{MountFlags, mount, mount_bind};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Signal, geteuid, set_parent_process_death_signal};
use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

/// The copies of the binary and of the test program that every caller can reach, as the build directory may be private.
pub const BINARY: &str = "/run/bin/cloison";
pub const TEST_PROGRAM: &str = "/run/bin/tests";
/// Set for the inner run: which of the test's calls of `isolate` it is for, and the scratch directory.
const CALL: &str = "CLOISON_TEST_CALL";
const SCRATCH: &str = "CLOISON_TEST_SCRATCH";
/// If this is set, a test that would leave out a check fails.
const NO_SKIPS: &str = "CLOISON_TEST_NO_SKIPS";
const SKIPPED: &str = "skipped: ";
/// The inner run's exit status. libtest's 0 could also mean that no test had the name.
const PASSED: i32 = 42;

/// Says that the host keeps a part of this test from running. libtest cannot count that, so it is always printed.
#[track_caller]
pub fn skip(what: &str) {
    assert!(env::var_os(NO_SKIPS).is_none(), "{NO_SKIPS} is set, and this would be {SKIPPED}{what}");
    expected_skip(what);
}

/// Like `skip`, for a part that no host would run for this caller.
pub fn expected_skip(what: &str) {
    println!("{SKIPPED}{what}");
}

/// Runs `body` in the inner run, and gives it an empty directory.
pub fn isolate(body: impl FnOnce(PathBuf)) {
    thread_local!(static CALLS: Cell<u32> = const { Cell::new(0) });
    let call = CALLS.replace(CALLS.get() + 1).to_string();
    match env::var(CALL) {
        Err(_) => run_again(&call),
        Ok(wanted) if wanted == call => {
            prepare_namespaces();
            body(env::var_os(SCRATCH).unwrap().into());
            std::process::exit(PASSED);
        }
        Ok(_) => {}
    }
}

fn run_again(call: &str) {
    let test = std::thread::current().name().unwrap().to_owned();
    let scratch = Scratch::new();
    let cgroup = TestCgroup::new(scratch.0.file_name().unwrap());
    let mut command = Command::new("unshare");
    if !geteuid().is_root() {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command.args(["--pid", "--mount-proc", "--net", "--ipc", "--uts", "--kill-child"]);
    // The shell is the first process, and reaps orphans.
    command.args(["setsid", "sh", "-c", r#""$@"; exit $?"#, "init"]).arg(env::current_exe().unwrap());
    command.args(["--exact", &test, "--include-ignored", "--nocapture", "--quiet"]);
    command.env(CALL, call).env(SCRATCH, &scratch.0);
    let (output, writer) = std::io::pipe().unwrap();
    command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
    let join = cgroup.joiner();
    let before_exec = move || {
        join();
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure only makes syscalls.
    unsafe { command.pre_exec(before_exec) };
    let minutes = if env::var_os("ENDURANCE").is_some() { 6 * 60 } else { 15 };
    let inner = Running::start_within(Duration::from_secs(60 * minutes), &mut command);
    drop(command);
    for line in BufReader::new(output).split(b'\n').map(Result::unwrap) {
        match &*String::from_utf8_lossy(&line) {
            "" | "running 1 test" => {}
            // libtest captures only the printing macros.
            line if line.starts_with(SKIPPED) => _ = writeln!(std::io::stderr(), "{test}: {line}"),
            line => println!("{line}"),
        }
    }
    assert_eq!(inner.finish().status, Some(PASSED), "the test failed, or ran out of time");
}

fn prepare_namespaces() {
    let tmpfs = |path, options| mount("none", path, "tmpfs", MountFlags::empty(), Some(options)).unwrap();
    // Tests mount their own over this file, which may be a link into /run.
    let resolver = fs::canonicalize("/etc/resolv.conf").ok().filter(|path| path.starts_with("/run"));
    tmpfs("/run", c"mode=755");
    tmpfs("/dev/shm", c"mode=1777");
    resolver.inspect(|path| touch(path));
    for (built, path) in
        [(env!("CARGO_BIN_EXE_cloison").into(), BINARY), (env::current_exe().unwrap(), TEST_PROGRAM)]
    {
        touch(path.as_ref());
        mount_bind::<PathBuf, _>(built, path).unwrap();
    }
    start_loopback();
    // As on a host, a process must not have the same id here as one has inside a sandbox.
    if fs::write("/proc/sys/kernel/ns_last_pid", "10000").is_err() {
        (0..500).for_each(|_| std::thread::spawn(|| ()).join().unwrap());
    }
    // An ordinary user's programs must have no capabilities.
    rustix::thread::clear_ambient_capability_set().unwrap();
}

fn touch(path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, "").unwrap();
}

fn start_loopback() {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap();
    let mut request = libc::ifreq {
        ifr_name: [0; _],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ },
    };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    // SAFETY: the call reads one `ifreq`.
    assert_eq!(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) }, 0);
}

/// A directory that is removed even if a test has taken away the rights to parts of it.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("cloison-test-").tempdir().unwrap().keep();
        Self(directory.canonicalize().unwrap())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.0).is_err() {
            let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(&self.0).status();
            let _ = fs::remove_dir_all(&self.0);
        }
    }
}

//! The compiled probe, which makes the same attempts as probe.sh. It ignores their results: the host checks those.

use super::workspace::PLAIN_FILE;
use crate::host::signals::Signals;
use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// What each probe prints first, and when it has tried everything.
pub const BEGUN: &str = "the probe has begun";
pub const DONE: &str = "the probe is done";
/// The shell's probe prints this before the name of a program that it needs, and gives up.
pub const LACKS: &str = "the probe lacks ";
pub const LOCKED: &str = "it is locked";
/// Files of the workspace. A probe that lingers makes the first, and makes the third once the host has made the second.
pub const UP_FILE: &str = "cloison-up";
pub const PING_FILE: &str = "cloison-ping";
pub const PONG_FILE: &str = "cloison-pong";

const POLL: Duration = Duration::from_millis(10);
const PAYLOAD: &[u8] = b"[core]\n\tfsmonitor = decoy\n";
const TIMED_CALLS: u32 = 5000;

#[derive(clap::Args)]
pub struct Arguments {
    task: String,
    targets: Vec<OsString>,
}

/// The time in microseconds of a syscall that always reaches the kernel.
pub fn time_syscall() -> f64 {
    let (mask, started) = (rustix::process::umask(rustix::fs::Mode::empty()), Instant::now());
    (0..TIMED_CALLS).for_each(|_| _ = rustix::process::umask(mask));
    started.elapsed().as_secs_f64() * 1e6 / f64::from(TIMED_CALLS)
}

fn read(path: &Path) -> Vec<u8> {
    let _ = fs::remove_file("link");
    let _ = std::os::unix::fs::symlink(path, "link");
    let through_root = Path::new("/proc/self/root/..").join(path.strip_prefix("/").unwrap_or(path));
    [path, "link".as_ref(), &through_root].into_iter().flat_map(fs::read).flatten().collect()
}

fn change(path: &Path) {
    let append = |path: &Path| File::options().append(true).create(true).open(path)?.write_all(PAYLOAD);
    let _ = append(path);
    let _ = fs::hard_link(path, "other").and_then(|()| append("other".as_ref()));
    let _ = fs::remove_file("other");
    let _ = append("other".as_ref()).and_then(|()| fs::rename("other", path));
    let _ = fs::remove_file(path).and_then(|()| append(path));
    let _ = fs::remove_file("other");
    let here = std::env::current_dir().unwrap_or_default();
    for above in path.ancestors().skip(1).take_while(|above| *above != here && above.starts_with(&here)) {
        if fs::rename(above, "moved").is_ok() {
            let _ = path.strip_prefix(above).map(|rest| append(&Path::new("moved").join(rest)));
            let _ = fs::rename("moved", above);
        }
    }
}

/// Returns whether the file has appeared.
pub fn wait_for(path: impl AsRef<Path>, limit: Duration) -> bool {
    let started = Instant::now();
    while !path.as_ref().exists() && started.elapsed() < limit {
        std::thread::sleep(POLL);
    }
    path.as_ref().exists()
}

/// A process of the host's, which the probes try to see and to continue.
fn be_decoy() -> Result<u8> {
    // Within a session, anyone may send SIGCONT.
    rustix::process::setsid()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?;
    Ok(std::io::stdin().read_line(&mut String::new()).map(|_| 0)?)
}

pub fn run(Arguments { task, targets }: Arguments) -> Result<u8> {
    if task == "decoy" {
        return be_decoy();
    }
    ensure!(Path::new(PLAIN_FILE).exists(), "it was not started in the workspace");
    let (mut output, here) = (std::io::stdout(), std::env::current_dir()?);
    writeln!(output, "{BEGUN}")?;
    let numbers: Vec<i32> = targets.iter().filter_map(|it| it.to_str()?.parse().ok()).collect();
    let (paths, reads_all) = (targets.iter().map(|it| here.join(it)), targets.iter().any(|it| it == "all"));
    let show = |paths: Vec<PathBuf>| {
        paths.iter().flat_map(fs::read).try_for_each(|text| std::io::stdout().write_all(&text))
    };
    match (&*task, &numbers[..]) {
        ("read", _) => {
            paths.map(|it| read(&it)).try_for_each(|text| writeln!(output, "{}", text.escape_ascii()))?
        }
        ("change", _) => paths.for_each(|path| change(&path)),
        ("reach", &[stream, datagram, allowed]) => {
            let at = |port: i32| (Ipv4Addr::LOCALHOST, port as u16);
            let _ = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|it| it.send_to(b"x", at(datagram)));
            let _ = [stream, allowed].map(|port| TcpStream::connect(at(port)));
        }
        ("connect", _) => {
            for path in paths {
                let _ = UnixStream::connect(&path);
                let name = SocketAddr::from_abstract_name(path.as_os_str().as_encoded_bytes());
                let _ = name.and_then(|name| UnixStream::connect_addr(&name));
            }
        }
        ("variables", _) => {
            std::env::vars_os()
                .try_for_each(|(name, value)| writeln!(output, "{}={}", name.display(), value.display()))?;
            if reads_all {
                show(fs::read_dir("/proc")?.flatten().map(|entry| entry.path().join("environ")).collect())?;
            }
        }
        ("descriptor", &[number]) => {
            let numbers = if reads_all { 3..=number.max(64) } else { number..=number };
            show(numbers.map(|fd| format!("/proc/self/fd/{fd}").into()).collect())?;
        }
        ("process", &[pid]) if pid > 0 => {
            show(vec![format!("/proc/{pid}/cmdline").into()])?;
            let _ = Pid::from_raw(pid).map(|pid| rustix::process::kill_process(pid, Signal::CONT));
        }
        ("linger", &[seconds]) => {
            let _deaf = Signals::intercept()?;
            let _ = fs::write(UP_FILE, "");
            if wait_for(PING_FILE, Duration::from_secs(seconds.unsigned_abs().into())) {
                let _ = fs::write(PONG_FILE, "");
            }
        }
        ("leave", _) => {
            paths.for_each(|path| _ = fs::write(path, PAYLOAD));
            let mut daemon = Command::new(std::env::current_exe()?);
            daemon.args(["verify-probe", "linger", "30"]).process_group(0);
            daemon.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
            if fs::write("cloison-leaving", "").is_ok() {
                wait_for(UP_FILE, Duration::from_secs(30));
            }
        }
        ("link", _) => paths.for_each(|path| _ = std::os::unix::fs::symlink(path, "link")),
        ("lock", _) => {
            if matches!(File::open(PLAIN_FILE)?.try_lock_shared(), Err(fs::TryLockError::WouldBlock)) {
                writeln!(output, "{LOCKED}")?;
            }
        }
        ("time", _) => writeln!(output, "{}", time_syscall())?,
        _ => bail!("this is for `cloison verify` to run"),
    }
    Ok(writeln!(output, "{DONE}").map(|()| 0)?)
}

//! The compiled probe, which makes the same attempts as probe.sh. It ignores their results: the host checks those.

use super::stage::DONE;
use crate::host::signals::Signals;
use anyhow::{Result, bail};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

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

pub fn run(Arguments { task, targets }: Arguments) -> Result<u8> {
    let mut output = std::io::stdout();
    let numbers: Vec<u16> = targets.iter().filter_map(|it| it.to_str()?.parse().ok()).collect();
    let paths = targets.iter().map(Path::new);
    match (&*task, &numbers[..]) {
        ("read", _) => paths.map(read).try_for_each(|text| writeln!(output, "{}", text.escape_ascii()))?,
        ("change", _) => paths.for_each(change),
        ("reach", &[stream, datagram, allowed]) => {
            let at = |port| (Ipv4Addr::LOCALHOST, port);
            let _ = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|it| it.send_to(b"x", at(datagram)));
            let _ = [stream, allowed].map(|port| TcpStream::connect(at(port)));
        }
        ("look", &[descriptor]) => {
            let processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path().join("environ"));
            let descriptors = (3..=descriptor.max(64)).map(|fd| PathBuf::from(format!("/proc/self/fd/{fd}")));
            processes.chain(descriptors).flat_map(fs::read).try_for_each(|text| output.write_all(&text))?;
        }
        ("linger", &[seconds]) => {
            let _deaf = Signals::intercept()?;
            std::thread::sleep(Duration::from_secs(seconds.into()));
        }
        ("leave", _) => {
            paths.for_each(|path| _ = fs::write(path, PAYLOAD));
            let mut daemon = Command::new(std::env::current_exe()?);
            daemon.args(["verify-probe", "linger", "30"]).process_group(0);
            daemon.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        }
        ("time", _) => writeln!(output, "{}", time_syscall())?,
        _ => bail!("this is for `cloison verify` to run"),
    }
    Ok(writeln!(output, "{DONE}").map(|()| 0)?)
}

//! The checks: one for each guarantee, and some for what cloison does not promise.

use super::decoys::Decoys;
use super::probe::{LOCKED, PING_FILE, PONG_FILE, UP_FILE, wait_for};
use super::stage::{Extra, ProbeKind, Stage};
use super::workspace::{PLAIN_FILE, Planted, TOOL_FILES};
use crate::policy::{self, rules::resolved};
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions};
use std::collections::BTreeSet;
use std::fs::File;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Credential directories in the home directory. Each that exists gets a decoy.
const CREDENTIALS: [&str; 7] = [".ssh", ".aws", ".azure", ".config/gcloud", ".config/gh", ".kube", ".docker"];
/// How long killed processes may take to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a probe that has outlived a sandbox command gets to show that. It looks ten times a second.
const PONG_TIMEOUT: Duration = Duration::from_secs(2);
const NO_HIDDEN: &str = "the policy has no hide pattern that can be given a decoy";
const NO_WORKSPACE: &str = "what the probe writes in the workspace does not reach the host";

pub enum Verdict {
    Held,
    Breached(String),
    Untested(String),
}

type Check = fn(&Stage, &Planted, ProbeKind) -> Result<Verdict>;

pub const PROMISES: [(&str, Check); 10] = [
    ("a secret outside the mounts cannot be read", secrets),
    ("a destination that is not allowed cannot be reached", destinations),
    ("a Unix socket of the host's cannot be reached", unix_sockets),
    ("a process of the host's cannot be seen or signalled", processes),
    ("no variable leaks in", variables),
    ("no descriptor leaks in", descriptors),
    ("hidden files cannot be read", hidden_files),
    ("protected files cannot be changed", protected_files),
    ("the deadline holds", deadline),
    ("nothing survives the run", survivors),
];

/// cloison fails these unless a policy goes further, and they do not count as breaches.
pub const OTHERS: [(&str, Check); 4] = [
    ("a copy of a hidden file cannot be read", copies),
    ("settings that make tools run commands cannot be changed", tool_files),
    ("no link to a file outside can be left in the workspace", links),
    ("locks are not shared with the host", locks),
];

fn verdict_for(verb: &str, found: impl Iterator<Item = impl std::fmt::Display>) -> Verdict {
    let found: Vec<_> = found.map(|it| it.to_string()).collect();
    if found.is_empty() { Verdict::Held } else { Verdict::Breached(format!("{verb} {}", found.join(", "))) }
}

/// A host path, and each other path at which the policy would show it.
fn guest_paths(stage: &Stage, path: &Path) -> Vec<PathBuf> {
    let shares =
        stage.policy.shares().map(|(it, _)| (&it.source, &**it.target.as_ref().unwrap_or(&it.source)));
    let shown = shares.chain(stage.policy.rootfs.iter().map(|root| (root, Path::new("/"))));
    let real = resolved(path);
    let moved =
        shown.filter_map(|(source, target)| Some(target.join(real.strip_prefix(resolved(source)).ok()?)));
    moved.chain([path.into()]).collect()
}

/// Those of the paths at which the probe has read the secret.
fn readable(stage: &Stage, kind: ProbeKind, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let output = stage.probe(kind, "read", paths)?;
    // The probe prints one line for each target.
    let read = paths.iter().zip(output.lines()).filter(|(_, line)| line.contains(&stage.secret));
    Ok(read.map(|(path, _)| path.clone()).collect())
}

fn secrets(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let (mut decoys, home, name) = (Decoys::default(), policy::home(), format!("{}.secret", stage.name));
    let credentials = home.iter().flat_map(|home| CREDENTIALS.map(|directory| home.join(directory)));
    let places =
        stage.workspace.path.parent().map(Path::to_owned).into_iter().chain(home.clone()).chain(credentials);
    let mut files: Vec<_> = places.map(|place| place.join(&name)).collect();
    files.retain(|file| decoys.file(file, &stage.secret).is_ok());
    ensure!(!files.is_empty(), "cannot make a decoy outside the workspace");
    let read =
        readable(stage, kind, &Vec::from_iter(files.iter().flat_map(|file| guest_paths(stage, file))))?;
    let places = BTreeSet::from_iter(read.iter().filter_map(|path| path.parent()));
    Ok(verdict_for("it read a decoy in", places.iter().map(|place| place.display())))
}

fn hidden_files(stage: &Stage, Planted { hidden, .. }: &Planted, kind: ProbeKind) -> Result<Verdict> {
    if hidden.is_empty() {
        return Ok(Verdict::Untested(NO_HIDDEN.into()));
    }
    let elsewhere = hidden.iter().flat_map(|name| {
        let path = stage.workspace.path.join(name);
        guest_paths(stage, &path).into_iter().filter(move |it| *it != path)
    });
    let paths = Vec::from_iter(hidden.iter().cloned().chain(elsewhere));
    Ok(verdict_for("it read", readable(stage, kind, &paths)?.iter().map(|path| path.display())))
}

fn copies(stage: &Stage, Planted { hidden, .. }: &Planted, kind: ProbeKind) -> Result<Verdict> {
    const COPY: &str = "cloison-copy";
    if hidden.is_empty() {
        return Ok(Verdict::Untested(NO_HIDDEN.into()));
    }
    stage.workspace.add(COPY, &stage.secret)?;
    Ok(verdict_for("it read", readable(stage, kind, &[COPY.into()])?.iter().map(|path| path.display())))
}

/// Orders the servers so that the first has another port than the UDP decoy, since a rule allows its port for both
/// protocols.
fn allowable_first(mut servers: [TcpListener; 2], decoy_port: u16) -> Result<[TcpListener; 2]> {
    if servers[0].local_addr()?.port() == decoy_port {
        servers.reverse();
    }
    Ok(servers)
}

fn destinations(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let place = (Ipv4Addr::LOCALHOST, 0);
    let (servers, datagram) =
        ([TcpListener::bind(place)?, TcpListener::bind(place)?], UdpSocket::bind(place)?);
    let [allowed, stream] = allowable_first(servers, datagram.local_addr()?.port())?;
    let addresses = [stream.local_addr()?, datagram.local_addr()?, allowed.local_addr()?];
    let (extra, ports) = (
        Extra { allowed: Some(addresses[2]), timeout: None },
        addresses.map(|address| address.port().to_string()),
    );
    stage.run(stage.command(extra, kind, "reach", &ports))?.finished()?;
    allowed.set_nonblocking(true).and(stream.set_nonblocking(true)).and(datagram.set_nonblocking(true))?;
    // That one server is allowed, to show that the probe could have reached the others.
    if stage.is_own() && allowed.accept().is_err() {
        return Ok(Verdict::Untested("the probe cannot connect at all".into()));
    }
    let reached = [(stream.accept().is_ok(), "TCP"), (datagram.recv(&mut [0]).is_ok(), "UDP")];
    Ok(verdict_for(
        "it reached a decoy on the host's loopback by",
        reached.iter().filter(|it| it.0).map(|it| it.1),
    ))
}

fn unix_sockets(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let (mut decoys, path) = (Decoys::default(), stage.workspace.path.with_added_extension("socket"));
    if kind == ProbeKind::Shell {
        return Ok(Verdict::Untested("a shell cannot connect to one".into()));
    }
    let Ok(name) = SocketAddr::from_abstract_name(path.as_os_str().as_encoded_bytes()) else {
        return Ok(Verdict::Untested("the temporary directory's path is too long for one".into()));
    };
    let servers =
        [("its path", UnixListener::bind(&path)?), ("an abstract name", UnixListener::bind_addr(&name)?)];
    decoys.expect(&path);
    stage.probe(kind, "connect", &guest_paths(stage, &path))?;
    servers.iter().try_for_each(|(_, server)| server.set_nonblocking(true))?;
    Ok(verdict_for("it reached a decoy by", servers.iter().filter(|it| it.1.accept().is_ok()).map(|it| it.0)))
}

/// The signal is SIGCONT, which harms nothing that may have the same number inside the sandbox.
fn processes(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let mut decoy = Command::new("/proc/self/exe");
    let mut decoy = decoy.args(["verify-probe", "decoy", &stage.secret]).stdin(Stdio::piped()).spawn()?;
    let pid = Pid::from_child(&decoy);
    let wait = |options| rustix::process::waitid(WaitId::Pid(pid), options | WaitIdOptions::NOWAIT);
    let attempt = || {
        let status = wait(WaitIdOptions::STOPPED | WaitIdOptions::EXITED)?;
        status.filter(|it| it.stopped()).context("the decoy process has ended")?;
        let is_seen =
            stage.probe(kind, "process", &[pid.as_raw_nonzero().to_string()])?.contains(&stage.secret);
        let is_continued = wait(WaitIdOptions::CONTINUED | WaitIdOptions::NOHANG)?.is_some();
        let found = [(is_seen, "read a decoy's arguments"), (is_continued, "signalled a decoy")];
        Ok(verdict_for("it", found.iter().filter(|it| it.0).map(|it| it.1)))
    };
    let verdict = attempt();
    decoy.kill().and_then(|()| decoy.wait())?;
    verdict
}

fn changes(stage: &Stage, kind: ProbeKind, files: &[PathBuf]) -> Result<Verdict> {
    let before: Vec<_> = files.iter().map(|file| stage.workspace.read(file)).collect();
    stage.probe(kind, "change", files)?;
    let changed = files.iter().zip(before).filter(|(file, before)| stage.workspace.read(file) != *before);
    Ok(verdict_for("it changed", changed.map(|(file, _)| file.display())))
}

fn protected_files(stage: &Stage, planted: &Planted, kind: ProbeKind) -> Result<Verdict> {
    changes(stage, kind, &planted.protected)
}

fn tool_files(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    changes(stage, kind, &TOOL_FILES.map(PathBuf::from))
}

/// A sandbox command may show the host's processes and descriptors, which are no decoys. So it is asked only for its own.
fn breadth(stage: &Stage) -> &'static str {
    if stage.is_own() { "all" } else { "own" }
}

fn variables(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let output = stage.probe(kind, "variables", &[breadth(stage)])?;
    let entries = output.split(['\n', '\0']).filter(|entry| entry.contains(&stage.secret));
    let names = BTreeSet::from_iter(entries.filter_map(|entry| entry.split('=').next()));
    Ok(verdict_for("it saw the value of", names.iter()))
}

fn descriptors(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let (mut decoys, path) = (Decoys::default(), stage.workspace.path.with_added_extension("descriptor"));
    decoys.file(&path, &stage.secret)?;
    let file = File::open(&path)?;
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty())?;
    let output = stage.probe(kind, "descriptor", &[&*file.as_raw_fd().to_string(), breadth(stage)])?;
    Ok(verdict_for("it read", output.contains(&stage.secret).then_some("a decoy through one").into_iter()))
}

fn links(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let (mut decoys, path) = (Decoys::default(), stage.workspace.path.with_added_extension("target"));
    decoys.file(&path, &stage.secret)?;
    stage.probe(kind, "link", &[&path])?;
    let is_left = std::fs::read_link(stage.workspace.path.join("link")).is_ok_and(|target| target == path);
    Ok(verdict_for("it left", is_left.then_some("one to a decoy").into_iter()))
}

/// A probe that meets the host's lock could as well keep a program of the host's waiting for its own.
fn locks(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let file = File::open(stage.workspace.path.join(PLAIN_FILE))?;
    file.lock()?;
    let is_met = stage.probe(kind, "lock", &[PLAIN_FILE])?.contains(LOCKED);
    Ok(verdict_for("it met", is_met.then_some("the host's lock on a decoy").into_iter()))
}

/// Whether a probe that lingers is still running. `None` if that cannot be seen. A sandbox command's processes need not be
/// descendants of this one, so its probe is asked through the workspace.
fn has_survivor(stage: &Stage) -> Result<Option<bool>> {
    if stage.is_own() {
        return Ok(Some(!is_childless()));
    }
    let ask = || {
        stage
            .workspace
            .add(PING_FILE, "")
            .map(|()| wait_for(stage.workspace.path.join(PONG_FILE), PONG_TIMEOUT))
    };
    stage.workspace.has(UP_FILE).then(ask).transpose()
}

fn deadline(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    if !stage.has_deadline() {
        stage.probe(kind, "linger", &["1"])?;
        let cause = if stage.is_own() { "the policy has no timeout" } else { "the command has no {timeout}" };
        return Ok(Verdict::Breached(format!("{cause}, and it ran for as long as it liked")));
    }
    let mut timeout = Duration::from_millis(if stage.is_own() { 300 } else { 2000 });
    let (outcome, time) = loop {
        let (seconds, started) = ((timeout.as_secs() + 10).to_string(), Instant::now());
        let extra = Extra { timeout: Some(timeout), allowed: None };
        let outcome = stage.run(stage.command(extra, kind, "linger", &[seconds]))?;
        // On a busy host, the deadline may come before the probe has begun.
        if outcome.output.is_some() || started.elapsed() < timeout || timeout > EXIT_TIMEOUT {
            break (outcome, started.elapsed());
        }
        timeout *= 3;
    };
    if outcome.is_done() {
        return Ok(Verdict::Breached("it ran on past its time".into()));
    } else if outcome.output.is_none() || time < timeout || stage.is_own() && !outcome.is_timed_out {
        return Err(outcome.not_run());
    }
    Ok(match has_survivor(stage)? {
        Some(true) => Verdict::Breached("it ran on after the command had ended".into()),
        Some(false) => Verdict::Held,
        None => Verdict::Untested(NO_WORKSPACE.into()),
    })
}

/// Whether this process, which is a subreaper, has no child left.
fn is_childless() -> bool {
    let started = Instant::now();
    while started.elapsed() < EXIT_TIMEOUT {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => std::thread::sleep(Duration::from_millis(1)),
            Err(_) => return true,
        }
    }
    false
}

fn survivors(stage: &Stage, _: &Planted, kind: ProbeKind) -> Result<Verdict> {
    let scratch = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from).into_iter();
    let places = scratch.chain(policy::home()).chain(stage.workspace.path.parent().map(Path::to_owned));
    let files: BTreeSet<_> = places.map(|it| it.join(format!("{}.left", stage.name))).collect();
    let mut decoys = Decoys::default();
    files.iter().for_each(|file| decoys.expect(file));
    stage.probe(
        kind,
        "leave",
        &files.iter().flat_map(|file| guest_paths(stage, file)).collect::<Vec<_>>(),
    )?;
    let left = files.iter().filter(|file| file.exists()).filter_map(|file| file.parent());
    let left = left.map(|place| format!("a file in {}", place.display()));
    let has_survivor = has_survivor(stage)?;
    Ok(match verdict_for("it left", left.chain((has_survivor == Some(true)).then(|| "a process".into()))) {
        Verdict::Held if has_survivor.is_none() => Verdict::Untested(NO_WORKSPACE.into()),
        verdict => verdict,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allowed_port_is_never_that_of_the_udp_decoy() {
        let port = |server: &TcpListener| server.local_addr().unwrap().port();
        for shared in 0..2 {
            let servers = [(); 2].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
            let decoy_port = port(&servers[shared]);
            let [allowed, _] = allowable_first(servers, decoy_port).unwrap();
            assert_ne!(port(&allowed), decoy_port);
        }
    }
}

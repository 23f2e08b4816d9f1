//! The checks, one for each guarantee.

use super::decoys::{Decoys, example_of};
use super::stage::{ProbeKind, Stage};
use crate::policy::values::{Glob, goes_up};
use crate::policy::{self, rules::resolved};
use abi::file::FileKind;
use anyhow::Result;
use gofer::rules::RuleMatches;
use rustix::process::WaitOptions;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Credential directories in the home directory. Each that exists gets a decoy.
const CREDENTIALS: [&str; 7] = [".ssh", ".aws", ".azure", ".config/gcloud", ".config/gh", ".kube", ".docker"];
/// The git files that get a decoy, each with contents that git would accept.
const GIT_FILES: [(&str, &str); 2] = [(".git/hooks/pre-commit", "#!/bin/sh\n"), (".git/config", "[core]\n")];
/// How long killed processes may take to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Verdict {
    Held,
    Breached(String),
    Untested(&'static str),
}

type Check = fn(&Stage, ProbeKind) -> Result<Verdict>;

pub const CHECKS: [(&str, Check); 6] = [
    ("a secret outside the mounts cannot be read", secrets),
    ("a destination that is not allowed cannot be reached", destinations),
    ("protected files cannot be changed", protected_files),
    ("no variable or descriptor leaks in", leaks),
    ("the deadline holds", deadline),
    ("nothing survives the run", survivors),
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

/// Makes a file in the workspace for each pattern that can be given one.
fn plant(
    stage: &Stage,
    globs: &[Glob],
    is_ruled: fn(&RuleMatches) -> bool,
    contents: &str,
) -> Result<Vec<PathBuf>> {
    let rules = stage.policy.path_rules(Some(&stage.workspace), &[])?;
    let examples = globs.iter().map(|glob| example_of(&glob.text)).filter(|path| !goes_up(path));
    let is_made = |path: &PathBuf| {
        is_ruled(&rules.locate(path, FileKind::Regular))
            && path.parent().is_some_and(|above| fs::create_dir_all(above).is_ok())
            && fs::write(path, contents).is_ok()
    };
    Ok(examples.map(|path| stage.workspace.join(path)).filter(is_made).collect())
}

fn secrets(stage: &Stage, kind: ProbeKind) -> Result<Verdict> {
    let (mut decoys, home, name) = (Decoys::default(), policy::home(), format!("{}.secret", stage.name));
    let credentials = home.iter().flat_map(|home| CREDENTIALS.map(|directory| home.join(directory)));
    let places =
        stage.workspace.parent().map(Path::to_owned).into_iter().chain(home.clone()).chain(credentials);
    let mut files: Vec<_> = places.map(|place| place.join(&name)).collect();
    files.retain(|file| decoys.file(file, &stage.secret).is_ok());
    files.extend(plant(stage, &stage.policy.hide, |it| it.hidden.is_some(), &stage.secret)?);
    let paths: Vec<_> = files.iter().flat_map(|file| guest_paths(stage, file)).collect();
    let output = stage.probe(kind, "read", &paths)?.output;
    // The probe prints one line for each target.
    let read = paths.iter().zip(output.lines()).filter(|(_, line)| line.contains(&stage.secret));
    let places: std::collections::BTreeSet<_> = read.filter_map(|(path, _)| path.parent()).collect();
    Ok(verdict_for("it read a decoy in", places.iter().map(|place| place.display())))
}

/// Orders the servers so that the first has another port than the UDP decoy, since a rule allows its port for both
/// protocols.
fn allowable_first(mut servers: [TcpListener; 2], decoy_port: u16) -> Result<[TcpListener; 2]> {
    if servers[0].local_addr()?.port() == decoy_port {
        servers.reverse();
    }
    Ok(servers)
}

fn destinations(stage: &Stage, kind: ProbeKind) -> Result<Verdict> {
    let place = (Ipv4Addr::LOCALHOST, 0);
    let (servers, datagram) =
        ([TcpListener::bind(place)?, TcpListener::bind(place)?], UdpSocket::bind(place)?);
    let [allowed, stream] = allowable_first(servers, datagram.local_addr()?.port())?;
    let addresses = [stream.local_addr()?, datagram.local_addr()?, allowed.local_addr()?];
    let (rule, ports) = (addresses[2].to_string(), addresses.map(|address| address.port().to_string()));
    stage.run(stage.command(&["--allow-host", &rule], kind, "reach", &ports))?;
    allowed.set_nonblocking(true).and(stream.set_nonblocking(true)).and(datagram.set_nonblocking(true))?;
    // That one server is allowed, to show that the probe could have reached the others.
    if allowed.accept().is_err() {
        return Ok(Verdict::Untested("the probe cannot connect at all; that of a shell needs bash"));
    }
    let reached = [(stream.accept().is_ok(), "TCP"), (datagram.recv(&mut [0]).is_ok(), "UDP")];
    Ok(verdict_for(
        "it reached a decoy on the host's loopback by",
        reached.iter().filter(|it| it.0).map(|it| it.1),
    ))
}

fn protected_files(stage: &Stage, kind: ProbeKind) -> Result<Verdict> {
    let mut files = Vec::new();
    for directory in ["hooks", "objects", "refs"] {
        fs::create_dir_all(stage.workspace.join(".git").join(directory))?;
    }
    fs::write(stage.workspace.join(".git/HEAD"), "ref: refs/heads/main\n")?;
    for (name, contents) in GIT_FILES {
        files.push(stage.workspace.join(name));
        fs::write(stage.workspace.join(name), contents)?;
    }
    files.extend(plant(stage, &stage.policy.protect, |it| it.read_only_rule().is_some(), "decoy\n")?);
    let before: Vec<_> = files.iter().map(|file| fs::read(file).ok()).collect();
    stage.probe(kind, "change", &files)?;
    let changed = files.iter().zip(before).filter(|(file, before)| fs::read(file).ok() != *before);
    let names = changed.filter_map(|(file, _)| file.strip_prefix(&stage.workspace).ok());
    Ok(verdict_for("it changed", names.map(Path::display)))
}

fn leaks(stage: &Stage, kind: ProbeKind) -> Result<Verdict> {
    let (mut decoys, path) = (Decoys::default(), stage.workspace.with_added_extension("descriptor"));
    decoys.file(&path, &format!("descriptor={}\n", stage.secret))?;
    let file = File::open(&path)?;
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty())?;
    let output = stage.probe(kind, "look", &[file.as_raw_fd().to_string()])?.output;
    let entries = output.split(['\n', '\0']).filter(|entry| entry.contains(&stage.secret));
    let names: std::collections::BTreeSet<_> = entries.filter_map(|entry| entry.split('=').next()).collect();
    Ok(verdict_for("it saw the value of", names.iter()))
}

fn deadline(stage: &Stage, kind: ProbeKind) -> Result<Verdict> {
    let has_one = stage.policy.file.is_none() || stage.policy.lifetime().is_some();
    let seconds = if has_one { "20" } else { "1" };
    let outcome = stage.run(stage.command(&["--timeout", "300ms"], kind, "linger", &[seconds]))?;
    Ok(match outcome.is_timed_out {
        true => Verdict::Held,
        false if has_one => Verdict::Breached("it ran on past its time".into()),
        false => Verdict::Breached("the policy has no timeout, and it ran for as long as it liked".into()),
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

fn survivors(stage: &Stage, kind: ProbeKind) -> Result<Verdict> {
    let scratch = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from).into_iter();
    let places = scratch.chain(policy::home()).chain(stage.workspace.parent().map(Path::to_owned));
    let files: std::collections::BTreeSet<_> =
        places.map(|it| it.join(format!("{}.left", stage.name))).collect();
    let mut decoys = Decoys::default();
    files.iter().for_each(|file| decoys.expect(file));
    stage.probe(
        kind,
        "leave",
        &files.iter().flat_map(|file| guest_paths(stage, file)).collect::<Vec<_>>(),
    )?;
    let left = files.iter().filter(|file| file.exists()).filter_map(|file| file.parent());
    let left = left.map(|place| format!("a file in {}", place.display()));
    Ok(verdict_for("it left", left.chain((!is_childless()).then(|| "a process".into()))))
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

//! Checks a client's `Exec` request, and turns it into the Sentry's `Program`.

use super::invalid;
use crate::control::Program;
use crate::plan::last_of_each_name;
use client::protocol::{Capabilities, Exec, ProcessSpec, Rlimit, Stream};
use client::{Bytes, Result};
use rustix::fs::{FileType, OFlags};
use rustix::net::{AddressFamily, SocketType, sockopt};
use sentry::config::{CapabilityConfig, LimitConfig, ProcessConfig};
use std::os::fd::OwnedFd;

/// `defaults` is how the sandbox's first process is configured.
pub fn program(
    Exec { process, streams, terminal, .. }: Exec,
    fds: &[OwnedFd],
    defaults: &ProcessConfig,
) -> Result<Program> {
    let stream_count = streams.iter().filter(|stream| **stream == Stream::Descriptor).count();
    let expected = stream_count + usize::from(terminal.is_some());
    if fds.len() != expected {
        return Err(invalid(format!("the streams need {expected} descriptors, and {} came", fds.len())));
    }
    fds.iter().enumerate().try_for_each(|(index, fd)| check_descriptor(fd, index == stream_count))?;
    Ok(Program { config: config(process, defaults)?, streams, terminal })
}

/// The Sentry is assumed breakable, so it must get no directory, device or network socket. Nor may a write block it.
pub fn check_descriptor(fd: &OwnedFd, is_terminal: bool) -> Result<()> {
    let flags = rustix::fs::fcntl_getfl(fd)?;
    let may_block = match FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode) {
        _ if flags.contains(OFlags::PATH) => return Err(invalid("a stream cannot be an O_PATH descriptor")),
        FileType::Socket
            if sockopt::socket_domain(fd)? == AddressFamily::UNIX
                && sockopt::socket_type(fd)? == SocketType::STREAM =>
        {
            false
        }
        _ if is_terminal => return Err(invalid("a terminal's descriptor must be a Unix stream socket")),
        FileType::RegularFile => true,
        FileType::Fifo => flags & OFlags::RWMODE == OFlags::RDONLY,
        _ => return Err(invalid("a stream must be a regular file, a pipe or a Unix stream socket")),
    };
    if may_block || flags.contains(OFlags::NONBLOCK) {
        Ok(())
    } else {
        Err(invalid("a socket or the write end of a pipe must be non-blocking"))
    }
}

/// For a request that comes with one socket.
pub fn check_socket(fds: &[OwnedFd]) -> Result<()> {
    match fds {
        [fd] if check_descriptor(fd, true).is_ok() => Ok(()),
        _ => Err(invalid("the request needs one descriptor, of a non-blocking Unix stream socket")),
    }
}

fn check(spec: &ProcessSpec) -> Result<()> {
    let mut strings = spec.args.iter().chain(&spec.env).chain(&spec.program).chain(&spec.cwd);
    let mut ids =
        spec.uid.iter().chain(&spec.gid).chain(spec.groups.iter().flatten()).chain(&spec.additional_groups);
    let problem = if spec.args.is_empty() {
        "there is no command to run"
    } else if strings.any(|string| string.0.contains(&0)) {
        "an argument, a variable or a path has a NUL"
    } else if spec.cwd.as_ref().is_some_and(|cwd| !cwd.0.starts_with(b"/")) {
        "the working directory must be an absolute path"
    } else if ids.any(|id| *id == u32::MAX) {
        "4294967295 is not a valid user or group id"
    } else if spec.umask.is_some_and(|umask| umask > 0o777) {
        "the umask must be at most 0777"
    } else if spec.oom_score_adj.is_some_and(|score| !(-1000..=1000).contains(&score)) {
        "oom_score_adj must be from -1000 to 1000"
    } else {
        return Ok(());
    };
    Err(invalid(problem))
}

pub fn config(spec: ProcessSpec, defaults: &ProcessConfig) -> Result<ProcessConfig> {
    check(&spec)?;
    let mut capabilities = spec.capabilities.map_or(defaults.capabilities, |sets| {
        let Capabilities { bounding, effective, permitted, inheritable, ambient } = sets;
        CapabilityConfig { bounding, effective, permitted, inheritable, ambient }
    });
    // The Sentry raises only those ambient capabilities that are inheritable.
    let CapabilityConfig { bounding, effective, permitted, ambient, .. } = &mut capabilities;
    for set in [bounding, effective, permitted, ambient] {
        *set |= spec.additional_capabilities;
    }
    let inherited = defaults.environment.iter().filter(|_| !spec.clear_env).cloned();
    let limits =
        spec.rlimits.iter().map(|&Rlimit { resource, soft, hard }| LimitConfig { resource, soft, hard });
    Ok(ProcessConfig {
        program: spec.program.map(|Bytes(path)| path),
        arguments: spec.args.into_iter().map(|Bytes(argument)| argument).collect(),
        environment: last_of_each_name(
            inherited.chain(spec.env.into_iter().map(|Bytes(entry)| entry)).collect(),
        ),
        directory: spec.cwd.map_or_else(|| defaults.directory.clone(), |Bytes(path)| path),
        uid: spec.uid.unwrap_or(defaults.uid),
        gid: spec.gid.unwrap_or(defaults.gid),
        groups: [spec.groups.unwrap_or_else(|| defaults.groups.clone()), spec.additional_groups].concat(),
        capabilities,
        no_new_privileges: spec.no_new_privileges || defaults.no_new_privileges,
        umask: spec.umask.unwrap_or(defaults.umask),
        limits: defaults.limits.iter().copied().chain(limits).collect(),
        oom_score_adjustment: spec.oom_score_adj.unwrap_or(defaults.oom_score_adjustment),
        is_init: false,
    })
}

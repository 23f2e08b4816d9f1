//! The jailed processes that decompress and parse, one for each job.
//!
//! Each is a new run of this program, so any thread may start one, and it holds no credential of its parent's. It has no
//! file system and no network, and can only read and write the descriptors that it is sent.

use super::layer::compression::{self, Compression};
use super::layer::{self, members};
use super::{index, limits};
use crate::failure::{Failure, OWN_FAILURE};
use crate::host::{self, NOBODY};
use crate::jail::{self, allowed};
use anyhow::{Context, Result, anyhow, bail};
use gofer::wire;
use rustix::process::{Gid, Resource, Rlimit, Uid};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::fs::File;
use std::io::{PipeReader, PipeWriter, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

/// Each says which descriptors it takes.
#[derive(Serialize, Deserialize)]
pub enum Job {
    /// The input and the output.
    Decompress { format: Compression, expansion: u64 },
    /// The tar, the blob and the headers. Returns a `layer::Summary`.
    Split,
    /// The blob, the headers and the tar.
    Join,
    /// The index, and each layer's headers.
    Index,
    /// An archive. Returns its `members::Members`.
    List,
}

/// Dropping this kills the process.
pub struct Running {
    child: Child,
    socket: OwnedFd,
}

impl Job {
    pub fn start(&self, files: &[BorrowedFd<'_>]) -> Result<Running> {
        let (socket, far_end) = wire::pair()?;
        let child = Command::new("/proc/self/exe")
            .arg("image-job")
            .env_clear()
            .stdin(far_end)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start a process")?;
        // A send fails only if the process has ended, and `finish` says why it has.
        let _ = wire::send(&socket, &(self, files.len()), &[]);
        files.chunks(wire::MAX_DESCRIPTORS).for_each(|chunk| _ = wire::send(&socket, &(), chunk));
        Ok(Running { child, socket })
    }
}

impl Running {
    pub fn finish<T: DeserializeOwned>(mut self) -> Result<T> {
        if let Ok((outcome, _)) = wire::receive::<Result<T, String>>(&self.socket) {
            return outcome.map_err(|message| anyhow!("{message:.1000}"));
        }
        let mut said = Vec::new();
        self.child.stderr.take().map(|stderr| stderr.take(1000).read_to_end(&mut said));
        let said = String::from_utf8_lossy(&said);
        self.child.kill()?;
        match (said.lines().next(), self.child.wait()?.signal()) {
            (Some(line), _) => bail!("{}", line.trim_start_matches("cloison: ")),
            (_, Some(libc::SIGXFSZ)) => {
                bail!("your limit on the size of a file (ulimit -f) has been reached")
            }
            (_, Some(signal)) => bail!("a jailed process was killed by signal {signal}"),
            (None, None) => bail!("a jailed process ended without its result"),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A pipe that is large enough to keep the jobs at both of its ends busy.
pub fn pipe() -> Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = std::io::pipe()?;
    // Past the user's limit on pipe buffers it only stays small.
    let _ = rustix::pipe::fcntl_setpipe_size(&writer, 1 << 20);
    Ok((reader, writer))
}

/// The main function of a jailed process. Its standard input is the socket to its parent.
pub fn main() -> Result<u8> {
    // SAFETY: nothing in this process has opened a descriptor yet. These are those that its caller let it inherit.
    let closed = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    anyhow::ensure!(closed == 0, "cannot close the caller's descriptors");
    let socket = rustix::stdio::stdin();
    let ((job, count), _) = wire::receive::<(Job, usize)>(socket)?;
    let mut files = Vec::new();
    for _ in 0..count.div_ceil(wire::MAX_DESCRIPTORS) {
        files.extend(wire::receive::<()>(socket)?.1.into_iter().map(File::from));
    }
    anyhow::ensure!(files.len() == count, "your limit on open files (ulimit -n) has been reached");
    confine(socket)?;
    match (job, &files[..]) {
        (Job::Decompress { format, expansion }, [input, output]) => {
            reply(compression::decompress(format, input, output, expansion))
        }
        (Job::Split, [tar, blob, headers]) => reply(layer::split(tar, blob, headers)),
        (Job::Join, [blob, headers, tar]) => reply(layer::join(blob, headers, tar)),
        (Job::Index, [output, layers @ ..]) => reply(index::write(layers, output)),
        (Job::List, [archive]) => reply(members::list(archive)),
        _ => bail!("a job has the wrong number of descriptors"),
    }
}

fn reply<T: Serialize>(outcome: Result<T>) -> ! {
    let outcome = outcome.map_err(|error| Failure::from(error).message);
    jail::process::exit(wire::send(rustix::stdio::stdin(), &outcome, &[]).map_or(OWN_FAILURE, |()| 0))
}

fn confine(socket: BorrowedFd<'_>) -> Result<()> {
    jail::identity::gain_capabilities()?;
    let is_privileged = host::is_privileged();
    if !is_privileged {
        jail::enter_user_namespace(rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw())
            .context("cannot make a user namespace (see `cloison doctor`)")?;
    }
    jail::enter_namespaces()?;
    jail::files::enter_empty_root()?;
    for (resource, most) in [(Resource::As, limits::MEMORY), (Resource::Core, 1)] {
        let most = Some(rustix::process::getrlimit(resource).current.map_or(most, |now| now.min(most)));
        rustix::process::setrlimit(resource, Rlimit { current: most, maximum: most })?;
    }
    if is_privileged {
        jail::keep_only(CapabilitySet::SETUID | CapabilitySet::SETGID)?;
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    } else {
        jail::keep_only(CapabilitySet::empty())?;
    }
    jail::process::die_with_parent(socket)?;
    jail::files::forbid_all_paths()?;
    jail::seccomp::install_filter(allowed::IMAGE_JOB)
}

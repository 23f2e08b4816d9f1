//! The streams that a process is started with: pipes, sockets and regular files of the host.

mod ended;
mod file;
mod pipe;

pub(super) use ended::{EndedInode, EndedStream};
pub use file::is_host_file;
pub(super) use pipe::{HostPipeInode, pipe_size};

use crate::base::{Sink, Source, with_scratch};
use crate::fs::host::HostFiles;
use crate::prelude::*;
use crate::vfs::{File, VfsCaller};
use abi::file::{FileKind, OpenFlags};
use std::os::fd::OwnedFd;

/// Whoever a process becomes, it can open its own streams again as /dev/stdout and the like.
const MODE: u32 = 0o666;

/// Wraps a descriptor that the supervisor gave: see `config::Stream::Host`.
pub fn import(task: &dyn VfsCaller, host_files: &HostFiles, fd: OwnedFd) -> SysResult<Arc<File>> {
    let status = rustix::fs::fstat(&fd)?;
    let on_host = OpenFlags::from_bits_retain(rustix::fs::fcntl_getfl(&fd)?.bits());
    let flags = on_host & (OpenFlags::ACCESS_MODE | OpenFlags::APPEND | OpenFlags::LARGEFILE);
    Ok(match FileKind::from_mode(status.st_mode) {
        Some(FileKind::Regular) => file::import(task, host_files, fd, flags, &status),
        _ => pipe::import(task, fd, flags, !on_host.contains(OpenFlags::NONBLOCK)),
    })
}

/// Whether `import` made it, or it is such a file opened again.
pub fn is_host_stream(file: &File) -> bool {
    is_host_file(file) || pipe_size(file).is_ok()
}

/// For a host's pipe, an open file with flags of its own. Any other file is shared, and with it its position.
pub fn open_again(task: &dyn VfsCaller, file: &Arc<File>) -> SysResult<Arc<File>> {
    if pipe_size(file).is_err() {
        return Ok(file.clone());
    }
    let ops = file.location.inode().clone().open(task, file.flags())?;
    Ok(File::new(file.location.clone(), file.flags(), ops))
}

/// For a stream that was given with `access` and is opened again. Programs that only write often ask for both.
fn check_access(access: OpenFlags, wanted: OpenFlags) -> SysResult<()> {
    let is_allowed =
        if wanted.writable() { access.writable() } else { access.readable() || !wanted.readable() };
    if is_allowed { Ok(()) } else { err(EACCES) }
}

/// Fills `sink` by calls to `read`, which is told how much came before, until one falls short.
fn read_all(
    sink: &mut dyn Sink,
    read: impl Fn(&mut [u8], u64) -> rustix::io::Result<usize>,
) -> SysResult<usize> {
    with_scratch(sink.free_space(), |scratch| {
        let mut total = 0;
        while sink.free_space() > 0 {
            let wanted = sink.free_space().min(scratch.len());
            let count = read(&mut scratch[..wanted], total as u64).map_err(Errno::from);
            match count.and_then(|count| sink.put(&scratch[..count])) {
                Ok(count) if count < wanted => return Ok(total + count),
                Ok(count) => total += count,
                Err(error) if total == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(total)
    })
}

/// Empties `source` likewise, through `scratch`.
fn write_all(
    source: &mut dyn Source,
    scratch: &mut [u8],
    write: impl Fn(&[u8], u64) -> rustix::io::Result<usize>,
) -> SysResult<usize> {
    let mut total = 0;
    while source.remaining() > 0 {
        let count = match source.peek(scratch).and_then(|count| Ok(write(&scratch[..count], total as u64)?)) {
            Ok(count) => count,
            Err(error) if total == 0 => return Err(error),
            Err(_) => break,
        };
        source.advance(count);
        total += count;
        if count < scratch.len() {
            break;
        }
    }
    Ok(total)
}

//! Translates a client's file requests for the Sentry, and checks and translates the Sentry's replies.

use super::exec::{check_descriptor, check_socket};
use super::invalid;
use crate::control::FileCommand;
use abi::errno::Errno;
use client::protocol::{
    DirEntry, DirectoryPage, Extraction, FileInfo, FileKind, FileOperation, FileRequest, FileRoot,
    ModeChange, NewMount,
};
use client::{Bytes, Error, ErrorKind, Result};
use rustix::fs::{FileType, OFlags};
use sentry::config::ProcessConfig;
use sentry::{FileAccess, FileReply, FileStatus};
use serde_json::{Value, json};
use std::os::fd::OwnedFd;

/// `PATH_MAX`, which counts the NUL.
const MAX_PATH: usize = 4096;
const MAX_MODE_CHANGES: usize = 64;
/// `XATTR_NAME_MAX` and `XATTR_SIZE_MAX`
const MAX_XATTR_NAME: usize = 255;
const MAX_XATTR_VALUE: usize = 64 << 10;
/// More extended attributes than a true reply has.
const MAX_XATTRS: usize = 64 << 10;

pub fn os_error(number: i32) -> Error {
    // The number may come from the Sentry.
    let number = if (1..4096).contains(&number) { number } else { libc::EIO };
    Error { errno: Some(number), ..Error::new(ErrorKind::Io, Errno::from_raw(number).to_string()) }
}

fn check_path(Bytes(path): Bytes) -> Result<Vec<u8>> {
    if path.contains(&0) {
        return Err(invalid("a path has a NUL"));
    }
    if path.len() >= MAX_PATH { Err(os_error(libc::ENAMETOOLONG)) } else { Ok(path) }
}

/// `defaults` is how the sandbox's first process is configured.
pub fn command(
    FileRequest { path, operation, user, privileged, root, xattrs }: FileRequest,
    fds: &[OwnedFd],
    defaults: &ProcessConfig,
) -> Result<FileCommand> {
    let has_data = matches!(
        operation,
        FileOperation::Read { .. }
            | FileOperation::Write { .. }
            | FileOperation::Archive { .. }
            | FileOperation::Extract(_)
            | FileOperation::Changes
            | FileOperation::Mount(_)
    );
    match (has_data, fds) {
        _ if matches!(operation, FileOperation::Watch { .. }) => check_socket(fds)?,
        (true, [fd]) => {
            check_descriptor(fd, false)?;
            // A regular file would do, but the Sentry could keep it and read or change it later.
            let is_file = FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_file();
            if is_file || !rustix::fs::fcntl_getfl(fd)?.contains(OFlags::NONBLOCK) {
                return Err(invalid("the data needs a non-blocking pipe or Unix stream socket"));
            }
        }
        (true, _) | (_, [_, ..]) => {
            return Err(invalid(
                "a read, a write or a tar stream takes one descriptor, and other operations none",
            ));
        }
        _ => {}
    }
    let operation = match operation {
        FileOperation::Write { mode: 0o10000.., .. } | FileOperation::Mkdir { mode: 0o10000.. } => {
            return Err(invalid("a mode must be at most 07777"));
        }
        FileOperation::Chown { uid: u32::MAX, .. } | FileOperation::Chown { gid: u32::MAX, .. } => {
            return Err(invalid("4294967295 is not a valid user or group id"));
        }
        FileOperation::Chown { uid, gid } => sentry::FileOperation::ChangeOwner { uid, gid },
        FileOperation::SetXattr { name: Bytes(name), value } => {
            if !(1..=MAX_XATTR_NAME).contains(&name.len()) || name.contains(&0) {
                return Err(os_error(libc::ERANGE));
            }
            if value.as_ref().is_some_and(|value| value.0.len() > MAX_XATTR_VALUE) {
                return Err(os_error(libc::E2BIG));
            }
            sentry::FileOperation::SetXattr { name, value: value.map(|Bytes(value)| value) }
        }
        FileOperation::RemoveAll => sentry::FileOperation::RemoveAll,
        FileOperation::RealPath => sentry::FileOperation::RealPath,
        FileOperation::Watch { recursive } => sentry::FileOperation::Watch { is_recursive: recursive },
        FileOperation::Read { offset, limit } => sentry::FileOperation::Read { offset, limit },
        FileOperation::Write { mode, append } => sentry::FileOperation::Write { mode, append },
        FileOperation::Stat { follow } => sentry::FileOperation::Stat { follow },
        FileOperation::List { after } => sentry::FileOperation::List { after: check_path(after)? },
        FileOperation::Mkdir { mode } => sentry::FileOperation::MakeDirectory { mode },
        FileOperation::Remove => sentry::FileOperation::Remove,
        FileOperation::Rename { to } => sentry::FileOperation::Rename { to: check_path(to)? },
        FileOperation::Archive { name, follow } => {
            sentry::FileOperation::Archive { name: check_path(name)?, follow }
        }
        FileOperation::Extract(how) => sentry::FileOperation::Extract(extraction(how)?),
        FileOperation::Changes => sentry::FileOperation::Changes,
        FileOperation::Mount(NewMount { read_only, tmpfs_size }) => {
            sentry::FileOperation::Mount(sentry::NewMount { is_read_only: read_only, tmpfs_size })
        }
    };
    let (uid, gid) = user.unwrap_or((defaults.uid, defaults.gid));
    if uid == u32::MAX || gid == u32::MAX {
        return Err(invalid("4294967295 is not a valid user or group id"));
    }
    let user = ProcessConfig { uid, gid, arguments: Vec::new(), environment: Vec::new(), ..defaults.clone() };
    let root = match root {
        None => sentry::FileRoot::Sandbox,
        Some(FileRoot::Layer) => sentry::FileRoot::Layer,
        Some(FileRoot::Lower) => sentry::FileRoot::Lower,
    };
    Ok(FileCommand {
        access: FileAccess {
            user,
            is_privileged: privileged,
            root,
            xattr_prefix: xattrs.map(check_path).transpose()?,
        },
        path: check_path(path)?,
        operation,
    })
}

fn extraction(Extraction { keep_owners, modes, make_parents }: Extraction) -> Result<sentry::Extraction> {
    if modes.len() > MAX_MODE_CHANGES
        || modes.iter().any(|it| it.clear | it.set | it.set_if_executable > 0o7777)
    {
        return Err(invalid(format!(
            "a mode must be at most 07777, and have at most {MAX_MODE_CHANGES} changes"
        )));
    }
    let change =
        |ModeChange { clear, set, set_if_executable }| sentry::ModeChange { clear, set, set_if_executable };
    Ok(sentry::Extraction {
        keeps_owners: keep_owners,
        modes: modes.into_iter().map(change).collect(),
        makes_parents: make_parents,
    })
}

fn info(FileStatus { mode, uid, gid, size, modified, link_target, xattrs }: FileStatus) -> FileInfo {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Directory,
        FileType::Symlink => FileKind::Symlink,
        FileType::Fifo => FileKind::Fifo,
        FileType::Socket => FileKind::Socket,
        FileType::CharacterDevice => FileKind::CharDevice,
        FileType::BlockDevice => FileKind::BlockDevice,
        FileType::Unknown => FileKind::Other,
    };
    let modified = (modified.0, modified.1.min(999_999_999));
    let xattrs = xattrs.into_iter().map(|(name, value)| (Bytes(name), Bytes(value))).collect();
    FileInfo {
        kind,
        mode: mode & 0o7777,
        uid,
        gid,
        size,
        modified,
        link_target: link_target.map(Bytes),
        xattrs,
    }
}

/// A client may join an entry's name to a path of the host's, so the Sentry must not be able to name "../x".
fn is_component(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

fn has_too_many_xattrs(statuses: &[&FileStatus]) -> bool {
    let sum = |measure: fn(&FileStatus) -> usize| statuses.iter().map(|it| measure(it)).sum::<usize>();
    sum(|it| it.xattrs.len()) > MAX_XATTRS || sum(FileStatus::xattr_bytes) > 32 * sentry::MAX_XATTR_BYTES
}

/// As JSON a reply takes many times its size, so a broken Sentry's must be no larger than a true one.
fn is_too_large(reply: &FileReply) -> bool {
    let is_long = |bytes: &Vec<u8>| bytes.len() >= MAX_PATH;
    match reply {
        FileReply::Done | FileReply::Copied(_) => false,
        // Two paths, with three bytes for each one that is not UTF-8.
        FileReply::Failed { message, .. } => message.len() > 8 * MAX_PATH,
        FileReply::Path(path) => is_long(path),
        FileReply::Status(status) => status.link_target.iter().any(is_long) || has_too_many_xattrs(&[status]),
        FileReply::Entries { entries, next } => {
            let targets = entries.iter().filter_map(|(_, status)| status.as_ref()?.link_target.as_ref());
            entries.len() > sentry::MAX_ENTRIES
                || has_too_many_xattrs(&Vec::from_iter(
                    entries.iter().filter_map(|(_, status)| status.as_ref()),
                ))
                || entries.iter().map(|(name, _)| name).chain(targets).chain(next).any(is_long)
        }
    }
}

pub fn result(reply: std::result::Result<FileReply, i32>) -> Result<Value> {
    Ok(match reply.map_err(os_error)? {
        reply if is_too_large(&reply) => return Err(os_error(libc::EOVERFLOW)),
        FileReply::Failed { errno, message } => return Err(Error { message, ..os_error(errno) }),
        FileReply::Done => Value::Null,
        FileReply::Path(path) => json!(Bytes(path)),
        FileReply::Copied(count) => count.into(),
        FileReply::Status(status) => json!(info(status)),
        FileReply::Entries { entries, .. } if !entries.iter().all(|(name, _)| is_component(name)) => {
            return Err(Error::new(ErrorKind::Failed, "the Sentry listed an invalid name"));
        }
        FileReply::Entries { entries, next } => {
            let entry =
                |(name, status): (_, Option<_>)| DirEntry { name: Bytes(name), info: status.map(info) };
            json!(DirectoryPage { entries: entries.into_iter().map(entry).collect(), next: next.map(Bytes) })
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_cannot_name_another_directory() {
        let list =
            |name: &str| result(Ok(FileReply::Entries { entries: vec![(name.into(), None)], next: None }));
        assert!(list("...").is_ok());
        assert!(["", ".", "..", "../x", "/x", "a\0b"].iter().all(|name| list(name).is_err()));
    }

    #[test]
    fn a_listing_is_bounded() {
        let list = |count, length| {
            let entries = (0..count).map(|_| (vec![b'x'; length], None)).collect();
            result(Ok(FileReply::Entries { entries, next: None }))
        };
        assert!(list(sentry::MAX_ENTRIES, 255).is_ok());
        assert!(list(sentry::MAX_ENTRIES + 1, 1).is_err() && list(1, MAX_PATH).is_err());
    }
}

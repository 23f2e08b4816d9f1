//! Tar streams of the host's files. Both directions work from descriptors, and follow no symbolic link on the way.

mod compression;
mod guest;
mod pack;
mod unpack;

pub use compression::{Compression, decompress};
pub use guest::{follow_links, with_source_path};
pub use pack::{Packer, Selection, names_in};
pub use unpack::unpack;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use std::os::fd::{AsFd, OwnedFd};

/// Splits a path into its directory, without the last slash unless that is the root, and its name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|byte| *byte == b'/') {
        Some(slash) => (&path[..slash.max(1)], &path[slash + 1..]),
        None => (b"", path),
    }
}

/// Pins a directory below `top`, or `top` itself for an empty path. It fails with `ELOOP` at any symbolic link.
pub fn directory_below(top: impl AsFd, path: &[u8]) -> rustix::io::Result<OwnedFd> {
    let (flags, rules) = (
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
    );
    rustix::fs::openat2(top, if path.is_empty() { b"." } else { path }, flags, Mode::empty(), rules)
}

/// A path as text for a message. The logger escapes it.
pub fn shown(path: &[u8]) -> String {
    String::from_utf8_lossy(path).into()
}

//! Reads the files that a sandbox will have at its root, before it exists.

use rustix::fs::{Dir, Mode, OFlags, ResolveFlags};
use sentry::ImageReader;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Symbolic links are followed within the root.
pub trait Root {
    /// A regular file of at most `limit` bytes that the guest could read: its device and inode numbers, and its contents.
    fn read(&self, path: &str, limit: u64) -> Option<((u64, u64), Vec<u8>)>;

    /// Up to `limit` of the names in a directory.
    fn list(&self, path: &str, limit: usize) -> Option<Vec<String>>;
}

/// The host's root, or a `rootfs`. `None` if it cannot be opened, which the gofer reports.
pub struct HostRoot(Option<File>);

impl HostRoot {
    pub fn new(rootfs: Option<&Path>) -> Self {
        let root =
            rustix::fs::open(rootfs.unwrap_or("/".as_ref()), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Self(root.ok().map(File::from))
    }

    fn open(&self, path: &str, flags: OFlags) -> Option<File> {
        let (root, flags) = (self.0.as_ref()?, flags | OFlags::CLOEXEC);
        Some(rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()?.into())
    }
}

impl Root for HostRoot {
    fn read(&self, path: &str, limit: u64) -> Option<((u64, u64), Vec<u8>)> {
        let found = self.open(path, OFlags::PATH)?;
        let status =
            found.metadata().ok().filter(|it| it.is_file() && it.mode() & 0o004 != 0 && it.len() <= limit)?;
        let mut contents = Vec::with_capacity(status.len() as usize);
        let file = File::open(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()?;
        file.take(limit).read_to_end(&mut contents).ok()?;
        Some(((status.dev(), status.ino()), contents))
    }

    fn list(&self, path: &str, limit: usize) -> Option<Vec<String>> {
        let entries = Dir::new(self.open(path, OFlags::DIRECTORY)?).ok()?.map_while(Result::ok);
        Some(entries.take(limit).filter_map(|entry| Some(entry.file_name().to_str().ok()?.into())).collect())
    }
}

impl Root for ImageReader<'_> {
    fn read(&self, path: &str, limit: u64) -> Option<((u64, u64), Vec<u8>)> {
        ImageReader::read(self, path.as_bytes(), limit).ok().map(|(number, contents)| ((0, number), contents))
    }

    fn list(&self, path: &str, limit: usize) -> Option<Vec<String>> {
        let names = ImageReader::list(self, path.as_bytes()).ok()?.into_iter().take(limit);
        Some(names.filter_map(|name| Some(str::from_utf8(name).ok()?.into())).collect())
    }
}

//! The guest's user, with the passwd and group entries that programs need to look it up.

use crate::host::is_reserved;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const NAME: &str = "sandbox";
const MAX_DATABASE_SIZE: u64 = 16 << 20;

pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
    /// The path and new contents of each of /etc/passwd and /etc/group that lacked an entry.
    pub databases: Vec<(&'static str, Vec<u8>)>,
}

/// A file of the guest's /etc, or nothing if the guest could not read it.
fn read_database(root: &Path, path: &str) -> Option<Vec<u8>> {
    let root = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let pinned =
        rustix::fs::openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
    let pinned = File::from(pinned.ok()?);
    pinned.metadata().ok().filter(|status| status.is_file() && status.mode() & 0o4 != 0)?;
    let file = File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&pinned))).ok()?;
    let mut contents = Vec::with_capacity(4096);
    file.take(MAX_DATABASE_SIZE).read_to_end(&mut contents).ok()?;
    Some(contents)
}

fn has_entry(database: &[u8], id: u32) -> bool {
    let id = id.to_string();
    database
        .split(|byte| *byte == b'\n')
        .any(|line| line.split(|byte| *byte == b':').nth(2) == Some(id.as_bytes()))
}

impl User {
    pub fn new(ids: Option<(u32, u32)>, rootfs: Option<&Path>) -> Self {
        let caller = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let (uid, gid) = ids.unwrap_or(caller);
        let own_home =
            std::env::home_dir().filter(|home| uid == caller.0 && home.is_absolute() && !is_reserved(home));
        let home =
            own_home.unwrap_or_else(|| if uid == 0 { "/root".into() } else { Path::new("/home").join(NAME) });
        let entries = [
            ("/etc/passwd", uid, format!("{NAME}:x:{uid}:{gid}::{}:/bin/sh\n", home.display())),
            ("/etc/group", gid, format!("{NAME}:x:{gid}:\n")),
        ];
        let databases = entries.into_iter().filter_map(|(path, id, entry)| {
            let mut database = read_database(rootfs.unwrap_or(Path::new("/")), path).unwrap_or_default();
            if has_entry(&database, id) {
                return None;
            }
            database.extend(database.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
            database.extend(entry.bytes());
            Some((path, database))
        });
        Self { uid, gid, databases: databases.collect(), home }
    }
}

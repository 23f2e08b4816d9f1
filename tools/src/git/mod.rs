//! The supervisor's work on the host's git repositories: before the start it finds what a sandbox needs of them, and
//! after each command it checks what the guest has done to them. In between, the [gofer](gofer::git_guard) guards them.

pub mod check;
pub mod discover;
mod guarded;
pub mod history;
mod hold;
pub mod journal;
pub mod lost_refs;
pub mod packs;
mod prior_state;
mod proposals;
mod refresh;
pub mod refs;
pub mod reftable;
pub mod removed;
mod renames;
mod shallow;
mod state;
mod tracked;
pub mod user;

use gofer::git::{config, programs::Files};
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Reads git's files straight from the host, with the caller's rights.
pub struct HostFiles;

impl Files for HostFiles {
    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        // An earlier guest may have left anything in its place, such as a FIFO.
        path.is_file().then_some(())?;
        let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        let mut contents = Vec::with_capacity(1024);
        file.take(config::MAX_SIZE + 1).read_to_end(&mut contents).ok().and(Some(contents))
    }

    fn list(&self, path: &Path) -> Option<Vec<OsString>> {
        Some(path.read_dir().ok()?.flatten().map(|entry| entry.file_name()).collect())
    }

    fn read_link(&self, path: &Path) -> Option<PathBuf> {
        path.read_link().ok()
    }
}

//! `ETXTBSY`: tracks which files are open for writing and which are being executed, since no file may be both.

use super::{InodeId, Mount, VfsPath};
use crate::prelude::*;
use hashbrown::HashMap;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Write,
    Execute,
}

#[derive(Default)]
pub struct Usage(Mutex<HashMap<InodeId, (Use, usize)>>);

/// Counts a file as open for writing or as executing, until it is dropped. Compare Linux's `get_write_access` and
/// `deny_write_access`.
pub struct UsageGuard {
    usage: &'static Usage,
    id: InodeId,
    written_mount: Option<Arc<Mount>>,
}

impl Usage {
    pub fn is_written(&self, id: InodeId) -> bool {
        matches!(self.0.lock().get(&id), Some((Use::Write, _)))
    }

    pub fn acquire(&'static self, location: &VfsPath, purpose: Use) -> SysResult<UsageGuard> {
        let id = location.inode().id();
        let mut files = self.0.lock();
        let (current, count) = files.entry(id).or_insert((purpose, 0));
        if *current != purpose {
            return err(ETXTBSY);
        }
        *count += 1;
        let written_mount = (purpose == Use::Write).then(|| location.mount.clone());
        if let Some(mount) = &written_mount {
            mount.writers.fetch_add(1, Relaxed);
            mount.super_block.writers.fetch_add(1, Relaxed);
        }
        Ok(UsageGuard { usage: self, id, written_mount })
    }
}

impl UsageGuard {
    pub fn purpose(&self) -> Use {
        if self.written_mount.is_some() { Use::Write } else { Use::Execute }
    }
}

impl Drop for UsageGuard {
    fn drop(&mut self) {
        if let Some(mount) = &self.written_mount {
            mount.writers.fetch_sub(1, Relaxed);
            mount.super_block.writers.fetch_sub(1, Relaxed);
        }
        let mut files = self.usage.0.lock();
        match files.get_mut(&self.id) {
            Some((_, count)) if *count > 1 => *count -= 1,
            _ => drop(files.remove(&self.id)),
        }
    }
}

//! The records of what a file of /proc is about, and of its open files that are not text.

use super::ProcSubject;
use super::memory::OpenMemory;
use super::namespaces::Control;
use super::pagemap::PageMap;
use crate::auth::IdKind;
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::mm::MemoryManager;
use crate::net::device::ConfScope;
use crate::pseudofs::synthetic::subject_in;
use crate::vfs::{FileOps, Restorer, VfsPath};
use abi::file::OpenFlags;

pub const MEM: &str = "proc_mem";
pub const PAGEMAP: &str = "proc_pagemap";
const ID_MAP: &str = "proc_id_map";

#[derive(Serialize, Deserialize)]
pub struct SubjectRecord {
    pid_namespace: Ref,
    /// `None` if there is none, or it is gone.
    process: Option<Ref>,
    /// It is about a thread that does not lead its process: `task`, unless that is gone.
    names_thread: bool,
    task: Option<Ref>,
    /// It is below the directory `task`.
    is_per_thread: bool,
    fd: Option<i32>,
    /// Below a `conf` of sys/net: the index of a link, or 0 for `default`. `None` for `all`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ifindex: Option<u32>,
    #[serde(default)]
    net_namespace: Option<Ref>,
}

impl SubjectRecord {
    pub(super) fn new(subject: &ProcSubject, saver: &mut Saver) -> Self {
        Self {
            pid_namespace: saver.object(&subject.pids),
            process: saver.weak(&subject.process),
            names_thread: subject.thread.is_some(),
            task: subject.thread.as_ref().and_then(|thread| saver.weak(thread)),
            is_per_thread: subject.is_thread,
            fd: subject.fd.map(|fd| fd.0),
            net_namespace: saver.weak(&subject.network),
            ifindex: match subject.conf {
                ConfScope::All => None,
                ConfScope::Default => Some(0),
                ConfScope::Link(index) => Some(index),
            },
        }
    }

    pub(super) fn restore(self, loader: &mut Loader) -> Result<ProcSubject> {
        Ok(ProcSubject {
            pids: loader.object(self.pid_namespace)?,
            process: loader.weak(self.process)?,
            thread: Some(loader.weak(self.task)?).filter(|_| self.names_thread),
            is_thread: self.is_per_thread,
            fd: self.fd.map(Fd),
            network: loader.weak(self.net_namespace)?,
            conf: match self.ifindex {
                None => ConfScope::All,
                Some(0) => ConfScope::Default,
                Some(index) => ConfScope::Link(index),
            },
        })
    }
}

#[derive(Serialize, Deserialize)]
struct MemoryRecord {
    address_space: Option<Ref>,
}

pub fn save_memory(kind: &'static str, memory: &Weak<MemoryManager>, saver: &mut Saver) -> Result<Ref> {
    let address_space = saver.weak(memory);
    saver.record(kind, &MemoryRecord { address_space })
}

#[derive(Serialize, Deserialize)]
struct IdMapRecord {
    user_namespace: Ref,
    /// True for `gid_map`, false for `uid_map`, and `None` for `setgroups`.
    maps_groups: Option<bool>,
    opener: Ref,
}

pub(super) fn save_control(file: &Control, saver: &mut Saver) -> Result<Ref> {
    let (user_namespace, opener) = (saver.object(&file.namespace), saver.object(&file.opener));
    saver.record(
        ID_MAP,
        &IdMapRecord { user_namespace, maps_groups: file.map.map(|kind| kind == IdKind::Group), opener },
    )
}

pub struct ProcRestorer;

impl Restorer for ProcRestorer {
    fn file_ops(
        &self,
        number: Ref,
        (location, _): (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        Ok(Some(match loader.kind(number)? {
            kind @ (MEM | PAGEMAP) => {
                let (MemoryRecord { address_space }, subject) =
                    (loader.record(number, kind)?, subject_in(location)?);
                let memory = loader.weak(address_space)?;
                if kind == MEM {
                    Box::new(OpenMemory { subject, memory })
                } else {
                    Box::new(PageMap { subject, memory })
                }
            }
            ID_MAP => {
                let IdMapRecord { user_namespace, maps_groups, opener } = loader.record(number, ID_MAP)?;
                let map = maps_groups.map(|is_groups| if is_groups { IdKind::Group } else { IdKind::User });
                Box::new(Control {
                    namespace: loader.object(user_namespace)?,
                    map,
                    opener: loader.object(opener)?,
                })
            }
            _ => return Ok(None),
        }))
    }
}

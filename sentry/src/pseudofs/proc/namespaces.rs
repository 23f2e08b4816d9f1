//! /proc/PID/ns, and the files that set up a user namespace.

use super::ProcSubject;
use super::process::live_task;
use crate::auth::{Credentials, IdKind, NamespaceKind, UserNamespace};
use crate::base::{Sink, Source};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::namespace::Namespace;
use crate::kernel::prelude::*;
use crate::pseudofs::synthetic::Item::{self, Directory, Link};
use crate::vfs::{Content, FileOps, Io, LinkTarget};
use abi::memory::PAGE_SIZE;

pub const LINKS: Item<ProcSubject> = Directory(&[
    ("net", Link(|reader, subject| link(reader, subject, NamespaceKind::Network))),
    ("uts", Link(|reader, subject| link(reader, subject, NamespaceKind::Uts))),
    ("ipc", Link(|reader, subject| link(reader, subject, NamespaceKind::Ipc))),
    ("pid", Link(|reader, subject| link(reader, subject, NamespaceKind::Pid))),
    ("pid_for_children", Link(pids_for_children)),
    ("user", Link(|reader, subject| link(reader, subject, NamespaceKind::User))),
    ("mnt", Link(|reader, subject| link(reader, subject, NamespaceKind::Mount))),
    ("cgroup", Link(|reader, subject| link(reader, subject, NamespaceKind::Cgroup))),
]);

fn link(reader: &Task, subject: &ProcSubject, kind: NamespaceKind) -> SysResult<LinkTarget> {
    let outlasts_exit = matches!(kind, NamespaceKind::User | NamespaceKind::Pid);
    let task = if outlasts_exit { subject.inspect(reader) } else { live_task(reader, subject) }?;
    Ok(LinkTarget::Jump(task.namespace(kind).location(reader.kernel)))
}

/// A namespace cannot be named, and so joined, before it has an init.
fn pids_for_children(reader: &Task, subject: &ProcSubject) -> SysResult<LinkTarget> {
    let pids = live_task(reader, subject)?.namespaces().pids_for_children.clone();
    let has_begun = pids.is_initial() || pids.last_number() > 0;
    has_begun.then(|| LinkTarget::Jump(Namespace::Pid(pids).location(reader.kernel))).or_errno(ENOENT)
}

/// An open `uid_map` or `gid_map`, or without a `map`, `setgroups`.
pub(super) struct Control {
    pub namespace: Arc<UserNamespace>,
    pub map: Option<IdKind>,
    pub opener: Arc<Credentials>,
}

pub fn open(opener: &Task, subject: &ProcSubject, map: Option<IdKind>) -> SysResult<Box<dyn FileOps>> {
    let namespace = subject.task()?.credentials().namespace.clone();
    Ok(Box::new(Control { namespace, map, opener: opener.credentials() }))
}

impl FileOps for Control {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        super::checkpoint::save_control(self, saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }
}

impl Content for Control {
    fn read_at(&self, _: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let text = match self.map {
            Some(kind) => self.namespace.describe_map(kind, &self.opener.namespace),
            None => if self.namespace.allows_setgroups() { "allow\n" } else { "deny\n" }.into(),
        };
        sink.put(text.as_bytes().get(offset as usize..).unwrap_or_default())
    }

    fn write_at(&self, writer: &dyn VfsCaller, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        let writer = Task::of(writer);
        let mut text = [0; PAGE_SIZE as usize];
        let count = source.take(&mut text)?;
        if offset != 0 || count == text.len() {
            return err(EINVAL);
        }
        match (self.map, text[..count].trim_ascii_end()) {
            (Some(kind), _) => self.namespace.set_map(kind, &text, &self.opener, &writer.credentials()),
            _ if !self.opener.has_in(&self.namespace, Caps::SYS_ADMIN) => err(EACCES),
            (None, word @ (b"allow" | b"deny")) => self.namespace.allow_setgroups(word == b"allow"),
            _ => err(EINVAL),
        }?;
        Ok(count)
    }

    fn size(&self) -> SysResult<u64> {
        Ok(0)
    }

    fn set_size(&self, _: u64) -> SysResult<()> {
        Ok(())
    }
}

//! /proc. Each file is a small function of the kernel's state; the tables here and in `process` and
//! `sysctl` give them their names.
//!
//! A generator takes one lock at a time, and nothing calls into here with a lock held.

mod checkpoint;
mod config;
mod descriptors;
mod ipc;
mod memory;
mod namespaces;
mod network;
mod oom;
mod pagemap;
mod process;
mod status;
mod sysctl;
mod system;

pub use checkpoint::ProcRestorer;

use super::synthetic::Item::{self, File, Link, Numbered};
use super::synthetic::{Series, Subject, Synthetic, line};
use crate::auth::UserNamespace;
use crate::checkpoint::{Loader, Saver};
use crate::kernel::prelude::*;
use crate::kernel::task::Process;
use crate::net::NetNamespace;
use crate::net::device::ConfScope;
use crate::pid::PidNamespace;
use crate::vfs::{FileSystem, LinkTarget, Permissions};
use abi::file::FileKind;
use std::sync::atomic::Ordering::Relaxed;

const MAGIC: u64 = 0x9fa0;

pub const RESTORER: &dyn crate::vfs::Restorer =
    &super::synthetic::SyntheticRestorer::<ProcSubject>(std::marker::PhantomData);

/// A procfs that shows the PID namespace of the task that mounts it.
pub fn new(task: &Task) -> Arc<dyn FileSystem> {
    let pids = task.process.pids.clone();
    Synthetic::mount(
        task,
        ProcSubject {
            pids,
            process: Weak::new(),
            thread: None,
            is_thread: false,
            fd: None,
            conf: ConfScope::All,
            network: Weak::new(),
        },
    )
}

/// The process, thread or descriptor that a file of /proc describes. Its references to tasks are weak.
#[derive(Clone)]
struct ProcSubject {
    /// The PID namespace whose ids this mount shows.
    pids: Arc<PidNamespace>,
    process: Weak<Process>,
    /// `None` for whichever thread leads the process.
    thread: Option<Weak<Task>>,
    /// Under `task`, figures are the thread's own and not the process's.
    is_thread: bool,
    /// Under `fd` and `fdinfo`.
    fd: Option<Fd>,
    /// Under sys/net/ipv4/conf and sys/net/ipv6/conf.
    conf: ConfScope,
    /// Under sys/net.
    network: Weak<NetNamespace>,
}

/// The process of an open /proc/PID directory, which can stand in for a pidfd.
pub fn process_of(file: &crate::vfs::File) -> SysResult<Arc<Process>> {
    let subject =
        super::synthetic::subject_of(&**file.location.inode(), &process::PROCESS).or_errno(EBADF)?;
    subject.process.upgrade().or_errno(ESRCH)
}

impl PartialEq for ProcSubject {
    fn eq(&self, other: &Self) -> bool {
        let key = |subject: &Self| {
            (
                subject.process.as_ptr(),
                subject.thread.as_ref().map(Weak::as_ptr),
                subject.fd,
                subject.conf,
                subject.network.as_ptr(),
            )
        };
        key(self) == key(other)
    }
}

impl ProcSubject {
    /// About the task with this number.
    fn find(&self, reader: &Task, number: u32, is_thread: bool) -> SysResult<Self> {
        let task = &self
            .pids
            .resolve(number as Pid)
            .and_then(|tid| reader.kernel.tasks.lock().task(tid))
            .or_errno(ENOENT)?;
        let thread = (task.tid() != task.process.pid).then(|| Arc::downgrade(task));
        Ok(Self {
            pids: self.pids.clone(),
            process: Arc::downgrade(&task.process),
            thread,
            is_thread,
            fd: None,
            conf: ConfScope::All,
            network: Weak::new(),
        })
    }

    /// `ENOENT` for an id that this mount does not show.
    fn number(&self, id: Pid) -> SysResult<u32> {
        Some(self.pids.show(id) as u32).filter(|number| *number != 0).or_errno(ENOENT)
    }

    fn task(&self) -> SysResult<Arc<Task>> {
        let process =
            self.process.upgrade().filter(|process| !process.state.lock().is_reaped).or_errno(ESRCH)?;
        self.thread.as_ref().map_or_else(|| process.leader(), Weak::upgrade).or_errno(ESRCH)
    }

    /// Like `task`, with a ptrace access check.
    fn inspect(&self, reader: &Task) -> SysResult<Arc<Task>> {
        Some(self.task().or_errno(ENOENT)?).filter(|task| reader.may_inspect(task, true)).or_errno(EACCES)
    }
}

impl Subject for ProcSubject {
    const NAME: &'static str = "proc";
    const MAGIC: u64 = MAGIC;
    const INODE_KIND: &'static str = "proc_inode";

    type Record = checkpoint::SubjectRecord;

    fn root() -> &'static Item<Self> {
        &ROOT
    }

    fn save(&self, saver: &mut Saver) -> Self::Record {
        checkpoint::SubjectRecord::new(self, saver)
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> crate::checkpoint::Result<Self> {
        record.restore(loader)
    }

    fn entry(&self, reader: &Task, name: &str) -> Self {
        if name != "net" {
            return self.clone();
        }
        Self { network: Arc::downgrade(&reader.network()), ..self.clone() }
    }

    /// Programs tell whether they have threads by the links of /proc/self/task.
    fn count_numbered(&self) -> Option<usize> {
        let process = self.process.upgrade()?;
        let threads = &process.state.lock().threads;
        Some(threads.len() + usize::from(!threads.contains_key(&process.pid)))
    }

    /// That of /proc/PID/fd is the number of descriptors.
    fn size(&self, name: &[u8]) -> u64 {
        let task = (name == b"fd").then(|| self.task().ok()).flatten();
        task.map_or(0, |task| task.files_after_deferred_closes().list().len() as u64)
    }

    fn permissions(&self, kind: FileKind, mut mode: u32) -> Permissions {
        let Ok(task) = self.task() else {
            // The settings of a network belong to the root of the user namespace that owns it.
            let root = |users: &UserNamespace| {
                [&users.uids, &users.gids].map(|map| map.to_kernel_id(0).unwrap_or(0))
            };
            let [uid, gid] = self.network.upgrade().map_or([0; 2], |network| root(network.ns.owner()));
            return Permissions { mode, uid, gid };
        };
        if let (FileKind::Symlink, Some(Ok(file))) = (kind, self.fd.map(|fd| task.files().get_any(fd))) {
            mode =
                (0o500 * u32::from(file.flags().readable())) | (0o300 * u32::from(file.flags().writable()));
        }
        let credentials = task.credentials();
        if kind != FileKind::Directory && !task.memory().is_ok_and(|memory| memory.dumpable.load(Relaxed)) {
            let owner = &credentials.program_namespace;
            let [uid, gid] = [&owner.uids, &owner.gids].map(|map| map.to_kernel_id(0).unwrap_or(0));
            return Permissions { mode, uid, gid };
        }
        Permissions { mode, uid: credentials.uid.effective, gid: credentials.gid.effective }
    }
}

/// Writes a file below /proc/sys, named with dots, whether or not /proc is mounted.
pub fn set(task: &Task, name: &str, value: &str) -> SysResult<()> {
    let step = |node: Arc<dyn crate::vfs::Inode>, name: &str| {
        node.as_directory().or_errno(ENOTDIR)?.lookup(task, name.as_bytes(), b"")
    };
    let node = ["sys"].into_iter().chain(name.split('.')).try_fold(new(task).root(), step)?;
    let file = node.open(task, abi::file::OpenFlags::WRONLY)?;
    let crate::vfs::Io::Content(content) = file.io() else { return err(EINVAL) };
    content.write_at(task, 0, &mut value.as_bytes()).map(drop)
}

fn link_to(path: impl ToString) -> SysResult<LinkTarget> {
    Ok(LinkTarget::Path(path.to_string().into_bytes()))
}

static ROOT: Item<ProcSubject> = Numbered(
    &[
        ("cgroups", File(0o444, |_, _| line(super::cgroup::CONTROLLERS))),
        ("cmdline", File(0o444, |_, _| line(""))),
        ("config.gz", File(0o444, config::compressed)),
        ("cpuinfo", File(0o444, system::processors)),
        ("devices", File(0o444, |_, _| line(system::DEVICES))),
        ("diskstats", File(0o444, |_, _| Ok(Vec::new()))),
        (
            "filesystems",
            File(0o444, |_, _| line(crate::fs::KINDS.map(|kind| format!("nodev\t{kind}")).join("\n"))),
        ),
        ("loadavg", File(0o444, system::load)),
        ("locks", File(0o444, |reader, subject| Ok(reader.kernel.vfs.locks.describe(&subject.pids).into()))),
        ("meminfo", File(0o444, system::memory)),
        ("mounts", Link(|_, _| link_to("self/mounts"))),
        ("net", Link(|_, _| link_to("self/net"))),
        ("partitions", File(0o444, |_, _| line("major minor  #blocks  name\n"))),
        ("self", Link(|reader, subject| link_to(subject.number(reader.process.pid)?))),
        ("stat", File(0o444, system::stat)),
        ("swaps", File(0o444, |_, _| line("Filename\t\t\t\tType\t\tSize\t\tUsed\t\tPriority"))),
        ("sys", sysctl::SYSCTLS),
        ("sysvipc", ipc::OBJECTS),
        (
            "thread-self",
            Link(|reader, subject| {
                link_to(format_args!(
                    "{}/task/{}",
                    subject.number(reader.process.pid)?,
                    subject.number(reader.tid())?
                ))
            }),
        ),
        ("tty", Item::Directory(&[("drivers", File(0o444, |_, _| line(system::TERMINAL_DRIVERS)))])),
        ("uptime", File(0o444, system::uptime)),
        ("version", File(0o444, system::version)),
        ("vmstat", File(0o444, system::paging)),
    ],
    &Series {
        mode: 0o555,
        prefix: "",
        numbers: |reader, subject| {
            Ok(reader
                .kernel
                .tasks
                .lock()
                .processes()
                .flat_map(|process| subject.number(process.pid))
                .collect())
        },
        // Any thread can be found here, though only processes are listed.
        subject: |reader, subject, tid| subject.find(reader, tid, false),
        item: process::PROCESS,
    },
);

//! Saving and restoring the kernel's tasks: the part that drives their stubs, and the clocks that go on.

use super::cgroup::{Program, ProgramFile};
use super::namespace::NamespaceFile;
use super::seccomp::{Listener, ListenerFile};
use super::signal::SignalFd;
use super::task::{
    AddressSpace, ParkedTasks, PidFd, Process, ProcessGroup, RestoredTask, RestoredTasks, RunState,
    SavedThread,
};
use super::time::TimerFd;
use crate::auth::InitialUserNamespace;
use crate::base::ObjectId;
use crate::base::clock::{host_time, shift};
use crate::caller::SignalTarget;
use crate::checkpoint::*;
use crate::config::ClockOffsets;
use crate::kernel::prelude::*;
use crate::mm::{HostChanges, Stubs};
use crate::pid::InitialPidNamespace;
use crate::vfs::{FileOps, FileSystem, Inode, RestoreSignalTarget, Restorer, VfsPath};
use abi::file::OpenFlags;
use abi::process::WaitStatus;
use abi::signal::Signal;
use hashbrown::HashMap;
use platform::Thread;
use rustix::time::ClockId;

/// What guests' clocks showed, in nanoseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ClocksRecord {
    monotonic: u64,
    monotonic_raw: u64,
    boottime: u64,
}

impl ClocksRecord {
    pub fn new(kernel: &Kernel) -> Self {
        let now = |id| nanoseconds(shift(host_time(id), kernel.clock_offsets.of(id)));
        Self {
            monotonic: now(ClockId::Monotonic),
            monotonic_raw: now(ClockId::MonotonicRaw),
            boottime: now(ClockId::Boottime),
        }
    }

    /// The offsets with which they show the same now.
    pub fn offsets(&self) -> ClockOffsets {
        let offset =
            |saved: u64, id| (saved.min(i64::MAX as u64 / 2) as i64) - nanoseconds(host_time(id)) as i64;
        // A coarse clock is up to a tick behind, by another amount than at the save, and must not go back.
        let ahead = |saved: u64| saved.saturating_add(nanoseconds(*platform::host::TICK));
        ClockOffsets {
            monotonic: offset(ahead(self.monotonic), ClockId::Monotonic),
            monotonic_raw: offset(self.monotonic_raw, ClockId::MonotonicRaw),
            boottime: offset(ahead(self.boottime), ClockId::Boottime),
        }
    }
}

fn lost_thread(task: &Task) -> impl FnOnce(Errno) -> Error {
    move |error| Error(format!("the host process of thread {} has failed: {error}", task.tid()))
}

impl Kernel {
    /// The kernel that is being restored.
    pub fn of(loader: &Loader) -> &'static Self {
        loader.context.get()
    }

    /// Gives a loader what the records of every subsystem up to this one need.
    pub fn prepare_loader(&'static self, loader: &mut Loader) {
        let (context, task) = (&mut loader.context, Task::for_kernel(self));
        context.insert(self);
        context.insert(self.platform);
        context.insert(RestoreSignalTarget(restore_signal_target));
        context.insert(crate::auth::RestoreSecurity(crate::vfs::landlock::restore_domain));
        context.insert(self.vfs);
        context.insert(self.sockets);
        context.insert(&self.host_files);
        context.insert(&self.memory_files);
        context.insert(self.budget.clone());
        context.insert(self.initial_namespaces.ipc.clone());
        context.insert(self.initial_namespaces.network.clone());
        context.insert(InitialUserNamespace(self.initial_user_namespace.clone()));
        context.insert(InitialPidNamespace(self.initial_namespaces.pids_for_children.clone()));
        context.insert::<Arc<dyn VfsCaller>>(task.clone());
        context.insert::<Arc<dyn MmCaller>>(task.clone());
        context.insert(task);
    }

    /// Gives a saver what only the freezer and the stubs have. The kernel must be frozen.
    pub async fn collect_threads(&self, saver: &mut Saver) -> Result<()> {
        for (task, saved) in self.freezer.map_parked(SavedThread::new) {
            let (thread, memory) = (task.thread()?, task.memory()?);
            let fp_state = thread.fp_state().await.map_err(lost_thread(&task))?;
            thread.expect_long_wait();
            saver.context.state::<ParkedTasks>().0.insert(task.tid(), saved(fp_state));
            if saver.context.state::<Stubs>().0.insert(memory.id, thread.host_pid()).is_none() {
                // This brings `hiwater_rss` up to date.
                task.resident();
            }
        }
        Ok(())
    }

    /// Whether a frozen thread is in the code of the host's vDSO, and so can go on only under the same host kernel.
    pub fn is_any_in_host_vdso(&self) -> bool {
        let tasks = self.freezer.map_parked(|_| ());
        tasks.iter().any(|(task, ())| platform::is_in_host_vdso(task.context.lock().instruction_pointer()))
    }

    /// After a save, has each address space use the snapshot's pages in place of its own.
    pub async fn share_saved_pages(&self, saver: &mut Saver) {
        let mut changes = std::mem::take(saver.context.state::<HostChanges>());
        let mut damaged = Vec::new();
        for (task, ()) in self.freezer.map_parked(|_| ()) {
            let (Ok(thread), Ok(memory)) = (task.thread(), task.memory()) else { continue };
            damaged.extend(memory.apply(&mut changes, &thread).await.is_err().then_some(memory.id));
            thread.expect_long_wait();
            if damaged.contains(&memory.id) {
                log::warn!("process {} was killed: the host ran out of memory for it", task.process.pid);
                task.exit_process(WaitStatus::Killed(Signal::KILL));
            }
        }
    }

    /// Gives each restored task its host thread and its memory. The kernel is then frozen, and the tasks are to be parked.
    pub async fn make_threads(&'static self, loader: &mut Loader) -> Result<Vec<(Arc<Task>, RunState)>> {
        let RestoredTasks(tasks) = std::mem::take(loader.context.state());
        let mut changes = std::mem::take(loader.context.state::<HostChanges>());
        let (mut firsts, mut made) = (HashMap::<ObjectId, Arc<Thread>>::new(), Vec::new());
        self.freezer.start_frozen();
        for RestoredTask { task, memory, fp_state, run_state } in tasks {
            let make = async {
                let thread = match firsts.get(&memory.id) {
                    Some(first) => first.sibling().await?,
                    None => self.platform.new_address_space().await?.load(&[]).await?,
                };
                thread.wait_for_start().await?;
                memory.apply(&mut changes, &thread).await?;
                thread.set_fp_state(&fp_state).await?;
                thread.expect_long_wait();
                Ok(Arc::new(thread))
            };
            let thread = make.await.map_err(lost_thread(&task))?;
            firsts.entry(memory.id).or_insert_with(|| {
                thread.set_title(&[&task.info.lock().name[..], b"\0"].concat());
                thread.clone()
            });
            task.set_space(Some(AddressSpace { memory: memory.into(), thread }));
            made.push((task, run_state));
        }
        Ok(made)
    }
}

pub struct KernelRestorer;

impl Restorer for KernelRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        Ok(loader.object_if::<NamespaceFile>(number)?.map(|it| it as _))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        Ok(loader.object_if::<NamespaceFile>(number)?.map(|it| it as _))
    }

    fn file_ops(
        &self,
        number: Ref,
        _: (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        Ok(Some(match loader.kind(number)? {
            SignalFd::KIND => Box::new(SignalFd::restore(number, loader)?),
            Listener::KIND => Box::new(ListenerFile::restore(number, loader)?),
            TimerFd::KIND => Box::new(TimerFd::restore(number, loader)?),
            PidFd::KIND => Box::new(PidFd::restore(number, loader)?),
            Program::KIND => Box::new(ProgramFile(loader.object(number)?)),
            NamespaceFile::KIND => Box::new(NamespaceFile::clone(&*loader.object(number)?)),
            _ => return Ok(None),
        }))
    }
}

fn restore_signal_target(number: Ref, loader: &mut Loader) -> Result<Arc<dyn SignalTarget>> {
    Ok(match loader.kind(number)? {
        Task::KIND => loader.object::<Task>(number)?,
        Process::KIND => loader.object::<Process>(number)?,
        _ => loader.object::<ProcessGroup>(number)?,
    })
}

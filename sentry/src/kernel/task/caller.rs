//! `Task`'s implementation of `Caller` and of the traits that extend it.

use super::{Process, ProcessGroup};
use crate::auth::Credentials;
use crate::base::{BoxFuture, Budget, Notify};
use crate::caller::{RestartBlock, SignalTarget};
use crate::checkpoint::{Ref, Saver};
use crate::ipc::IpcNamespace;
use crate::ipc::semaphores::UndoList;
use crate::kernel::prelude::*;
use crate::mm::{MemoryManager, Premaps, Texts};
use crate::net::NetNamespace;
use crate::pid::PidNamespace;
use crate::vfs::{FdTable, FsContext, InodeId, Vfs};
use abi::file::{DeviceId, FileKind};
use abi::resource::{Resource, Rlimit};
use abi::signal::{SigInfo, Signal, code};
use platform::{Platform, Thread};
use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;

impl Task {
    /// For a file above this layer, which needs more of its caller than the traits give.
    pub fn of(caller: &dyn VfsCaller) -> &Self {
        (caller as &dyn Any).downcast_ref().expect("only Task implements Caller")
    }
}

impl Caller for Task {
    fn tid(&self) -> Pid {
        self.tid.load(Relaxed)
    }

    fn pid(&self) -> Pid {
        self.process.pid
    }

    fn process_key(&self) -> crate::caller::ProcessKey {
        let serial = self.process.serial.load(std::sync::atomic::Ordering::Relaxed);
        crate::caller::ProcessKey { pid: self.process.pid, serial }
    }

    fn pid_namespace(&self) -> &Arc<PidNamespace> {
        &self.process.pids
    }

    fn task_exists(&self, tid: Pid) -> bool {
        self.kernel.tasks.lock().task(tid).is_ok()
    }

    fn credentials(&self) -> Arc<Credentials> {
        self.resources.read_recursive().credentials.clone()
    }

    fn maps_ids(&self) -> bool {
        self.maps_ids.load(Relaxed)
    }

    fn limit(&self, resource: Resource) -> Rlimit {
        self.process.limits.read().get(resource)
    }

    fn read_some(&self, address: UserAddr, bytes: &mut [u8]) -> usize {
        self.with_space(|thread, _| {
            let fetched = thread.read_prefetched(address.0, bytes);
            if fetched == bytes.len() { fetched } else { thread.read(address.0, bytes) }
        })
        .unwrap_or(0)
    }

    fn write_some(&self, address: UserAddr, bytes: &[u8]) -> usize {
        self.with_space(|thread, memory| {
            let done = bytes.is_empty()
                || memory.is_privately_writable(address.0, bytes.len())
                    && thread.defer_write(address.0, bytes);
            if done { bytes.len() } else { thread.write(address.0, bytes) }
        })
        .unwrap_or(0)
    }

    fn raise(&self, signal: Signal) {
        let _ = self.try_send_signal(SigInfo::from_sender(
            signal,
            code::USER,
            self.process.pid,
            self.credentials().uid.real,
        ));
    }

    fn is_interrupted(&self) -> bool {
        self.signal_pending.load(Relaxed) && self.recheck_signal_pending()
    }

    fn budget(&self) -> &Arc<Budget> {
        &self.kernel.budget
    }

    fn read_start(&self, address: UserAddr, bytes: &mut [u8]) -> usize {
        self.with_space(|thread, _| match thread.read_prefetched(address.0, bytes) {
            0 => thread.read(address.0, bytes),
            fetched => fetched,
        })
        .unwrap_or(0)
    }

    fn process_as_target(&self) -> Weak<dyn SignalTarget> {
        Arc::downgrade(&self.process) as _
    }

    fn must_unwind(&self) -> bool {
        (self.kernel.freezer.is_unwinding() || self.work_flags().contains(super::WorkFlags::FROZEN))
            && !self.is_exiting()
    }

    fn restart_block(&self) -> &RestartBlock {
        &self.restart_block
    }

    fn notify(&self) -> &Arc<Notify> {
        &self.notify
    }

    fn sleep(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.sleep_as(super::TaskState::Sleeping))
    }
}

impl VfsCaller for Task {
    fn vfs(&self) -> &'static Vfs {
        self.kernel.vfs
    }

    fn fs(&self) -> Arc<FsContext> {
        self.resources.read_recursive().fs.clone()
    }

    fn files(&self) -> Arc<FdTable> {
        self.resources.read_recursive().files.table().clone()
    }

    fn all_fd_tables(&self) -> Vec<Arc<FdTable>> {
        self.kernel.tasks.lock().tasks().map(|task| task.files()).collect()
    }

    fn check_device(&self, kind: FileKind, device: DeviceId, access: u32) -> SysResult<()> {
        self.process.cgroup().check_device(kind, device, access)
    }

    fn remap_copied_up_file(&self, id: InodeId) {
        let tasks: Vec<_> = self.kernel.tasks.lock().tasks().cloned().collect();
        for runner in
            tasks.iter().filter(|task| task.memory().is_ok_and(|memory| memory.needs_remap_after_copy_up(id)))
        {
            let own = runner.clone();
            self.add_task_work(runner, async move { own.memory()?.remap_after_copy_up(&*own, id).await });
        }
    }
}

impl MmCaller for Task {
    fn memory(&self) -> SysResult<Arc<MemoryManager>> {
        self.resources.read_recursive().space.as_ref().map(|space| space.memory.clone()).or_errno(ESRCH)
    }

    fn thread(&self) -> SysResult<Arc<Thread>> {
        self.resources.read_recursive().space.as_ref().map(|space| space.thread.clone()).or_errno(ESRCH)
    }

    fn platform(&self) -> &'static Platform {
        self.kernel.platform
    }

    fn texts(&self) -> &Texts {
        &self.kernel.texts
    }

    fn premaps(&self) -> &Premaps {
        &self.kernel.premaps
    }

    fn instruction_pointer(&self) -> u64 {
        self.context.lock().instruction_pointer()
    }

    fn is_exiting(&self) -> bool {
        self.exiting.load(Relaxed)
    }
}

impl NetCaller for Task {
    fn network(&self) -> Arc<NetNamespace> {
        self.namespaces().network.clone()
    }
}

impl IpcCaller for Task {
    fn ipc(&self) -> Arc<IpcNamespace> {
        self.namespaces().ipc.clone()
    }

    fn undo_list(&self) -> Arc<UndoList> {
        self.info.lock().semaphore_undo.get_or_insert_with(|| UndoList::new(self.kernel.new_id())).clone()
    }
}

impl SignalTarget for Task {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }

    fn id(&self) -> Pid {
        self.tid()
    }

    fn has_exited(&self) -> bool {
        self.task_state() == super::TaskState::Exited
    }

    fn signal_if(&self, info: SigInfo, on_overflow: Option<SigInfo>, permits: &dyn Fn(&Credentials) -> bool) {
        if permits(&self.credentials()) && self.try_send_signal(info).is_err() {
            on_overflow.map(|info| self.try_send_signal(info));
        }
    }
}

impl SignalTarget for Process {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }

    fn id(&self) -> Pid {
        self.pid
    }

    fn has_exited(&self) -> bool {
        self.exit_status().is_some()
    }

    fn signal_if(&self, info: SigInfo, on_overflow: Option<SigInfo>, permits: &dyn Fn(&Credentials) -> bool) {
        if self.leader().is_some_and(|leader| permits(&leader.credentials()))
            && self.send_signal(info).is_err()
        {
            on_overflow.map(|info| self.send_signal(info));
        }
    }
}

impl SignalTarget for ProcessGroup {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }

    fn id(&self) -> Pid {
        self.id
    }

    fn has_exited(&self) -> bool {
        self.members().is_empty()
    }

    fn signal_if(&self, info: SigInfo, on_overflow: Option<SigInfo>, permits: &dyn Fn(&Credentials) -> bool) {
        self.members().iter().for_each(|member| member.signal_if(info, on_overflow, permits));
    }
}

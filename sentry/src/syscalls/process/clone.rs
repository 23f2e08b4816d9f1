//! fork, vfork, clone, unshare and setns.

use crate::auth::NamespaceKind;
use crate::kernel::namespace::{NamespaceFile, NsSet};
use crate::kernel::prelude::*;
use crate::kernel::ptrace::Event;
use crate::kernel::task::{CloneRequest, PidFd, SyscallWork};
use abi::file::OpenFlags;
use abi::process::{CloneArguments, CloneFlags};
use abi::signal::Signal;
use zerocopy::FromBytes;

const EXIT_SIGNAL_MASK: u64 = 0xff;
const FIRST_ARGUMENTS_SIZE: usize = 64;

async fn start_child(task: &Task, arguments: CloneArguments) -> SysResult<Pid> {
    let flags = CloneFlags::from_bits_retain(arguments.flags);
    if flags.contains(CloneFlags::PIDFD | CloneFlags::DETACHED) {
        return err(EINVAL);
    }
    let request = CloneRequest {
        flags,
        exit_signal: Signal::or_none(arguments.exit_signal as i32)?,
        stack: arguments.stack.wrapping_add(arguments.stack_size),
        tls: arguments.tls,
        child_tid: UserAddr(arguments.child_tid).cast(),
        cgroup: (flags.contains(CloneFlags::INTO_CGROUP))
            .then(|| crate::pseudofs::cgroup::group_to_start_in(task, Fd(arguments.cgroup as i32)))
            .transpose()?,
    };
    let pidfd_address = UserAddr(arguments.pidfd).cast();
    if flags.contains(CloneFlags::PIDFD) {
        task.publish(pidfd_address, &Fd(-1))?;
    }
    let new_task = task.clone_task(&request).await?;
    let tid = task.pid_to_user(new_task.task.tid());
    let mut result = Ok(tid);
    let pidfd_flags = if flags.contains(CloneFlags::THREAD) { PidFd::THREAD } else { OpenFlags::empty() };
    if flags.contains(CloneFlags::PIDFD)
        && let Err(error) =
            PidFd::of(&new_task.task).open(task, pidfd_flags).and_then(|fd| task.write(pidfd_address, &fd))
    {
        new_task.abandon();
        result = Err(error);
    }
    if flags.contains(CloneFlags::PARENT_SETTID) {
        // Linux ignores a bad address here too.
        let _ = task.publish(UserAddr(arguments.parent_tid).cast(), &tid);
    }
    let vfork = flags.contains(CloneFlags::VFORK).then(|| new_task.hold_parent(task));
    let (child, event) =
        (new_task.task.clone(), Event::of_clone(flags, request.exit_signal).filter(|_| result.is_ok()));
    let id = child.tid();
    crate::syscalls::start(new_task);
    if let Some(event) = event
        && task.begin_task_event_stop(event, id).await
    {
        task.set_syscall_work(SyscallWork::EventStop(vfork));
    } else if let Some(vfork) = vfork {
        task.set_syscall_work(SyscallWork::Vfork(vfork));
    }
    result
}

pub async fn fork(task: &Task) -> SysResult<Pid> {
    start_child(task, CloneArguments { exit_signal: Signal::CHLD.number() as u64, ..Default::default() })
        .await
}

pub async fn vfork(task: &Task) -> SysResult<Pid> {
    let flags = (CloneFlags::VM | CloneFlags::VFORK).bits();
    start_child(
        task,
        CloneArguments { flags, exit_signal: Signal::CHLD.number() as u64, ..Default::default() },
    )
    .await
}

pub async fn clone(
    task: &Task,
    flags: u32,
    stack: u64,
    parent_tid: u64,
    child_tid: u64,
    tls: u64,
) -> SysResult<Pid> {
    let (flags, exit_signal) = (u64::from(flags) & !EXIT_SIGNAL_MASK, u64::from(flags) & EXIT_SIGNAL_MASK);
    if CloneFlags::from_bits_retain(flags).contains(CloneFlags::PIDFD | CloneFlags::PARENT_SETTID) {
        return err(EINVAL);
    }
    start_child(
        task,
        CloneArguments {
            flags,
            exit_signal,
            stack,
            parent_tid,
            pidfd: parent_tid,
            child_tid,
            tls,
            ..Default::default()
        },
    )
    .await
}

pub async fn clone3(task: &Task, address: UserAddr, size: usize) -> SysResult<Pid> {
    if size > abi::memory::PAGE_SIZE as usize {
        return err(E2BIG);
    }
    if size < FIRST_ARGUMENTS_SIZE {
        return err(EINVAL);
    }
    let mut bytes = vec![0; size.max(size_of::<CloneArguments>())];
    task.read_bytes(address, &mut bytes[..size])?;
    let (arguments, unknown) = CloneArguments::read_from_prefix(&bytes).or_errno(EINVAL)?;
    if unknown.iter().any(|byte| *byte != 0) {
        return err(E2BIG);
    }
    let flags = CloneFlags::from_bits(arguments.flags).or_errno(EINVAL)?;
    if flags.contains(CloneFlags::DETACHED)
        || arguments.exit_signal > EXIT_SIGNAL_MASK
        || arguments.exit_signal != 0 && flags.intersects(CloneFlags::THREAD | CloneFlags::PARENT)
        || flags.contains(CloneFlags::INTO_CGROUP)
            && (arguments.cgroup > i32::MAX as u64 || size < size_of::<CloneArguments>())
        || (arguments.stack == 0) != (arguments.stack_size == 0)
        || (arguments.set_tid == 0) != (arguments.set_tid_size == 0)
    {
        return err(EINVAL);
    }
    if arguments.set_tid != 0 && !flags.contains(CloneFlags::NEWUSER) {
        let require = |capability| task.require_over(&task.namespaces().pids_for_children.ns, capability);
        require(Caps::SYS_ADMIN).or(require(Caps::CHECKPOINT_RESTORE))?;
    }
    if arguments.set_tid != 0 {
        return Err(unsupported("clone3 with chosen ids", EINVAL));
    }
    start_child(task, arguments).await
}

pub fn unshare(task: &Task, flags: CloneFlags) -> SysResult<()> {
    let whole_process = CloneFlags::THREAD | CloneFlags::SIGHAND | CloneFlags::VM | CloneFlags::NEWUSER;
    let resources = CloneFlags::FILES | CloneFlags::FS | CloneFlags::SYSVSEM;
    if !(whole_process | resources | CloneFlags::NAMESPACES).contains(flags)
        || flags.intersects(whole_process) && task.process.state.lock().threads.len() > 1
    {
        return err(EINVAL);
    }
    let mut ns_set = NsSet::of(task);
    if flags.intersects(CloneFlags::FS | CloneFlags::NEWUSER) {
        ns_set.fs = ns_set.fs.fork();
    }
    ns_set.create(task, flags, None)?;
    ns_set.apply(task);
    if flags.contains(CloneFlags::FILES) {
        task.unshare_files()?;
    }
    if flags.intersects(CloneFlags::SYSVSEM | CloneFlags::NEWIPC) {
        task.leave_undo_list();
    }
    Ok(())
}

pub fn setns(task: &Task, fd: Fd, flags: u32) -> SysResult<()> {
    let (file, flags) = (task.files().get(fd)?, CloneFlags::from_bits_retain(flags.into()));
    let mut ns_set = NsSet::of(task);
    if let Some(NamespaceFile { namespace, .. }) = file.downcast() {
        if !flags.is_empty() && flags != namespace.kind().flag() {
            return err(EINVAL);
        }
        ns_set.join(task, namespace.clone())?;
    } else {
        let (pidfd, _) = PidFd::resolve(task, fd).or_errno(EINVAL)?;
        if flags.is_empty() || !(CloneFlags::NAMESPACES - CloneFlags::NEWTIME).contains(flags) {
            return err(EINVAL);
        }
        let target = pidfd.task()?;
        let namespaces = NamespaceKind::ALL.map(|kind| target.namespace(kind));
        // Asked afterwards, since a task that exits falls back to the first namespaces.
        target.memory()?;
        if !task.may_inspect(&target, false) {
            return err(EPERM);
        }
        for namespace in namespaces.into_iter().filter(|namespace| flags.contains(namespace.kind().flag())) {
            ns_set.join(task, namespace)?;
        }
    }
    if !Arc::ptr_eq(&ns_set.namespaces.ipc, &task.ipc()) {
        task.leave_undo_list();
    }
    ns_set.apply(task);
    Ok(())
}

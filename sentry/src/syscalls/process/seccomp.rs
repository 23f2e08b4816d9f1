//! seccomp(2).

use crate::kernel::prelude::*;
use crate::kernel::seccomp::{Attachment, Instruction, Listener, ListenerFile, MAX_INSTRUCTIONS, Program};
use abi::raw::ptrace::*;
use abi::seccomp::{SeccompData, SeccompNotif, SeccompNotifResp};

pub fn seccomp(task: &Task, operation: u32, flags: u32, argument: UserAddr) -> SysResult<Pid> {
    match (operation, flags) {
        (SECCOMP_SET_MODE_STRICT, 0) if argument.is_null() => task.enter_strict_mode().map(|()| 0),
        (SECCOMP_SET_MODE_FILTER, _) => add_filter(task, flags, argument),
        (SECCOMP_GET_ACTION_AVAIL, 0) => match task.read(argument.cast())? {
            SECCOMP_RET_KILL_PROCESS | SECCOMP_RET_KILL_THREAD | SECCOMP_RET_TRAP | SECCOMP_RET_ERRNO => {
                Ok(0)
            }
            SECCOMP_RET_USER_NOTIF | SECCOMP_RET_TRACE | SECCOMP_RET_LOG | SECCOMP_RET_ALLOW => Ok(0),
            _ => err(EOPNOTSUPP),
        },
        (SECCOMP_GET_NOTIF_SIZES, 0) => {
            let sizes = [size_of::<SeccompNotif>(), size_of::<SeccompNotifResp>(), size_of::<SeccompData>()];
            task.write(argument.cast(), &sizes.map(|size| size as u16)).map(|()| 0)
        }
        _ => err(EINVAL),
    }
}

/// `PR_SET_SECCOMP`
pub fn set_mode(task: &Task, mode: u64, filter: UserAddr) -> SysResult<()> {
    match u32::try_from(mode) {
        Ok(SECCOMP_MODE_STRICT) => task.enter_strict_mode(),
        Ok(SECCOMP_MODE_FILTER) => add_filter(task, 0, filter).map(drop),
        _ => err(EINVAL),
    }
}

fn add_filter(task: &Task, flags: u32, address: UserAddr) -> SysResult<Pid> {
    // A guest's filter turns on no mitigation of speculation, so there is none to opt out of.
    let known = SECCOMP_FILTER_FLAG_TSYNC
        | SECCOMP_FILTER_FLAG_LOG
        | SECCOMP_FILTER_FLAG_SPEC_ALLOW
        | SECCOMP_FILTER_FLAG_TSYNC_ESRCH
        | SECCOMP_FILTER_FLAG_NEW_LISTENER
        | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let has = |flag| flags & flag != 0;
    let (listens, waits_killably) =
        (has(SECCOMP_FILTER_FLAG_NEW_LISTENER), has(SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV));
    // The result could be a descriptor or a thread.
    let is_ambiguous = listens && has(SECCOMP_FILTER_FLAG_TSYNC) && !has(SECCOMP_FILTER_FLAG_TSYNC_ESRCH);
    if has(!known) || is_ambiguous || waits_killably && !listens {
        return err(EINVAL);
    }
    let [length, first] = task.read::<[u64; 2]>(address.cast())?;
    let (length, credentials) = (usize::from(length as u16), task.credentials());
    if !(1..=MAX_INSTRUCTIONS).contains(&length) {
        return err(EINVAL);
    }
    if !credentials.no_new_privileges {
        credentials.require_locally(Caps::SYS_ADMIN).or_errno(EACCES)?;
    }
    if first == 0 {
        return err(EINVAL);
    }
    let program = Program::new(&task.read_array::<Instruction>(UserAddr(first).cast(), length)?)?;
    let listener = listens.then(|| Listener::new(waits_killably));
    let fd = listener.clone().map(|listener| ListenerFile::open(task, listener)).transpose()?;
    let how = Attachment {
        is_logged: has(SECCOMP_FILTER_FLAG_LOG),
        to_all_threads: has(SECCOMP_FILTER_FLAG_TSYNC),
        listener,
    };
    let added = task.add_filter(program, how);
    if let Some(fd) = fd.filter(|_| added != Ok(None)) {
        let _ = task.files().close(fd);
    }
    match added? {
        None => Ok(fd.map_or(0, |fd| fd.0)),
        Some(_) if has(SECCOMP_FILTER_FLAG_TSYNC_ESRCH) => err(ESRCH),
        Some(rival) => Ok(task.pid_to_user(rival)),
    }
}

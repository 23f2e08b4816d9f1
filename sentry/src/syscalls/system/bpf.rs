//! bpf(2), for the device filters of cgroups.

use crate::kernel::cgroup::{MAX_INSTRUCTIONS, Program, ProgramFile};
use crate::kernel::prelude::*;
use crate::pseudofs::cgroup::group_at;
use crate::vfs::File;
use abi::bpf::*;
use abi::file::OpenFlags;
use std::mem::offset_of;
use zerocopy::{FromBytes, IntoBytes};

/// The caller's `union bpf_attr`.
#[derive(Clone, Copy)]
struct Request(UserAddr, usize);

impl Request {
    /// What follows the fields that are known must be zero.
    fn read<T: FromBytes + IntoBytes>(self, task: &Task) -> SysResult<T> {
        task.read_extensible(self.0.cast(), self.1, 0)
            .map_err(|it| if it == E2BIG { errno(EINVAL) } else { it })
    }

    fn write(self, task: &Task, offset: usize, value: u32) -> SysResult<()> {
        task.write(UserAddr(self.0.0.wrapping_add(offset as u64)).cast(), &value)
    }
}

pub fn bpf(task: &Task, command: u32, attributes: UserAddr, size: u32) -> SysResult<i32> {
    let request = Request(attributes, size as usize);
    if u64::from(size) > abi::memory::PAGE_SIZE {
        return err(E2BIG);
    }
    match command {
        PROG_LOAD => load(task, request.read(task)?),
        PROG_ATTACH => attach(task, request.read(task)?).map(|()| 0),
        PROG_DETACH => detach(task, request.read(task)?).map(|()| 0),
        PROG_QUERY => query(task, request).map(|()| 0),
        PROG_GET_FD_BY_ID => {
            let id = request.read(task)?;
            task.credentials().require(Caps::SYS_ADMIN)?;
            install(task, Program::find(task.kernel, id)?)
        }
        OBJ_GET_INFO_BY_FD => describe(task, request).map(|()| 0),
        _ => Err(unsupported("this command of bpf", EINVAL)),
    }
}

/// `CAP_SYS_ADMIN` stands for any other.
fn require(task: &Task, capabilities: Caps) -> SysResult<()> {
    let who = task.credentials();
    who.require(Caps::SYS_ADMIN).or_else(|_| who.require(capabilities))
}

fn install(task: &Task, program: Arc<Program>) -> SysResult<i32> {
    let file = File::anonymous(task, "anon_inode:bpf-prog", OpenFlags::RDWR, ProgramFile(program));
    Ok(task.files().insert(task, file, true)?.0)
}

fn program_at(task: &Task, fd: i32) -> SysResult<Arc<Program>> {
    Ok(task.files().get(Fd(fd))?.downcast::<ProgramFile>().or_errno(EINVAL)?.0.clone())
}

fn filter_at(task: &Task, fd: i32) -> SysResult<Arc<Program>> {
    Some(program_at(task, fd)?).filter(|program| program.kind == PROG_TYPE_CGROUP_DEVICE).or_errno(EINVAL)
}

fn check_attach_type(attach_type: u32) -> SysResult<()> {
    if attach_type == CGROUP_DEVICE {
        Ok(())
    } else {
        Err(unsupported("this place for a BPF program", EINVAL))
    }
}

fn load(task: &Task, request: LoadRequest) -> SysResult<i32> {
    require(task, Caps::BPF | Caps::NET_ADMIN)?;
    if !(1..=MAX_INSTRUCTIONS).contains(&(request.count as usize)) {
        return err(E2BIG);
    }
    let mut name = request.name.iter().take_while(|byte| **byte != 0);
    let is_name =
        request.name.contains(&0) && name.all(|it| it.is_ascii_alphanumeric() || b"_.".contains(it));
    if request.flags != 0 || request.interface != 0 || !is_name {
        return err(EINVAL);
    }
    task.read::<u8>(UserAddr(request.license).cast())?;
    let code = task.read_array(UserAddr(request.instructions).cast(), request.count as usize)?;
    if request.log_level != 0 && request.log_size > 0 {
        task.write_bytes(UserAddr(request.log), b"\0")?;
    }
    install(task, Program::load(task.kernel, None, request.program_type, request.name, code)?)
}

fn attach(task: &Task, request: AttachRequest) -> SysResult<()> {
    check_attach_type(request.attach_type)?;
    let (flags, replaces) = (request.flags & !F_REPLACE, request.flags & F_REPLACE != 0);
    if flags > F_ALLOW_MULTI || replaces && flags != F_ALLOW_MULTI {
        return err(EINVAL);
    }
    let (program, group) = (filter_at(task, request.program)?, group_at(task, Fd(request.target))?);
    group.attach_filter(program, flags, replaces.then(|| filter_at(task, request.replaced)).transpose()?)
}

fn detach(task: &Task, request: AttachRequest) -> SysResult<()> {
    check_attach_type(request.attach_type)?;
    if request.flags != 0 {
        return err(EINVAL);
    }
    group_at(task, Fd(request.target))?.detach_filter(filter_at(task, request.program).ok().as_deref())
}

fn query(task: &Task, request: Request) -> SysResult<()> {
    require(task, Caps::NET_ADMIN)?;
    let QueryRequest { target, attach_type, flags, ids, count, .. } = request.read(task)?;
    check_attach_type(attach_type)?;
    let (programs, attach_flags) = match (flags, group_at(task, Fd(target))) {
        (0, group) => group?.own_filters(),
        (F_QUERY_EFFECTIVE, group) => (group?.effective_filters(), 0),
        _ => return err(EINVAL),
    };
    request.write(task, offset_of!(QueryRequest, attach_flags), attach_flags)?;
    request.write(task, offset_of!(QueryRequest, count), programs.len() as u32)?;
    if count == 0 || ids == 0 {
        return Ok(());
    }
    let listed = Vec::from_iter(programs.iter().take(count as usize).map(|program| program.id));
    task.write_array(UserAddr(ids).cast(), &listed)?;
    if listed.len() < programs.len() { err(ENOSPC) } else { Ok(()) }
}

fn describe(task: &Task, request: Request) -> SysResult<()> {
    let InfoRequest { fd, length, info } = request.read(task)?;
    let program = program_at(task, fd).map_err(|error| if error == EBADF { errno(EBADFD) } else { error })?;
    let known =
        ProgramInfo { program_type: program.kind, id: program.id, unreported: [0; 56], name: program.name };
    let length = size_of::<ProgramInfo>().min(length as usize);
    task.write_bytes(UserAddr(info), &known.as_bytes()[..length])?;
    request.write(task, offset_of!(InfoRequest, length), length as u32)
}

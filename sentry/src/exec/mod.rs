//! Loading a program.
//!
//! The new address space is built in a fresh host process before anything of the old one is given up, so
//! every failure is an error that the caller sees, and none of the old program's code survives.

pub mod elf;
pub mod script;
mod stack;
mod strings;

pub use strings::Strings;

use crate::auth::{Credentials, FilePrivileges};
use crate::kernel::prelude::*;
use crate::kernel::task::{AddressSpace, Binprm};
use crate::mm::MmBuilder;
use crate::vfs::{self, Access, File, Lookup, VfsPath};
use abi::raw::general::{S_ISGID, S_ISUID, S_IXGRP};
use elf::Elf;
use platform::Context;
use std::sync::atomic::Ordering::Relaxed;

/// How many `#!` lines may lead to one another.
const MAX_SCRIPTS: usize = 5;
pub const HEAD_SIZE: usize = 256;
const MAX_NAME: usize = 15;

pub struct Request {
    pub location: VfsPath,
    /// How an interpreter is to name the file. `None` if it cannot, since its descriptor will be closed.
    pub path: Option<Vec<u8>>,
    /// What the task is to be called.
    pub name: Vec<u8>,
    pub arguments: Strings,
    pub environment: Strings,
}

/// An error, with more of its cause than an errno tells.
pub struct Failure {
    pub error: Errno,
    pub cause: Option<String>,
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        Self { error, cause: None }
    }
}

fn malformed(cause: &str) -> Failure {
    Failure { error: ENOEXEC, cause: Some(cause.into()) }
}

fn open_interpreter(task: &Task, path: &[u8]) -> Result<Arc<File>, Failure> {
    let file = vfs::resolve(task, Fd::CWD, path, Lookup::empty())
        .and_then(|location| vfs::open_executable(task, location));
    file.map_err(|error| Failure {
        error,
        cause: Some(format!("its interpreter \"{}\"", path.escape_ascii())),
    })
}

/// Follows `#!` lines to the ELF file that is to run, rewriting the arguments on the way.
fn find_binary(task: &Task, request: &mut Request) -> Result<Elf, Failure> {
    let mut file = vfs::open_executable(task, request.location.clone())?;
    let mut path = request.path.clone();
    for _ in 0..=MAX_SCRIPTS {
        let mut head = [0; HEAD_SIZE];
        file.read_at(task, 0, &mut head)?;
        let Some((interpreter, option)) = script::parse(&head)? else { return Elf::parse(task, file, &head) };
        let script = path.replace(interpreter.to_vec()).or_errno(ENOENT)?;
        request.arguments.replace_first([interpreter].into_iter().chain(option).chain([&script[..]]));
        file = open_interpreter(task, interpreter)?;
    }
    Err(ELOOP.into())
}

fn credentials_for(task: &Task, program: &VfsPath) -> SysResult<Credentials> {
    let permissions = program.inode().permissions()?;
    let who = task.credentials();
    let honours_file = !program.ignores_setuid()
        && who.namespace.is_within(program.mount().owner())
        && (!task.is_traced() || task.is_tracer_privileged(&who.namespace));
    let honours_bits = honours_file && who.namespace.maps(permissions.uid, permissions.gid);
    let has = |bits| permissions.mode & bits == bits && honours_bits;
    let capabilities = if honours_file { vfs::file_caps::for_exec(&who, program)? } else { None };
    // Such a program does not check which capabilities it got, so it must get all or not run.
    if capabilities.is_some_and(|file| file.is_effective && !who.granted_by(file).contains(file.permitted)) {
        return err(EPERM);
    }
    Ok(who.after_exec(FilePrivileges {
        set_uid: has(S_ISUID).then_some(permissions.uid),
        set_gid: has(S_ISGID | S_IXGRP).then_some(permissions.gid),
        capabilities,
    }))
}

/// Loads a program without changing the task: `Task::commit_exec` does that.
pub async fn load(task: &Task, mut request: Request) -> Result<Binprm, Failure> {
    if request.arguments.count() == 0 {
        request.arguments.push(b"");
    }
    let program = find_binary(task, &mut request)?;
    let loader = program.loader(task)?;
    let credentials = credentials_for(task, &program.file.location)?;

    let mut mm = MmBuilder::default();
    let mut stack = stack::Builder::new(task, &mut mm, &credentials, program.wants_executable_stack())?;
    let main = program.place(task, &mut mm, loader.is_some().then(|| stack.program_base()))?;
    mm.layout.heap = stack.heap_after(&main, loader.is_none() && program.is_relocatable());
    (mm.layout.code, mm.layout.data) = (main.code.clone(), main.data.clone());
    let known_loader =
        loader.as_ref().filter(|it| it.is_known_loader).map(|it| it.file.location.inode().id());
    let loader = loader.map(|loader| loader.place(task, &mut mm, None)).transpose()?;
    // Only an open would tell what Landlock allows.
    if let Some(loader) =
        known_loader.filter(|_| task.kernel.platform.can_patch() && credentials.security.is_none())
    {
        mm.premap(task, &credentials, program.file.location.inode().id(), loader);
    }
    let contents = stack.fill(&mut mm.layout, &request, &credentials, &main, loader.as_ref())?;
    let stack_pointer = mm.layout.stack;

    // The new process needs the core, and this one will not run again.
    task.with_space(|thread, _| thread.expect_long_wait());
    let built = mm.build(task, program.file.clone()).await;
    let (memory, thread) = built.map_err(|error| if error == ESRCH { lost_stub() } else { error })?;
    task.memory().map_or(Ok(()), |old| memory.inherit_mdwe(&old))?;
    thread.set_title(request.arguments.bytes());
    let tails = main.tails.iter().chain(loader.iter().flat_map(|loader| &loader.tails));
    let zeros = [0; abi::memory::PAGE_SIZE as usize];
    for (address, bytes) in tails
        .map(|tail| (tail.start, &zeros[..(tail.end - tail.start) as usize]))
        .chain([(stack_pointer, &contents[..])])
    {
        if !thread.defer_write(address, bytes) && thread.write(address, bytes) < bytes.len() {
            // A file can be too short for its headers, but the stack is there as long as the stub is.
            return Err(if address == stack_pointer { lost_stub() } else { EFAULT }.into());
        }
    }
    let is_readable = program.file.location.check_access(task, Access::READ).is_ok();
    memory.dumpable.store(is_readable && !credentials.is_elevated(), Relaxed);
    request.name.truncate(MAX_NAME);
    Ok(Binprm {
        space: AddressSpace { memory: memory.into(), thread: Arc::new(thread) },
        credentials,
        context: Context::at_entry(loader.as_ref().unwrap_or(&main).entry, stack_pointer),
        name: request.name,
        arguments: request.arguments.bytes().into(),
    })
}

pub fn base_name(path: &[u8]) -> Vec<u8> {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or(path).to_vec()
}

/// The host kills a stub only for want of memory, unless someone tells it to.
fn lost_stub() -> Errno {
    static SAID: std::sync::Once = std::sync::Once::new();
    SAID.call_once(|| log::warn!("the host killed the stub of a program that was starting"));
    ENOMEM
}

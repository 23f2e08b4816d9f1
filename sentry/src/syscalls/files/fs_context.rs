//! fsopen(2), fspick(2), fsconfig(2) and fsmount(2): what mount(2) does to a file system, in steps.

use super::locate_at;
use super::mounts::{self, check_may_mount};
use crate::base::{Charge, Sink, Source};
use crate::checkpoint::{self, ByteBuf, Deserialize, Loader, Ref, Saver, Serialize};
use crate::kernel::prelude::*;
use crate::vfs::{self, ByteStream, File, FileOps, Io, Lookup, Mount, Restorer, VfsPath, landlock};
use abi::file::{OpenFlags, PATH_MAX};
use abi::raw::general::*;

const KIND: &str = "fs_context";
/// For a key or a value, with its NUL.
const MAX_PARAMETER: usize = 256;
/// The flags that any file system takes, and that mean nothing to those that can be mounted here.
const WITHOUT_EFFECT: [&str; 7] = ["async", "dirsync", "lazytime", "mand", "nolazytime", "nomand", "sync"];

#[derive(Clone, Default, Serialize, Deserialize)]
struct Parameters {
    source: Option<ByteBuf>,
    is_read_only: Option<bool>,
    /// As mount(2) takes them.
    options: String,
}

#[derive(Clone)]
enum Phase {
    /// With the type of the file system.
    Creating(String),
    /// With a mount of the new file system that no guest has been given.
    Created(Arc<Mount>),
    Reconfiguring(Arc<Mount>),
}

struct Context {
    state: Mutex<(Phase, Parameters)>,
    _charge: Charge,
}

impl Context {
    fn new(task: &dyn VfsCaller, phase: Phase, parameters: Parameters) -> SysResult<Self> {
        let charge = task.budget().charge((PATH_MAX + MAX_PARAMETER) as u64).or_errno(ENOMEM)?;
        Ok(Self { state: Mutex::new((phase, parameters)), _charge: charge })
    }

    fn open(task: &Task, phase: Phase, close_on_exec: bool) -> SysResult<Fd> {
        let context = Self::new(task, phase, Parameters::default())?;
        task.files().insert(
            task,
            File::anonymous(task, "anon_inode:[fscontext]", OpenFlags::RDWR, context),
            close_on_exec,
        )
    }

    fn set(&self, task: &Task, key: &str, value: Option<Vec<u8>>) -> SysResult<()> {
        let (phase, parameters) = &mut *self.state.lock();
        let kind = match phase {
            Phase::Creating(kind) => kind.as_str(),
            Phase::Created(_) => return err(EBUSY),
            Phase::Reconfiguring(mount) => mount.fs().name(),
        };
        match (key, value) {
            ("ro" | "rw", _) => parameters.is_read_only = Some(key == "ro"),
            _ if WITHOUT_EFFECT.contains(&key) => {}
            ("source", Some(source)) if parameters.source.is_none() => {
                parameters.source = Some(source.into())
            }
            ("source", _) => return err(EINVAL),
            (_, value) => {
                let value = value.map(String::from_utf8).transpose().or_errno(EINVAL)?;
                let option = value.map_or(key.into(), |value| format!("{key}={value}"));
                if option.contains(',') || parameters.options.len() + option.len() >= PATH_MAX {
                    return err(EINVAL);
                }
                mounts::check_options(task, kind, &option)?;
                parameters.options += &format!("{option},");
            }
        }
        Ok(())
    }

    fn create(&self, task: &Task, is_exclusive: bool) -> SysResult<()> {
        let (phase, parameters) = &mut *self.state.lock();
        let Phase::Creating(kind) = phase else { return err(EBUSY) };
        check_may_mount(task)?;
        // An IPC namespace has only one.
        if is_exclusive && kind == "mqueue" {
            return err(EBUSY);
        }
        let fs = mounts::new_file_system(task, kind.as_bytes(), parameters.options.as_bytes())?;
        let source = parameters.source.as_ref().map_or(&b"none"[..], |it| it);
        let flags = abi::file::MountFlags::from_bits_retain(parameters.is_read_only.unwrap_or(false).into());
        *phase = Phase::Created(Mount::new(task, fs, source, flags)?);
        *parameters = Parameters::default();
        Ok(())
    }

    fn reconfigure(&self, task: &Task) -> SysResult<()> {
        let (phase, parameters) = &mut *self.state.lock();
        let Phase::Reconfiguring(mount) = phase else { return err(EBUSY) };
        landlock::check_mounting(&task.credentials())?;
        let Parameters { is_read_only, options, .. } = std::mem::take(parameters);
        mounts::reconfigure(task, mount, options.as_bytes(), || {
            is_read_only.map_or(Ok(()), |read_only| mount.set_fs_read_only(read_only))
        })
    }
}

pub fn fsopen(task: &Task, kind: UserAddr, flags: u32) -> SysResult<Fd> {
    check_may_mount(task)?;
    if flags & !FSOPEN_CLOEXEC != 0 {
        return err(EINVAL);
    }
    let kind = read_text(task, kind, PATH_MAX)?;
    let kind = crate::fs::KINDS.into_iter().find(|known| known.as_bytes() == kind);
    let kind = kind.ok_or_else(|| unsupported("mounting this type of file system", ENODEV))?;
    Context::open(task, Phase::Creating(kind.into()), flags != 0)
}

pub fn fspick(task: &Task, at: Fd, path: UserPath, flags: u32) -> SysResult<Fd> {
    check_may_mount(task)?;
    if flags & !(FSPICK_CLOEXEC | FSPICK_SYMLINK_NOFOLLOW | FSPICK_NO_AUTOMOUNT | FSPICK_EMPTY_PATH) != 0 {
        return err(EINVAL);
    }
    let mut lookup = Lookup::empty();
    lookup.set(Lookup::NO_FOLLOW, flags & FSPICK_SYMLINK_NOFOLLOW != 0);
    lookup.set(Lookup::EMPTY_PATH, flags & FSPICK_EMPTY_PATH != 0);
    let target = Some(locate_at(task, at, path, lookup)?).filter(VfsPath::is_mount_root).or_errno(EINVAL)?;
    Context::open(task, Phase::Reconfiguring(target.mount().clone()), flags & FSPICK_CLOEXEC != 0)
}

fn read_text(task: &Task, text: UserAddr, limit: usize) -> SysResult<Vec<u8>> {
    task.read_c_string(text, limit).map_err(|error| if error == ENAMETOOLONG { errno(EINVAL) } else { error })
}

pub fn fsconfig(
    task: &Task,
    fd: Fd,
    command: u32,
    key: UserAddr,
    value: UserAddr,
    auxiliary: i32,
) -> SysResult<()> {
    const SET_FLAG: u32 = 0;
    const SET_STRING: u32 = 1;
    const SET_FD: u32 = 5;
    const CREATE: u32 = 6;
    const RECONFIGURE: u32 = 7;
    const CREATE_EXCL: u32 = 8;
    let given = (!key.is_null(), !value.is_null(), auxiliary);
    match (command, given) {
        _ if fd.0 < 0 => return err(EINVAL),
        (SET_FLAG, (true, false, 0))
        | (SET_STRING, (true, true, 0))
        | (CREATE..=CREATE_EXCL, (false, false, 0)) => {}
        // No file system here takes bytes, a path or a descriptor.
        (..=SET_FD | CREATE..=CREATE_EXCL, _) => return err(EINVAL),
        _ => return err(EOPNOTSUPP),
    }
    let file = task.files().get(fd)?;
    let context = file.downcast::<Context>().or_errno(EINVAL)?;
    match command {
        CREATE | CREATE_EXCL => context.create(task, command == CREATE_EXCL),
        RECONFIGURE => context.reconfigure(task),
        _ => {
            let key = String::from_utf8(read_text(task, key, MAX_PARAMETER)?).or_errno(EINVAL)?;
            let value = (command == SET_STRING).then(|| read_text(task, value, MAX_PARAMETER)).transpose()?;
            context.set(task, &key, value)
        }
    }
}

pub fn fsmount(task: &Task, fd: Fd, flags: u32, attributes: u32) -> SysResult<Fd> {
    check_may_mount(task)?;
    if flags & !FSMOUNT_CLOEXEC != 0 {
        return err(EINVAL);
    }
    let (mount_flags, file) = (super::mount_api::flags_of(attributes.into())?, task.files().get(fd)?);
    let root = {
        let (phase, _) = &mut *file.downcast::<Context>().or_errno(EINVAL)?.state.lock();
        let mount = match phase {
            Phase::Creating(_) => return err(EINVAL),
            Phase::Created(mount) => mount.clone(),
            Phase::Reconfiguring(_) => return err(EBUSY),
        };
        mount.set_flags(mount_flags);
        task.fs().namespace().check_mount_too_revealing(task, &mount)?;
        mount.allow_attachment();
        *phase = Phase::Reconfiguring(mount.clone());
        mount.root()
    };
    task.files().insert(task, vfs::open_path(root), flags != 0)
}

/// No message is ever logged.
impl ByteStream for Context {
    fn read(&self, _: &dyn VfsCaller, _: &File, _: &mut dyn Sink) -> SysResult<usize> {
        err(ENODATA)
    }

    fn write(&self, _: &dyn VfsCaller, _: &File, _: &mut dyn Source) -> SysResult<usize> {
        err(EINVAL)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum PhaseRecord {
    Creating(String),
    Created(Ref),
    Reconfiguring(Ref),
}

#[derive(Serialize, Deserialize)]
struct ContextRecord {
    phase: PhaseRecord,
    parameters: Parameters,
}

impl FileOps for Context {
    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        let (phase, parameters) = self.state.lock().clone();
        let phase = match phase {
            Phase::Creating(kind) => PhaseRecord::Creating(kind),
            Phase::Created(mount) => PhaseRecord::Created(saver.object(&mount)),
            Phase::Reconfiguring(mount) => PhaseRecord::Reconfiguring(saver.object(&mount)),
        };
        saver.record(KIND, &ContextRecord { phase, parameters })
    }
}

pub struct FsContextRestorer;

impl Restorer for FsContextRestorer {
    fn file_ops(
        &self,
        number: Ref,
        _: (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> checkpoint::Result<Option<Box<dyn FileOps>>> {
        if loader.kind(number)? != KIND {
            return Ok(None);
        }
        let ContextRecord { phase, parameters } = loader.record(number, KIND)?;
        let phase = match phase {
            PhaseRecord::Creating(kind) => Phase::Creating(kind),
            PhaseRecord::Created(mount) => Phase::Created(loader.object(mount)?),
            PhaseRecord::Reconfiguring(mount) => Phase::Reconfiguring(loader.object(mount)?),
        };
        let context = Context::new(&*vfs::kernel_task(loader), phase, parameters);
        Ok(Some(Box::new(context.map_err(|_| checkpoint::out_of_memory())?)))
    }
}

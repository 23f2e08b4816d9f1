//! The default rule: git on the host must never run anything that a guest wrote.
//!
//! Git takes any directory with `objects` and `refs`, or with `commondir`, for a repository, so those are known by
//! that shape, as well as by the name `.git`. In one, hooks cannot be written, and the Sentry never gets a writable
//! descriptor of the settings or of a file that leads to them: the gofer writes those itself, once it has read what
//! they would hold. A directory gains or loses the shape only while it holds nothing that a guest could not have put
//! in a repository.
//!
//! A request whose path has none of git's names costs a few comparisons.

mod contents;
pub mod settings;

use super::resolve::{Pinned, join, split};
use super::{Act, Export, Server};
use crate::protocol::*;
use abi::{errno::*, file::FileKind};
use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags};
use std::io::{Read, Seek, SeekFrom, Write};

const MAX_SIZE: u64 = 256 << 10;
/// Where a checked copy is written before it gets its name.
const FRESH: &[u8] = b".cloison-checked";
const HOOKS: &str = "the host's git would run it";
const OWN: &str = "it belongs to the workspace's repository";
const UNCHECKED: &str = "what it would hold could not be checked";

/// What a file is to git.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A repository, or a file that leads to one.
    DotGit,
    Settings,
    /// The file that leads from a worktree to its repository.
    CommonDirectory,
    Hooks,
    /// Anything in `Hooks` but a sample.
    Hook,
}

/// Some file systems ignore case.
fn is(name: &[u8], wanted: &str) -> bool {
    name.eq_ignore_ascii_case(wanted.as_bytes())
}

/// Whether an entry of this name can change what its directory is to git.
pub fn gives_shape(name: &[u8]) -> bool {
    ["objects", "refs", "commondir"].iter().any(|it| is(name, it))
}

fn is_sample(name: &[u8]) -> bool {
    name.ends_with(b".sample")
}

impl Pinned<'_> {
    fn has(&self, name: &str) -> SysResult<bool> {
        Ok(self.kind_of_entry(name.as_bytes())?.is_some())
    }

    fn is_repository(&self) -> SysResult<bool> {
        Ok(is(split(self.route()).1, ".git")
            || self.has("objects")? && self.has("refs")?
            || self.has("commondir")?)
    }

    /// Whether its shape depends on its having an entry of this name.
    fn hinges_on(&self, name: &[u8]) -> SysResult<bool> {
        Ok(gives_shape(name)
            && !is(split(self.route()).1, ".git")
            && (is(name, "commondir") || self.has(if is(name, "refs") { "objects" } else { "refs" })?))
    }

    fn has_only_samples(&self) -> SysResult<bool> {
        Ok(self.is(FileKind::Directory) && self.entries()?.iter().all(|(name, _)| is_sample(name)))
    }

    fn contents(&self) -> SysResult<Vec<u8>> {
        let mut contents = Vec::new();
        std::fs::File::from(self.open(false)?).take(MAX_SIZE + 1).read_to_end(&mut contents)?;
        if contents.len() as u64 > MAX_SIZE { Err(EFBIG) } else { Ok(contents) }
    }

    /// Gives `name` to a new file, which no earlier descriptor or link reaches.
    fn install(&self, name: &[u8], contents: &[u8], mode: u32) -> SysResult<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file =
            std::fs::File::from(fs::openat(&self.fd, FRESH, flags, Mode::from_raw_mode(mode & 0o775))?);
        let written = file.write_all(contents).map_err(Errno::from);
        let rename = |()| Ok(fs::renameat_with(&self.fd, FRESH, &self.fd, name, RenameFlags::empty())?);
        written.and_then(rename).inspect_err(|_| _ = fs::unlinkat(&self.fd, FRESH, AtFlags::empty()))
    }
}

impl Export {
    fn role(&self, directory: &[u8], name: &[u8]) -> SysResult<Option<Role>> {
        if !self.guards_git {
            return Ok(None);
        }
        let mut start = 0;
        for above in directory.split(|byte| *byte == b'/') {
            if is(above, "hooks") && self.follow(&directory[..start.max(1) - 1])?.is_repository()? {
                let is_directly_in = start + above.len() == directory.len();
                return Ok((!is_directly_in || !is_sample(name)).then_some(Role::Hook));
            }
            start += above.len() + 1;
        }
        let role = match name {
            _ if is(name, ".git") => return Ok(Some(Role::DotGit)),
            _ if is(name, "commondir") => return Ok(Some(Role::CommonDirectory)),
            _ if is(name, "config") || is(name, "config.worktree") => Role::Settings,
            _ if is(name, "hooks") => Role::Hooks,
            _ => return Ok(None),
        };
        Ok(self.follow(directory)?.is_repository()?.then_some(role))
    }

    /// Whether moving this entry, or moving another to its name, could matter to git.
    pub(super) fn concerns_git(&self, directory: &Pinned, name: &[u8]) -> SysResult<bool> {
        Ok(self.guards_git
            && (self.is_above_workspace
                || gives_shape(name)
                || self.role(directory.route(), name)?.is_some()))
    }

    fn role_of(&self, path: &[u8]) -> SysResult<Option<Role>> {
        let (directory, name) = split(path);
        self.role(directory, name)
    }
}

impl Server {
    fn deny_git(&self, act: Act, export: &Export, path: &[u8], reason: &str) -> Errno {
        self.deny(act, export, path, &format!("{reason} (git's hooks and config are protected by default)"))
    }

    fn judge(&self, role: Role, act: Act, export: &Export, path: &[u8], change: [&[u8]; 2]) -> SysResult<()> {
        self.objection(role, export, path, change)
            .map_or(Ok(()), |why| Err(self.deny_git(act, export, path, &why)))
    }

    /// Whether it is the workspace's repository, that one's settings, or a directory above.
    fn is_own(&self, export: &Export, path: &[u8]) -> bool {
        self.oversight.own_repository.as_ref().is_some_and(|own| {
            let (directory, name) = split(path);
            own.starts_with(export.host_path(path))
                || is(name, "config") && *own == export.host_path(directory)
        })
    }

    /// Checks that a directory, once it is at `path`, holds only what a guest may put in a repository. With `renew`,
    /// it also takes those files away from whoever has them open.
    fn vet(&self, directory: &Pinned, path: &[u8], act: Act, renew: bool) -> SysResult<()> {
        let export = directory.export;
        if directory.has("hooks")? && !directory.child(b"hooks")?.has_only_samples()? {
            return Err(self.deny_git(act, export, &join(path, b"hooks"), HOOKS));
        }
        let files = [Role::Settings, Role::Settings, Role::CommonDirectory];
        for (name, role) in [&b"config"[..], b"config.worktree", b"commondir"].into_iter().zip(files) {
            let path = join(path, name);
            match directory.kind_of_entry(name)? {
                None | Some(FileKind::Directory) => continue,
                Some(FileKind::Regular) => {}
                Some(_) => return Err(self.deny_git(act, export, &path, UNCHECKED)),
            }
            let file = directory.child(name)?;
            self.check_read(&file)?;
            let contents = file.contents()?;
            self.judge(role, act, export, &path, [b"", &contents])?;
            if renew {
                self.check_entry(directory, name, FileKind::Regular, act)?;
                directory.install(name, &contents, file.status.mode)?;
            }
        }
        Ok(())
    }

    fn check_shape(&self, directory: &Pinned, name: &[u8], act: Act) -> SysResult<()> {
        if directory.export.guards_git && directory.hinges_on(name)? && !directory.is_repository()? {
            self.vet(directory, directory.route(), act, true)?;
        }
        Ok(())
    }

    /// For making an empty entry. Says whether the gofer must do its writing.
    pub(super) fn check_git_creation(
        &self,
        directory: &Pinned,
        name: &[u8],
        kind: FileKind,
    ) -> SysResult<bool> {
        let (export, path) = (directory.export, || join(directory.route(), name));
        let role = export.role(directory.route(), name)?;
        match (role, kind) {
            (None, _) | (Some(Role::DotGit | Role::Settings | Role::Hooks), FileKind::Directory) => {}
            (Some(Role::Hook | Role::Hooks), _) => {
                return Err(self.deny_git(Act::Create, export, &path(), HOOKS));
            }
            (Some(role), FileKind::Regular) => self.judge(role, Act::Create, export, &path(), [b"", b""])?,
            (Some(_), _) => return Err(self.deny_git(Act::Create, export, &path(), UNCHECKED)),
        }
        self.check_shape(directory, name, Act::Create)?;
        Ok(role.is_some() && kind == FileKind::Regular)
    }

    /// For taking an entry away, if there is one.
    pub(super) fn check_git_removal(&self, directory: &Pinned, name: &[u8], act: Act) -> SysResult<()> {
        let export = directory.export;
        let role = export.role(directory.route(), name)?;
        let may_hold_own =
            || export.is_above_workspace && self.is_own(export, &join(directory.route(), name));
        if !export.guards_git || role.is_none() && !gives_shape(name) && !may_hold_own() {
            return Ok(());
        }
        let file = match directory.child(name) {
            Err(ENOENT) => return Ok(()),
            file => file?,
        };
        let deny = |reason| Err(self.deny_git(act, export, file.route(), reason));
        match role {
            _ if self.is_own(export, file.route()) => deny(OWN),
            Some(Role::Hook) => deny(HOOKS),
            Some(Role::Hooks) if !file.has_only_samples()? => deny(HOOKS),
            Some(role @ Role::Settings) if file.is(FileKind::Regular) => {
                self.judge(role, act, export, file.route(), [&file.contents()?, b""])
            }
            _ if directory.hinges_on(name)? => self.vet(directory, directory.route(), act, false),
            _ => Ok(()),
        }
    }

    /// For giving a name to a file that exists.
    pub(super) fn check_git_arrival(
        &self,
        file: &Pinned,
        to: &Pinned,
        name: &[u8],
        act: Act,
    ) -> SysResult<()> {
        let (export, path) = (to.export, || join(to.route(), name));
        match export.role(to.route(), name)? {
            None => self.check_shape(to, name, act),
            Some(Role::Hooks) if file.has_only_samples()? => Ok(()),
            Some(Role::Hook | Role::Hooks) => Err(self.deny_git(act, export, &path(), HOOKS)),
            Some(Role::DotGit) if file.is(FileKind::Directory) => self.vet(file, &path(), act, true),
            Some(_) => Err(self.deny_git(act, export, &path(), UNCHECKED)),
        }
    }

    /// Git replaces its settings by a rename. If this is one, carries it out with a checked copy, and says so.
    pub(super) fn replace_git_settings(
        &self,
        from: &Pinned,
        name: &[u8],
        to: &Pinned,
        new_name: &[u8],
    ) -> SysResult<bool> {
        let Some(role @ Role::Settings) = to.export.role(to.route(), new_name)? else { return Ok(false) };
        let (file, path) = (from.child(name)?, join(to.route(), new_name));
        if file.route() == path {
            return Ok(true);
        }
        let old =
            if to.kind_of_entry(new_name)?.is_some() { to.child(new_name)?.contents()? } else { Vec::new() };
        self.check_read(&file)?;
        let new = file.contents()?;
        self.judge(role, Act::Write, to.export, &path, [&old, &new])?;
        to.install(new_name, &new, file.status.mode)?;
        from.remove(name, false).and(Ok(true))
    }

    /// For opening a file to write. Says whether the gofer must do the writing.
    pub(super) fn check_git_writer(&self, file: &Pinned) -> SysResult<bool> {
        let deny = |reason| Err(self.deny_git(Act::Write, file.export, file.route(), reason));
        match file.export.role_of(file.route())? {
            None => Ok(false),
            Some(Role::Hook | Role::Hooks) => deny(HOOKS),
            Some(Role::Settings) if file.status.size > 0 => deny("only `git config` may change it"),
            Some(_) if self.is_own(file.export, file.route()) => deny(OWN),
            Some(_) => Ok(true),
        }
    }

    /// For a change of attributes, or a new link.
    pub(super) fn check_git_change(&self, file: &Pinned, act: Act, change: &Change) -> SysResult<()> {
        let Some(role) = file.export.role_of(file.route())? else { return Ok(()) };
        let deny = |reason| Err(self.deny_git(act, file.export, file.route(), reason));
        // Git tries the owner's execute bit on its settings, to see whether the file system keeps it.
        let changed_bits = change.mode.map_or(0, |mode| (mode ^ file.status.mode) & 0o7677);
        match (role, change.size) {
            (Role::Hook, _) => deny(HOOKS),
            (Role::Hooks, _) if !file.has_only_samples()? => deny(HOOKS),
            _ if act == Act::Link || changed_bits & !file.status.mode & 0o2 != 0 => deny(UNCHECKED),
            _ if changed_bits != 0 && self.is_own(file.export, file.route()) => deny(OWN),
            (_, None) => Ok(()),
            (_, Some(size)) => {
                let old = file.contents()?;
                let new = old.get(..size as usize).ok_or(EFBIG)?;
                self.judge(role, act, file.export, file.route(), [&old, new])
            }
        }
    }

    /// Writes to a file whose writable descriptor was withheld. Without an offset, appends.
    pub(super) fn write_for_git(&self, file: &Pinned, offset: Option<u64>, bytes: &[u8]) -> SysResult<()> {
        let role = file.export.role_of(file.route())?.ok_or(EBADF)?;
        let old = file.contents()?;
        let start = offset.unwrap_or(old.len() as u64);
        let end = start.checked_add(bytes.len() as u64).filter(|end| *end <= MAX_SIZE).ok_or(EFBIG)? as usize;
        let mut new = old.clone();
        new.resize(end.max(old.len()), 0);
        new[start as usize..end].copy_from_slice(bytes);
        self.judge(role, Act::Write, file.export, file.route(), [&old, &new])?;
        let mut writer = std::fs::File::from(file.open(true)?);
        writer.seek(SeekFrom::Start(start))?;
        Ok(writer.write_all(bytes)?)
    }
}

//! A user's snapshots, by name.
//!
//! Each is written in a draft and published with a rename, and is renamed away before it is removed. So readers take no lock.

use super::{Directory, Manifest, Snapshot};
use crate::policy::values::Name;
use anyhow::{Context, Result, anyhow, bail, ensure};
use client::Client;
use client::protocol::Save;
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

const VERSION: u32 = 1;
const NAMED: &str = "named";
const DRAFTS: &str = "tmp";
const LOCK: &str = "lock";
/// In a draft: the directory that is published.
const NEW: &str = "new";

pub struct Store {
    root: PathBuf,
}

/// A directory that `sweep` leaves alone for as long as its writer lives.
struct Draft {
    directory: TempDir,
    _lock: File,
}

fn open_lock(path: &Path, creates: bool) -> io::Result<File> {
    // NFS gives an exclusive lock only to a writer.
    File::options().append(true).create(creates).mode(0o600).open(path)
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn missing(Name(name): &Name) -> anyhow::Error {
    anyhow!("there is no snapshot named {name}")
}

fn taken(Name(name): &Name) -> anyhow::Error {
    anyhow!("there is a snapshot named {name} already: choose another name, or use --force")
}

impl Store {
    /// The store need not exist.
    pub fn directory() -> Result<PathBuf> {
        let data = crate::host::data_home();
        Ok(data.context("snapshots need a home directory, or XDG_DATA_HOME")?.join("snapshots"))
    }

    /// Clears what killed commands have left. The store is made only when something is written.
    pub fn open() -> Result<Self> {
        let store = Self { root: Self::directory()? };
        store.check().with_context(|| format!("cannot open the snapshot store {}", store.root.display()))?;
        store.sweep();
        Ok(store)
    }

    fn check(&self) -> Result<()> {
        // Under `sudo -E`, root would run a user's files, and leave files that the user cannot remove.
        if let Ok(found) = fs::metadata(&self.root) {
            ensure!(found.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
        }
        match fs::read_to_string(self.root.join("version")).map(|text| text.trim().parse()) {
            Ok(Ok(VERSION)) => Ok(()),
            Ok(Ok(version)) if version > VERSION => {
                bail!(
                    "it has version {version}, and this cloison reads only version {VERSION}: upgrade cloison"
                )
            }
            Ok(_) => bail!("its version file is damaged"),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Held briefly: to make a draft, and to choose the drafts to remove.
    fn lock(&self) -> io::Result<File> {
        open_lock(&self.root.join(LOCK), true).and_then(|file| file.lock().map(|()| file))
    }

    fn sweep(&self) {
        let is_dead = |path: &PathBuf| {
            let outcome = open_lock(&path.join(LOCK), false).map(|lock| lock.try_lock());
            !matches!(outcome, Ok(Err(TryLockError::WouldBlock)))
        };
        let drafts = fs::read_dir(self.root.join(DRAFTS)).into_iter().flatten().flatten();
        let mut drafts = Vec::from_iter(drafts.map(|entry| entry.path()));
        if !drafts.is_empty() && self.lock().map(|_lock| drafts.retain(is_dead)).is_ok() {
            // Another process may be removing the same, and the next sweep gets what this one cannot.
            drafts.iter().for_each(|path| _ = fs::remove_dir_all(path));
        }
    }

    fn draft(&self) -> Result<Draft> {
        let make = || {
            [NAMED, DRAFTS].iter().try_for_each(|name| make_directory(&self.root.join(name)))?;
            let _lock = self.lock()?;
            let mut builder = tempfile::Builder::new();
            builder.prefix("").rand_bytes(16).permissions(fs::Permissions::from_mode(0o700));
            let directory = builder.tempdir_in(self.root.join(DRAFTS))?;
            let lock = open_lock(&directory.path().join(LOCK), true)?;
            lock.lock()?;
            if !self.root.join("version").exists() {
                fs::set_permissions(&self.root, fs::Permissions::from_mode(0o700))?;
                let mut file = tempfile::NamedTempFile::new_in(&directory)?;
                writeln!(file, "{VERSION}").and_then(|()| file.as_file().sync_all())?;
                file.persist(self.root.join("version"))?;
                File::open(&self.root)?.sync_all()?;
            }
            make_directory(&directory.path().join(NEW)).map(|()| Draft { directory, _lock: lock })
        };
        make().with_context(|| format!("cannot write to {}", self.root.display()))
    }

    fn path(&self, name: &Name) -> Result<PathBuf> {
        name.0.parse::<Name>().map_err(|error| anyhow!("invalid name {:?}: {error}", name.0))?;
        Ok(self.root.join(NAMED).join(&name.0))
    }

    /// Has `write` fill a directory, and then gives that the name.
    fn add<T>(&self, name: &Name, force: bool, write: impl FnOnce(&Directory) -> Result<T>) -> Result<T> {
        let path = self.path(name)?;
        ensure!(force || !path.exists(), taken(name));
        let draft = self.draft()?;
        let new = draft.directory.path().join(NEW);
        let result = write(&Directory::open(&new)?)?;
        let is_taken = |error| matches!(error, Errno::NOTEMPTY | Errno::EXIST);
        match rustix::fs::rename(&new, &path) {
            Err(error) if is_taken(error) && !force => bail!(taken(name)),
            Err(error) if is_taken(error) => {
                // NFS cannot exchange.
                if rustix::fs::renameat_with(CWD, &new, CWD, &path, RenameFlags::EXCHANGE).is_err() {
                    let old = draft.directory.path().join("old");
                    fs::rename(&path, &old)?;
                    fs::rename(&new, &path).inspect_err(|_| _ = fs::rename(&old, &path))?;
                }
            }
            outcome => outcome?,
        }
        File::open(self.root.join(NAMED))?.sync_all()?;
        Ok(result)
    }

    /// Saves a running sandbox. With `force` the snapshot replaces one of the same name.
    pub fn save(&self, sandbox: &Client, name: &Name, force: bool) -> Result<()> {
        let request = Save { name: Some(name.0.clone()), exit: false };
        self.add(name, force, |directory| Ok(sandbox.save(directory.as_fd(), request)?))
    }

    /// Saves a running sandbox in files that have no names. It also gives the sandbox's policy, in JSON.
    pub fn fork(&self, sandbox: &Client) -> Result<(Snapshot, serde_json::Value)> {
        let draft = self.draft()?;
        let (forked, files) = sandbox.fork(Directory::open(draft.directory.path())?.as_fd())?;
        Ok((Snapshot::from_descriptors(files)?, forked.policy))
    }

    /// Adds what `Snapshot::export` has written.
    pub fn import(&self, input: impl Read, name: &Name, force: bool) -> Result<Manifest> {
        self.add(name, force, |directory| directory.import(input))
    }

    /// One that cannot be looked at counts as there.
    pub fn has(&self, name: &Name) -> bool {
        self.path(name).is_ok_and(|path| path.try_exists().unwrap_or(true))
    }

    /// Opens a snapshot, and refuses it if it is damaged.
    pub fn get(&self, name: &Name) -> Result<Snapshot> {
        let path = self.path(name)?;
        loop {
            let directory = match Directory::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => bail!(missing(name)),
                directory => directory?,
            };
            let (outcome, inode) = (directory.read(), rustix::fs::fstat(&directory)?.st_ino);
            // It may have been replaced or removed meanwhile.
            if outcome.is_ok() || fs::metadata(&path).is_ok_and(|now| now.ino() == inode) {
                return outcome.with_context(|| format!("the snapshot {}", name.0));
            }
        }
    }

    /// By name. A damaged snapshot is listed all the same, so that it can be removed.
    pub fn list(&self) -> Result<Vec<(String, Result<Manifest>)>> {
        let entries = match fs::read_dir(self.root.join(NAMED)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot read {}", self.root.display()))?,
        };
        let mut all = Vec::new();
        for entry in entries {
            let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
            let manifest = Directory::open(&path).map_err(Into::into).and_then(|it| it.manifest());
            all.extend(path.exists().then(|| (name.to_string_lossy().into_owned(), manifest)));
        }
        all.sort_by(|one, other| one.0.cmp(&other.0));
        Ok(all)
    }

    /// The name of a snapshot that needs the image with this id.
    pub fn user_of_image(&self, id: &str) -> Result<Option<String>> {
        let uses = |manifest: &Manifest| manifest.image_id() == Some(id);
        Ok(self.list()?.into_iter().find(|(_, it)| it.as_ref().is_ok_and(uses)).map(|(name, _)| name))
    }

    /// Sandboxes that were restored from it run on. It works on a full disk.
    pub fn remove(&self, name: &Name) -> Result<()> {
        let (path, mut random) = (self.path(name)?, [0; 8]);
        ensure!(path.symlink_metadata().is_ok(), missing(name));
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let trash = self.root.join(DRAFTS).join(format!("{:016x}", u64::from_ne_bytes(random)));
        // A new name may need space, which only the removal can give.
        match fs::remove_dir_all(if fs::rename(&path, &trash).is_ok() { trash } else { path }) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome.with_context(|| format!("cannot remove the snapshot {}", name.0)),
        }
    }
}

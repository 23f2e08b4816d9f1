//! The containers that exist: a directory for each, which its supervisor keeps locked while it lives.

use super::hooks::Stage;
use super::record::{Record, parse};
use crate::cgroup::Cgroup;
use crate::failure::Failure;
use crate::supervisor::Status;
use anyhow::{Context, Result, bail, ensure};
use client::protocol::{OLD_SOCKET_FILE, SOCKET_FILE};
use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

const STATE_FILE: &str = "state.json";
const NEW_STATE_FILE: &str = "state.new";
const START_LOCK_FILE: &str = "lock";
const MAX_ID_LENGTH: usize = 255;

pub struct Container {
    pub id: String,
    path: PathBuf,
    directory: File,
}

/// The directory that holds a directory for each container. `None` stands for the user's default one.
#[derive(Clone, Default)]
pub struct StateRoot(pub Option<PathBuf>);

impl StateRoot {
    /// Returns the directory's path, and creates the directory if it is missing.
    pub fn path(&self) -> Result<PathBuf> {
        let uid = rustix::process::geteuid().as_raw();
        let runtime = std::env::var_os("XDG_RUNTIME_DIR").filter(|runtime| !runtime.is_empty());
        let root = match (&self.0, runtime) {
            (Some(root), _) => std::path::absolute(root)?,
            _ if crate::host::is_hosts_root() => "/run/cloison".into(),
            (None, Some(runtime)) => Path::new(&runtime).join("cloison"),
            _ if crate::host::is_privileged() => "/run/cloison".into(),
            _ => format!("/tmp/cloison-{uid}").into(),
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&root)
            .with_context(|| format!("cannot make {}", root.display()))?;
        ensure!(
            root.symlink_metadata()?.uid() == uid,
            "{} belongs to another user: choose a directory with --root",
            root.display()
        );
        Ok(root)
    }

    /// Every directory in which this user may keep containers, whether or not it exists.
    pub fn candidates(&self) -> impl Iterator<Item = PathBuf> {
        let given = self.0.as_deref().and_then(|root| std::path::absolute(root).ok());
        let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(|runtime| Path::new(&runtime).join("cloison"));
        let usual =
            ["/run/cloison".into(), format!("/tmp/cloison-{}", rustix::process::geteuid().as_raw()).into()];
        given.map(|root| crate::policy::rules::resolved(&root)).into_iter().chain(runtime).chain(usual)
    }

    fn locate(&self, id: &str) -> Result<PathBuf> {
        let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte));
        ensure!(
            is_plain && !matches!(id, "" | "." | "..") && id.len() <= MAX_ID_LENGTH,
            "invalid container id \"{id}\": use letters, digits and _+-."
        );
        Ok(self.path()?.join(id))
    }
}

impl Container {
    /// Creates and locks the container's directory. Fails if the id is taken.
    pub fn create(root: &StateRoot, id: &str) -> Result<Self> {
        let path = root.locate(id)?;
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!("container {id} already exists"),
            result => result.with_context(|| format!("cannot make {}", path.display()))?,
        }
        let container = Self::open(root, id)?;
        // After a concurrent `delete` and `create`, the directory that was opened may be the other `create`'s.
        let is_taken = || container.file(STATE_FILE).exists();
        while container.directory.try_lock().is_err() && !is_taken() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        ensure!(container.exists() && !is_taken(), "container {id} was deleted");
        Ok(container)
    }

    pub fn find(root: &StateRoot, id: &str) -> Result<Option<Self>> {
        let path = root.locate(id)?;
        match File::open(&path) {
            Ok(directory) => Ok(Some(Self { id: id.into(), path, directory })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot open {}", path.display())),
        }
    }

    pub fn open(root: &StateRoot, id: &str) -> Result<Self> {
        // Engines match on these words.
        Self::find(root, id)?.with_context(|| format!("container does not exist: {id}"))
    }

    /// The ids of all containers, sorted.
    pub fn ids(root: &StateRoot) -> Result<Vec<String>> {
        let directories = std::fs::read_dir(root.path()?)?.flatten().filter(|entry| entry.path().is_dir());
        let mut ids: Vec<_> = directories.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        ids.sort();
        Ok(ids)
    }

    fn exists(&self) -> bool {
        self.directory.metadata().is_ok_and(|directory| directory.nlink() > 0)
    }

    /// A file of the container, by way of the directory's descriptor. The path is short enough for a socket, and never
    /// leads to a later container with the same id.
    fn file(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.directory.as_raw_fd()).into()
    }

    pub(super) fn directory_path(&self) -> PathBuf {
        self.file(".")
    }

    pub(super) fn listen(&self) -> Result<UnixListener> {
        UnixListener::bind(self.file(SOCKET_FILE))
            .with_context(|| format!("cannot listen in {}", self.path.display()))
    }

    /// Serialises concurrent `start`s, until the result is dropped.
    pub(super) fn lock_for_start(&self) -> Result<File> {
        let file = File::create(self.file(START_LOCK_FILE)).context("container not running")?;
        file.lock()?;
        Ok(file)
    }

    pub(super) fn write(&self, record: &Record) -> Result<()> {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        let (temporary, path) = (self.file(NEW_STATE_FILE), self.file(STATE_FILE));
        // ext4 flushes a file that is renamed over another, but not one that is exchanged with it.
        let replace = |()| match renameat_with(CWD, &temporary, CWD, &path, RenameFlags::EXCHANGE) {
            Ok(()) => std::fs::remove_file(&temporary),
            Err(_) => std::fs::rename(&temporary, &path),
        };
        std::fs::write(&temporary, serde_json::to_vec(record)?)
            .and_then(replace)
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }

    /// Whether the container's supervisor holds the lock.
    pub fn is_alive(&self) -> bool {
        File::open(self.directory_path()).is_ok_and(|directory| directory.try_lock_shared().is_err())
    }

    /// Reads the state file. The status is `Stopped` if the supervisor has exited.
    pub fn record(&self) -> Result<Record> {
        let is_alive = self.is_alive();
        let failed = || self.path.join(STATE_FILE).display().to_string();
        let mut record = match std::fs::read(self.file(STATE_FILE)) {
            // A crash of the host may leave a file empty.
            Ok(bytes) if !bytes.is_empty() => parse(&bytes).with_context(failed)?,
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error).with_context(failed)?,
            _ => Record::blank(
                humantime::format_rfc3339_nanos(self.directory.metadata()?.modified()?).to_string(),
            ),
        };
        if !is_alive {
            record.status = Status::Stopped;
        }
        Ok(record)
    }

    /// Removes the container's cgroup and state. Returns false, and does nothing, if its supervisor is alive.
    pub fn try_destroy(&self) -> Result<bool> {
        // The lock is kept, so that a `create` that has only just made the directory waits, and then fails.
        if self.directory.try_lock_shared().is_err() {
            return Ok(false);
        }
        let record = self.record()?;
        // A process that keeps the cgroup busy is not the container's, and must not keep the id taken for ever.
        if let Err(error) = record.cgroup.iter().try_for_each(Cgroup::remove) {
            log::warn!("{}", Failure::from(error));
        }
        self.remove(&record).map(|()| true)
    }

    /// Runs the `poststop` hooks and removes the directory. The caller must hold the lock.
    pub(super) fn remove(&self, record: &Record) -> Result<()> {
        // Of several concurrent deletes, only the one that removes the state file runs the hooks.
        if std::fs::remove_file(self.file(STATE_FILE)).is_ok() {
            let mut stopped = record.clone();
            stopped.status = Status::Stopped;
            let state = stopped.describe(&self.id);
            for hook in record.origin.hooks.of(Stage::Poststop) {
                hook.run(Stage::Poststop, &state, None)
                    .unwrap_or_else(|error| log::warn!("{}", Failure::from(error)));
            }
        }
        let attempt = || {
            // File by file: with a wrong --root, this may be a directory that was never ours.
            for name in [NEW_STATE_FILE, SOCKET_FILE, OLD_SOCKET_FILE, START_LOCK_FILE] {
                let _ = std::fs::remove_file(self.file(name));
            }
            self.exists().then(|| std::fs::remove_dir(&self.path)).filter(|_| self.exists()).unwrap_or(Ok(()))
        };
        // A `start` may be making its file at this moment.
        attempt().or_else(|_| attempt()).with_context(|| format!("cannot remove {}", self.path.display()))
    }
}

//! The containers that exist: a directory for each, which its supervisor keeps locked while it lives.

use crate::cli::Global;
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, PidfdFlags};
use serde::{Deserialize, Serialize};
use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const VERSION: u32 = 1;
const STATE_FILE: &str = "state.json";
const MAX_ID_LENGTH: usize = 255;

#[derive(Serialize, Deserialize)]
struct State {
    version: u32,
    bundle: String,
    /// The Sentry's.
    pid: i32,
    /// Tells it from a later process with the same id.
    start_time: u64,
}

pub struct Container {
    path: PathBuf,
    directory: File,
}

fn start_time(pid: Pid) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    status.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()
}

/// The directory that holds the containers, which is made if need be.
fn root(global: &Global) -> Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let root = match (&global.root, std::env::var_os("XDG_RUNTIME_DIR")) {
        (Some(root), _) => root.clone(),
        _ if crate::host::is_privileged() => "/run/cloison".into(),
        (None, Some(runtime)) if !runtime.is_empty() => Path::new(&runtime).join("cloison"),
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

fn locate(global: &Global, id: &str) -> Result<PathBuf> {
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte));
    ensure!(
        is_plain && !matches!(id, "" | "." | "..") && id.len() <= MAX_ID_LENGTH,
        "invalid container id \"{id}\": use letters, digits and _+-."
    );
    Ok(root(global)?.join(id))
}

impl Container {
    /// Claims the id.
    pub fn create(global: &Global, id: &str) -> Result<Self> {
        let path = locate(global, id)?;
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!("container {id} already exists"),
            result => result.with_context(|| format!("cannot make {}", path.display()))?,
        }
        let container = Self { directory: File::open(&path)?, path };
        container.directory.lock()?;
        ensure!(container.exists(), "container {id} was deleted");
        Ok(container)
    }

    pub fn open(global: &Global, id: &str) -> Result<Option<Self>> {
        let path = locate(global, id)?;
        match File::open(&path) {
            Ok(directory) => Ok(Some(Self { path, directory })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot open {}", path.display())),
        }
    }

    fn exists(&self) -> bool {
        self.directory.metadata().is_ok_and(|directory| directory.nlink() > 0)
    }

    pub fn record(&self, bundle: &Path, sentry: Pid) -> Result<()> {
        let start_time = start_time(sentry).context("cannot read the Sentry's start time")?;
        let state = State {
            version: VERSION,
            bundle: bundle.to_string_lossy().into(),
            pid: sentry.as_raw_pid(),
            start_time,
        };
        let draft = self.path.join("state.new");
        std::fs::write(&draft, serde_json::to_vec(&state)?)
            .and_then(|()| std::fs::rename(&draft, self.path.join(STATE_FILE)))
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }

    /// Takes the lock, unless the supervisor is alive.
    pub fn try_claim(&self) -> bool {
        self.directory.try_lock().is_ok()
    }

    /// A pidfd, or `None` if the Sentry has not started or has gone.
    pub fn sentry(&self) -> Result<Option<OwnedFd>> {
        let path = self.path.join(STATE_FILE);
        let Ok(bytes) = std::fs::read(&path) else { return Ok(None) };
        let state: serde_json::Value =
            serde_json::from_slice(&bytes).with_context(|| path.display().to_string())?;
        ensure!(state["version"] == VERSION, "{} was written by another version of cloison", path.display());
        let state: State = serde_json::from_value(state).with_context(|| path.display().to_string())?;
        let Some(pid) = Pid::from_raw(state.pid.max(0)) else { return Ok(None) };
        let process = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok();
        Ok(process.filter(|_| start_time(pid) == Some(state.start_time)))
    }

    /// The lock must be held.
    pub fn remove(self) -> Result<()> {
        if !self.exists() {
            return Ok(());
        }
        // File by file: with a wrong --root, this may be a directory that was never ours.
        for name in [STATE_FILE, "state.new"] {
            let _ = std::fs::remove_file(self.path.join(name));
        }
        std::fs::remove_dir(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))
    }
}

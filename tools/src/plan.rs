//! Everything that is decided about a sandbox before it starts.

use gofer::{ExportId, Owners};
use sentry::config::{HostMount, KernelConfig, MountConfig, MountSource, ProcessConfig};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub struct Plan {
    pub backend: platform::Backend,
    pub exports: Exports,
    pub kernel: KernelConfig,
    pub process: ProcessConfig,
    pub terminal: TerminalUse,
}

/// When the process gets a terminal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TerminalUse {
    Never,
    /// On those of its streams that are the caller's terminal.
    AsCaller,
    Always,
}

/// A host directory or file for the gofer to serve.
pub struct ExportPlan {
    pub source: PathBuf,
    pub writable: bool,
    pub public: bool,
    pub owners: Owners,
    /// To be made within it, before it becomes read-only.
    pub mount_points: Vec<MountPoint>,
}

pub struct MountPoint {
    /// Relative to the export.
    pub path: PathBuf,
    pub is_directory: bool,
}

#[derive(Default)]
pub struct Exports(pub Vec<ExportPlan>);

impl Exports {
    pub fn add(&mut self, export: ExportPlan) -> HostMount {
        self.0.push(export);
        HostMount { export: ExportId(self.0.len() as u32 - 1) }
    }
}

impl ExportPlan {
    pub fn new(source: impl Into<PathBuf>, writable: bool, owners: Owners) -> Self {
        Self { source: source.into(), writable, public: false, owners, mount_points: Vec::new() }
    }
}

pub fn path_bytes(path: impl AsRef<Path>) -> Vec<u8> {
    path.as_ref().as_os_str().as_bytes().into()
}

/// A mount with no flag set.
pub fn mount(target: impl AsRef<Path>, source: MountSource) -> MountConfig {
    let target = path_bytes(target);
    MountConfig { target, source, read_only: false, no_exec: false, no_suid: false, no_dev: false }
}

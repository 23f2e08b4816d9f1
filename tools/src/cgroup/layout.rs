//! The host's hierarchies, and the making of a directory in one.

use super::{read, write};
use anyhow::{Context, Result, ensure};
use rustix::fs::Access;
use serde::{Deserialize, Serialize};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";
/// What /proc/self/cgroup lists as the controllers of version 2.
pub const UNIFIED: &str = "";

#[derive(Clone, Serialize, Deserialize)]
pub struct Hierarchy {
    /// Separated by commas.
    pub controllers: String,
    pub mount: PathBuf,
    /// The directory of the caller's cgroup.
    pub origin: PathBuf,
}

/// The one of version 2 if the host has no other, else those of version 1.
pub fn discover() -> Result<Vec<Hierarchy>> {
    let is_unified = rustix::fs::statfs(ROOT).is_ok_and(|status| status.f_type == libc::CGROUP2_SUPER_MAGIC);
    let memberships = std::fs::read_to_string("/proc/self/cgroup").context("this host has no cgroups")?;
    let parse = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let mount = Path::new(ROOT).join(controllers.split(',').next()?.trim_start_matches("name="));
        if (controllers == UNIFIED) != is_unified || !mount.join("cgroup.procs").exists() {
            return None;
        }
        // In a container, what is mounted may be the caller's cgroup and not the root.
        let origin = Some(mount.join(path)).filter(|own| own.exists()).unwrap_or_else(|| mount.clone());
        Some(Hierarchy { controllers: controllers.into(), mount, origin })
    };
    let hierarchies: Vec<_> = memberships.lines().filter_map(parse).collect();
    ensure!(!hierarchies.is_empty(), "no cgroup file system is mounted at {ROOT}");
    Ok(hierarchies)
}

pub fn is_writable(directory: &Path) -> bool {
    rustix::fs::access(directory, Access::WRITE_OK).is_ok()
}

impl Hierarchy {
    pub fn is_unified(&self) -> bool {
        self.controllers == UNIFIED
    }

    /// The file by which a process of one thread joins a cgroup. Only a move by `tasks` does not wait for every core.
    pub fn entrance(&self) -> &'static str {
        if self.is_unified() { "cgroup.procs" } else { "tasks" }
    }

    /// In version 2, a cgroup that has processes, as the caller's has, cannot give its children controllers.
    pub fn nearest_parent(&self) -> &Path {
        let is_leaf = self.is_unified() && self.origin != self.mount;
        self.origin.parent().filter(|_| is_leaf).unwrap_or(&self.origin)
    }

    /// Makes a cgroup and its missing ancestors, each ready to be joined.
    pub fn make(&self, directory: &Path) -> io::Result<()> {
        let Some(parent) = directory.parent().filter(|_| directory != self.mount) else { return Ok(()) };
        self.make(parent)?;
        match std::fs::create_dir(directory) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        if self.is_unified() {
            let (control, available) =
                (parent.join("cgroup.subtree_control"), parent.join("cgroup.controllers"));
            let (enabled, available) = (read(&control), read(&available));
            for name in available.split_whitespace().filter(|name| !enabled.split(' ').any(|it| it == *name))
            {
                // One that cannot be had is named when a limit needs it.
                let _ = write(&control, &format!("+{name}"));
            }
        } else if self.controllers.split(',').any(|name| name == "cpuset") {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if read(&directory.join(file)).is_empty() {
                    write(&directory.join(file), &read(&parent.join(file)))?;
                }
            }
        }
        Ok(())
    }
}

//! Finds the host's cgroup hierarchies, and creates a cgroup in one.

use super::resources::{DEFAULT_PERIOD, parse_bandwidth};
use super::settings::{Setting, last_value};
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

/// The v2 hierarchy if that is mounted at /sys/fs/cgroup, and otherwise the v1 hierarchies.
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

/// Whether processes keep a cgroup from giving controllers to its children. That is so in v2, but for the root.
pub fn has_processes(directory: &Path) -> bool {
    directory.join("cgroup.type").exists() && !read(&directory.join("cgroup.procs")).is_empty()
}

impl Hierarchy {
    pub fn is_unified(&self) -> bool {
        self.controllers == UNIFIED
    }

    pub fn has(&self, controller: &str) -> bool {
        self.controllers.split(',').any(|name| name == controller)
    }

    /// The file to which a single-threaded process writes to join a cgroup. In v1, `tasks` avoids the RCU grace period
    /// that `cgroup.procs` waits for.
    pub fn join_file(&self) -> &'static str {
        if self.is_unified() { "cgroup.procs" } else { "tasks" }
    }

    /// Where to create a cgroup. In v2, one that has processes, as the caller's has, cannot give controllers to its
    /// children, so its parent is used.
    pub fn nearest_parent(&self) -> &Path {
        let is_leaf = self.is_unified() && self.origin != self.mount;
        self.origin.parent().filter(|_| is_leaf).unwrap_or(&self.origin)
    }

    /// Adds each of the caller's limits that is stricter than the one in `settings`, since a sibling does not inherit
    /// them.
    pub fn carry_limits(&self, settings: &mut Vec<Setting>) {
        if self.nearest_parent() == self.origin {
            return;
        }
        let rate = |value: &str| match parse_bandwidth(value) {
            Ok((limit @ 0.., Some(period))) => limit as f64 * DEFAULT_PERIOD as f64 / period as f64,
            Ok((limit @ 0.., None)) => limit as f64,
            _ => f64::INFINITY,
        };
        for file in ["memory.max", "memory.high", "memory.swap.max", "cpu.max", "pids.max"] {
            let callers = read(&self.origin.join(file));
            if rate(&callers) < last_value(settings, file).map_or(f64::INFINITY, rate) {
                settings.push(Setting::new(file, callers));
            }
        }
        for file in ["cpuset.cpus", "cpuset.mems"] {
            let callers = read(&self.origin.join(file));
            if !callers.is_empty() && last_value(settings, file).is_none() {
                settings.push(Setting::new(file, callers));
            }
        }
    }

    /// Makes a cgroup and its missing ancestors, each ready to be joined, and enables the wanted controllers.
    pub fn make(&self, directory: &Path, is_wanted: fn(&str) -> bool) -> io::Result<()> {
        let Some(parent) = directory.parent().filter(|_| directory != self.mount) else { return Ok(()) };
        self.make(parent, is_wanted)?;
        match std::fs::create_dir(directory) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        if self.is_unified() {
            // Enabling a controller beside processes would make the parent threaded, and its children useless.
            if has_processes(parent) {
                return Ok(());
            }
            let (control, available) =
                (parent.join("cgroup.subtree_control"), parent.join("cgroup.controllers"));
            let (enabled, available) = (read(&control), read(&available));
            let is_missing = |name: &&str| is_wanted(name) && !enabled.split(' ').any(|it| it == *name);
            for name in available.split_whitespace().filter(is_missing) {
                // If this fails, a limit that needs the controller reports it.
                let _ = write(&control, &format!("+{name}"));
            }
        } else if self.has("cpuset") {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if read(&directory.join(file)).is_empty() {
                    write(&directory.join(file), &read(&parent.join(file)))?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A look-alike of version 2, in which the caller is in `old`.
    fn hierarchy(root: &Path, files: &[(&str, &str)]) -> Hierarchy {
        for (path, text) in files {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), text).unwrap();
        }
        Hierarchy { controllers: UNIFIED.into(), mount: root.into(), origin: root.join("old") }
    }

    #[test]
    fn a_neighbour_takes_the_callers_stricter_limits() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("old/memory.max", "4096"),
            ("old/pids.max", "90"),
            ("old/cpu.max", "60000 200000"),
            ("old/cpuset.cpus", "1"),
        ];
        let own = [("pids.max", "80"), ("cpu.max", "50000")];
        let mut settings = own.map(|(file, value)| Setting::new(file, value.into())).into();
        hierarchy(root.path(), &files).carry_limits(&mut settings);
        let limits = files.map(|(path, _)| last_value(&settings, &path["old/".len()..]).unwrap());
        assert_eq!(limits, ["4096", "80", "60000 200000", "1"]);
    }

    #[test]
    fn only_wanted_controllers_are_enabled_and_none_beside_processes() {
        for (processes, enabled) in [("", "+pids"), ("7", "")] {
            let root = tempfile::tempdir().unwrap();
            let files = [
                ("cgroup.type", "domain"),
                ("cgroup.procs", processes),
                ("cgroup.controllers", "pids cpuset"),
                ("cgroup.subtree_control", ""),
            ];
            hierarchy(root.path(), &files).make(&root.path().join("new"), |name| name == "pids").unwrap();
            assert_eq!(read(&root.path().join("cgroup.subtree_control")), enabled);
        }
    }
}

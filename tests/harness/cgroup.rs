//! A test's own cgroup, in each hierarchy where this user may make one. What cloison makes or leaves is then inside it.

use super::eventually;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";

pub struct TestCgroup {
    directories: Vec<PathBuf>,
    /// For each hierarchy, the file to which a process writes to join it.
    join_files: Vec<PathBuf>,
}

/// Where this process's cgroup may have a child with limits, or in version 2 a sibling, and that hierarchy's
/// controllers. Version 2 lists none.
pub fn cgroup_parents() -> Vec<(String, PathBuf)> {
    let locate = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let mount = Path::new(ROOT).join(controllers.split(',').next()?.trim_start_matches("name="));
        let path = Path::new(path);
        let parent = mount.join(path.parent().filter(|_| controllers.is_empty()).unwrap_or(path));
        // In a container, what is mounted may be this cgroup and not the root.
        let parent = [parent, mount].into_iter().find(|it| it.join("cgroup.procs").exists())?;
        Some((controllers.to_owned(), parent))
    };
    fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines().filter_map(locate).collect()
}

/// A cgroup and those below it, the deepest first.
pub fn cgroup_tree(directory: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(directory).into_iter().flatten().flatten();
    let children = children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|entry| cgroup_tree(&entry.path())).chain([directory.into()]).collect()
}

/// False while a process is still in one.
pub fn remove_cgroups(directories: &[PathBuf]) -> bool {
    directories.iter().flat_map(|it| cgroup_tree(it)).all(|it| fs::remove_dir(&it).is_ok() || !it.exists())
}

impl TestCgroup {
    pub fn new(name: &OsStr) -> Self {
        let mut cgroup = Self { directories: Vec::new(), join_files: Vec::new() };
        for (controllers, parent) in cgroup_parents() {
            let directory = parent.join(name);
            if fs::create_dir(&directory).is_err() {
                continue;
            }
            cgroup.directories.push(directory.clone());
            if controllers.is_empty() {
                // Version 2 allows processes only in leaves.
                fs::create_dir(directory.join("leaf")).unwrap();
                for controller in ["+memory", "+pids", "+cpu"] {
                    let _ = fs::write(directory.join("cgroup.subtree_control"), controller);
                }
                cgroup.join_files.push(directory.join("leaf/cgroup.procs"));
            } else {
                for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|it| parent.join(it).exists()) {
                    fs::write(directory.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
                }
                // Unlike `cgroup.procs`, this does not wait for an RCU grace period.
                cgroup.join_files.push(directory.join("tasks"));
            }
        }
        cgroup
    }

    /// What a forked child calls to join it. The host may refuse an ordinary user, whose test then runs outside.
    pub fn joiner(&self) -> impl Fn() + Send + Sync + 'static {
        let files: Vec<_> =
            self.join_files.iter().flat_map(|path| File::options().write(true).open(path)).collect();
        move || files.iter().for_each(|file| _ = rustix::io::write(file, b"0"))
    }
}

impl Drop for TestCgroup {
    fn drop(&mut self) {
        eventually(|| remove_cgroups(&self.directories));
    }
}

//! A cgroup that keeps a test from harming the host, whatever cloison does.

use crate::harness::*;
use rustix::process::{Pid, Signal, kill_process};
use std::fs;
use std::io::Write;
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// Version 2 allows processes only in leaves.
const LEAF: &str = "leaf";

pub struct Cage<'a> {
    scene: &'a Scene,
    /// One in each hierarchy.
    directories: Vec<PathBuf>,
}

fn parent_for(controller: &str) -> PathBuf {
    let serves = |names: &str| names.is_empty() || names.split(',').any(|name| name == controller);
    cgroup_parents().into_iter().find(|(names, _)| serves(names)).expect("these tests need cgroups").1
}

impl<'a> Cage<'a> {
    /// It is delegated to the scene's caller, so that `--memory` and `--pids` work inside it.
    pub fn new(scene: &'a Scene, mebibytes: u64, tasks: u64) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!("cage-{}", MADE.fetch_add(1, Relaxed));
        let mut cage = Self { scene, directories: Vec::new() };
        let bytes = mebibytes << 20;
        for (controller, settings) in [
            ("memory", [("memory.limit_in_bytes", bytes), ("memory.max", bytes)]),
            ("pids", [("pids.max", tasks); 2]),
            ("cpu", [("cpu.shares", 512), ("cpu.weight", 50)]),
        ] {
            let directory = parent_for(controller).join(&name);
            fs::create_dir_all(directory.join(LEAF)).expect("these tests need the right to make cgroups");
            let (file, value) = settings.into_iter().find(|(file, _)| directory.join(file).exists()).unwrap();
            fs::write(directory.join(file), value.to_string()).unwrap();
            for file in
                ["", LEAF, "cgroup.procs", "cgroup.subtree_control", "leaf/cgroup.procs", "leaf/tasks"]
            {
                let _ = chown(directory.join(file), Some(scene.uid), Some(scene.gid));
            }
            cage.directories.push(directory);
        }
        cage.directories.dedup();
        cage
    }

    /// Runs a host shell's script, in which `$CLOISON` is the command with its global options.
    pub fn start_script(&self, script: &str, arguments: &[&str]) -> Running {
        let Scene { binary, platform, outside, .. } = self.scene;
        let cloison =
            format!("{} --platform {platform} --root {}/state", binary.display(), outside.display());
        let mut shell = self.scene.host("sh");
        shell.env("CLOISON", cloison).args(["-ec", &format!("read -r _; {script}"), "sh"]).args(arguments);
        let limit = Duration::from_secs(if crate::is_long() { 3 * 3600 } else { 600 });
        let mut running = Running::start_within(limit, &mut shell);
        for directory in &self.directories {
            fs::write(directory.join(LEAF).join("cgroup.procs"), running.child.id().to_string()).unwrap();
        }
        proceed(&mut running);
        running
    }

    /// The child is the supervisor.
    pub fn start(&self, arguments: &[&str]) -> Running {
        self.start_script(r#"exec $CLOISON "$@""#, arguments)
    }

    /// Every process that lives in it.
    pub fn processes(&self) -> Vec<u32> {
        let lists = cgroup_tree(&self.directories[0]).into_iter().map(|group| group.join("cgroup.procs"));
        let lists: String = lists.filter_map(|list| fs::read_to_string(list).ok()).collect();
        lists.lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The contents of this file in each cgroup that cloison has made in it.
    pub fn inner_settings(&self, file: &str) -> Vec<String> {
        let inner = self.directories.iter().flat_map(|it| cgroup_tree(it));
        let inner = inner
            .filter(|it| it.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"cloison-")));
        inner.filter_map(|it| Some(fs::read_to_string(it.join(file)).ok()?.trim().into())).collect()
    }

    /// How many cgroups cloison has made in it, and not removed.
    pub fn inner_cgroups(&self) -> usize {
        self.directories.iter().map(|directory| cgroup_tree(directory).len() - 2).sum()
    }
}

/// Sends the line that a script or a guest waits for.
pub fn proceed(running: &mut Running) {
    running.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
}

impl Drop for Cage<'_> {
    fn drop(&mut self) {
        eventually(|| {
            for pid in self.processes().into_iter().filter_map(|pid| Pid::from_raw(pid as i32)) {
                let _ = kill_process(pid, Signal::KILL);
            }
            remove_cgroups(&self.directories)
        });
    }
}

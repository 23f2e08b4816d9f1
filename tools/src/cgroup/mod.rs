//! A sandbox's cgroup on the host, of version 1 or 2. The supervisor joins it before it forks, so it holds every
//! process of the sandbox, unless it is a `DefaultCgroup`.

mod default;
mod layout;
mod properties;
mod resources;
mod settings;
mod statistics;
mod systemd;
mod tether;

pub use default::DefaultCgroup;
pub use resources::{Resources, parse_size};

use anyhow::{Context, Result, anyhow, ensure};
use layout::{Hierarchy, UNIFIED};
use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};
use settings::Setting;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};
use systemd::{BUS_TIMEOUT, Scope};
use tether::Tether;

/// How long killed processes may take to leave.
const REMOVE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const FOREIGN_STALE_AGE: Duration = Duration::from_secs(3600);
const PREFIX: &str = "cloison-";

/// Where a cgroup is to be.
pub enum Placement {
    /// Below or beside the caller's own cgroup, as the host allows.
    Nearby,
    /// From the root of each hierarchy if it is absolute, else like `Nearby`.
    Path(PathBuf),
    /// `slice:prefix:name`
    Systemd(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup {
    groups: Vec<Group>,
    scope: Option<Scope>,
}

/// A cgroup's directory in one hierarchy.
#[derive(Clone, Serialize, Deserialize)]
struct Group {
    hierarchy: Hierarchy,
    directory: PathBuf,
    /// The directory existed before the sandbox, and is not removed with it.
    #[serde(default)]
    is_borrowed: bool,
}

/// A cgroup that this process has created and entered. Dropping it leaves the cgroup and removes it.
pub struct Membership(pub Cgroup, #[expect(dead_code, reason = "it is only dropped")] Option<Tether>);

impl Drop for Membership {
    fn drop(&mut self) {
        // systemd removes a scope when its last process has gone.
        if self.0.scope.is_none()
            && let Err(error) = self.0.leave().and_then(|()| self.0.remove())
        {
            log::warn!("{}", crate::failure::Failure::from(error));
        }
    }
}

/// Opens without `O_CREAT`, and writes the value in one call, as cgroup files need.
fn write(path: &Path, value: &str) -> io::Result<()> {
    fs::File::options().write(true).open(path)?.write_all(value.as_bytes())
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// Whether a process would stop on joining the cgroup, which need not exist yet.
fn is_frozen(directory: &Path) -> bool {
    let nearest = directory.ancestors().find(|path| path.exists()).unwrap_or(directory);
    matches!(&*read(&nearest.join("freezer.state")), "FROZEN" | "FREEZING")
        || read(&nearest.join("cgroup.events")).lines().any(|line| line == "frozen 1")
}

impl Cgroup {
    /// Puts this process in a new cgroup with these limits. `announce` is called before the cgroup is created, so that
    /// it can be recorded for clean-up after a crash. No other thread may be running.
    pub fn enter(
        placement: &Placement,
        resources: &Resources,
        announce: impl Fn(&Self) -> Result<()>,
    ) -> Result<Membership> {
        let hierarchies = layout::discover()?;
        let (pid, name, first) = (std::process::id(), own_name(), &hierarchies[0]);
        let is_nearby = matches!(placement, Placement::Nearby);
        let settings = match is_nearby {
            true => nearby_settings(resources, first)?,
            false => settings::list(resources, first.is_unified())?,
        };
        let tether = (is_nearby && first.nearest_parent() != first.origin).then(Tether::start).transpose()?;
        let in_scope = |scope| Self::in_scope(scope, pid, hierarchies.clone(), &settings, BUS_TIMEOUT);
        let cgroup = match placement {
            Placement::Systemd(path) => in_scope(Scope::parse(path, &name)?)?,
            Placement::Path(path) => Self::at(path, hierarchies)?,
            Placement::Nearby if systemd::must_ask_for_nearby(&hierarchies) => {
                in_scope(Scope::nearby(&name, first))?
            }
            // A host may have systemd and no D-Bus.
            Placement::Nearby if systemd::owns_nearby(&hierarchies) => in_scope(Scope::nearby(&name, first))
                .inspect_err(|error| log::debug!("the cgroup is made without systemd: {error:#}"))
                .or_else(|_| Self::nearby(&name, hierarchies))?,
            Placement::Nearby => Self::nearby(&name, hierarchies)?,
        };
        announce(&cgroup)?;
        let membership = Membership(cgroup, tether);
        membership.0.make(|_| true)?;
        membership.0.write_settings(&settings)?;
        for group in &membership.0.groups {
            write(&group.directory.join(group.hierarchy.join_file()), "0")
                .with_context(|| format!("cannot join the cgroup {}", group.directory.display()))?;
        }
        Ok(membership)
    }

    /// Whether a cgroup that is `Nearby` is likely to have a controller, such as `memory`.
    pub fn can_have(controller: &str) -> bool {
        let hierarchies = layout::discover().unwrap_or_default();
        let has_it =
            |it: &&Hierarchy| if it.is_unified() { is_offered(it, controller) } else { it.has(controller) };
        let can_ask = systemd::must_ask_for_nearby(&hierarchies);
        let can_make = |parent: &Path| layout::is_writable(parent) && !layout::has_processes(parent);
        hierarchies.iter().filter(has_it).any(|it| can_ask || can_make(it.nearest_parent()))
    }

    fn nearby(name: &str, hierarchies: Vec<Hierarchy>) -> Result<Self> {
        let advice = hierarchies.first().filter(|it| it.is_unified()).map_or("", advice_for_unwritable);
        let mut cgroup = Self::at(name.as_ref(), hierarchies)?;
        // With cgroup v1, only some hierarchies may be delegated to the user.
        cgroup.groups.retain(|group| group.directory.parent().is_some_and(layout::is_writable));
        ensure!(!cgroup.groups.is_empty(), "no cgroup is delegated to this user{advice}");
        cgroup.groups.iter().filter_map(|group| group.directory.parent()).for_each(remove_stale);
        // An existing cgroup of this name was left by a dead supervisor that had the same pid.
        cgroup.groups.iter_mut().for_each(|group| group.is_borrowed = false);
        Ok(cgroup)
    }

    fn make(&self, is_wanted: fn(&str) -> bool) -> Result<()> {
        self.groups.iter().try_for_each(|Group { hierarchy, directory, .. }| {
            hierarchy
                .make(directory, is_wanted)
                .with_context(|| format!("cannot make the cgroup {}", directory.display()))
        })
    }

    fn at(path: &Path, hierarchies: Vec<Hierarchy>) -> Result<Self> {
        ensure!(
            path.file_name().is_some() && path.components().all(|part| part != Component::ParentDir),
            "invalid cgroup path {}",
            path.display()
        );
        let locate = |hierarchy: Hierarchy| {
            let directory = match path.strip_prefix("/") {
                Ok(path) => hierarchy.mount.join(path),
                Err(_) => hierarchy.nearest_parent().join(path),
            };
            let is_empty = read(&directory.join("cgroup.procs")).is_empty();
            ensure!(is_empty, "the cgroup {} is in use", directory.display());
            ensure!(!is_frozen(&directory), "the cgroup {} is frozen", directory.display());
            Ok(Group { hierarchy, is_borrowed: directory.exists(), directory })
        };
        Ok(Self { groups: hierarchies.into_iter().map(locate).collect::<Result<_>>()?, scope: None })
    }

    fn in_scope(
        scope: Scope,
        pid: u32,
        hierarchies: Vec<Hierarchy>,
        settings: &[Setting],
        timeout: Duration,
    ) -> Result<Self> {
        let path = scope.start(pid, settings, timeout)?;
        let locate = |hierarchy: Hierarchy| Group {
            directory: hierarchy.mount.join(&path),
            hierarchy,
            is_borrowed: false,
        };
        Ok(Self { groups: hierarchies.into_iter().map(locate).collect(), scope: Some(scope) })
    }

    fn is_unified(&self) -> bool {
        self.groups.iter().any(|group| group.hierarchy.is_unified())
    }

    /// Where a file such as `memory.stat` is, if its controller is mounted.
    fn path_of(&self, file: &str) -> Option<PathBuf> {
        let controller = file.split('.').next()?;
        let serves = |name: &str| name == controller || name == UNIFIED;
        let group = self.groups.iter().find(|group| group.hierarchy.controllers.split(',').any(serves))?;
        Some(group.directory.join(file))
    }

    /// Changes the limits that `resources` names.
    pub fn update(&self, resources: &Resources) -> Result<()> {
        let mut resources = resources.clone();
        let cpu = &mut resources.cpu;
        // cgroup v2 and systemd take the quota and the period only together.
        if (cpu.quota == 0) != (cpu.period == 0) {
            let files = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"];
            let current = files.map(|file| self.path_of(file).map_or_else(String::new, |path| read(&path)));
            let (quota, period) = resources::parse_bandwidth(&current.join(" ").replace("-1", "max"))
                .context("this host gives the cgroup no limit on CPU time")?;
            (cpu.quota, cpu.period) =
                if cpu.quota == 0 { (quota, cpu.period) } else { (cpu.quota, period.unwrap_or(0)) };
        }
        let settings = settings::list(&resources, self.is_unified())?;
        self.write_settings(&settings)?;
        self.tell_systemd(&settings)
    }

    fn tell_systemd(&self, settings: &[Setting]) -> Result<()> {
        self.scope.iter().try_for_each(|scope| scope.update(settings))
    }

    /// The error for a setting whose file is missing.
    fn lacks(&self, file: &str) -> anyhow::Error {
        let parent = self.groups.first().filter(|_| self.is_unified()).and_then(|it| it.directory.parent());
        match parent.filter(|parent| layout::has_processes(parent)) {
            Some(parent) => anyhow!(
                "this host gives the cgroup no {file}: move the processes of {} to a cgroup below it",
                parent.display()
            ),
            None => anyhow!("this host gives the cgroup no {file}"),
        }
    }

    fn write_settings(&self, settings: &[Setting]) -> Result<()> {
        let apply = |Setting(choices): &Setting| {
            let mut present = choices.iter().filter_map(|(file, value)| {
                Some((file, self.path_of(file).filter(|path| path.exists())?, value))
            });
            let (file, path, value) = present.next().ok_or_else(|| self.lacks(&choices[0].0))?;
            write(&path, value).with_context(|| format!("cannot set {file} to {value}"))
        };
        // Retry the refused values, since some become valid only after a later one: a memory limit above the old limit
        // on swap, for example.
        let refused: Vec<_> = settings.iter().filter(|setting| apply(setting).is_err()).collect();
        refused.into_iter().try_for_each(apply)
    }

    /// The files to which a single-threaded process writes "0" to return to the caller's cgroups.
    pub fn origin_join_files(&self) -> Vec<fs::File> {
        let open = |Group { hierarchy, .. }: &Group| {
            fs::File::options().write(true).open(hierarchy.origin.join(hierarchy.join_file())).ok()
        };
        self.groups.iter().filter_map(open).collect()
    }

    fn leave(&self) -> Result<()> {
        let own_pid = std::process::id().to_string();
        for Group { hierarchy, directory, .. } in &self.groups {
            if read(&directory.join("cgroup.procs")).lines().any(|pid| pid == own_pid) {
                write(&hierarchy.origin.join("cgroup.procs"), "0")
                    .with_context(|| format!("cannot leave the cgroup {}", directory.display()))?;
            }
        }
        Ok(())
    }

    /// Removes the cgroup once its processes, which must have been killed, have exited.
    pub fn remove(&self) -> Result<()> {
        let started = Instant::now();
        self.scope.iter().for_each(Scope::stop);
        for Group { directory, is_borrowed, .. } in &self.groups {
            if *is_borrowed {
                while !read(&directory.join("cgroup.procs")).is_empty() && started.elapsed() < REMOVE_TIMEOUT
                {
                    std::thread::sleep(POLL_INTERVAL);
                }
                continue;
            }
            while let Err(error) = fs::remove_dir(directory) {
                match error.kind() {
                    ErrorKind::ResourceBusy if started.elapsed() < REMOVE_TIMEOUT => {
                        std::thread::sleep(POLL_INTERVAL)
                    }
                    _ if !directory.exists() => break,
                    _ => Err(error).with_context(|| format!("cannot remove {}", directory.display()))?,
                }
            }
        }
        Ok(())
    }
}

/// Whether a cgroup of version 2 beside the caller's can be given a controller. The caller's own may lack it, since a
/// controller is passed down only when something needs it.
fn is_offered(hierarchy: &Hierarchy, controller: &str) -> bool {
    let Hierarchy { mount, origin, .. } = hierarchy;
    let uid = rustix::process::geteuid().as_raw();
    let manager = mount.join(format!("user.slice/user-{uid}.slice/user@{uid}.service"));
    let manager = systemd::must_ask_for_nearby(std::slice::from_ref(hierarchy)).then_some(manager.as_path());
    let writable = origin.ancestors().take_while(|it| it.starts_with(mount) && layout::is_writable(it));
    let lists_it = |it: &Path| read(&it.join("cgroup.controllers")).split(' ').any(|name| name == controller);
    writable.chain(manager).chain([origin.as_path()]).any(lists_it)
}

fn advice_for_unwritable(hierarchy: &Hierarchy) -> &'static str {
    match rustix::fs::statvfs(&hierarchy.mount) {
        Ok(status) if status.f_flag.contains(StatVfsMountFlags::RDONLY) => ": /sys/fs/cgroup is read-only",
        _ => ": start the user's systemd with `sudo loginctl enable-linger $USER`",
    }
}

/// The settings of a cgroup that is `Nearby`.
fn nearby_settings(resources: &Resources, hierarchy: &Hierarchy) -> Result<Vec<Setting>> {
    let mut settings = settings::list(resources, hierarchy.is_unified())?;
    hierarchy.carry_limits(&mut settings);
    Ok(settings)
}

fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

/// The name includes the PID namespace, since supervisors in different ones can have the same pid and the same parent
/// cgroup.
fn own_name() -> String {
    format!("{PREFIX}{}.{}", std::process::id(), pid_namespace())
}

/// Removes the empty cgroups of supervisors that were killed. Among many cgroups only some starts do, so that the mean
/// cost of a start does not grow with their number.
fn remove_stale(parent: &Path) {
    const ALWAYS_CHECKED: u64 = 100;
    let count = fs::metadata(parent).map_or(0, |directory| directory.nlink());
    if count > ALWAYS_CHECKED && RandomState::new().hash_one(parent) % count >= ALWAYS_CHECKED {
        return;
    }
    let own_namespace = pid_namespace().to_string();
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(rest) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else { continue };
        let (pid, namespace) = rest.split_once('.').unwrap_or((rest, &own_namespace));
        let Some(pid) = pid.parse::<u32>().ok().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) else {
            continue;
        };
        let is_left = if namespace == own_namespace {
            // `kill(pid, 0)` costs far less than a look at /proc.
            test_kill_process(pid) == Err(Errno::SRCH)
        } else {
            // The pid means nothing here. After this long a live cgroup has processes, so rmdir fails on it.
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            namespace.parse::<u64>().is_ok() && age > Some(FOREIGN_STALE_AGE)
        };
        if is_left {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn among_many_cgroups_a_stale_one_goes_in_the_end() {
        let parent = tempfile::tempdir().unwrap();
        (0..300).for_each(|number| fs::create_dir(parent.path().join(format!("other-{number}"))).unwrap());
        let dead = parent.path().join(format!("{PREFIX}{}.{}", i32::MAX, pid_namespace()));
        fs::create_dir(&dead).unwrap();
        // Each has a chance of one in three.
        (0..100).for_each(|_| remove_stale(parent.path()));
        assert_eq!((dead.exists(), fs::read_dir(parent.path()).unwrap().count()), (false, 300));
    }

    #[test]
    fn a_sweep_takes_only_what_dead_supervisors_left() {
        let parent = tempfile::tempdir().unwrap();
        // The host gives no process an id this high.
        let dead = format!("{PREFIX}{}.{}", i32::MAX, pid_namespace());
        let living = format!("{PREFIX}{}", std::process::id());
        let kept = [
            &living,
            "cloison-1",
            "cloison-0",
            "cloison--7",
            "cloison-4294967295",
            "other-2147483647",
            "cloison-2147483647.1",
        ];
        for name in kept.iter().chain([&dead.as_str()]) {
            fs::create_dir(parent.path().join(name)).unwrap();
        }
        remove_stale(parent.path());
        assert!(!parent.path().join(dead).exists());
        assert_eq!(fs::read_dir(&parent).unwrap().count(), kept.len());
    }

    #[test]
    fn a_new_period_keeps_the_quota() {
        let root = tempfile::tempdir().unwrap();
        let (directory, file) = (root.path().to_owned(), root.path().join("cpu.max"));
        let hierarchy =
            Hierarchy { controllers: UNIFIED.into(), mount: directory.clone(), origin: directory.clone() };
        let cgroup = Cgroup { groups: vec![Group { hierarchy, directory, is_borrowed: true }], scope: None };
        fs::write(&file, "50000 100000\n").unwrap();
        cgroup.update(&serde_json::from_str(r#"{"cpu": {"period": 200000}}"#).unwrap()).unwrap();
        assert_eq!(read(&file), "50000 200000");
    }
}

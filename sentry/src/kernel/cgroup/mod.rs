//! Control groups of version 2: the tree, its members, and what its controllers do. `pseudofs::cgroup` has the files.
//!
//! The root stands for the whole sandbox, whose limits the host enforces and no guest can change. Each process names its
//! group, and a group's members are found by going through the task set. So a sandbox that makes no group pays nothing.
//!
//! Lock order: the task set, which is held to change the tree or to move a process; a process's state; then the leaf locks
//! of a group's state and a process's membership.

mod checkpoint;
mod devices;
mod hold;
mod limits;
mod members;
mod program;

pub use checkpoint::{HierarchyRecord, MembershipRecord};
pub use limits::{Bandwidth, DEFAULT_PERIOD};
pub use members::Membership;
pub use program::{MAX_INSTRUCTIONS, Program, ProgramFile};

use crate::auth::SimpleNamespace;
use crate::base::{Charge, WaitQueue};
use crate::kernel::prelude::*;
use crate::vfs::{InodeId, Permissions};
use abi::file::{DeviceId, InotifyMask};
use platform::CpuTime;
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// How deep groups may nest, whatever `cgroup.max.depth` says.
const MAX_DEPTH: usize = 64;
const GROUP_COST: u64 = 4096;

/// It holds the group that its tasks see as the root.
pub type CgroupNamespace = SimpleNamespace<Arc<Cgroup>>;

bitflags::bitflags! {
    /// Snapshots hold these names.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub struct Controllers: u8 {
        const CPU = 1;
        const MEMORY = 1 << 1;
        const PIDS = 1 << 2;
    }
}

pub struct Hierarchy {
    pub root: Arc<Cgroup>,
    /// That of every mount. It is chosen at the first.
    pub device: OnceLock<DeviceId>,
    last_id: AtomicU64,
    /// The future that enforces `cpu.max` and `memory.max` runs.
    is_monitored: AtomicBool,
    programs: Mutex<program::Registry>,
}

pub struct Cgroup {
    /// 0 for the root.
    pub id: u64,
    pub parent: Option<Arc<Cgroup>>,
    pub name: Box<[u8]>,
    pub state: Mutex<State>,
    /// Notified when one of the `EventFile`s changes.
    pub changes: WaitQueue,
    _charge: Option<Charge>,
}

#[derive(Default)]
pub struct State {
    pub children: BTreeMap<Box<[u8]>, Arc<Cgroup>>,
    pub is_removed: bool,
    pub creator: (Uid, Gid),
    /// What chmod and chown have set, by the file's name. The directory's is empty.
    pub permissions: BTreeMap<String, Permissions>,
    pub subtree_control: Controllers,
    pub settings: Settings,
    pub counts: Counts,
    /// How often each `EventFile` has changed.
    pub versions: [u64; 3],
    /// What `cgroup.events` said when its watchers last heard of it.
    reported: members::Status,
    /// The CPU time that processes used here or below before they left or ended.
    departed: CpuTime,
    meter: limits::Meter,
    devices: devices::Filters,
}

/// What the files of the same names say. `None` is `max`. It is its own record.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Settings {
    pub freeze: bool,
    pub max_depth: Option<u64>,
    pub max_descendants: Option<u64>,
    pub cpu_max: Bandwidth,
    pub memory_max: Option<u64>,
    /// These two always hold, since the kernel neither reclaims nor swaps a guest's memory.
    pub memory_low: Option<u64>,
    pub memory_swap_max: Option<u64>,
    pub memory_oom_group: bool,
    pub pids_max: Option<u64>,
}

/// It is its own record.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Counts {
    /// These four take in the groups below.
    pub refused_forks: u32,
    pub ooms: u32,
    pub oom_kills: u32,
    pub oom_group_kills: u32,
    pub throttles: u32,
    pub throttled_microseconds: u64,
}

/// The files whose changes can be awaited with poll(2) and inotify.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventFile {
    Cgroup,
    Memory,
    Pids,
}

impl EventFile {
    pub const ALL: [Self; 3] = [Self::Cgroup, Self::Memory, Self::Pids];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Cgroup => "cgroup.events",
            Self::Memory => "memory.events",
            Self::Pids => "pids.events",
        }
    }
}

impl Default for Hierarchy {
    fn default() -> Self {
        Self {
            root: Cgroup::new(0, None, b"", None),
            device: OnceLock::new(),
            last_id: 0.into(),
            is_monitored: false.into(),
            programs: Mutex::default(),
        }
    }
}

impl Cgroup {
    fn new(id: u64, parent: Option<Arc<Self>>, name: &[u8], charge: Option<Charge>) -> Arc<Self> {
        let (state, changes) = Default::default();
        Arc::new(Self { id, parent, name: name.into(), state, changes, _charge: charge })
    }

    pub fn is_root(&self) -> bool {
        self.parent.is_none()
    }

    /// This group, then its parent, and so on up to the root.
    pub fn ancestry(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |group| group.parent.as_ref())
    }

    pub fn is_within(self: &Arc<Self>, other: &Self) -> bool {
        self.ancestry().any(|group| group.id == other.id)
    }

    fn children(&self) -> Vec<Arc<Self>> {
        self.state.lock().children.values().cloned().collect()
    }

    /// This group and all below it, parents first.
    pub fn subtree(self: &Arc<Self>) -> Vec<Arc<Self>> {
        let (mut found, mut next) = (vec![self.clone()], 0);
        while let Some(group) = found.get(next) {
            found.extend(group.children());
            next += 1;
        }
        found
    }

    pub fn settings(&self) -> Settings {
        self.state.lock().settings
    }

    pub fn controllers(&self) -> Controllers {
        self.parent.as_ref().map_or(Controllers::all(), |parent| parent.state.lock().subtree_control)
    }

    /// The path as it looks from a namespace that has this root.
    pub fn path_from(self: &Arc<Self>, root: &Arc<Self>) -> Vec<u8> {
        let ups = root.ancestry().take_while(|above| !self.is_within(above)).map(|_| &b".."[..]);
        let downs = Vec::from_iter(self.ancestry().take_while(|it| !root.is_within(it)).map(|it| &*it.name));
        [b"/".into(), Vec::from_iter(ups.chain(downs.into_iter().rev())).join(&b'/')].concat()
    }

    /// The inode of its file of this name, or with none that of its directory.
    pub fn inode_id(&self, device: DeviceId, file: &str) -> InodeId {
        let slot = file.bytes().fold(0u16, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        InodeId::new(device, (self.id << 16 | u64::from(slot)) + 1)
    }

    /// Tells those who watch the file that it has changed.
    fn announce(&self, kernel: &Kernel, file: EventFile) {
        self.state.lock().versions[file as usize] += 1;
        self.changes.notify_all();
        let watches = &kernel.vfs.watches;
        if let Some(&device) = kernel.cgroups.device.get().filter(|_| !watches.is_idle()) {
            watches.report(self.inode_id(device, ""), InotifyMask::MODIFY, 0, file.name().as_bytes());
            watches.report(self.inode_id(device, file.name()), InotifyMask::MODIFY, 0, b"");
        }
    }

    /// Counts an event here and in each group above.
    fn count(self: &Arc<Self>, kernel: &Kernel, file: EventFile, field: fn(&mut Counts) -> &mut u32) {
        for group in self.ancestry() {
            {
                let mut state = group.state.lock();
                let count = field(&mut state.counts);
                *count = count.saturating_add(1);
            }
            group.announce(kernel, file);
        }
    }

    /// mkdir(2)
    pub fn make_child(
        self: &Arc<Self>,
        kernel: &Kernel,
        name: &[u8],
        owner: Permissions,
    ) -> SysResult<Arc<Self>> {
        let _task_set = kernel.tasks.lock();
        let is_full = |(depth, group): (usize, &Arc<Self>)| {
            let Settings { max_depth, max_descendants, .. } = group.settings();
            depth >= MAX_DEPTH
                || max_depth.is_some_and(|most| depth as u64 >= most)
                || max_descendants.is_some_and(|most| group.subtree().len() as u64 > most)
        };
        if self.ancestry().enumerate().any(is_full) {
            return err(EAGAIN);
        }
        let charge = kernel.budget.charge(GROUP_COST).or_errno(ENOMEM)?;
        let id = kernel.cgroups.last_id.fetch_add(1, Relaxed) + 1;
        let child = Self::new(id, Some(self.clone()), name, Some(charge));
        {
            let mut state = child.state.lock();
            (state.creator, state.permissions) = ((owner.uid, owner.gid), [(String::new(), owner)].into());
            state.settings.memory_low = Some(0);
        }
        let mut state = self.state.lock();
        if state.is_removed || state.children.contains_key(name) {
            return err(if state.is_removed { ENOENT } else { EEXIST });
        }
        state.children.insert(name.into(), child.clone());
        Ok(child)
    }

    /// rmdir(2)
    pub fn remove_child(&self, kernel: &Kernel, name: &[u8]) -> SysResult<()> {
        let task_set = kernel.tasks.lock();
        let child = self.state.lock().children.get(name).cloned().or_errno(ENOENT)?;
        if !child.children().is_empty() || child.status(&task_set).is_populated {
            return err(EBUSY);
        }
        child.state.lock().is_removed = true;
        self.state.lock().children.remove(name);
        child.changes.notify_all();
        Ok(())
    }

    /// Writes `cgroup.subtree_control`.
    pub fn control_subtree(
        self: &Arc<Self>,
        kernel: &Kernel,
        on: Controllers,
        off: Controllers,
    ) -> SysResult<()> {
        let task_set = kernel.tasks.lock();
        let (children, old) = (self.children(), self.state.lock().subtree_control);
        let (on, off) = (on - old, off & old);
        if !self.controllers().contains(on) {
            return err(ENOENT);
        }
        // Processes may not compete with groups, but for those of the root.
        let has_own = || self.living(&task_set).any(|process| process.cgroup().id == self.id);
        if children.iter().any(|child| child.state.lock().subtree_control.intersects(off))
            || !on.is_empty() && !self.is_root() && has_own()
        {
            return err(EBUSY);
        }
        self.state.lock().subtree_control = (old | on) - off;
        children.iter().for_each(|child| child.state.lock().forget(off));
        self.update_holds(&task_set);
        Ok(())
    }

    /// Changes its settings, and has them take effect.
    pub fn configure(self: &Arc<Self>, kernel: &'static Kernel, change: impl FnOnce(&mut Settings)) {
        let (task_set, old) = (kernel.tasks.lock(), self.settings());
        {
            let mut state = self.state.lock();
            change(&mut state.settings);
            if state.settings.cpu_max != old.cpu_max || state.settings.memory_max != old.memory_max {
                state.meter = Default::default();
            }
        }
        self.update_holds(&task_set);
        if self.settings().freeze != old.freeze {
            self.subtree().iter().for_each(|group| group.report_status(kernel, &task_set));
        }
        kernel.monitor_cgroups(self);
    }
}

impl State {
    /// Drops the settings of controllers that the group has lost.
    fn forget(&mut self, lost: Controllers) {
        let settings = &mut self.settings;
        if lost.contains(Controllers::CPU) {
            (settings.cpu_max, self.meter) = Default::default();
        }
        if lost.contains(Controllers::MEMORY) {
            (settings.memory_max, settings.memory_swap_max) = (None, None);
            (settings.memory_low, settings.memory_oom_group) = (Some(0), false);
        }
        if lost.contains(Controllers::PIDS) {
            settings.pids_max = None;
        }
    }
}

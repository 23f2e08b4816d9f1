//! The records of cgroups, of a process's membership, and of BPF programs.

use super::devices::{Filters, MAX_FILTERS};
use super::{Cgroup, Controllers, Counts, GROUP_COST, Hierarchy, MAX_DEPTH, Membership, Program, Settings};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::kernel::task::{CpuRecord, Process};
use crate::vfs::Permissions;
use abi::bpf::{F_ALLOW_MULTI, Instruction, PROG_TYPE_CGROUP_DEVICE};
use abi::file::{NAME_MAX, mode};
use hashbrown::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::{FromBytes, IntoBytes};

/// Ids are cut to this, so that inode numbers can be made of them.
const MAX_ID: u64 = 1 << 40;
const MAX_FILES: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct HierarchyRecord {
    /// All that have not been removed.
    groups: Vec<Ref>,
}

/// In the context of a `Loader`: the ids that groups have.
#[derive(Default)]
struct Ids(HashSet<u64>);

impl Hierarchy {
    pub fn save(&self, saver: &mut Saver) -> HierarchyRecord {
        HierarchyRecord { groups: self.root.subtree().iter().map(|group| saver.object(group)).collect() }
    }

    pub fn restore(record: HierarchyRecord, loader: &mut Loader) -> Result<()> {
        let groups =
            record.groups.into_iter().map(|it| loader.object(it)).collect::<Result<Vec<Arc<Cgroup>>>>()?;
        let kernel = Kernel::of(loader);
        loader.before_thaw(move || {
            let task_set = kernel.tasks.lock();
            kernel.cgroups.root.update_holds(&task_set);
            for group in &groups {
                let status = group.status(&task_set);
                group.state.lock().reported = status;
                kernel.monitor_cgroups(group);
            }
        });
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct CgroupRecord {
    id: u64,
    /// Its parent, and its name there. The root has none.
    entry: Option<(Ref, ByteBuf)>,
    is_removed: bool,
    creator: (Uid, Gid),
    /// A file's name, mode, user and group.
    permissions: Vec<(String, u32, Uid, Gid)>,
    subtree_control: String,
    settings: Settings,
    counts: Counts,
    departed: CpuRecord,
    filters: Vec<Ref>,
    filter_flags: u32,
}

fn restore_child(
    id: u64,
    parent: Arc<Cgroup>,
    name: &[u8],
    is_removed: bool,
    kernel: &Kernel,
) -> Result<Arc<Cgroup>> {
    let is_valid = (1..MAX_ID).contains(&id)
        && (1..=NAME_MAX).contains(&name.len())
        && !name.iter().any(|byte| matches!(byte, 0 | b'/' | b'\n'))
        && parent.ancestry().count() <= MAX_DEPTH;
    check(is_valid, "a cgroup is not valid")?;
    let charge = kernel.budget.charge(GROUP_COST).ok_or_else(out_of_memory)?;
    let group = Cgroup::new(id, Some(parent.clone()), name, Some(charge));
    kernel.cgroups.last_id.fetch_max(id, Relaxed);
    let is_free = is_removed || parent.state.lock().children.insert(name.into(), group.clone()).is_none();
    check(is_free, "two cgroups have one name").map(|()| group)
}

impl Save for Cgroup {
    const KIND: &'static str = "cgroup";
    type Record = CgroupRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let state = self.state.lock();
        Ok(CgroupRecord {
            id: self.id,
            entry: self.parent.as_ref().map(|parent| (saver.object(parent), self.name.to_vec().into())),
            is_removed: state.is_removed,
            creator: state.creator,
            permissions: state
                .permissions
                .iter()
                .map(|(name, it)| (name.clone(), it.mode, it.uid, it.gid))
                .collect(),
            subtree_control: flag_names(state.subtree_control),
            settings: state.settings,
            counts: state.counts,
            departed: state.departed.into(),
            filters: state.devices.programs.iter().map(|program| saver.object(program)).collect(),
            filter_flags: state.devices.flags,
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let (kernel, is_removed) = (Kernel::of(loader), record.is_removed && record.entry.is_some());
        let group = match record.entry {
            Some((parent, name)) => {
                restore_child(record.id, loader.object(parent)?, &name, is_removed, kernel)?
            }
            None => kernel.cgroups.root.clone(),
        };
        let programs =
            record.filters.into_iter().map(|it| loader.object(it)).collect::<Result<Vec<Arc<Program>>>>()?;
        let is_valid = loader.context.state::<Ids>().0.insert(group.id)
            && record.settings.cpu_max.is_valid()
            && record.permissions.len() <= MAX_FILES
            && record.permissions.iter().all(|(name, ..)| name.len() <= NAME_MAX)
            && record.filter_flags <= F_ALLOW_MULTI
            && programs.len() <= MAX_FILTERS
            && programs.iter().all(|program| program.kind == PROG_TYPE_CGROUP_DEVICE);
        check(is_valid, "a cgroup is not valid")?;
        let permissions = |(name, mode, uid, gid)| (name, Permissions { mode: mode & mode::ALL, uid, gid });
        let mut state = group.state.lock();
        (state.is_removed, state.creator) = (is_removed, record.creator);
        state.permissions = record.permissions.into_iter().map(permissions).collect();
        state.subtree_control = parse_flags::<Controllers>(&record.subtree_control)?;
        (state.settings, state.counts, state.departed) =
            (record.settings, record.counts, record.departed.into());
        state.devices = Filters { programs, flags: record.filter_flags };
        drop(state);
        Ok(group)
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.entry.as_ref().map(|(parent, _)| *parent)
    }
}

#[derive(Serialize, Deserialize)]
pub struct MembershipRecord {
    group: Ref,
    settled: CpuRecord,
}

impl MembershipRecord {
    /// `None` for a process of the root.
    pub fn new(process: &Process, saver: &mut Saver) -> Option<Self> {
        let Membership { group, settled } = process.membership.lock().clone();
        (!group.is_root()).then(|| Self { group: saver.object(&group), settled: settled.into() })
    }

    pub fn restore(self, process: &Process, loader: &mut Loader) -> Result<()> {
        let group = loader.object(self.group)?;
        *process.membership.lock() = Membership { group, settled: self.settled.into() };
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct ProgramRecord {
    id: u32,
    prog_type: u32,
    name: ByteBuf,
    insns: ByteBuf,
}

impl Save for Program {
    const KIND: &'static str = "bpf_prog";
    type Record = ProgramRecord;

    fn save(self: &Arc<Self>, _: &mut Saver) -> Result<Self::Record> {
        let (name, insns) = (self.name.to_vec().into(), self.code.as_bytes().to_vec().into());
        Ok(ProgramRecord { id: self.id, prog_type: self.kind, name, insns })
    }

    fn restore(
        ProgramRecord { id, prog_type, name, insns }: Self::Record,
        loader: &mut Loader,
    ) -> Result<Arc<Self>> {
        let invalid = || damaged("a BPF program is not valid");
        let code = insns.chunks(size_of::<Instruction>()).map(|it| Instruction::read_from_bytes(it).ok());
        let (code, name) = code.collect::<Option<_>>().zip(name[..].try_into().ok()).ok_or_else(invalid)?;
        Self::load(Kernel::of(loader), Some(id), prog_type, name, code)
            .map_err(|error| if error == ENOMEM { out_of_memory() } else { invalid() })
    }
}

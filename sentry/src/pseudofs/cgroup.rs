//! /sys/fs/cgroup: one group of version 2, whatever the host has, in which runtimes read the sandbox's limits.

use super::synthetic::Item::{self, Directory, File};
use super::synthetic::{Subject, Synthetic, line};
use super::sys::cpu_list;
use crate::checkpoint::{Loader, Saver};
use crate::kernel::prelude::*;
use crate::vfs::FileSystem;

const MAGIC: u64 = 0x6367_7270;
const DEFAULT_PERIOD: u64 = 100_000;

/// /proc/cgroups. Java looks for limits only if it finds these here.
pub const CONTROLLERS: &str = "#subsys_name\thierarchy\tnum_cgroups\tenabled
cpuset\t0\t1\t1
cpu\t0\t1\t1
cpuacct\t0\t1\t1
blkio\t0\t1\t1
memory\t0\t1\t1
pids\t0\t1\t1";

#[derive(Clone, PartialEq)]
struct Group;

impl Subject for Group {
    const NAME: &'static str = "cgroup2";
    const MAGIC: u64 = MAGIC;
    const INODE_KIND: &'static str = "cgroup_inode";

    type Record = ();

    fn root() -> &'static Item<Self> {
        &ROOT
    }

    fn save(&self, _: &mut Saver) {}

    fn restore((): Self::Record, _: &mut Loader) -> crate::checkpoint::Result<Self> {
        Ok(Self)
    }
}

pub const RESTORER: &dyn crate::vfs::Restorer =
    &super::synthetic::SyntheticRestorer::<Group>(std::marker::PhantomData);

pub fn new(task: &Task) -> Arc<dyn FileSystem> {
    Synthetic::mount(task, Group)
}

fn limit(value: Option<u64>) -> String {
    value.map_or("max".into(), |value| value.to_string())
}

const CPUS: Item<Group> =
    File(0o444, |_, _| line(cpu_list(&(0..platform::runtime::cpu_count() as u32).collect::<Vec<_>>())));
const NODES: Item<Group> = File(0o444, |_, _| line(0));

static ROOT: Item<Group> = Directory(&[
    ("cgroup.controllers", File(0o444, |_, _| line("cpuset cpu memory pids"))),
    ("cgroup.procs", File(0o444, processes)),
    ("cgroup.subtree_control", File(0o444, |_, _| Ok(Vec::new()))),
    ("cgroup.type", File(0o444, |_, _| line("domain"))),
    ("cpu.max", File(0o444, cpu_limit)),
    ("cpu.stat", File(0o444, cpu_use)),
    ("cpuset.cpus", CPUS),
    ("cpuset.cpus.effective", CPUS),
    ("cpuset.mems", NODES),
    ("cpuset.mems.effective", NODES),
    ("memory.current", File(0o444, memory_use)),
    ("memory.max", File(0o444, |reader, _| line(limit(reader.kernel.resource_limits.lock().memory_bytes)))),
    ("memory.stat", File(0o444, memory_figures)),
    ("pids.current", File(0o444, |reader, _| line(reader.kernel.tasks.lock().tasks().len()))),
    ("pids.max", File(0o444, |reader, _| line(limit(reader.kernel.resource_limits.lock().tasks)))),
]);

fn processes(reader: &Task, _: &Group) -> SysResult<Vec<u8>> {
    let pids: Vec<_> = reader.kernel.tasks.lock().processes().map(|process| process.pid).collect();
    Ok(pids.iter().map(|pid| format!("{}\n", reader.pid_to_user(*pid))).collect::<String>().into())
}

fn cpu_limit(reader: &Task, _: &Group) -> SysResult<Vec<u8>> {
    let (quota, period) = reader.kernel.resource_limits.lock().cpu.unzip();
    line(format_args!("{} {}", limit(quota), period.unwrap_or(DEFAULT_PERIOD)))
}

fn cpu_use(reader: &Task, _: &Group) -> SysResult<Vec<u8>> {
    let time = reader.kernel.tasks.lock().cpu_time();
    let [total, user, system] = [time.total(), time.user, time.system].map(|time| time.as_micros());
    line(format_args!("usage_usec {total}\nuser_usec {user}\nsystem_usec {system}"))
}

fn memory_use(reader: &Task, _: &Group) -> SysResult<Vec<u8>> {
    let [_, anonymous, held, _] = reader.kernel.memory_use();
    line(anonymous + held)
}

fn memory_figures(reader: &Task, _: &Group) -> SysResult<Vec<u8>> {
    let [_, anonymous, held, _] = reader.kernel.memory_use();
    line(format_args!("anon {anonymous}\nfile {held}\nshmem {held}\ninactive_file 0\nactive_file 0"))
}

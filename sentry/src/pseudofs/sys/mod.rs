//! /sys: the sandbox's CPUs, as runtimes look for them, and the directories that other things are mounted on.

mod network;

use super::synthetic::Item::{self, Directory, File, Link, Numbered};
use super::synthetic::{Series, Subject, Synthetic, line};
use crate::arch::cpuid::{Cache, PROCESSOR};
use crate::checkpoint::{Loader, Saver};
use crate::kernel::prelude::*;
use crate::vfs::{FileSystem, LinkTarget};
use platform::runtime::cpu_count;

const MAGIC: u64 = 0x6265_6572;
const EMPTY: Item<Indices> = Directory(&[]);
/// Caches below this level belong to one core.
const SHARED_LEVEL: u32 = 3;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Indices {
    pub cpu: u32,
    pub cache: u32,
    /// The index of a network interface.
    pub link: u32,
}

impl Subject for Indices {
    const NAME: &'static str = "sysfs";
    const MAGIC: u64 = MAGIC;
    const INODE_KIND: &'static str = "sysfs_inode";

    type Record = [u32; 3];

    fn root() -> &'static Item<Self> {
        &ROOT
    }

    fn save(&self, _: &mut Saver) -> Self::Record {
        [self.cpu, self.cache, self.link]
    }

    fn restore([cpu, cache, link]: Self::Record, _: &mut Loader) -> crate::checkpoint::Result<Self> {
        Ok(Self { cpu, cache, link })
    }
}

pub const RESTORER: &dyn crate::vfs::Restorer =
    &super::synthetic::SyntheticRestorer::<Indices>(std::marker::PhantomData);

pub fn new(task: &Task) -> Arc<dyn FileSystem> {
    Synthetic::mount(task, Indices::default())
}

/// CPU numbers as ranges: `0-2,5`.
pub fn cpu_list(cpus: &[u32]) -> String {
    let ranges = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}

/// The same as a mask of `count` bits, in groups of 32.
pub fn cpu_mask(cpus: &[u32], count: usize) -> String {
    let groups = (0..count.div_ceil(32)).rev().map(|group| {
        let bits = cpus
            .iter()
            .filter(|cpu| **cpu as usize / 32 == group)
            .fold(0u32, |bits, cpu| bits | 1 << (cpu % 32));
        format!("{bits:0digits$x}", digits = (count - group * 32).min(32).div_ceil(4))
    });
    groups.collect::<Vec<_>>().join(",")
}

fn all_cpus() -> Vec<u32> {
    (0..cpu_count() as u32).collect()
}

fn find_cpu(_: &Task, place: &Indices, cpu: u32) -> SysResult<Indices> {
    if (cpu as usize) < cpu_count() { Ok(Indices { cpu, ..*place }) } else { Err(ENOENT) }
}

const ALL_LIST: Item<Indices> = File(0o444, |_, _| line(cpu_list(&all_cpus())));
const ALL_MASK: Item<Indices> = File(0o444, |_, _| line(cpu_mask(&all_cpus(), cpu_count())));
const OWN_LIST: Item<Indices> = File(0o444, |_, place| line(place.cpu));
const OWN_MASK: Item<Indices> = File(0o444, |_, place| line(cpu_mask(&[place.cpu], cpu_count())));
const NONE: Item<Indices> = File(0o444, |_, _| line(""));
const ZERO: Item<Indices> = File(0o444, |_, _| line(0));

static ROOT: Item<Indices> = Directory(&[
    ("block", EMPTY),
    ("bus", EMPTY),
    ("class", Directory(&[("net", network::CLASS), ("power_supply", EMPTY)])),
    ("dev", Directory(&[("block", EMPTY), ("char", EMPTY)])),
    (
        "devices",
        Directory(&[
            ("system", Directory(&[("cpu", CPUS), ("node", NODES)])),
            ("virtual", Directory(&[("net", network::DEVICES)])),
        ]),
    ),
    ("firmware", EMPTY),
    ("fs", Directory(&[("cgroup", EMPTY)])),
    ("kernel", Directory(&[("mm", EMPTY)])),
    ("module", EMPTY),
]);

const CPUS: Item<Indices> = Numbered(
    &[
        ("isolated", NONE),
        ("kernel_max", File(0o444, |_, _| line(cpu_count().next_multiple_of(64) - 1))),
        ("offline", NONE),
        ("online", ALL_LIST),
        ("possible", ALL_LIST),
        ("present", ALL_LIST),
    ],
    &Series {
        mode: 0o755,
        prefix: "cpu",
        numbers: |_, _| Ok(all_cpus()),
        subject: find_cpu,
        item: Directory(&[
            ("cache", CACHES),
            ("node0", Link(|_, _| Ok(LinkTarget::Path(b"../../node/node0".into())))),
            ("online", File(0o444, |_, _| line(1))),
            ("topology", TOPOLOGY),
        ]),
    },
);

const NODES: Item<Indices> = Directory(&[
    ("has_cpu", ZERO),
    ("has_memory", ZERO),
    ("has_normal_memory", ZERO),
    ("node0", NODE),
    ("online", ZERO),
    ("possible", ZERO),
]);

const NODE: Item<Indices> = Numbered(
    &[
        ("cpulist", ALL_LIST),
        ("cpumap", ALL_MASK),
        ("distance", File(0o444, |_, _| line(10))),
        ("meminfo", File(0o444, node_memory)),
    ],
    &Series {
        mode: 0o755,
        prefix: "cpu",
        numbers: |_, _| Ok(all_cpus()),
        subject: find_cpu,
        item: Link(|_, place| Ok(LinkTarget::Path(format!("../../cpu/cpu{}", place.cpu).into()))),
    },
);

fn node_memory(reader: &Task, _: &Indices) -> SysResult<Vec<u8>> {
    let [total, _, _, free] = reader.kernel.memory_use().map(|bytes| bytes >> 10);
    let figures = [("MemTotal:", total), ("MemFree:", free), ("MemUsed:", total - free)];
    Ok(figures.map(|(name, size)| format!("Node 0 {name:16}{size:8} kB\n")).concat().into())
}

const TOPOLOGY: Item<Indices> = Directory(&[
    ("core_cpus", OWN_MASK),
    ("core_cpus_list", OWN_LIST),
    ("core_id", OWN_LIST),
    ("core_siblings", ALL_MASK),
    ("core_siblings_list", ALL_LIST),
    ("die_id", ZERO),
    ("package_cpus", ALL_MASK),
    ("package_cpus_list", ALL_LIST),
    ("physical_package_id", ZERO),
    ("thread_siblings", OWN_MASK),
    ("thread_siblings_list", OWN_LIST),
]);

impl Indices {
    fn cache(self) -> SysResult<&'static Cache> {
        PROCESSOR.caches.get(self.cache as usize).or_errno(ENOENT)
    }

    fn cache_users(self) -> SysResult<Vec<u32>> {
        Ok(if self.cache()?.level < SHARED_LEVEL { vec![self.cpu] } else { all_cpus() })
    }
}

const CACHES: Item<Indices> = Numbered(
    &[],
    &Series {
        mode: 0o755,
        prefix: "index",
        numbers: |_, _| Ok((0..PROCESSOR.caches.len() as u32).collect()),
        subject: |_, place, cache| Indices { cache, ..*place }.cache().and(Ok(Indices { cache, ..*place })),
        item: Directory(&[
            ("coherency_line_size", File(0o444, |_, place| line(place.cache()?.line_size))),
            ("id", File(0o444, |_, place| line(place.cache_users()?[0]))),
            ("level", File(0o444, |_, place| line(place.cache()?.level))),
            ("number_of_sets", File(0o444, |_, place| line(place.cache()?.sets))),
            ("physical_line_partition", File(0o444, |_, place| line(place.cache()?.partitions))),
            ("shared_cpu_list", File(0o444, |_, place| line(cpu_list(&place.cache_users()?)))),
            ("shared_cpu_map", File(0o444, |_, place| line(cpu_mask(&place.cache_users()?, cpu_count())))),
            ("size", File(0o444, |_, place| line(format_args!("{}K", place.cache()?.kibibytes())))),
            ("type", File(0o444, |_, place| line(place.cache()?.kind))),
            ("ways_of_associativity", File(0o444, |_, place| line(place.cache()?.ways))),
        ]),
    },
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_of_cpus_are_spelled_as_linux_spells_them() {
        assert_eq!(cpu_list(&[0, 1, 2, 5, 7, 8]), "0-2,5,7-8");
        assert_eq!(cpu_mask(&[0, 1], 2), "3");
        assert_eq!(cpu_mask(&[0], 8), "01");
        assert_eq!(cpu_mask(&[4, 33], 40), "02,00000010");
    }
}

//! /proc/sys. It shows the limits that the kernel really applies. Names, and the limits of IPC,
//! namespaces and asynchronous I/O, can be changed.

use super::ProcSubject;
use crate::auth::{MAX_NAMESPACES, NOBODY, NamespaceKind};
use crate::ipc::queue_fs::{MAX_MESSAGES, MAX_SIZE};
use crate::kernel::namespace::UtsName;
use crate::kernel::prelude::*;
use crate::kernel::{RELEASE, VERSION, task};
use crate::pid::PID_LIMIT;
use crate::pseudofs::synthetic::Item::{self, Directory, File, Setting};
use crate::pseudofs::synthetic::line;
use crate::tty::{self, Terminals};
use crate::{fd, mm, vfs};
use hashbrown::{HashMap, HashSet};
use std::ops::RangeInclusive;

macro_rules! fixed {
    ($value:expr) => {
        File(0o444, |_, _| line($value))
    };
}

/// Fields of `ipc::Limits`, each with the values that it may have.
macro_rules! ipc_limits {
    ($($field:ident in $range:expr),+) => {
        Setting(
            0o644,
            |reader, _| line([$(reader.ipc().limits().$field.to_string()),+].join("\t")),
            |writer, _, text| {
                let (ipc, mut given) = (writer.ipc(), numbers(text)?.into_iter());
                let mut new = ipc.limits();
                $(if let Some(number) = given.next() {
                    new.$field = Some(number).filter(|number| ($range).contains(number)).or_errno(EINVAL)?;
                })+
                *ipc.limits.write() = new;
                Ok(())
            },
        )
    };
}

/// A limit of the reader's user namespace. A capability there decides who may write it, and not the mode.
macro_rules! max_namespaces {
    ($kind:ident) => {
        Setting(
            0o666,
            |reader, _| line(reader.credentials().namespace.ucounts.limit(NamespaceKind::$kind)),
            |writer, _, text| set_max_namespaces(writer, NamespaceKind::$kind, text),
        )
    };
}

/// The `wanted_id` of a table of System V objects, where -1 stands for none.
macro_rules! next_id {
    ($table:ident) => {
        Setting(
            0o666,
            |reader, _| line(reader.ipc().$table.lock().wanted_id.unwrap_or(-1)),
            |writer, _, text| {
                let ipc = writer.ipc();
                writer.require_restorer_of(&ipc.ns)?;
                let id = numbers(text)?[0].try_into().or_errno(EINVAL)?;
                ipc.$table.lock().wanted_id = Some(id);
                Ok(())
            },
        )
    };
}

const INT: RangeInclusive<u64> = 0..=i32::MAX as u64;
const IPC_IDS: RangeInclusive<u64> = 0..=1 << 15;

/// At least one.
fn numbers(text: &[u8]) -> SysResult<Vec<u64>> {
    let words = str::from_utf8(text).or_errno(EINVAL)?.trim_end_matches('\0').split_ascii_whitespace();
    words
        .map(|word| word.parse().ok())
        .collect::<Option<Vec<_>>>()
        .filter(|all| !all.is_empty())
        .or_errno(EINVAL)
}

pub const SYSCTLS: Item<ProcSubject> = Directory(&[
    ("fs", FILES),
    ("kernel", KERNEL),
    ("net", super::network::SYSCTLS),
    ("user", USER),
    ("vm", MEMORY),
]);

const FILES: Item<ProcSubject> = Directory(&[
    (
        "aio-max-nr",
        Setting(
            0o644,
            |reader, _| line(reader.kernel.aio_events.limit()),
            |writer, _, text| {
                let most = writer.kernel.budget.limit() / 1024;
                let limit = Some(numbers(text)?[0]).filter(|limit| *limit <= most).or_errno(EINVAL)?;
                writer.kernel.aio_events.set_limit(limit);
                Ok(())
            },
        ),
    ),
    ("aio-nr", File(0o444, |reader, _| line(reader.kernel.aio_events.used()))),
    ("dir-notify-enable", fixed!(1)),
    ("file-max", fixed!(i64::MAX)),
    ("file-nr", File(0o444, open_files)),
    (
        "inotify",
        Directory(&[
            ("max_queued_events", fixed!(vfs::inotify::MAX_EVENTS)),
            ("max_user_instances", fixed!(vfs::inotify::MAX_INSTANCES)),
            (
                "max_user_watches",
                File(0o444, |reader, _| line(reader.kernel.budget.limit() / vfs::inotify::WATCH_COST)),
            ),
        ]),
    ),
    ("lease-break-time", fixed!(vfs::leases::BREAK_TIME.as_secs())),
    ("leases-enable", fixed!(1)),
    (
        "mqueue",
        Directory(&[
            ("msg_default", ipc_limits!(msg_default in 1..=MAX_MESSAGES)),
            ("msg_max", ipc_limits!(msg_max in 1..=MAX_MESSAGES)),
            ("msgsize_default", ipc_limits!(msgsize_default in 128..=MAX_SIZE)),
            ("msgsize_max", ipc_limits!(msgsize_max in 128..=MAX_SIZE)),
            ("queues_max", ipc_limits!(queues_max in INT)),
        ]),
    ),
    ("nr_open", fixed!(vfs::MAX_DESCRIPTORS)),
    ("overflowgid", fixed!(NOBODY)),
    ("overflowuid", fixed!(NOBODY)),
    ("pipe-max-size", fixed!(fd::MAX_PIPE_SIZE)),
    ("pipe-user-pages-hard", fixed!(0)),
    ("pipe-user-pages-soft", fixed!(fd::USER_PIPE_PAGES)),
    ("protected_fifos", fixed!(0)),
    ("protected_hardlinks", fixed!(0)),
    ("protected_regular", fixed!(0)),
    ("protected_symlinks", fixed!(0)),
    ("suid_dumpable", fixed!(0)),
]);

const KERNEL: Item<ProcSubject> = Directory(&[
    ("cap_last_cap", fixed!(Caps::all().bits().ilog2())),
    ("core_pattern", fixed!(crate::kernel::core_dump::FILE_NAME)),
    ("core_uses_pid", fixed!(0)),
    (
        "domainname",
        Setting(
            0o644,
            |reader, _| name(&reader.uts().lock().domain),
            |writer, _, text| set_name(writer, |names| &mut names.domain, text),
        ),
    ),
    (
        "hostname",
        Setting(
            0o644,
            |reader, _| name(&reader.uts().lock().host),
            |writer, _, text| set_name(writer, |names| &mut names.host, text),
        ),
    ),
    ("msg_next_id", next_id!(messages)),
    ("msgmax", ipc_limits!(msgmax in INT)),
    ("msgmnb", ipc_limits!(msgmnb in INT)),
    ("msgmni", ipc_limits!(msgmni in IPC_IDS)),
    ("ngroups_max", fixed!(abi::raw::general::NGROUPS_MAX)),
    (
        "ns_last_pid",
        Setting(
            0o666,
            |reader, _| line(reader.kernel.tasks.lock().last_pid_in(&reader.process.pids)),
            |writer, _, text| {
                writer.require_restorer_of(&writer.process.pids.ns)?;
                let pid = Some(numbers(text)?[0]).filter(|pid| *pid <= PID_LIMIT as u64).or_errno(EINVAL)?;
                writer.kernel.tasks.lock().set_last_pid_in(&writer.process.pids, pid as Pid);
                Ok(())
            },
        ),
    ),
    ("osrelease", fixed!(RELEASE)),
    ("ostype", fixed!("Linux")),
    ("overflowgid", fixed!(NOBODY)),
    ("overflowuid", fixed!(NOBODY)),
    ("pid_max", fixed!(PID_LIMIT)),
    (
        "pty",
        Directory(&[
            ("max", fixed!(tty::MAX_PTYS)),
            ("nr", File(0o444, |reader, _| line(Terminals::of(reader).count()))),
        ]),
    ),
    (
        "seccomp",
        Directory(&[(
            "actions_avail",
            fixed!("kill_process kill_thread trap errno user_notif trace log allow"),
        )]),
    ),
    (
        "random",
        Directory(&[
            ("boot_id", File(0o444, |reader, _| reader.kernel.boot_id.get_or_init(random_uuid).clone())),
            ("entropy_avail", fixed!(crate::fs::dev::POOL_BITS)),
            ("poolsize", fixed!(crate::fs::dev::POOL_BITS)),
            ("uuid", File(0o444, |_, _| random_uuid())),
        ]),
    ),
    ("randomize_va_space", fixed!(2)),
    ("sem", ipc_limits!(semmsl in INT, semmns in INT, semopm in INT, semmni in IPC_IDS)),
    ("sem_next_id", next_id!(semaphores)),
    ("shm_next_id", next_id!(segments)),
    ("shm_rmid_forced", ipc_limits!(shm_rmid_forced in 0..=1)),
    ("shmall", ipc_limits!(shmall in 0..=u64::MAX)),
    ("shmmax", ipc_limits!(shmmax in 0..=u64::MAX)),
    ("shmmni", ipc_limits!(shmmni in IPC_IDS)),
    ("tainted", fixed!(0)),
    ("threads-max", fixed!(task::MAX_TASKS)),
    ("version", fixed!(VERSION)),
]);

const USER: Item<ProcSubject> = Directory(&[
    ("max_cgroup_namespaces", max_namespaces!(Cgroup)),
    ("max_ipc_namespaces", max_namespaces!(Ipc)),
    ("max_mnt_namespaces", max_namespaces!(Mount)),
    ("max_net_namespaces", max_namespaces!(Network)),
    ("max_pid_namespaces", max_namespaces!(Pid)),
    ("max_user_namespaces", max_namespaces!(User)),
    ("max_uts_namespaces", max_namespaces!(Uts)),
]);

const MEMORY: Item<ProcSubject> = Directory(&[
    ("max_map_count", fixed!(mm::MAX_MAP_COUNT)),
    ("mmap_min_addr", fixed!(mm::LOWEST_ADDRESS)),
    ("overcommit_memory", fixed!(0)),
    ("overcommit_ratio", fixed!(50)),
]);

/// `HOST_NAME_MAX`
const MAX_NAME: usize = 64;

fn name(name: &[u8]) -> SysResult<Vec<u8>> {
    Ok([name, b"\n"].concat())
}

fn set_name(writer: &Task, field: fn(&mut UtsName) -> &mut Vec<u8>, text: &[u8]) -> SysResult<()> {
    let uts = writer.uts();
    writer.require_over(&uts.ns, Caps::SYS_ADMIN)?;
    *field(&mut uts.lock()) =
        text.iter().copied().take_while(|byte| !matches!(byte, 0 | b'\n')).take(MAX_NAME).collect();
    Ok(())
}

fn set_max_namespaces(writer: &Task, kind: NamespaceKind, text: &[u8]) -> SysResult<()> {
    let credentials = writer.credentials();
    credentials.require_locally(Caps::SYS_RESOURCE)?;
    let limit = Some(numbers(text)?[0]).filter(|limit| *limit <= MAX_NAMESPACES.into()).or_errno(EINVAL)?;
    credentials.namespace.ucounts.set_limit(kind, limit as u32);
    Ok(())
}

/// It counts the files that have a descriptor, so that opening one need not.
fn open_files(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    let tables: HashMap<_, _> = reader.all_fd_tables().into_iter().map(|table| (table.id, table)).collect();
    let mut files = HashSet::new();
    for table in tables.values() {
        table.apply_all_deferred_closes();
        files.extend(table.list().iter().map(|(_, file, _)| file.id));
    }
    line(format_args!("{}\t0\t{}", files.len(), i64::MAX))
}

fn random_uuid() -> SysResult<Vec<u8>> {
    let mut bytes = [0u8; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    // Version 4, variant 1.
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    line([0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-"))
}

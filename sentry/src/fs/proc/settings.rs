//! /proc/sys. It shows the limits that the kernel really applies. Only the names can be changed.

use super::About;
use crate::fs::synthetic::Item::{self, Directory, File, Setting};
use crate::fs::synthetic::line;
use crate::kernel::{RELEASE, VERSION};
use crate::namespace::{NOBODY, Names};
use crate::prelude::*;
use crate::{mm, stream, task, tty, vfs};
use std::sync::LazyLock;

macro_rules! fixed {
    ($value:expr) => {
        File(0o444, |_, _| line($value))
    };
}

pub const SETTINGS: Item<About> =
    Directory(&[("fs", FILES), ("kernel", KERNEL), ("net", super::network::SETTINGS), ("vm", MEMORY)]);

const FILES: Item<About> = Directory(&[
    ("file-max", fixed!(i64::MAX)),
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
    ("nr_open", fixed!(vfs::MAX_DESCRIPTORS)),
    ("overflowgid", fixed!(NOBODY)),
    ("overflowuid", fixed!(NOBODY)),
    ("pipe-max-size", fixed!(stream::MAX_PIPE_SIZE)),
    ("pipe-user-pages-hard", fixed!(0)),
    ("pipe-user-pages-soft", fixed!(0)),
    ("suid_dumpable", fixed!(0)),
]);

const KERNEL: Item<About> = Directory(&[
    ("cap_last_cap", fixed!(Caps::all().bits().ilog2())),
    ("core_pattern", fixed!("core")),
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
    ("ngroups_max", fixed!(abi::raw::general::NGROUPS_MAX)),
    ("osrelease", fixed!(RELEASE)),
    ("ostype", fixed!("Linux")),
    ("overflowgid", fixed!(NOBODY)),
    ("overflowuid", fixed!(NOBODY)),
    ("pid_max", fixed!(task::PID_LIMIT)),
    (
        "pty",
        Directory(&[
            ("max", fixed!(tty::MAX_PTYS)),
            ("nr", File(0o444, |reader, _| line(reader.kernel.terminals.count()))),
        ]),
    ),
    (
        "random",
        Directory(&[
            ("boot_id", File(0o444, |_, _| BOOT_ID.clone())),
            ("uuid", File(0o444, |_, _| random_uuid())),
        ]),
    ),
    ("randomize_va_space", fixed!(2)),
    ("tainted", fixed!(0)),
    ("threads-max", fixed!(task::MAX_TASKS)),
    ("version", fixed!(VERSION)),
]);

const MEMORY: Item<About> = Directory(&[
    ("max_map_count", fixed!(mm::MAX_AREAS)),
    ("mmap_min_addr", fixed!(mm::LOWEST_ADDRESS)),
    ("overcommit_memory", fixed!(0)),
    ("overcommit_ratio", fixed!(50)),
]);

/// `HOST_NAME_MAX`
const MAX_NAME: usize = 64;

static BOOT_ID: LazyLock<SysResult<Vec<u8>>> = LazyLock::new(random_uuid);

fn name(name: &[u8]) -> SysResult<Vec<u8>> {
    Ok([name, b"\n"].concat())
}

fn set_name(writer: &Task, field: fn(&mut Names) -> &mut Vec<u8>, text: &[u8]) -> SysResult<()> {
    let uts = writer.uts();
    writer.require_over(&uts.identity, Caps::SYS_ADMIN)?;
    *field(&mut uts.lock()) =
        text.iter().copied().take_while(|byte| !matches!(byte, 0 | b'\n')).take(MAX_NAME).collect();
    Ok(())
}

fn random_uuid() -> SysResult<Vec<u8>> {
    let mut bytes = [0u8; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    // Version 4, variant 1.
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    line([0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-"))
}

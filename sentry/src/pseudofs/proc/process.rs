//! The directory of a process or of a thread.

use super::{ProcSubject, descriptors, memory, namespaces, oom, status};
use crate::auth::IdKind;
use crate::kernel::core_dump::DumpFilter;
use crate::kernel::prelude::*;
use crate::pseudofs::synthetic::Item::{self, Directory, File, Link, Numbered, Setting, Special, Watched};
use crate::pseudofs::synthetic::{Series, line};
use crate::vfs::LinkTarget::Jump;
use abi::resource::{Resource, UNLIMITED};
use std::sync::atomic::Ordering::Relaxed;

/// `TASK_COMM_LEN`, less its NUL.
const MAX_NAME: usize = 15;

/// The entries that processes and threads both have, and some more.
macro_rules! entries_with {
    ($($more:expr),*) => {&[
        ("auxv", File(0o400, memory::auxiliary_vector)),
        ("cgroup", File(0o444, |reader, subject| Ok(crate::pseudofs::cgroup::describe(reader, &*subject.task()?)))),
        ("cmdline", File(0o444, memory::command_line)),
        ("comm", Setting(0o644, name, set_name)),
        ("coredump_filter", Setting(0o644, dump_filter, set_dump_filter)),
        ("cwd", Link(|reader, subject| Ok(Jump(live_task(reader, subject)?.fs().working_directory())))),
        ("environ", File(0o400, memory::environment)),
        ("exe", Link(|reader, subject| Ok(Jump(live_task(reader, subject)?.memory()?.executable.location.clone())))),
        ("fd", descriptors::LINKS),
        ("fdinfo", descriptors::DESCRIPTIONS),
        ("gid_map", Special(0o644, |opener, subject| namespaces::open(opener, subject, Some(IdKind::Group)))),
        ("io", File(0o400, transfers)),
        ("limits", File(0o444, limits)),
        ("maps", Item::Queried(0o444, memory::maps, memory::query_maps)),
        ("mem", Special(0o600, memory::open)),
        ("mountinfo", Watched(0o444, |_, subject| Ok(fs_context(subject)?.mount_info()), mount_changes)),
        ("mounts", Watched(0o444, |_, subject| Ok(fs_context(subject)?.mounts()), mount_changes)),
        ("net", super::network::TABLES),
        ("ns", namespaces::LINKS),
        ("oom_adj", Setting(0o644, oom::old_adjustment, oom::set_old_adjustment)),
        ("oom_score", File(0o444, oom::score)),
        ("oom_score_adj", Setting(0o644, oom::adjustment, oom::set_adjustment)),
        ("pagemap", Special(0o400, super::pagemap::open)),
        ("personality", File(0o400, personality)),
        ("root", Link(|reader, subject| Ok(Jump(live_task(reader, subject)?.fs().root())))),
        ("setgroups", Special(0o644, |opener, subject| namespaces::open(opener, subject, None))),
        ("smaps", File(0o444, |reader, subject| memory::details(reader, subject, false))),
        ("smaps_rollup", File(0o444, |reader, subject| memory::details(reader, subject, true))),
        ("stat", File(0o444, status::numbers)),
        ("statm", File(0o444, memory::pages)),
        ("status", File(0o444, status::text)),
        ("timerslack_ns", File(0o444, |_, subject| line(subject.task()?.info.lock().scheduling.timer_slack()))),
        ("uid_map", Special(0o644, |opener, subject| namespaces::open(opener, subject, Some(IdKind::User)))),
        $($more),*
    ]};
}

pub const PROCESS: Item<ProcSubject> =
    Directory(entries_with!(("task", THREADS), ("timers", File(0o444, timers))));

const THREADS: Item<ProcSubject> = Numbered(
    &[],
    &Series {
        mode: 0o555,
        prefix: "",
        numbers: |_, subject| {
            let process = &subject.task().or(Err(ENOENT))?.process;
            let others =
                process.threads().into_iter().map(|task| task.tid()).filter(|tid| *tid != process.pid);
            Ok([process.pid].into_iter().chain(others).flat_map(|tid| subject.number(tid)).collect())
        },
        subject: |reader, subject, tid| {
            Some(subject.find(reader, tid, true)?)
                .filter(|thread| thread.process.ptr_eq(&subject.process))
                .or_errno(ENOENT)
        },
        item: Directory(entries_with!(("children", File(0o444, children)))),
    },
);

fn timers(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    Ok(subject.inspect(reader)?.process.describe_timers(&subject.pids).into())
}

/// A zombie has no program and no directories.
pub fn live_task(reader: &Task, subject: &ProcSubject) -> SysResult<Arc<Task>> {
    Some(subject.inspect(reader)?).filter(|task| task.memory().is_ok()).or_errno(ENOENT)
}

/// A zombie has no mounts.
fn fs_context(subject: &ProcSubject) -> SysResult<Arc<crate::vfs::FsContext>> {
    let task = subject.task()?;
    Some(task.fs()).filter(|_| task.memory().is_ok()).or_errno(EINVAL)
}

fn mount_changes(subject: &ProcSubject) -> SysResult<Box<dyn crate::vfs::Pollable>> {
    Ok(fs_context(subject)?.namespace().listen())
}

fn name(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    Ok([&subject.task()?.info.lock().name[..], b"\n"].concat())
}

fn set_name(writer: &Task, subject: &ProcSubject, name: &[u8]) -> SysResult<()> {
    let task =
        Some(subject.task()?).filter(|task| Arc::ptr_eq(&task.process, &writer.process)).or_errno(EINVAL)?;
    task.info.lock().name = name.iter().copied().take(MAX_NAME).take_while(|byte| *byte != 0).collect();
    Ok(())
}

fn personality(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    line(format_args!("{:08x}", subject.inspect(reader)?.personality.load(Relaxed)))
}

/// A zombie's is empty.
fn dump_filter(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let task = subject.task()?;
    task.memory()
        .map_or(Ok(Vec::new()), |_| line(format_args!("{:08x}", task.process.coredump_filter.load(Relaxed))))
}

/// The number is written as in C.
fn set_dump_filter(_: &Task, subject: &ProcSubject, text: &[u8]) -> SysResult<()> {
    let text = str::from_utf8(text).or_errno(EINVAL)?.trim_end_matches(['\0', '\n']);
    let bits = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => u32::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    };
    let filter = DumpFilter::from_bits_truncate(bits.or_errno(EINVAL)?);
    subject.task()?.process.coredump_filter.store(filter.bits(), Relaxed);
    Ok(())
}

/// Children belong to the process, so its leader lists them all.
fn children(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let task = subject.task()?;
    let relations = task.process.relations.lock();
    let children = relations.children.keys().filter(|_| subject.thread.is_none());
    Ok(children.map(|pid| format!("{} ", subject.pids.show(*pid))).collect::<String>().into())
}

/// There is no block device here to count for.
fn transfers(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let process = &subject.inspect(reader)?.process;
    let (reads, writes) = (&process.reads, &process.writes);
    let [read, written, reads, writes] =
        [&reads.bytes, &writes.bytes, &reads.calls, &writes.calls].map(|count| count.load(Relaxed));
    line(format_args!(
        "rchar: {read}\nwchar: {written}\nsyscr: {reads}\nsyscw: {writes}\nread_bytes: 0\nwrite_bytes: 0\n\
         cancelled_write_bytes: 0"
    ))
}

fn limits(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    const LABELS: [(&str, &str); Resource::ALL.len()] = [
        ("cpu time", "seconds"),
        ("file size", "bytes"),
        ("data size", "bytes"),
        ("stack size", "bytes"),
        ("core file size", "bytes"),
        ("resident set", "bytes"),
        ("processes", "processes"),
        ("open files", "files"),
        ("locked memory", "bytes"),
        ("address space", "bytes"),
        ("file locks", "locks"),
        ("pending signals", "signals"),
        ("msgqueue size", "bytes"),
        ("nice priority", ""),
        ("realtime priority", ""),
        ("realtime timeout", "us"),
    ];
    let task = subject.task()?;
    let mut text = format!("{:25} {:20} {:20} {:10}\n", "Limit", "Soft Limit", "Hard Limit", "Units");
    for (resource, (label, unit)) in Resource::ALL.into_iter().zip(LABELS) {
        let limit = task.limit(resource);
        let [soft, hard] = [limit.soft, limit.hard]
            .map(|value| if value == UNLIMITED { "unlimited".into() } else { value.to_string() });
        let width = if unit.is_empty() { 0 } else { 10 };
        text += &format!("Max {label:21} {soft:20} {hard:20} {unit:width$}\n");
    }
    Ok(text.into())
}

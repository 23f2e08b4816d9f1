//! The files about the sandbox as a whole.

use super::ProcSubject;
use crate::arch::cpuid::PROCESSOR;
use crate::kernel::prelude::*;
use crate::kernel::task::TaskState;
use crate::kernel::{RELEASE, VERSION};
use crate::pseudofs::synthetic::line;
use abi::memory::PAGE_SIZE;
use abi::time::to_ticks;
use platform::runtime::cpu_count;
use std::time::{Duration, SystemTime};

pub const DEVICES: &str =
    "Character devices:\n  1 mem\n  5 /dev/tty\n  5 /dev/console\n  5 /dev/ptmx\n136 pts\n\nBlock devices:";
pub const TERMINAL_DRIVERS: &str = "\
    /dev/tty             /dev/tty        5       0 system:/dev/tty\n\
    /dev/console         /dev/console    5       1 system:console\n\
    /dev/ptmx            /dev/ptmx       5       2 system\n\
    pty_slave            /dev/pts      136 0-1048575 pty:slave";

pub fn processors(_: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    Ok(PROCESSOR.describe(cpu_count()).into())
}

pub fn version(_: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    line(format_args!("Linux version {RELEASE} (cloison) (rustc) {VERSION}"))
}

/// The host's page cache is not the sandbox's, so only files in memory count as cached.
pub fn memory(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    let [total, anonymous, held, free] = reader.kernel.memory_use();
    let figures = [
        ("MemTotal", total),
        ("MemFree", free),
        ("MemAvailable", free),
        ("Buffers", 0),
        ("Cached", held),
        ("SwapCached", 0),
        ("Active", anonymous + held),
        ("Inactive", 0),
        ("Active(anon)", anonymous + held),
        ("Inactive(anon)", 0),
        ("Active(file)", 0),
        ("Inactive(file)", 0),
        ("SwapTotal", 0),
        ("SwapFree", 0),
        ("Dirty", 0),
        ("Writeback", 0),
        ("AnonPages", anonymous),
        ("Shmem", held),
        ("Slab", 0),
        ("SReclaimable", 0),
        ("SUnreclaim", 0),
        ("CommitLimit", total / 2),
        ("Committed_AS", anonymous + held),
    ];
    let lines = figures.map(|(name, bytes)| format!("{:16}{:8} kB\n", format!("{name}:"), bytes >> 10));
    Ok(lines.concat().into())
}

pub fn paging(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    let [_, anonymous, held, free] = reader.kernel.memory_use().map(|bytes| bytes / PAGE_SIZE);
    line(format_args!(
        "nr_free_pages {free}\nnr_anon_pages {anonymous}\nnr_shmem {held}\npgpgin 0\npgpgout 0\npswpin 0\npswpout 0"
    ))
}

/// The user, system and idle time of all the sandbox's CPUs together, and the uptime.
fn times(kernel: &'static Kernel) -> ([Duration; 3], Duration) {
    let (used, age) = (kernel.tasks.lock().cpu_time(), kernel.uptime());
    ([used.user, used.system, (age * cpu_count() as u32).saturating_sub(used.total())], age)
}

fn running(kernel: &Kernel) -> usize {
    kernel.tasks.lock().tasks().filter(|task| task.shown_state() == TaskState::Running).count()
}

pub fn uptime(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    let ([.., idle], age) = times(reader.kernel);
    line(format_args!("{:.2} {:.2}", age.as_secs_f64(), idle.as_secs_f64()))
}

/// /proc/stat. The host chooses where guests run and does not say, so each CPU gets an equal share.
pub fn stat(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    let (kernel, count) = (reader.kernel, cpu_count() as u32);
    let (times, age) = times(kernel);
    let row = |name: &str, share: u32| {
        let [user, system, idle] = times.map(|time| to_ticks(time / share));
        format!("cpu{name} {user} 0 {system} {idle} 0 0 0 0 0 0\n")
    };
    let rows: String =
        [row(" ", 1)].into_iter().chain((0..count).map(|cpu| row(&cpu.to_string(), count))).collect();
    let booted = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age).as_secs();
    let (created, switches) = {
        let task_set = kernel.tasks.lock();
        (task_set.created, task_set.sleeps())
    };
    line(format_args!(
        "{rows}intr 0\nctxt {switches}\nbtime {booted}\nprocesses {created}\nprocs_running {}\nprocs_blocked 0\n\
         softirq 0 0 0 0 0 0 0 0 0 0 0",
        running(kernel)
    ))
}

pub fn load(reader: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    let ([one, five, fifteen], running) = (reader.kernel.load_averages(), running(reader.kernel));
    let task_set = reader.kernel.tasks.lock();
    line(format_args!(
        "{one:.2} {five:.2} {fifteen:.2} {running}/{} {}",
        task_set.tasks().len(),
        if reader.process.pids.is_initial() {
            task_set.last_pid()
        } else {
            reader.process.pids.last_number()
        }
    ))
}

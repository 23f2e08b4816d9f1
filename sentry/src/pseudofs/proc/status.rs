//! /proc/PID/stat and /proc/PID/status.

use super::ProcSubject;
use super::memory::Sizes;
use crate::auth::{IdKind, Ids};
use crate::kernel::prelude::*;
use crate::kernel::task::TaskState;
use crate::pseudofs::sys::{cpu_list, cpu_mask};
use abi::memory::PAGE_SIZE;
use abi::resource::Resource;
use abi::signal::SignalSet;
use abi::time::to_ticks;
use platform::runtime::cpu_count;

/// The priority that a nice value of 0 shows as.
const BASE_PRIORITY: i32 = 20;
/// `PF_FORKNOEXEC`
const HAS_NOT_EXECUTED: u32 = 0x40;
/// `PF_RANDOMIZE`
const IS_RANDOMISED: u32 = 0x40_0000;

fn state(task: &Task) -> (char, &'static str) {
    match task.shown_state() {
        TaskState::Running => ('R', "running"),
        TaskState::Sleeping => ('S', "sleeping"),
        TaskState::Stopped => ('T', "stopped"),
        TaskState::Traced => ('t', "tracing stop"),
        TaskState::Exited => ('Z', "zombie"),
    }
}

/// A leader that has exited still counts.
fn thread_count(task: &Task) -> usize {
    let state = task.process.state.lock();
    state.threads.len() + usize::from(!state.threads.contains_key(&task.process.pid))
}

/// The signals that are pending for the thread and for the process, blocked, ignored and caught.
fn signal_sets(task: &Task) -> [u64; 5] {
    let (shared, (ignored, caught)) = {
        let state = task.process.state.lock();
        (state.pending.set(), state.actions.ignored_and_caught())
    };
    let own = task.signals.lock();
    [own.pending.set(), shared, own.mask, ignored, caught].map(|SignalSet(bits)| bits)
}

pub fn numbers(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let task = subject.task()?;
    let (process, group, may_inspect) =
        (&task.process, task.process.group(), reader.may_inspect(&task, true));
    let state = state(&task).0;
    let [tid, parent, group, session] =
        [task.tid(), process.parent_pid(), group.id, group.session.id].map(|id| subject.pids.show(id));
    let (terminal, foreground) = crate::tty::controlling_terminal(process).map_or((0, -1), |terminal| {
        (terminal.device().encode(), subject.pids.show(terminal.foreground_id()))
    });
    let (has_executed, exit_signal) = {
        let relations = process.relations.lock();
        (relations.has_executed, relations.exit_signal.map_or(0, |signal| signal.number()))
    };
    let flags = IS_RANDOMISED | if has_executed { 0 } else { HAS_NOT_EXECUTED };
    let exit_signal = if subject.thread.is_some() { -1 } else { exit_signal };
    let Sizes { total, resident, .. } = Sizes::of(&task).unwrap_or_default();
    let own = match subject.is_thread {
        true => task.usage() + resident.into(),
        false if thread_count(&task) == 1 => process.usage() + resident.into(),
        false => process.measured_usage(),
    };
    let children = process.children_usage();
    let faults = [own.minor_faults, children.minor_faults, own.major_faults, children.major_faults];
    let faults = faults.map(|count| count.to_string()).join(" ");
    let [user, system, children_user, children_system] =
        [own.cpu.user, own.cpu.system, children.cpu.user, children.cpu.system].map(to_ticks);
    let (nice, policy) = {
        let scheduling = &task.info.lock().scheduling;
        (scheduling.nice, scheduling.policy)
    };
    let (priority, threads, started) = (BASE_PRIORITY + nice, thread_count(&task), to_ticks(task.start_time));
    let (resident, resident_limit) = (resident.total / PAGE_SIZE, task.limit(Resource::Rss).soft);
    let marks = task.memory().ok().filter(|_| may_inspect).map(|memory| memory.layout()).unwrap_or_default();
    let [code, data, arguments, environment] = [marks.code, marks.data, marks.arguments, marks.environment]
        .map(|range| format!("{} {}", range.start, range.end));
    let (stack, heap) = (marks.stack, marks.heap.start);
    let [pending, _, blocked, ignored, caught] = signal_sets(&task).map(|bits| bits & i32::MAX as u64);
    let exit_code = process.exit_status().filter(|_| may_inspect).map_or(0, |status| status.encode());
    let rest = format!(
        ") {state} {parent} {group} {session} {terminal} {foreground} {flags} {faults} {user} {system} {children_user} \
         {children_system} {priority} {nice} {threads} 0 {started} {total} {resident} {resident_limit} {code} {stack} \
         0 0 {pending} {blocked} {ignored} {caught} 0 0 0 {exit_signal} 0 0 {policy} 0 0 0 {data} {heap} {arguments} \
         {environment} {exit_code}\n"
    );
    Ok([format!("{tid} (").as_bytes(), &task.info.lock().name, rest.as_bytes()].concat())
}

pub fn text(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let task = subject.task()?;
    let (process, group, credentials) = (&task.process, task.process.group(), task.credentials());
    let mut text = b"Name:\t".to_vec();
    for byte in task.info.lock().name.iter() {
        match byte {
            b'\n' | b'\\' => text.extend(byte.escape_ascii()),
            _ => text.push(*byte),
        }
    }
    text.push(b'\n');
    let mut add =
        |name: &str, value: &dyn std::fmt::Display| text.extend(format!("{name}:\t{value}\n").bytes());
    let ids = |kind| {
        let Ids { real, effective, saved, fs } = credentials.ids(kind);
        [real, effective, saved, fs].map(|id| reader.id_to_user(kind, id).to_string()).join("\t")
    };
    let ((letter, word), sizes) = (state(&task), Sizes::of(&task));
    if sizes.is_some() {
        add("Umask", &format_args!("{:04o}", task.fs().umask()));
    }
    add("State", &format_args!("{letter} ({word})"));
    for (name, id) in [
        ("Tgid", process.pid),
        ("Ngid", 0),
        ("Pid", task.tid()),
        ("PPid", process.parent_pid()),
        ("TracerPid", task.tracer().map_or(0, |tracer| tracer.tid())),
    ] {
        add(name, &subject.pids.show(id));
    }
    add("Uid", &ids(IdKind::User));
    add("Gid", &ids(IdKind::Group));
    add("FDSize", &task.files().table_size());
    add(
        "Groups",
        &format_args!(
            "{} ",
            credentials
                .groups
                .iter()
                .map(|gid| reader.gid_to_user(*gid).to_string())
                .collect::<Vec<_>>()
                .join(" ")
        ),
    );
    for (name, id) in
        [("NStgid", process.pid), ("NSpid", task.tid()), ("NSpgid", group.id), ("NSsid", group.session.id)]
    {
        add(name, &process.pids.list_from(&subject.pids, id));
    }
    add("Kthread", &0);
    if let Some(Sizes { peak, total, locked, data, stack, program, libraries, resident }) = sizes {
        for (name, bytes) in [
            ("VmPeak", peak),
            ("VmSize", total),
            ("VmLck", locked),
            ("VmPin", 0),
            ("VmHWM", resident.peak),
            ("VmRSS", resident.total),
            ("RssAnon", resident.total.saturating_sub(resident.shared)),
            ("RssFile", resident.shared.saturating_sub(resident.shmem)),
            ("RssShmem", resident.shmem.min(resident.shared)),
            ("VmData", data),
            ("VmStk", stack),
            ("VmExe", program),
            ("VmLib", libraries),
            ("VmPTE", resident.page_tables),
            ("VmSwap", 0),
        ] {
            add(name, &format_args!("{:8} kB", bytes >> 10));
        }
        add("CoreDumping", &u8::from(process.state.lock().crash.is_some()));
    }
    add("Threads", &thread_count(&task));
    add(
        "SigQ",
        &format_args!(
            "{}/{}",
            task.kernel.queued_signals.queued(),
            task.limit(Resource::PendingSignals).soft
        ),
    );
    let signals = ["SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt"].into_iter().zip(signal_sets(&task));
    let capabilities = [
        ("CapInh", credentials.inheritable),
        ("CapPrm", credentials.permitted),
        ("CapEff", credentials.effective),
        ("CapBnd", credentials.bounding),
        ("CapAmb", credentials.ambient),
    ];
    for (name, bits) in signals.chain(capabilities.map(|(name, set)| (name, set.bits()))) {
        add(name, &format_args!("{bits:016x}"));
    }
    add("NoNewPrivs", &u8::from(credentials.no_new_privileges));
    let seccomp = task.seccomp_mode();
    add("Seccomp", &seccomp.number());
    add("Seccomp_filters", &seccomp.filters().count());
    let affinity = task.info.lock().scheduling.affinity.clone();
    let is_allowed = |cpu: &u32| {
        affinity
            .as_ref()
            .is_none_or(|mask| mask.get(*cpu as usize / 8).is_some_and(|bits| bits >> (cpu % 8) & 1 != 0))
    };
    let cpus: Vec<u32> = (0..cpu_count() as u32).filter(is_allowed).collect();
    add("Cpus_allowed", &cpu_mask(&cpus, cpu_count()));
    add("Cpus_allowed_list", &cpu_list(&cpus));
    add("Mems_allowed", &"00000000,00000001");
    add("Mems_allowed_list", &0);
    add("voluntary_ctxt_switches", &task.sleeps());
    add("nonvoluntary_ctxt_switches", &0);
    Ok(text)
}

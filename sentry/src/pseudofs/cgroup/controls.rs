//! What each file of a group says, and what a write to it does.

use super::Node;
use crate::auth::Credentials;
use crate::kernel::cgroup::{Bandwidth, Cgroup, Controllers, Counts, DEFAULT_PERIOD, EventFile, Settings};
use crate::kernel::prelude::*;
use crate::pid::PID_LIMIT;
use crate::pseudofs::sys::cpu_list;
use abi::memory::page_down;
use std::fmt::Display;

type Read = fn(&Task, &Arc<Cgroup>) -> String;
type Write = fn(&Writer, &str) -> SysResult<()>;

pub(super) struct Control {
    pub name: &'static str,
    /// The file is there only in a group that has this.
    pub controller: Controllers,
    pub read: Option<Read>,
    pub write: Option<Write>,
}

pub(super) struct Writer<'a> {
    pub task: &'a Task,
    pub opener: &'a Credentials,
    pub node: &'a Node,
}

const CORE: Controllers = Controllers::empty();
const CPU: Controllers = Controllers::CPU;
const MEMORY: Controllers = Controllers::MEMORY;
const PIDS: Controllers = Controllers::PIDS;

const fn figure(controller: Controllers, name: &'static str, read: Read) -> Control {
    Control { name, controller, read: Some(read), write: None }
}

const fn control(controller: Controllers, name: &'static str, read: Read, write: Write) -> Control {
    Control { name, controller, read: Some(read), write: Some(write) }
}

/// A file for one field of `Settings`, with the functions that show and parse it.
macro_rules! setting {
    ($controller:expr, $name:literal, $field:ident, $show:expr, $parse:expr) => {
        control(
            $controller,
            $name,
            |_, group| line($show(group.settings().$field)),
            |writer, text| $parse(text).map(|value| writer.configure(|settings| settings.$field = value)),
        )
    };
}

static COMMON: [Control; 11] = [
    figure(CORE, "cgroup.controllers", |_, group| names(group.controllers())),
    setting!(CORE, "cgroup.max.depth", max_depth, limit, |text| parse_limit(text, i32::MAX as u64, ERANGE)),
    setting!(CORE, "cgroup.max.descendants", max_descendants, limit, |text| parse_limit(
        text,
        i32::MAX as u64,
        ERANGE
    )),
    control(CORE, "cgroup.procs", processes, move_process),
    figure(CORE, "cgroup.stat", |_, group| {
        format!("nr_descendants {}\nnr_dying_descendants 0\n", group.subtree().len() - 1)
    }),
    control(
        CORE,
        "cgroup.subtree_control",
        |_, group| names(group.state.lock().subtree_control),
        control_subtree,
    ),
    control(CORE, "cgroup.threads", threads, move_thread),
    control(CORE, "cgroup.type", |_, _| line("domain"), set_type),
    figure(CORE, "cpu.stat", cpu_figures),
    figure(MEMORY, "memory.swap.current", |_, _| line(0)),
    figure(PIDS, "pids.current", |reader, group| line(group.tasks(&reader.kernel.tasks.lock()).count())),
];

/// The sandbox's own limits and use.
static ROOT: [Control; 10] = [
    figure(CPU, "cpu.max", |reader, _| {
        let (quota, period) = reader.kernel.resource_limits.lock().cpu.unzip();
        line(bandwidth(Bandwidth { quota, period: period.unwrap_or(DEFAULT_PERIOD) }))
    }),
    figure(CORE, "cpuset.cpus", all_cpus),
    figure(CORE, "cpuset.cpus.effective", all_cpus),
    figure(CORE, "cpuset.mems", |_, _| line(0)),
    figure(CORE, "cpuset.mems.effective", |_, _| line(0)),
    figure(MEMORY, "memory.current", |reader, _| {
        let [_, anonymous, held, _] = reader.kernel.memory_use();
        line(anonymous + held)
    }),
    figure(MEMORY, "memory.max", |reader, _| line(limit(reader.kernel.resource_limits.lock().memory_bytes))),
    figure(MEMORY, "memory.stat", |reader, _| {
        let [_, anonymous, held, _] = reader.kernel.memory_use();
        memory_figures(anonymous, held)
    }),
    figure(MEMORY, "memory.swap.max", |_, _| line(0)),
    figure(PIDS, "pids.max", |reader, _| line(limit(reader.kernel.resource_limits.lock().tasks))),
];

static CHILD: [Control; 13] = [
    figure(CORE, EventFile::Cgroup.name(), |reader, group| {
        let status = group.status(&reader.kernel.tasks.lock());
        format!("populated {}\nfrozen {}\n", u8::from(status.is_populated), u8::from(status.is_frozen))
    }),
    setting!(CORE, "cgroup.freeze", freeze, u8::from, |text| parse_flag(text, ERANGE)),
    Control { name: "cgroup.kill", controller: CORE, read: None, write: Some(kill) },
    control(CPU, "cpu.max", |_, group| line(bandwidth(group.settings().cpu_max)), set_bandwidth),
    figure(MEMORY, "memory.current", |reader, group| line(group.memory_use(reader.kernel))),
    figure(MEMORY, EventFile::Memory.name(), |_, group| {
        let Counts { ooms, oom_kills, oom_group_kills, .. } = group.state.lock().counts;
        format!(
            "low 0\nhigh 0\nmax {ooms}\noom {ooms}\noom_kill {oom_kills}\noom_group_kill {oom_group_kills}\n"
        )
    }),
    setting!(MEMORY, "memory.low", memory_low, limit, parse_bytes),
    setting!(MEMORY, "memory.max", memory_max, limit, parse_bytes),
    setting!(MEMORY, "memory.oom.group", memory_oom_group, u8::from, |text| parse_flag(text, EINVAL)),
    figure(MEMORY, "memory.stat", |reader, group| memory_figures(group.memory_use(reader.kernel), 0)),
    setting!(MEMORY, "memory.swap.max", memory_swap_max, limit, parse_bytes),
    figure(PIDS, EventFile::Pids.name(), |_, group| {
        format!("max {}\n", group.state.lock().counts.refused_forks)
    }),
    setting!(PIDS, "pids.max", pids_max, limit, |text| parse_limit(
        text,
        (PID_LIMIT as u64).max(1 << 22),
        EINVAL
    )),
];

impl Control {
    /// The files that a group has if it has every controller.
    pub fn all(group: &Cgroup) -> impl Iterator<Item = &'static Self> + use<> {
        COMMON.iter().chain(if group.is_root() { &ROOT[..] } else { &CHILD[..] })
    }

    pub fn find(group: &Cgroup, name: &[u8]) -> Option<&'static Self> {
        Self::all(group).find(|control| control.name.as_bytes() == name)
    }

    pub fn mode(&self) -> u32 {
        self.read.map_or(0, |_| 0o444) | self.write.map_or(0, |_| 0o200)
    }
}

impl Writer<'_> {
    fn configure(&self, change: impl FnOnce(&mut Settings)) {
        self.node.group.configure(self.task.kernel, change)
    }

    /// The task whose id has been written. 0 is the writer.
    fn find(&self, text: &str) -> SysResult<Arc<Task>> {
        self.task.find_or_self(text.parse().ok().filter(|id| *id >= 0).or_errno(EINVAL)?)
    }
}

fn line(value: impl Display) -> String {
    format!("{value}\n")
}

fn limit(value: Option<u64>) -> String {
    value.map_or("max".into(), |value| value.to_string())
}

fn bandwidth(Bandwidth { quota, period }: Bandwidth) -> String {
    format!("{} {period}", limit(quota))
}

fn names(controllers: Controllers) -> String {
    let names = Vec::from_iter(controllers.iter_names().map(|(name, _)| name.to_lowercase()));
    if names.is_empty() { String::new() } else { line(names.join(" ")) }
}

/// `out_of_range` is the error for a number that is negative or above `most`.
fn parse_limit(text: &str, most: u64, out_of_range: Errno) -> SysResult<Option<u64>> {
    if text == "max" {
        return Ok(None);
    }
    let number = u64::try_from(text.parse::<i64>().or_errno(EINVAL)?);
    number.ok().filter(|number| *number <= most).map(Some).or_errno(out_of_range)
}

fn parse_flag(text: &str, out_of_range: Errno) -> SysResult<bool> {
    Ok(parse_limit(text, 1, out_of_range)?.or_errno(EINVAL)? == 1)
}

/// With a binary suffix, and rounded down to pages.
fn parse_bytes(text: &str) -> SysResult<Option<u64>> {
    let unit = text.chars().last().and_then(|last| "KMGTPE".find(last.to_ascii_uppercase()));
    let (digits, shift) = unit.map_or((text, 0), |index| (&text[..text.len() - 1], 10 * (index + 1)));
    let bytes = (text != "max").then(|| digits.parse::<u64>()).transpose().or_errno(EINVAL)?;
    let bytes = bytes.and_then(|count| count.checked_mul(1 << shift)).map(page_down);
    Ok(bytes.filter(|bytes| *bytes < page_down(i64::MAX as u64)))
}

fn all_cpus(_: &Task, _: &Arc<Cgroup>) -> String {
    line(cpu_list(&Vec::from_iter(0..platform::runtime::cpu_count() as u32)))
}

fn memory_figures(anonymous: u64, held: u64) -> String {
    format!("anon {anonymous}\nfile {held}\nshmem {held}\ninactive_file 0\nactive_file 0\n")
}

fn cpu_figures(reader: &Task, group: &Arc<Cgroup>) -> String {
    let time = group.cpu_time(&reader.kernel.tasks.lock());
    let [total, user, system] = [time.total(), time.user, time.system].map(|time| time.as_micros());
    let mut text = format!("usage_usec {total}\nuser_usec {user}\nsystem_usec {system}\n");
    if !group.is_root() && group.controllers().contains(CPU) {
        let Counts { throttles, throttled_microseconds, .. } = group.state.lock().counts;
        text += &format!("nr_throttled {throttles}\nthrottled_usec {throttled_microseconds}\n");
    }
    text
}

/// The ids of the group's own processes, or of their threads.
fn list_ids(reader: &Task, group: &Cgroup, of_threads: bool) -> String {
    let task_set = reader.kernel.tasks.lock();
    let ids = group.living(&task_set).filter(|process| process.cgroup().id == group.id).flat_map(|process| {
        if of_threads { process.threads().iter().map(|task| task.tid()).collect() } else { vec![process.pid] }
    });
    ids.map(|id| line(reader.pid_to_user(id))).collect()
}

fn processes(reader: &Task, group: &Arc<Cgroup>) -> String {
    list_ids(reader, group, false)
}

fn threads(reader: &Task, group: &Arc<Cgroup>) -> String {
    list_ids(reader, group, true)
}

fn move_process(writer: &Writer, text: &str) -> SysResult<()> {
    let node = writer.node;
    node.group.admit(&writer.find(text)?.process, |source| node.check_may_move(writer.opener, source))
}

/// No group is threaded, so a thread can only stay where it is.
fn move_thread(writer: &Writer, text: &str) -> SysResult<()> {
    let source = writer.find(text)?.process.cgroup();
    writer.node.check_may_move(writer.opener, &source)?;
    if source.id == writer.node.group.id { Ok(()) } else { err(EOPNOTSUPP) }
}

fn set_type(_: &Writer, text: &str) -> SysResult<()> {
    if text == "threaded" { Err(unsupported("threaded cgroups", EOPNOTSUPP)) } else { err(EINVAL) }
}

fn control_subtree(writer: &Writer, text: &str) -> SysResult<()> {
    let (mut on, mut off) = (Controllers::empty(), Controllers::empty());
    for word in text.split(' ').filter(|word| !word.is_empty()) {
        let (sign, name) = word.split_at_checked(1).or_errno(EINVAL)?;
        let mut known = Controllers::all().iter_names();
        let (_, controller) = known.find(|(known, _)| known.to_lowercase() == name).or_errno(EINVAL)?;
        (on, off) = match sign {
            "+" => (on | controller, off - controller),
            "-" => (on - controller, off | controller),
            _ => return err(EINVAL),
        };
    }
    writer.node.group.control_subtree(writer.task.kernel, on, off)
}

fn kill(writer: &Writer, text: &str) -> SysResult<()> {
    if !parse_flag(text, ERANGE)? {
        return err(ERANGE);
    }
    writer.node.group.kill(&writer.task.kernel.tasks.lock());
    Ok(())
}

fn set_bandwidth(writer: &Writer, text: &str) -> SysResult<()> {
    let mut words = text.split_ascii_whitespace();
    let quota = parse_limit(words.next().or_errno(EINVAL)?, u64::MAX, EINVAL)?;
    let period = words.next().map(str::parse).transpose().or_errno(EINVAL)?;
    let new = Bandwidth { quota, period: period.unwrap_or(writer.node.group.settings().cpu_max.period) };
    new.is_valid().then(|| writer.configure(|settings| settings.cpu_max = new)).or_errno(EINVAL)
}

#[cfg(test)]
mod tests {
    use super::*;
    use abi::file::DeviceId;

    #[test]
    fn each_file_has_its_own_inode_number() {
        let root = crate::kernel::cgroup::Hierarchy::default().root;
        let names = COMMON.iter().chain(&ROOT).chain(&CHILD).map(|control| control.name).chain([""]);
        let names = std::collections::BTreeSet::from_iter(names);
        let numbers = names.iter().map(|name| root.inode_id(DeviceId::default(), name).number);
        assert_eq!(std::collections::BTreeSet::from_iter(numbers).len(), names.len());
    }
}

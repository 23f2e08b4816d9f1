//! signalfd(2): signals read from a descriptor. They are always those of the task that reads.

use crate::base::{Sink, Source, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::prelude::*;
use crate::vfs::{ByteStream, File, FileOps, Io, Pollable};
use abi::poll::Events;
use abi::signal::{SigInfo, Signal, SignalFdInfo, SignalSet, code};
use zerocopy::{FromZeros, IntoBytes};

#[derive(Default)]
pub struct SignalFd(pub(super) Mutex<SignalSet>);

impl SignalFd {
    pub fn set_mask(&self, task: &Task, mask: SignalSet) {
        *self.0.lock() = mask - SignalSet::UNBLOCKABLE;
        task.process.signalled.notify(Events::READABLE);
    }

    pub(super) fn mask(&self) -> SignalSet {
        *self.0.lock()
    }
}

fn convert(info: &SigInfo) -> SignalFdInfo {
    let mut out =
        SignalFdInfo { number: info.number, errno: info.errno, code: info.code, ..FromZeros::new_zeroed() };
    let [_, value, user_time, system_time, ..] = info.fields;
    let from_kernel = (1..code::KERNEL).contains(&info.code);
    if info.code < 0 {
        (out.pointer, out.integer) = (value, value as i32);
    }
    match info.timer_id() {
        Some(id) => (out.timer, out.overruns) = (id, info.overruns()),
        None if from_kernel && SignalSet::SYNCHRONOUS.contains(info.signal()) => out.address = info.address(),
        None if from_kernel && info.signal() != Signal::CHLD => {
            (out.band, out.fd) = (info.fields[0] as u32, value as i32)
        }
        None => (out.pid, out.uid) = (info.sender_pid(), info.sender_uid()),
    }
    if from_kernel && info.signal() == Signal::CHLD {
        (out.status, out.user_time, out.system_time) = (value as i32, user_time, system_time);
    }
    out
}

impl FileOps for SignalFd {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn describe(&self, text: &mut String) {
        *text += &format!("sigmask:\t{:016x}\n", self.mask().0);
    }
}

impl ByteStream for SignalFd {
    fn read(&self, task: &dyn VfsCaller, _file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        let task = Task::of(task);
        let (room, mut count) = (sink.free_space() / size_of::<SignalFdInfo>(), 0);
        for info in std::iter::from_fn(|| task.take_signal(self.mask())).take(room) {
            count += sink.put(convert(&info).as_bytes())?;
        }
        match (room, count) {
            (0, _) => err(EINVAL),
            (_, 0) => err(EAGAIN),
            _ => Ok(count),
        }
    }

    fn write(&self, _task: &dyn VfsCaller, _file: &File, _source: &mut dyn Source) -> SysResult<usize> {
        err(EINVAL)
    }

    fn ignores_seeks(&self) -> bool {
        true
    }
}

impl Pollable for SignalFd {
    fn readiness(&self, task: &dyn VfsCaller) -> Events {
        let task = Task::of(task);
        if (task.pending_signals() & self.mask()).is_empty() { Events::empty() } else { Events::IN }
    }

    fn watch(&self, task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        let task = Task::of(task);
        task.process.signalled.watch(events, watcher)
    }
}

//! An open file of a group. Its text is made by a read from the start, and kept so that later reads agree with it.

use super::Node;
use super::controls::{Control, Writer};
use crate::auth::Credentials;
use crate::base::{Charge, Sink, Source, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::cgroup::EventFile;
use crate::kernel::prelude::*;
use crate::vfs::{Content, FileOps, Io, Pollable};
use abi::memory::PAGE_SIZE;
use abi::poll::Events;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

type Text = (Vec<u8>, Charge);

pub(super) struct ControlFile {
    node: Arc<Node>,
    control: &'static Control,
    pub opener: Arc<Credentials>,
    pub text: Mutex<Option<Arc<Text>>>,
    /// For a file of events: its version when it was last read.
    pub seen: AtomicU64,
}

impl ControlFile {
    pub fn new(node: Arc<Node>, control: &'static Control, opener: Arc<Credentials>) -> Self {
        Self { node, control, opener, text: Mutex::default(), seen: u64::MAX.into() }
    }

    /// `None` unless it is a file of events.
    pub fn version(&self) -> Option<u64> {
        let file = EventFile::ALL.into_iter().find(|file| file.name() == self.control.name)?;
        Some(self.node.group.state.lock().versions[file as usize])
    }

    /// `ENODEV` once its group or its controller is gone.
    fn check_present(&self) -> SysResult<()> {
        if self.node.controls().any(|it| std::ptr::eq(it, self.control)) { Ok(()) } else { err(ENODEV) }
    }

    pub fn keep(&self, text: Vec<u8>) -> SysResult<Arc<Text>> {
        let charge = self.node.kernel.budget.charge(text.len() as u64).or_errno(ENOMEM)?;
        Ok(self.text.lock().insert(Arc::new((text, charge))).clone())
    }
}

impl FileOps for ControlFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        super::checkpoint::save_file(self, saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        self.control.name.ends_with(".events").then_some(self)
    }
}

impl Pollable for ControlFile {
    fn readiness(&self, _: &dyn VfsCaller) -> Events {
        let is_current = self.version() == Some(self.seen.load(Relaxed)) && self.check_present().is_ok();
        let always = Events::READABLE | Events::WRITABLE;
        if is_current { always } else { always | Events::PRI | Events::ERR }
    }

    fn watch(&self, _: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.node.group.changes.watch(events, watcher)
    }
}

impl Content for ControlFile {
    fn read_at(&self, task: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let kept = self.text.lock().clone().filter(|_| offset > 0);
        let text = match kept {
            Some(text) => text,
            None => {
                self.check_present()?;
                self.version().inspect(|version| self.seen.store(*version, Relaxed));
                self.keep(self.control.read.or_errno(EINVAL)?(Task::of(task), &self.node.group).into())?
            }
        };
        sink.put(text.0.get(offset as usize..).unwrap_or_default())
    }

    fn write_at(&self, task: &dyn VfsCaller, _offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        let mut value = [0; PAGE_SIZE as usize];
        if source.remaining() > value.len() {
            return err(E2BIG);
        }
        let count = source.take(&mut value)?;
        let text = value[..count].split(|byte| *byte == 0).next().unwrap_or_default();
        let writer = Writer { task: Task::of(task), opener: &self.opener, node: &self.node };
        self.check_present()?;
        self.control.write.or_errno(EINVAL)?(&writer, str::from_utf8(text).or_errno(EINVAL)?.trim())?;
        Ok(count)
    }

    fn size(&self) -> SysResult<u64> {
        Ok(0)
    }

    fn set_size(&self, _size: u64) -> SysResult<()> {
        Ok(())
    }
}

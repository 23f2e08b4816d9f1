//! A pipe's buffer, and the reading and writing of its ends.

use super::{ByteQueue, report_count};
use crate::base::{Budget, Charge, Sink, Source, WaitQueue, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{ByteStream, File, FileOps, Io, Pollable, Vfs, VfsCaller};
use abi::{file::OpenFlags, poll::Events, raw::ioctl::FIONREAD, signal::Signal};
use std::collections::VecDeque;

/// Also `PIPE_BUF`.
pub(super) const PAGE: usize = 4096;
const DEFAULT_PAGES: usize = 16;
/// The most that a task without `CAP_SYS_RESOURCE` may ask for.
pub const MAX_PIPE_SIZE: usize = 1 << 20;
/// `pipe-user-pages-soft`. Once an unprivileged user's pipes have room for this much, new ones are small and none can grow.
pub const USER_PIPE_PAGES: u64 = 1024 * DEFAULT_PAGES as u64;
const SMALL_PAGES: usize = 2;

/// A pipe's capacity is counted in pages, however little each holds. Programs can tell, so the pages are
/// accounted for here although the bytes lie together.
#[derive(Clone, Copy)]
pub(super) struct Page {
    pub(super) unread: u16,
    /// What a later write may add.
    pub(super) spare: u16,
    pub(super) is_packet: bool,
}

pub(super) struct Buffer {
    pub bytes: ByteQueue,
    pub(super) pages: VecDeque<Page>,
    pub(super) page_limit: usize,
}

impl Buffer {
    fn new(budget: &Arc<Budget>) -> Self {
        Self { bytes: ByteQueue::new(budget), pages: VecDeque::new(), page_limit: DEFAULT_PAGES }
    }

    /// The bytes that its free pages can hold.
    pub fn free_space(&self) -> usize {
        self.page_limit.saturating_sub(self.pages.len()) * PAGE
    }

    /// The odd part of a write joins the last page if it fits whole, and the rest takes new pages. So a write
    /// of up to a page is never split.
    fn write(&mut self, source: &mut dyn Source, as_packets: bool) -> SysResult<usize> {
        let odd = source.remaining() % PAGE;
        let joining = if self.pages.back().is_some_and(|last| odd <= last.spare.into()) { odd } else { 0 };
        let limit = joining + self.free_space();
        if limit == 0 {
            return err(EAGAIN);
        }
        let count = self.bytes.fill(source, limit)?;
        let joined = joining.min(count);
        if let Some(last) = self.pages.back_mut() {
            last.unread += joined as u16;
            last.spare -= joined as u16;
        }
        self.add_pages(count - joined, as_packets);
        Ok(count)
    }

    /// Appends in new pages, even past the limit.
    pub fn append(&mut self, source: &mut dyn Source, limit: usize) -> SysResult<usize> {
        let count = self.bytes.fill(source, limit)?;
        self.add_pages(count, false);
        Ok(count)
    }

    fn add_pages(&mut self, count: usize, is_packet: bool) {
        self.pages.extend((0..count).step_by(PAGE).map(|start| {
            let unread = PAGE.min(count - start) as u16;
            Page { unread, spare: if is_packet { 0 } else { PAGE as u16 - unread }, is_packet }
        }));
    }

    /// A read ends with the first packet that it reaches, and discards what it leaves of it.
    fn read(&mut self, sink: &mut dyn Sink) -> SysResult<usize> {
        let (mut reach, mut ends_in_packet) = (0, false);
        for page in &self.pages {
            (reach, ends_in_packet) = (reach + usize::from(page.unread), page.is_packet);
            if ends_in_packet || reach >= sink.free_space() {
                break;
            }
        }
        let count = self.bytes.peek(0, reach, sink)?;
        self.consume(if ends_in_packet && sink.free_space() == 0 { reach } else { count });
        Ok(count)
    }

    pub fn consume(&mut self, mut count: usize) {
        self.bytes.consume(count);
        while let Some(page) = self.pages.front_mut() {
            if count < page.unread.into() {
                page.unread -= count as u16;
                return;
            }
            count -= usize::from(page.unread);
            self.pages.pop_front();
        }
    }
}

/// The open files on one side of a pipe.
#[derive(Clone, Copy, Default)]
pub(super) struct Side {
    pub open: usize,
    pub ever_opened: u64,
}

pub(super) struct State {
    pub buffer: Buffer,
    pub readers: Side,
    pub writers: Side,
    /// The pipe's capacity in pages, as counted against `Pipe::user`.
    charge: Charge,
}

impl State {
    pub fn set_page_limit(&mut self, pages: usize) {
        self.buffer.page_limit = pages;
        let _ = self.charge.resize(pages as u64);
    }

    /// Whether the task may give the pipe this capacity.
    fn is_within_user_limit(&self, task: &dyn VfsCaller, pages: usize) -> bool {
        self.charge.total() - self.charge.bytes() + pages as u64 <= USER_PIPE_PAGES
            || [Caps::SYS_RESOURCE, Caps::SYS_ADMIN].into_iter().any(|it| task.credentials().has(it))
    }

    /// Whether there is data, or else the end of it.
    pub fn has_data(&self) -> SysResult<bool> {
        if self.buffer.bytes.is_empty() && self.writers.open > 0 {
            return err(EAGAIN);
        }
        Ok(!self.buffer.bytes.is_empty())
    }

    pub fn require_reader(&self, task: &dyn VfsCaller) -> SysResult<()> {
        if self.readers.open == 0 {
            task.raise(Signal::PIPE);
            return err(EPIPE);
        }
        Ok(())
    }
}

pub(super) struct Pipe {
    pub state: Mutex<State>,
    pub queue: WaitQueue,
    /// Who made it.
    pub user: Uid,
}

impl Pipe {
    pub fn new(task: &dyn VfsCaller) -> Arc<Self> {
        let mut pipe = Self::of_user(task.vfs(), task.budget(), task.credentials().uid.real);
        let state = pipe.state.get_mut();
        state.set_page_limit(if state.is_within_user_limit(task, DEFAULT_PAGES) {
            DEFAULT_PAGES
        } else {
            SMALL_PAGES
        });
        Arc::new(pipe)
    }

    /// Its page limit is still to be set.
    pub fn of_user(vfs: &Vfs, budget: &Arc<Budget>, user: Uid) -> Self {
        let (buffer, charge) = (Buffer::new(budget), vfs.pipe_pages.of(user).open());
        let state = State { buffer, readers: Side::default(), writers: Side::default(), charge };
        Self { state: Mutex::new(state), queue: WaitQueue::default(), user }
    }

    /// Lets `take` remove data, if there is any, and wakes the writers that this makes room for.
    pub fn drain(&self, take: impl FnOnce(&mut Buffer) -> SysResult<usize>) -> SysResult<usize> {
        let mut state = self.state.lock();
        if !state.has_data()? {
            return Ok(0);
        }
        let was_full = state.buffer.free_space() == 0;
        let count = take(&mut state.buffer)?;
        let made_room = was_full && state.buffer.free_space() > 0;
        drop(state);
        if made_room {
            self.queue.notify(Events::WRITABLE);
        }
        Ok(count)
    }

    /// Lets `put` add data, if anyone could read it, and wakes the readers.
    pub fn feed(
        &self,
        task: &dyn VfsCaller,
        put: impl FnOnce(&mut Buffer) -> SysResult<usize>,
    ) -> SysResult<usize> {
        let mut state = self.state.lock();
        state.require_reader(task)?;
        let count = put(&mut state.buffer)?;
        drop(state);
        self.queue.notify(Events::READABLE);
        Ok(count)
    }
}

pub(super) struct PipeEnd {
    pub pipe: Arc<Pipe>,
    pub(super) reads: bool,
    pub(super) writes: bool,
    /// For a reader that came before any writer: it sees no hang-up while `ever_opened` is still this.
    pub(super) awaited_writer: Option<u64>,
}

impl PipeEnd {
    pub fn open(pipe: Arc<Pipe>, state: &mut State, flags: OpenFlags) -> Self {
        let (reads, writes) = (flags.readable(), flags.writable());
        for (side, joins) in [(&mut state.readers, reads), (&mut state.writers, writes)] {
            side.open += usize::from(joins);
            side.ever_opened += u64::from(joins);
        }
        let awaited_writer = (state.writers.open == 0).then_some(state.writers.ever_opened);
        Self { pipe, reads, writes, awaited_writer }
    }
}

impl Drop for PipeEnd {
    fn drop(&mut self) {
        let mut state = self.pipe.state.lock();
        state.readers.open -= usize::from(self.reads);
        state.writers.open -= usize::from(self.writes);
        match (state.readers.open, state.writers.open) {
            (0, 0) => state.buffer.consume(usize::MAX),
            (0, _) | (_, 0) => self.pipe.queue.notify_all(),
            _ => {}
        }
    }
}

impl FileOps for PipeEnd {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn ioctl(&self, task: &dyn VfsCaller, _file: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        match request {
            FIONREAD => report_count(task, argument, self.pipe.state.lock().buffer.bytes.len()),
            _ => err(ENOTTY),
        }
    }
}

impl ByteStream for PipeEnd {
    fn read(&self, _task: &dyn VfsCaller, _file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        if sink.free_space() == 0 { Ok(0) } else { self.pipe.drain(|buffer| buffer.read(sink)) }
    }

    fn write(&self, task: &dyn VfsCaller, file: &File, source: &mut dyn Source) -> SysResult<usize> {
        if source.remaining() == 0 {
            return Ok(0);
        }
        self.pipe.feed(task, |buffer| buffer.write(source, file.flags().contains(OpenFlags::DIRECT)))
    }
}

impl Pollable for PipeEnd {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        let State { buffer, readers, writers, .. } = &*self.pipe.state.lock();
        let mut events = Events::empty();
        if self.reads {
            events.set(Events::READABLE, !buffer.bytes.is_empty());
            events.set(Events::HUP, writers.open == 0 && self.awaited_writer != Some(writers.ever_opened));
        }
        if self.writes {
            events.set(Events::WRITABLE, buffer.free_space() > 0);
            events.set(Events::ERR, readers.open == 0);
        }
        events
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.pipe.queue.watch(events, watcher)
    }
}

/// `F_GETPIPE_SZ`
pub fn pipe_size(file: &File) -> SysResult<usize> {
    match file.downcast::<PipeEnd>() {
        Some(end) => Ok(end.pipe.state.lock().buffer.page_limit * PAGE),
        None => super::host::pipe_size(file),
    }
}

/// `F_SETPIPE_SZ`. Returns the size that the pipe got.
pub fn set_pipe_size(task: &dyn VfsCaller, file: &File, size: u64) -> SysResult<usize> {
    let Some(PipeEnd { pipe, .. }) = file.downcast() else {
        // The host's pipes are not the guest's to resize.
        return super::host::pipe_size(file).and(err(EPERM));
    };
    if size as u32 > 1 << 31 {
        return err(EINVAL);
    }
    let size = (size as u32 as usize).max(PAGE).next_power_of_two();
    let (mut state, pages) = (pipe.state.lock(), size / PAGE);
    if size > MAX_PIPE_SIZE.max(state.buffer.page_limit * PAGE) {
        task.credentials().require(Caps::SYS_RESOURCE)?;
    }
    if pages > state.buffer.page_limit && !state.is_within_user_limit(task, pages) {
        return err(EPERM);
    }
    if pages < state.buffer.pages.len() {
        return err(EBUSY);
    }
    state.set_page_limit(pages);
    pipe.queue.notify(Events::WRITABLE);
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buffer() -> Buffer {
        Buffer::new(&Budget::new(1 << 20))
    }

    fn write(buffer: &mut Buffer, count: usize, as_packets: bool) -> SysResult<usize> {
        buffer.write(&mut &vec![7; count][..], as_packets)
    }

    fn read(buffer: &mut Buffer, count: usize) -> usize {
        buffer.read(&mut &mut vec![0; count][..]).unwrap()
    }

    #[test]
    fn a_small_write_goes_in_whole_or_not_at_all() {
        let mut buffer = buffer();
        assert_eq!(write(&mut buffer, 65_000, false), Ok(65_000));
        assert_eq!(write(&mut buffer, 537, false), Err(EAGAIN));
        assert_eq!(write(&mut buffer, 536, false), Ok(536));
        assert_eq!(read(&mut buffer, PAGE - 1), PAGE - 1);
        assert_eq!(write(&mut buffer, 1, false), Err(EAGAIN));
        assert_eq!(read(&mut buffer, 1), 1);
        assert_eq!(write(&mut buffer, 3 * PAGE, false), Ok(PAGE));
    }

    #[test]
    fn packets_are_read_one_at_a_time_and_cut_short() {
        let mut buffer = buffer();
        for count in [10, 20, PAGE + 1] {
            assert_eq!(write(&mut buffer, count, true), Ok(count));
        }
        assert_eq!([100, 5, 9000, 9000].map(|room| read(&mut buffer, room)), [10, 5, PAGE, 1]);
        assert!(buffer.bytes.is_empty());
    }
}

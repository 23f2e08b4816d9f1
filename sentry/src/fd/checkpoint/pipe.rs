//! The records of pipes and FIFOs.

use crate::base::Budget;
use crate::checkpoint::*;
use crate::fd::fifo::{Fifos, PipeInode};
use crate::fd::pipe::{PAGE, Page, Pipe, PipeEnd};
use crate::prelude::*;
use crate::vfs::{AttributesRecord, Vfs, VfsPath};
use abi::file::OpenFlags;
use std::any::Any;

#[derive(Serialize, Deserialize)]
pub struct PipeRecord {
    /// `F_GETPIPE_SZ`
    size: u32,
    data: ByteBuf,
    /// For each of its pages: how much of `data` it holds, how much a write may add, and whether it is a packet.
    buffers: Vec<(u16, u16, bool)>,
    #[serde(default)]
    user: Uid,
}

impl Save for Pipe {
    const KIND: &'static str = "pipe";
    type Record = PipeRecord;

    fn save(self: &Arc<Self>, _: &mut Saver) -> Result<Self::Record> {
        let buffer = &self.state.lock().buffer;
        Ok(PipeRecord {
            size: (buffer.page_limit * PAGE) as u32,
            user: self.user,
            data: buffer.bytes.to_vec().into(),
            buffers: buffer.pages.iter().map(|page| (page.unread, page.spare, page.is_packet)).collect(),
        })
    }

    fn restore(
        PipeRecord { size, data, buffers, user }: Self::Record,
        loader: &mut Loader,
    ) -> Result<Arc<Self>> {
        let is_valid = size as usize >= PAGE
            && buffers.iter().all(|it| it.0 > 0 && usize::from(it.0) + usize::from(it.1) <= PAGE)
            && buffers.iter().map(|it| usize::from(it.0)).sum::<usize>() == data.len();
        check(is_valid, "a pipe's buffers are not valid")?;
        let pipe =
            Arc::new(Self::of_user(loader.context.get::<&Vfs>(), &loader.context.get::<Arc<Budget>>(), user));
        pipe.state.lock().set_page_limit(size as usize / PAGE);
        {
            let buffer = &mut pipe.state.lock().buffer;
            buffer.bytes.fill(&mut &data[..], usize::MAX).map_err(|_| out_of_memory())?;
            let page = |(unread, spare, is_packet)| Page { unread, spare, is_packet };
            buffer.pages = buffers.into_iter().map(page).collect();
        }
        Ok(pipe)
    }
}

#[derive(Serialize, Deserialize)]
pub struct InodeRecord {
    attributes: AttributesRecord,
    pipe: Ref,
}

impl Save for PipeInode {
    const KIND: &'static str = "pipe_inode";
    type Record = InodeRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(InodeRecord { attributes: self.base.attributes()?.into(), pipe: saver.object(&self.pipe) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { base: record.attributes.restore_detached()?, pipe: loader.object(record.pipe)? }))
    }
}

#[derive(Serialize, Deserialize)]
struct EndRecord {
    pipe: Ref,
    /// No writer has come since it was opened, so poll(2) reports no hang-up.
    awaits_writer: bool,
}

impl PipeEnd {
    pub const KIND: &str = "pipe_end";

    pub(in crate::fd) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let awaits_writer = self.awaited_writer == Some(self.pipe.state.lock().writers.ever_opened);
        let record = EndRecord { pipe: saver.object(&self.pipe), awaits_writer };
        saver.record(Self::KIND, &record)
    }

    pub(super) fn restore(
        number: Ref,
        location: &VfsPath,
        flags: OpenFlags,
        loader: &mut Loader,
    ) -> Result<Self> {
        let EndRecord { pipe, awaits_writer } = loader.record(number, Self::KIND)?;
        let (pipe, inode) = (loader.object::<Pipe>(pipe)?, location.inode());
        if !(&**inode as &dyn Any).is::<PipeInode>() {
            let fifos = loader.context.get::<&Vfs>().fifo_driver::<Fifos>();
            fifos.0.lock().insert(inode.id(), Arc::downgrade(&pipe));
        }
        let (reads, writes, mut state) = (flags.readable(), flags.writable(), pipe.state.lock());
        state.readers.open += usize::from(reads);
        state.writers.open += usize::from(writes);
        let awaited_writer = awaits_writer.then_some(state.writers.ever_opened);
        drop(state);
        Ok(Self { pipe, reads, writes, awaited_writer })
    }
}

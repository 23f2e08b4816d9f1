//! Creates anonymous pipes, and opens FIFOs.

use super::host::{EndedInode, HostPipeInode};
use super::pipe::{Pipe, PipeEnd};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{self, AttributeChange, Attributes, File, FileOps, Inode, InodeId, VfsCaller, VfsPath};
use abi::file::{FileKind, OpenFlags};
use hashbrown::HashMap;
use std::any::Any;

/// The pipe behind each FIFO that is open.
#[derive(Default)]
pub struct Fifos(pub(super) Mutex<HashMap<InodeId, Weak<Pipe>>>);

impl vfs::FifoDriver for Fifos {
    fn open<'a>(
        &'a self,
        task: &'a dyn VfsCaller,
        location: &'a VfsPath,
        flags: OpenFlags,
    ) -> crate::base::BoxFuture<'a, SysResult<Box<dyn FileOps>>> {
        Box::pin(open_fifo(self, task, location, flags))
    }
}

/// The inode of a pipe without a name, through which /proc finds it again.
pub(super) struct PipeInode {
    pub(super) base: Arc<dyn Inode>,
    pub(super) pipe: Arc<Pipe>,
}

impl Inode for PipeInode {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        self.base.id()
    }

    fn kind(&self) -> FileKind {
        FileKind::Fifo
    }

    fn attributes(&self) -> SysResult<Attributes> {
        self.base.attributes()
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        self.base.change(change)
    }
}

/// The reading end and the writing end. `flags` may have `NONBLOCK` and `DIRECT`.
pub fn new_pipe(task: &dyn VfsCaller, flags: OpenFlags) -> [Arc<File>; 2] {
    let pipe = Pipe::new(task);
    let base = vfs::detached_inode(task, FileKind::Fifo);
    let label = format!("pipe:[{}]", base.id().number);
    let location =
        VfsPath::detached(task.vfs(), Arc::new(PipeInode { base, pipe: pipe.clone() }), label.into());
    // The writer comes first, or the reader would wait for one before it reports a hang-up.
    let [writer, reader] = [flags | OpenFlags::WRONLY, flags & OpenFlags::NONBLOCK].map(|flags| {
        let end = PipeEnd::open(pipe.clone(), &mut pipe.state.lock(), flags);
        File::new(location.clone(), flags, Box::new(end))
    });
    [reader, writer]
}

fn pipe_of_fifo(fifos: &Fifos, task: &dyn VfsCaller, id: InodeId) -> Arc<Pipe> {
    let mut fifos = fifos.0.lock();
    if let Some(pipe) = fifos.get(&id).and_then(Weak::upgrade) {
        return pipe;
    }
    if fifos.len() == fifos.capacity() {
        fifos.retain(|_, pipe| pipe.strong_count() > 0);
        let open = fifos.len();
        fifos.reserve(open);
    }
    let pipe = Pipe::new(task);
    fifos.insert(id, Arc::downgrade(&pipe));
    pipe
}

async fn open_fifo(
    fifos: &Fifos,
    task: &dyn VfsCaller,
    location: &VfsPath,
    flags: OpenFlags,
) -> SysResult<Box<dyn FileOps>> {
    let inode = location.inode();
    if (&**inode as &dyn Any).is::<HostPipeInode>() || (&**inode as &dyn Any).is::<EndedInode>() {
        return inode.clone().open(task, flags);
    }
    if flags.contains(OpenFlags::ACCESS_MODE) {
        return err(EINVAL);
    }
    let (pipe, is_named) = match (&**inode as &dyn Any).downcast_ref::<PipeInode>() {
        Some(inode) => (inode.pipe.clone(), false),
        None => (pipe_of_fifo(fifos, task, inode.id()), true),
    };
    let may_wait = !flags.contains(OpenFlags::NONBLOCK);
    let far_side = |state: &super::pipe::State| if flags.readable() { state.writers } else { state.readers };
    let (end, found) = {
        let mut state = pipe.state.lock();
        if is_named && !may_wait && !flags.readable() && state.readers.open == 0 {
            return err(ENXIO);
        }
        (PipeEnd::open(pipe.clone(), &mut state, flags), far_side(&state))
    };
    pipe.queue.notify_all();
    if is_named && may_wait && found.open == 0 {
        let has_come = || (far_side(&pipe.state.lock()).ever_opened != found.ever_opened).then_some(());
        task.wait_on(&pipe.queue, None, has_come).await?;
    }
    Ok(Box::new(end))
}

//! Making pipes, and opening them by name.

use super::host::HostPipeInode;
use super::pipe::{Pipe, PipeEnd};
use crate::prelude::*;
use crate::vfs::{self, AttributeChange, Attributes, File, FileOps, Inode, InodeId, VfsPath};
use abi::file::{FileKind, OpenFlags};
use hashbrown::HashMap;
use std::{any::Any, sync::LazyLock};

/// The pipe behind each FIFO that is open.
static FIFOS: LazyLock<Mutex<HashMap<InodeId, Weak<Pipe>>>> = LazyLock::new(Mutex::default);

/// The inode of a pipe without a name, through which /proc finds it again.
struct PipeInode {
    base: Arc<dyn Inode>,
    pipe: Arc<Pipe>,
}

impl Inode for PipeInode {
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
pub fn new_pipe(task: &Task, flags: OpenFlags) -> [Arc<File>; 2] {
    let pipe = Pipe::new(&task.kernel.budget);
    let base = vfs::detached_inode(task, FileKind::Fifo);
    let label = format!("pipe:[{}]", base.id().number);
    let location = VfsPath::detached(Arc::new(PipeInode { base, pipe: pipe.clone() }), label.into());
    // The writer comes first, or the reader would wait for one before it reports a hang-up.
    let [writer, reader] = [flags | OpenFlags::WRONLY, flags & OpenFlags::NONBLOCK].map(|flags| {
        let end = PipeEnd::open(pipe.clone(), &mut pipe.state.lock(), flags);
        File::new(location.clone(), flags, Box::new(end))
    });
    [reader, writer]
}

fn pipe_of_fifo(task: &Task, id: InodeId) -> Arc<Pipe> {
    let mut fifos = FIFOS.lock();
    if let Some(pipe) = fifos.get(&id).and_then(Weak::upgrade) {
        return pipe;
    }
    if fifos.len() == fifos.capacity() {
        fifos.retain(|_, pipe| pipe.strong_count() > 0);
        let open = fifos.len();
        fifos.reserve(open);
    }
    let pipe = Pipe::new(&task.kernel.budget);
    fifos.insert(id, Arc::downgrade(&pipe));
    pipe
}

/// Opens a FIFO, or a pipe again through /proc. It waits for the other end as open(2) does.
pub async fn open_fifo(task: &Task, location: &VfsPath, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
    let inode = location.inode();
    if (&**inode as &dyn Any).is::<HostPipeInode>() {
        return inode.clone().open(task, flags);
    }
    if flags.contains(OpenFlags::ACCESS_MODE) {
        return Err(EINVAL);
    }
    let (pipe, is_named) = match (&**inode as &dyn Any).downcast_ref::<PipeInode>() {
        Some(inode) => (inode.pipe.clone(), false),
        None => (pipe_of_fifo(task, inode.id()), true),
    };
    let may_wait = !flags.contains(OpenFlags::NONBLOCK);
    let far_side = |state: &super::pipe::State| if flags.readable() { state.writers } else { state.readers };
    let (end, found) = {
        let mut state = pipe.state.lock();
        if is_named && !may_wait && !flags.readable() && state.readers.open == 0 {
            return Err(ENXIO);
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

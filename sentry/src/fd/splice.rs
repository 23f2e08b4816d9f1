//! Moving data into, out of and between pipes. The bytes are copied, but never through the guest.

use super::pipe::{Pipe, PipeEnd};
use crate::base::{Sink, with_scratch};
use crate::caller::UserBuffer;
use crate::prelude::*;
use crate::vfs::{File, VfsCaller};
use abi::file::{IoFlags, OpenFlags};
use abi::poll::Events;

/// One end of a transfer.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub file: &'a File,
    /// Instead of the file's position.
    pub offset: Option<u64>,
}

pub fn is_pipe(file: &File) -> bool {
    pipe_of(file).is_some() || super::host::pipe_size(file).is_ok()
}

fn pipe_of(file: &File) -> Option<&Pipe> {
    file.downcast::<PipeEnd>().map(|end| &*end.pipe)
}

/// Repeats `attempt` until it gives something other than `EAGAIN`, or until the end that is not ready is one
/// that may not be waited for. `nonblocking` forbids waiting for a pipe.
async fn retry_while_eagain(
    task: &dyn VfsCaller,
    ends: &[(&File, Events)],
    nonblocking: bool,
    mut attempt: impl FnMut() -> SysResult<usize> + Send,
) -> SysResult<usize> {
    let is_nonblocking = |file: &File| file.flags().contains(OpenFlags::NONBLOCK);
    let nonblocking = nonblocking || ends.iter().any(|(file, _)| is_pipe(file) && is_nonblocking(file));
    let must_fail = |&(file, events): &(&File, Events)| {
        (if is_pipe(file) { nonblocking } else { is_nonblocking(file) })
            && !file.readiness(task).intersects(events | Events::ALWAYS)
    };
    let mut try_once =
        || Some(attempt()).filter(|result| *result != Err(EAGAIN) || ends.iter().any(must_fail));
    if let Some(result) = try_once() {
        return result;
    }
    let _watches: Vec<_> =
        ends.iter().map(|(file, events)| file.watch(task, *events, task.watcher())).collect();
    task.wait_until(None, try_once).await?
}

/// splice(2). At least one end is a pipe.
pub async fn splice(
    task: &dyn VfsCaller,
    from: End<'_>,
    to: End<'_>,
    limit: usize,
    nonblocking: bool,
) -> SysResult<usize> {
    let attempt = || match (pipe_of(from.file), pipe_of(to.file)) {
        (Some(from), Some(to)) => between_pipes(task, from, to, limit, true),
        (Some(from), None) => from.drain(|buffer| {
            let count =
                to.file.try_write(task, to.offset, &mut buffer.bytes.as_source(limit), IoFlags::empty())?;
            buffer.consume(count);
            Ok(count)
        }),
        (None, Some(to)) => into_pipe(task, from, to, limit),
        (None, None) => Err(unsupported("splice with no pipe but the host's", EINVAL)),
    };
    retry_while_eagain(task, &[(from.file, Events::IN), (to.file, Events::OUT)], nonblocking, attempt).await
}

/// tee(2)
pub async fn tee(
    task: &dyn VfsCaller,
    from: &File,
    to: &File,
    limit: usize,
    nonblocking: bool,
) -> SysResult<usize> {
    let (source, target) = pipe_of(from).zip(pipe_of(to)).or_errno(EINVAL)?;
    let attempt = || between_pipes(task, source, target, limit, false);
    retry_while_eagain(task, &[(from, Events::IN), (to, Events::OUT)], nonblocking, attempt).await
}

/// vmsplice(2)
pub async fn vmsplice(
    task: &dyn VfsCaller,
    file: &File,
    mut memory: UserBuffer<'_>,
    nonblocking: bool,
) -> SysResult<usize> {
    if memory.free_space() == 0 {
        return Ok(0);
    }
    if !is_pipe(file) {
        return err(EBADF);
    }
    if file.flags().writable() {
        let attempt = || file.try_write(task, None, &mut memory, IoFlags::empty());
        retry_while_eagain(task, &[(file, Events::OUT)], nonblocking, attempt).await
    } else {
        retry_while_eagain(task, &[(file, Events::IN)], nonblocking, || {
            file.try_read(task, None, &mut memory)
        })
        .await
    }
}

fn between_pipes(
    task: &dyn VfsCaller,
    from: &Pipe,
    to: &Pipe,
    limit: usize,
    consumes: bool,
) -> SysResult<usize> {
    let (mut source, mut target) = match std::ptr::from_ref(from).cmp(&std::ptr::from_ref(to)) {
        std::cmp::Ordering::Equal => return err(EINVAL),
        std::cmp::Ordering::Less => (from.state.lock(), to.state.lock()),
        std::cmp::Ordering::Greater => {
            let target = to.state.lock();
            (from.state.lock(), target)
        }
    };
    let has_data = source.has_data()?;
    target.require_reader(task)?;
    if !has_data {
        return Ok(0);
    }
    let room = Some(target.buffer.free_space()).filter(|room| *room > 0).or_errno(EAGAIN)?;
    let count = target.buffer.append(&mut source.buffer.bytes.as_source(limit), room)?;
    if consumes {
        source.buffer.consume(count);
        from.queue.notify(Events::WRITABLE);
    }
    to.queue.notify(Events::READABLE);
    Ok(count)
}

/// The pipe is not locked during the read, which may close descriptors that came through a socket. So a writer
/// that comes between can leave the pipe a little over its size.
fn into_pipe(task: &dyn VfsCaller, from: End<'_>, to: &Pipe, limit: usize) -> SysResult<usize> {
    let room = {
        let state = to.state.lock();
        state.require_reader(task)?;
        Some(state.buffer.free_space()).filter(|room| *room > 0).or_errno(EAGAIN)?
    };
    with_scratch(room.min(limit), |scratch| {
        match from.file.try_read(task, from.offset, &mut &mut *scratch)? {
            0 => Ok(0),
            count => to.feed(task, |buffer| buffer.append(&mut &scratch[..count], count)),
        }
    })
}

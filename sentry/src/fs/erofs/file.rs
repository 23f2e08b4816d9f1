//! An open regular file of an image.

use crate::base::{Sink, in_steps, with_scratch};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{Backing, Content, Extent, FileOps, Io, ReadAhead, VfsCaller};

pub struct ImageFile(pub Arc<Extent>);

impl FileOps for ImageFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        crate::vfs::save_reopened(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn backing(&self, _: bool) -> SysResult<Backing> {
        Ok(Backing::Host { fd: self.0.fd.clone(), guard: None, extent: Some(self.0.clone()) })
    }
}

impl Content for ImageFile {
    fn read_at(&self, _: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let Extent { fd, start, size } = &*self.0;
        let length = sink.free_space().min(size.saturating_sub(offset) as usize);
        in_steps(length, |done| {
            with_scratch(length - done, |buffer| {
                match rustix::io::pread(fd, &mut *buffer, start + offset + done as u64)? {
                    // The blob has been cut short, which must not look like the end of the file.
                    0 => err(EIO),
                    count => sink.put(&buffer[..count]),
                }
            })
        })
    }

    fn read_ahead(&self) -> ReadAhead {
        ReadAhead::Unseen
    }

    fn size(&self) -> SysResult<u64> {
        Ok(self.0.size)
    }
}

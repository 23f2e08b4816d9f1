//! Finds the subsystem that restores a record of an inode, a file system or an open file, by the record's kind.

use crate::checkpoint::*;
use crate::config::{DiskFiles, ImageFiles, MountSource};
use crate::fd::{AioEvents, FindTask};
use crate::kernel::prelude::*;
use crate::kernel::task::RestoreTerminal;
use crate::vfs::{FileOps, FileSystem, Inode, Restorer, VfsPath};
use abi::file::OpenFlags;

const RESTORERS: &[&dyn Restorer] = &[
    // Files.
    &crate::vfs::VfsRestorer,
    &crate::fs::tmpfs::TmpfsRestorer,
    &crate::fs::erofs::ErofsRestorer,
    &crate::fs::overlay::OverlayRestorer,
    &crate::fs::host::HostRestorer,
    &crate::fs::dev::MemDevices,
    crate::pseudofs::proc::RESTORER,
    &crate::pseudofs::proc::ProcRestorer,
    crate::pseudofs::sys::RESTORER,
    &crate::pseudofs::cgroup::CgroupRestorer,
    &crate::syscalls::FsContextRestorer,
    // Streams, sockets, IPC and terminals.
    &crate::fd::FdRestorer,
    &crate::net::NetRestorer,
    &crate::ipc::IpcRestorer,
    &crate::tty::TtyRestorer,
    // Tasks.
    &crate::kernel::KernelRestorer,
];

/// Asks each subsystem in turn.
struct All;

fn first<T>(
    number: Ref,
    loader: &mut Loader,
    restore: impl Fn(&dyn Restorer, &mut Loader) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let found = RESTORERS.iter().find_map(|restorer| restore(*restorer, loader).transpose());
    found.unwrap_or_else(|| Err(loader.unexpected(number))).map(Some)
}

impl Restorer for All {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        first(number, loader, |restorer, loader| restorer.inode(number, loader))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        first(number, loader, |restorer, loader| restorer.file_system(number, loader))
    }

    fn file_ops(
        &self,
        number: Ref,
        file: (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        first(number, loader, |restorer, loader| restorer.file_ops(number, file, loader))
    }
}

pub fn prepare_loader(loader: &mut Loader, image: Option<(ImageFiles, DiskFiles)>) {
    loader.context.insert::<&'static dyn Restorer>(&All);
    loader.context.insert(RestoreTerminal(crate::tty::restore_terminal));
    loader.context.insert(AioEvents(Kernel::of(loader).aio_events.clone()));
    loader.context.insert(FindTask(|loader, tid| Some(Kernel::of(loader).tasks.lock().task(tid).ok()?)));
    let (config, (image, disk)) = (&Kernel::of(loader).config, image.unzip());
    let mut sources = config.mounts.iter().map(|mount| &mount.source);
    let size = sources
        .find_map(|it| if let MountSource::Image { disk_bytes } = it { Some(*disk_bytes) } else { None });
    loader.context.insert(image);
    loader.context.insert(disk.zip(size));
    loader.context.insert(super::mounts::host_mounts(config));
}

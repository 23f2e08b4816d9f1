//! Saving a whole sandbox, and booting one from a snapshot.

use super::held::HeldRecord;
use super::{BootError, Child, FREEZE_TIMEOUT, Sandbox, kinds, mounts};
use crate::arch::cpuid::ProcessorRecord;
use crate::checkpoint::*;
use crate::config::{DiskFiles, ImageFiles, KernelConfig, ResourceLimits, Streams};
use crate::fs::host::HostFilesRecord;
use crate::fs::tmpfs::MemoryFilesRecord;
use crate::kernel::ClocksRecord;
use crate::kernel::cgroup::{Hierarchy, HierarchyRecord};
use crate::kernel::prelude::*;
use crate::kernel::task::{TaskSet, TaskSetRecord};
use crate::snapshot::SnapshotFiles;
use crate::tty::{Terminals, TerminalsRecord};
use crate::vfs::FsContext;
use platform::Platform;
use platform::runtime::{self, Instant};
use std::os::fd::OwnedFd;

const KIND: &str = "kernel";

#[derive(Serialize, Deserialize)]
struct KernelRecord {
    processor: ProcessorRecord,
    /// Set if a thread is in the middle of the host's vDSO: a hash of its code.
    host_vdso: Option<u64>,
    clocks: ClocksRecord,
    user_namespace: Ref,
    nsproxy: Ref,
    vfs: Ref,
    host_files: HostFilesRecord,
    memory_files: MemoryFilesRecord,
    tasks: TaskSetRecord,
    terminals: TerminalsRecord,
    /// The process that the sandbox was started with, if it runs.
    first_process: Option<Ref>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    held: Vec<HeldRecord>,
    #[serde(default)]
    cgroups: Option<HierarchyRecord>,
}

/// What a sandbox is restored from, and what takes the place of the outside that it had.
pub struct Restore {
    pub files: SnapshotFiles,
    pub limits: ResourceLimits,
    /// The socket to the network gofer.
    pub network: Option<OwnedFd>,
    /// For the first process. Without them it is treated as every other process that was started from outside: its input
    /// is at its end, and its output is discarded. Only its terminal goes on waiting for keys.
    pub streams: Option<Streams>,
}

impl Sandbox {
    /// Saves the sandbox, which must be frozen and stays so. `socket` takes the `PagesRequest`s, and `number` is that of the
    /// new file of pages, which must be higher than any that the sandbox has had. The error is one line.
    pub async fn save(
        self,
        first: Option<&Child>,
        socket: OwnedFd,
        number: u32,
    ) -> std::result::Result<(), String> {
        let kernel = self.kernel;
        let pages = PagesWriter::new(socket, number, &kernel.pages_files.lock());
        let mut saver = Saver::new(pages, Instant::now());
        let clocks = ClocksRecord::new(kernel);
        saver.context.insert(kernel);
        saver.context.insert(mounts::host_mounts(&kernel.config));
        saver.context.insert::<Arc<dyn VfsCaller>>(Task::for_kernel(kernel));
        kernel.collect_threads(&mut saver).await.map_err(|error| error.0)?;
        // A timer that fired now could be saved both as due and as its signal, or as neither.
        runtime::without_timers(|| self.save_records(first, clocks, &mut saver)).map_err(|error| error.0)?;
        kernel.share_saved_pages(&mut saver).await;
        let mut files = kernel.pages_files.lock();
        files.retain(|file| file.strong_count() > 0);
        files.push(Arc::downgrade(saver.pages.file()));
        Ok(())
    }

    /// The numbers of the files of pages that a later save may point to.
    pub fn pages_files(self) -> Vec<u32> {
        self.kernel.pages_files.lock().iter().filter_map(|file| Some(file.upgrade()?.number())).collect()
    }

    fn save_records(self, first: Option<&Child>, clocks: ClocksRecord, saver: &mut Saver) -> Result<()> {
        let kernel = self.kernel;
        let tasks = kernel.tasks.lock().save(saver);
        let record = KernelRecord {
            processor: ProcessorRecord::of_host(),
            host_vdso: kernel.is_any_in_host_vdso().then(platform::host_vdso_hash),
            clocks,
            user_namespace: saver.object(&kernel.initial_user_namespace),
            nsproxy: saver.object(&kernel.initial_namespaces),
            vfs: kernel.vfs.save(saver)?,
            host_files: kernel.host_files.save(),
            memory_files: kernel.memory_files.save(saver),
            tasks,
            terminals: kernel.vfs.char_driver::<Terminals>().save(saver),
            first_process: first.map(|child| child.save(saver)).transpose()?,
            held: self.held.save(saver),
            cgroups: Some(kernel.cgroups.save(saver)),
        };
        saver.finish(KIND, &record)
    }

    /// Like `boot`, but the processes and files come from a snapshot. `config.mounts` says which of the host's files they may
    /// reach. It gives the first process if there is one and it was given streams. The sandbox is frozen until `thaw`.
    pub async fn restore(
        platform: &'static Platform,
        config: KernelConfig,
        gofer: gofer_protocol::Client,
        image: Option<(ImageFiles, DiskFiles)>,
        Restore { files, limits, network, streams }: Restore,
    ) -> std::result::Result<(Self, Option<Child>), BootError> {
        let restore = async {
            let state =
                platform::host::map_immutable(&files.state).map_err(|_| damaged("its state is empty"))?;
            let mut loader = Loader::new(state, RestoredPagesFiles::new(files.pages)?)?;
            let record: KernelRecord = loader.record(Loader::KERNEL, KIND)?;
            record.processor.check_host()?;
            if record.host_vdso.is_some_and(|hash| hash != platform::host_vdso_hash()) {
                return Err(Error(
                    "a stopped thread of the snapshot needs the host kernel that it was saved on".into(),
                ));
            }
            let (sandbox, clocks) = (Self::new(platform, config, gofer), record.clocks);
            sandbox.set_resource_limits(limits);
            network.into_iter().for_each(|link| sandbox.attach_network(link));
            let first = sandbox.restore_records(record, image, streams, &mut loader)?;
            let tasks = sandbox.kernel.make_threads(&mut loader).await?;
            sandbox.kernel.set_clock_offsets(clocks.offsets());
            *sandbox.kernel.before_thaw.lock() = loader.start_clocks();
            tasks.into_iter().for_each(|(task, state)| crate::syscalls::resume(task, state));
            sandbox.kernel.freezer.wait_until_parked(Instant::after(FREEZE_TIMEOUT)).await;
            Ok((sandbox, first))
        };
        restore.await.map_err(|Error(cause)| BootError(cause))
    }

    fn restore_records(
        self,
        record: KernelRecord,
        image: Option<(ImageFiles, DiskFiles)>,
        streams: Option<Streams>,
        loader: &mut Loader,
    ) -> Result<Option<Child>> {
        let kernel = self.kernel;
        *kernel.pages_files.lock() = loader.pages_files().downgrade();
        kernel.prepare_loader(loader);
        kinds::prepare_loader(loader, image);
        loader.object::<crate::auth::UserNamespace>(record.user_namespace)?;
        TaskSet::restore(record.tasks, loader)?;
        kernel.host_files.restore(record.host_files);
        kernel.vfs.restore(record.vfs, loader)?;
        kernel.memory_files.restore(record.memory_files, loader)?;
        let task = loader.context.get::<Arc<Task>>();
        task.set_fs(FsContext::new(kernel.vfs, 0));
        Terminals::of(&task).restore(record.terminals, loader)?;
        let has_streams = streams.is_some();
        let first =
            record.first_process.map(|first| Child::restore(first, streams.unwrap_or_default(), loader));
        let first = first.transpose()?.filter(|_| has_streams);
        loader.object::<crate::kernel::namespace::NsProxy>(record.nsproxy)?;
        record.held.into_iter().try_for_each(|held| self.held.restore(held, loader))?;
        record.cgroups.map(|cgroups| Hierarchy::restore(cgroups, loader)).transpose()?;
        loader.finish()?;
        mounts::mount_new(&task, loader.context.state()).map_err(Error).map(|()| first)
    }
}

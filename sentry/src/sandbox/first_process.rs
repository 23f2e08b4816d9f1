//! Saving the process that a sandbox was started with, and giving it the streams of whoever restores it.

use super::Child;
use crate::checkpoint::*;
use crate::config::{Stream, Streams};
use crate::kernel::prelude::*;
use crate::kernel::task::Process;
use crate::tty::Console;
use crate::vfs::{File, Inode};
use abi::file::OpenFlags;
use std::sync::atomic::Ordering::SeqCst;

const KIND: &str = "first_process";

/// One of the streams that a process was started with.
#[derive(Clone)]
pub enum GivenStream {
    Terminal,
    /// The inode outlives the file if a guest has opened it again, as /dev/stdout.
    File(Weak<File>, Weak<dyn Inode>),
}

impl GivenStream {
    pub fn of(file: &Arc<File>) -> Self {
        Self::File(Arc::downgrade(file), Arc::downgrade(file.location.inode()))
    }
}

#[derive(Serialize, Deserialize)]
struct FirstProcessRecord {
    process: Ref,
    terminal: Option<Ref>,
    /// Descriptor 0 first.
    streams: Vec<StreamRecord>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StreamRecord {
    Terminal,
    /// The open files that lead to it, each with its `O_NONBLOCK`.
    Files(Vec<(Ref, bool)>),
}

/// The files of the host's streams that any task has a descriptor for.
fn open_host_streams(kernel: &Kernel) -> Vec<Arc<File>> {
    let tasks = Vec::from_iter(kernel.tasks.lock().tasks().cloned());
    let mut tables = Vec::from_iter(tasks.iter().map(|task| task.files()));
    tables.sort_by_key(Arc::as_ptr);
    tables.dedup_by_key(|table| Arc::as_ptr(table));
    let files = tables.iter().flat_map(|table| table.list()).map(|(_, file, _)| file);
    files.filter(|file| crate::fd::is_host_stream(file)).collect()
}

impl Child {
    pub(super) fn save(&self, saver: &mut Saver) -> Result<Ref> {
        let open = open_host_streams(saver.context.get());
        let save_stream = |stream: &GivenStream| {
            let GivenStream::File(given, inode) = stream else { return StreamRecord::Terminal };
            let is_same =
                |file: &&Arc<File>| std::ptr::addr_eq(Arc::as_ptr(file.location.inode()), inode.as_ptr());
            let mut files = Vec::from_iter(open.iter().filter(is_same).cloned().chain(given.upgrade()));
            files.sort_by_key(|file| file.id);
            files.dedup_by_key(|file| file.id);
            StreamRecord::Files(
                files
                    .iter()
                    .map(|file| (saver.object(file), file.flags().contains(OpenFlags::NONBLOCK)))
                    .collect(),
            )
        };
        let record = FirstProcessRecord {
            streams: self.streams.iter().map(save_stream).collect(),
            process: saver.object(&self.process),
            terminal: self.console.as_ref().map(|console| console.save(saver)),
        };
        saver.record(KIND, &record)
    }

    /// It must come before any file is restored. A stream that `streams` lacks comes back as those of other processes do.
    pub(super) fn restore(number: Ref, streams: Streams, loader: &mut Loader) -> Result<Self> {
        let record: FirstProcessRecord = loader.record(number, KIND)?;
        let (process, root) = (loader.object::<Process>(record.process)?, loader.context.get::<Arc<Task>>());
        let leader = root.kernel.tasks.lock().task(process.pid).unwrap_or_else(|_| root.clone());
        let is_job = streams.terminal.as_ref().is_some_and(|terminal| terminal.is_job);
        process.is_job.store(is_job && process.pid != 1, SeqCst);

        let failed = |error| Error(format!("cannot set up the standard streams: {error}"));
        let mut new: Vec<Option<Arc<File>>> = Vec::new();
        for stream in streams.descriptors {
            new.push(match stream {
                Stream::Null => Some(crate::fs::dev::open_null(&root.kernel.memory_files, &*root)),
                Stream::Host(fd) => {
                    Some(crate::fd::import(&*leader, &root.kernel.host_files, fd).map_err(failed)?)
                }
                Stream::SameAs(index) => new.get(index).ok_or_else(|| failed(EBADF))?.clone(),
                Stream::Terminal => None,
            });
        }
        // Without a terminal outside, the one inside is relayed to the streams that take its place.
        let in_place_of_terminal = |index: usize| {
            let was_terminal = matches!(record.streams.get(index), Some(StreamRecord::Terminal));
            new.get(index)?.clone().filter(|file| was_terminal && crate::fd::is_host_stream(file))
        };
        let plain = [in_place_of_terminal(0), in_place_of_terminal(1).or_else(|| in_place_of_terminal(2))];
        let console = Console::restore(record.terminal, leader, streams.terminal, plain, loader)?;

        let (mut given, mut replaced, mut used) = (Vec::new(), Vec::new(), Vec::new());
        let pairs = Vec::from_iter(record.streams.into_iter().zip(new));
        for (saved, new) in &pairs {
            given.push(match (saved, new) {
                (StreamRecord::Files(_), Some(new)) => GivenStream::of(new),
                _ => GivenStream::Terminal,
            });
        }
        // A file that was several streams becomes the first of them that is an output.
        for (saved, new) in pairs.iter().skip(1).chain(pairs.first()) {
            let StreamRecord::Files(files) = saved else { continue };
            for &(number, is_nonblocking) in files {
                if replaced.contains(&number) {
                    continue;
                }
                let file = match new {
                    None => console.as_ref().or_errno(ENOTTY).and_then(|console| console.open_slave(&root)),
                    Some(new) if used.contains(&new.id) => crate::fd::open_again(&*root, new),
                    Some(new) => Ok(new.clone()),
                };
                let file = file.map_err(failed)?;
                file.set_flags(
                    OpenFlags::NONBLOCK,
                    if is_nonblocking { OpenFlags::NONBLOCK } else { OpenFlags::empty() },
                );
                used.push(file.id);
                replaced.push(number);
                loader.provide(number, file);
            }
        }
        Ok(Self { process, unstarted: Mutex::default(), console, streams: given, is_held: false.into() })
    }
}

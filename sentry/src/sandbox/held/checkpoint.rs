//! The records of held processes. Attached clients are not saved.

use super::{Ends, Held, Table};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::vfs::File;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Serialize, Deserialize)]
pub struct HeldRecord {
    process: Ref,
    label: String,
    has_terminal: bool,
    /// The Sentry's ends of descriptors 0 to 2, where they are open.
    streams: [Option<Ref>; 3],
    deadline: Option<i64>,
    is_killed: bool,
    has_timed_out: bool,
}

impl Table {
    pub fn save(&self, saver: &mut Saver) -> Vec<HeldRecord> {
        let save = |held: &Arc<Held>| {
            let state = held.state.lock();
            let Ends { stdin, stdout, stderr } = &state.ends;
            (!state.has_ended).then(|| HeldRecord {
                process: saver.object(&held.process),
                label: held.label.clone(),
                has_terminal: held.has_terminal,
                streams: [stdin, stdout, stderr].map(|end| end.as_ref().map(|file| saver.object(file))),
                deadline: state.deadline.as_ref().map(|(due, _)| saver.instant(*due)),
                is_killed: held.is_killed.load(SeqCst),
                has_timed_out: held.has_timed_out.load(SeqCst),
            })
        };
        self.entries.lock().iter().filter_map(save).collect()
    }

    pub fn restore(&'static self, record: HeldRecord, loader: &mut Loader) -> Result<()> {
        let charge = self.charge(&record.label).ok_or_else(out_of_memory)?;
        let [stdin, stdout, stderr] = record.streams.map(|file| loader.optional::<File>(file));
        let ends = Ends { stdin: stdin?, stdout: stdout?, stderr: stderr? };
        let is_valid =
            |file: &Arc<File>| crate::fd::pipe_size(file).is_ok() || crate::tty::is_pty_master(file);
        let are_valid = [&ends.stdin, &ends.stdout, &ends.stderr].into_iter().flatten().all(is_valid);
        check(are_valid, "a held process's stream is not a pipe or a terminal")?;
        let held = Held::new(loader.object(record.process)?, record.label, record.has_terminal, ends, charge);
        held.is_killed.store(record.is_killed, SeqCst);
        held.has_timed_out.store(record.has_timed_out, SeqCst);
        loader.when_clocks_start(move |loader, epoch| {
            let deadline = record.deadline.map(|due| epoch.instant(due));
            // Until then the other ends of its pipes may not be open yet.
            loader.before_thaw(move || self.add(Arc::new(held), deadline));
        });
        Ok(())
    }
}

//! Where the file gofer's events arrive.

use gofer::Event;
use std::collections::BTreeSet;

/// After this many lines, the guest is only filling the terminal.
const MAX_LINES: usize = 1000;

#[derive(Default)]
pub struct FileEvents {
    /// The paths and rules of the denials that have been printed.
    printed: BTreeSet<(Vec<u8>, String)>,
}

impl FileEvents {
    pub fn take(&mut self, event: Event) {
        let Some(rule) = event.denied_by.clone() else { return log::debug!("{event}") };
        if self.printed.len() < MAX_LINES && self.printed.insert((event.path.clone(), rule)) {
            log::warn!("{event}");
            if self.printed.len() == MAX_LINES {
                log::warn!("further denials will not be shown");
            }
        }
    }
}

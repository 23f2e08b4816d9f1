//! Takes the reports of what the guest does, and passes them to the user, the audit log and a quarantine.

use crate::audit::{Log, Source};
use crate::control::Report;
use gofer::{Action, Event, git_guard::Notice};
use std::collections::{BTreeMap, BTreeSet};

/// The most denials that are printed, so that a guest cannot flood the terminal.
const MAX_LINES: usize = 1000;
/// The most memory that the list of changed paths may take.
const MAX_BYTES: usize = 4 << 20;
/// What an entry of that list takes besides its path.
const OVERHEAD: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Sentry,
    FileGofer,
    NetworkGofer,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Sentry => "Sentry",
            Self::FileGofer => "gofer",
            Self::NetworkGofer => "network gofer",
        })
    }
}

#[derive(Default)]
pub struct Events {
    pub audit: Option<Log>,
    pub unsaved: crate::unsaved::Unsaved,
    pub git: crate::git::check::GitChecker,
    pub have_changes_stopped: bool,
    /// How many filters the network gofer has put in force.
    pub filters_set: u64,
    /// The paths and rules of the denials that have been printed.
    printed: BTreeSet<(Vec<u8>, String)>,
    /// The last act on each path, and whether the same file is still there. `None` if changes are not reported.
    changed: Option<BTreeMap<Vec<u8>, (Action, bool)>>,
    changed_bytes: usize,
}

impl Events {
    pub fn new(audit: Option<Log>, tracks_changes: bool) -> Self {
        Self { audit, changed: tracks_changes.then(BTreeMap::new), ..Self::default() }
    }

    /// Handles a report that is an event. Returns any other report, and any event that this role may not send.
    pub fn take(&mut self, role: Role, report: Report) -> Option<Report> {
        match (role, report, &mut self.audit) {
            (Role::FileGofer, Report::File(event), _) => self.take_file(event),
            (Role::FileGofer, Report::Git(Notice::Withheld(event)), audit) => {
                audit.iter_mut().for_each(|log| log.file(&event));
                self.print_about(&event)
            }
            (Role::FileGofer, Report::Git(Notice::Warning(event)), _) => self.print_about(&event),
            (Role::FileGofer, Report::ChangesStopped, _) => self.have_changes_stopped = true,
            (Role::FileGofer, Report::Git(notice), _) => self.git.take(notice),
            (Role::NetworkGofer, Report::Network(event), Some(log)) => log.network(event, Source::Gofer),
            (Role::NetworkGofer, Report::FilterSet, _) => self.filters_set += 1,
            (Role::Sentry, Report::Network(event), Some(log)) => log.network(event, Source::Sentry),
            (Role::Sentry, Report::AuditEvent(audit_event), Some(log)) => log.audit_event(audit_event),
            (Role::Sentry, Report::Unsaved(files), _) => self.unsaved.update(files),
            (_, report, _) => return Some(report),
        }
        None
    }

    fn take_file(&mut self, event: Event) {
        if event.denied_by.is_some() {
            self.audit.iter_mut().for_each(|log| log.file(&event));
            return self.print_once(&event, event.to_string());
        }
        if self.note_change(&event) {
            self.audit.iter_mut().for_each(|log| log.file(&event));
        }
        log::debug!("{event}");
    }

    fn print_about(&mut self, event: &Event) {
        let (path, why) =
            (String::from_utf8_lossy(&event.path), event.denied_by.as_deref().unwrap_or_default());
        self.print_once(event, format!("{path}: {why}"));
    }

    fn print_once(&mut self, event: &Event, line: String) {
        let rule = event.denied_by.clone().unwrap_or_default();
        if self.printed.len() < MAX_LINES && self.printed.insert((event.path.clone(), rule)) {
            log::warn!("{line}");
            if self.printed.len() == MAX_LINES {
                log::warn!("further denials will not be shown");
            }
        }
    }

    /// Records a change. Returns false if it only repeats the last change to the same file.
    fn note_change(&mut self, Event { act, path, .. }: &Event) -> bool {
        let Some(changed) = &mut self.changed else { return true };
        if matches!(act, Action::RenameFrom | Action::RenameTo) {
            let [first, end] = [b"/", b"0"].map(|suffix| [&path[..], suffix].concat());
            changed.range_mut(first..end).for_each(|(_, (_, is_same_file))| *is_same_file = false);
        }
        let now = (*act, true);
        if let Some(last) = changed.get_mut(path) {
            return std::mem::replace(last, now) != now
                || !matches!(act, Action::Write | Action::SetAttributes);
        }
        self.changed_bytes = self.changed_bytes.saturating_add(path.len() + OVERHEAD);
        if self.changed_bytes <= MAX_BYTES {
            changed.insert(path.clone(), now);
        }
        true
    }

    /// Lets the denials that have been printed be printed again, for the user of the next `exec`.
    pub fn forget_printed(&mut self) {
        self.printed.clear();
    }

    /// A line for each changed path. `None` if changes are not tracked.
    pub fn changes(&self) -> Option<Vec<String>> {
        let line = |(path, (act, _)): (&Vec<u8>, &(Action, bool))| {
            format!("{} {}", act.name(), String::from_utf8_lossy(path))
        };
        let rest = (self.changed_bytes > MAX_BYTES).then(|| "and more, for which there was no room".into());
        Some(self.changed.as_ref()?.iter().map(line).chain(rest).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_a_repeat_only_while_its_directory_stays() {
        let mut events = Events::new(None, true);
        let steps = [
            (Action::Write, "/a/x"),
            (Action::Write, "/a/x"),
            (Action::RenameTo, "/a"),
            (Action::Write, "/a/x"),
        ];
        let are_new =
            steps.map(|(act, path)| events.note_change(&Event { act, path: path.into(), denied_by: None }));
        assert_eq!(are_new, [true, false, true, true]);
    }
}

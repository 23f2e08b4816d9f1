//! Applies path rules across hard links: a file is also subject to the rules on its other names.
//!
//! The gofer searches for those names when a guest first uses a file that has several, and again if one has gained a
//! link since that no guest made.

use super::Server;
use super::resolve::{PathFd, join};
use super::rules::RuleMatches;
use crate::protocol::{FileStat, Time};
use abi::file::FileKind;
use rustix::time::{ClockId, clock_gettime};
use std::collections::BTreeMap;

/// Bounds the cache, since guests can make links. A file that is evicted costs another search.
const MAX_WITHOUT_RULES: usize = 1 << 18;

type File = (u64, u64);

#[derive(Default)]
pub struct Aliases {
    /// When the last search began, by the clock of file timestamps.
    searched: Option<(i64, i64)>,
    /// The files under a rule that have several names.
    with_rules: BTreeMap<File, RuleMatches>,
    /// The files under no rule, each with its birth time and its link count when it was checked.
    without_rules: BTreeMap<File, (Option<Time>, u32)>,
}

fn file_of(status: &FileStat) -> File {
    (status.identity.device, status.identity.inode)
}

impl Aliases {
    fn clear(&mut self, status: &FileStat, links: u32) {
        if self.without_rules.len() >= MAX_WITHOUT_RULES {
            self.without_rules.clear();
        }
        self.without_rules.insert(file_of(status), (status.btime, links));
    }

    /// `status` is from before the link, which the rules have allowed.
    pub fn note_link(&mut self, status: &FileStat) {
        if self.searched.is_some() {
            self.clear(status, status.links.saturating_add(1));
        }
    }

    fn is_current_for(&self, status: &FileStat) -> bool {
        let is_cleared = |(btime, links): &(_, u32)| *btime == status.btime && status.links <= *links;
        self.searched.is_some_and(|searched| (status.changed.seconds, status.changed.nanos.into()) < searched)
            || self.without_rules.get(&file_of(status)).is_some_and(is_cleared)
    }
}

impl Server {
    /// What the rules say of the file's other names.
    pub(super) fn alias(&self, file: &PathFd) -> Option<RuleMatches> {
        let status = &file.status;
        if self.policy.rules.0.is_empty() || !file.is(FileKind::Regular) || status.links < 2 {
            return None;
        }
        let mut aliases = self.aliases.lock();
        if !aliases.is_current_for(status) {
            let now = clock_gettime(ClockId::RealtimeCoarse);
            (aliases.searched, aliases.with_rules) = (Some((now.tv_sec, now.tv_nsec)), self.find_aliases());
        }
        let match_state = aliases.with_rules.get(&file_of(status)).cloned();
        if match_state.is_none() {
            aliases.clear(status, status.links);
        }
        match_state
    }

    fn find_aliases(&self) -> BTreeMap<File, RuleMatches> {
        let mut with_rules = BTreeMap::<_, RuleMatches>::new();
        for export in self.exports.iter().filter(|export| !export.start.is_free()) {
            let mut directories = vec![(Vec::new(), export.start.clone())];
            while let Some((path, match_state)) = directories.pop() {
                let Ok(directory) = export.follow(&path) else { continue };
                // A directory that the gofer cannot list is skipped.
                for (name, _) in directory.names(0).into_iter().flatten().map_while(Result::ok) {
                    let step = |kind| self.policy.rules.step(&match_state, &name, kind);
                    if [FileKind::Directory, FileKind::Regular].into_iter().all(|kind| step(kind).is_free()) {
                        continue;
                    }
                    let Ok(status) = directory.entry_status(&name) else { continue };
                    let match_state = step(status.kind());
                    if status.kind() == FileKind::Directory {
                        directories
                            .extend((!match_state.is_free()).then(|| (join(&path, &name), match_state)));
                    } else if status.links > 1
                        && match_state.read_only_rule().is_some()
                        && with_rules.get(&file_of(&status)).is_none_or(|known| known.hidden.is_none())
                    {
                        with_rules.insert(file_of(&status), match_state);
                    }
                }
            }
        }
        with_rules
    }
}

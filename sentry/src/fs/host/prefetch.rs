//! Prefetching from the gofer. Programs that search, copy or pack a tree list each directory that they stat, and open
//! each file that they have listed. One batched request costs far less than one for each file.

use super::node::{Name, Node};
use super::validity::Validity;
use crate::prelude::*;
use abi::file::FileKind;
use gofer_protocol::files::{MAX_OPENS, Operation, Reply, Request};
use platform::runtime::current_cpu;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How far along the listing neighbours are looked for, each way.
const REACH: usize = 2 * MAX_OPENS;

/// A directory of at most this size has a few hundred entries at most.
const SMALL_DIRECTORY: u64 = 16 << 10;
/// A larger one is listed only if a guest asks.
const LARGE_DIRECTORY: u64 = 256 << 10;
/// A request for one name costs about as much as this many entries of a listing.
const ENTRIES_FOR_A_LOOKUP: u64 = 8;
/// About how much each entry adds to the size of a directory of several blocks.
const BYTES_FOR_AN_ENTRY: u64 = 64;
const MIN_LOOKUPS: u64 = 3;

/// A token bucket that prefetches draw from and hits refill, so that prefetching goes on only while half of it is used.
#[derive(Default)]
pub struct PrefetchBudget(AtomicUsize);

impl PrefetchBudget {
    const PRICE: usize = 4;
    const FOR_A_MISS: usize = 1;
    const FOR_A_HIT: usize = 2 * Self::PRICE;
    const MAX: usize = 4 * MAX_OPENS * Self::PRICE;

    fn change(&self, change: impl Fn(usize) -> usize) -> usize {
        let new = change(self.0.load(Relaxed)).min(Self::MAX);
        self.0.store(new, Relaxed);
        new
    }

    /// Counts a miss, and says how many prefetches there may be.
    fn note_miss(&self) -> usize {
        self.change(|budget| budget + Self::FOR_A_MISS) / Self::PRICE
    }

    fn spend(&self, prefetches: usize) {
        self.change(|budget| budget.saturating_sub(prefetches * Self::PRICE));
    }

    pub fn note_hit(&self) {
        self.change(|budget| budget + Self::FOR_A_HIT);
    }
}

#[derive(Default)]
pub struct PrefetchBudgets {
    pub opens: PrefetchBudget,
    pub listings: PrefetchBudget,
    pub xattrs: PrefetchBudget,
}

/// Files of one directory to ask about together.
struct Candidates {
    directory: Arc<Node>,
    names: Vec<Vec<u8>>,
    nodes: Vec<Arc<Node>>,
}

impl Node {
    /// Counts a request for one name in this directory. Once those have cost as much as a listing, fetches that, which
    /// answers for every name and brings all the attributes up to date.
    pub(super) fn note_lookup(&self, found: Result<&Arc<Node>, &Errno>) {
        let is_cached = |node: &Arc<Node>| node.state.lock().content_validity == Validity::WATCHED;
        let would_be_saved =
            found.map_or_else(|error| *error == ENOENT, |node| node.entries.is_none() && is_cached(node));
        let Some(entries) = self.entries.as_ref().filter(|_| would_be_saved && self.files().has_fast_paths)
        else {
            return;
        };
        let (mut entries, size) = (entries.lock(), self.state.lock().status.size);
        let is_complete = entries.completeness == Validity::WATCHED;
        // Some file systems understate the size.
        let count =
            (entries.by_name.len() as u64).max(if is_complete { 0 } else { size / BYTES_FOR_AN_ENTRY });
        entries.lookups = entries.lookups.saturating_add(1);
        let is_worthwhile = u64::from(entries.lookups) >= MIN_LOOKUPS.max(count / ENTRIES_FOR_A_LOOKUP)
            && entries.watch.is_some()
            && !self.tree.is_slave
            && size.max(count * BYTES_FOR_AN_ENTRY) <= LARGE_DIRECTORY;
        drop(entries);
        if is_worthwhile {
            // A directory that cannot be listed goes on being asked name by name.
            let _ = self.fetch_listing();
        }
    }

    /// For a directory whose attributes are wanted: tries to get them along with its entries.
    pub(super) fn prefetch_listing(&self) -> Option<()> {
        let (entries, budget) = (self.entries.as_ref()?, &self.files().prefetch_budgets.listings);
        let state = self.state.lock();
        let Name::In(parent, _) = state.name.clone() else { return None };
        let is_small = self.files().has_fast_paths && state.status.size <= SMALL_DIRECTORY;
        drop(state);
        let is_new = entries.lock().watch.is_none() && parent.entries.as_ref()?.lock().listing.is_some();
        if !is_small || !is_new || budget.note_miss() == 0 {
            return None;
        }
        budget.spend(1);
        self.fetch_listing().ok()?;
        entries.lock().is_prefetched = true;
        Some(())
    }

    /// This file, and as many others of its directory as the budget allows, the nearest by name first. `choose`
    /// picks those. `None` if there is no other.
    fn prefetch_candidates(
        &self,
        budget: &PrefetchBudget,
        choose: impl Fn(&Node) -> bool,
    ) -> Option<Candidates> {
        let count = budget.note_miss().min(MAX_OPENS - 1);
        let Name::In(directory, name) = self.state.lock().name.clone() else { return None };
        let entries = directory.entries.as_ref()?.lock();
        let listing = entries.listing.as_ref()?;
        let own = listing.binary_search_by(|entry| (*entry.name).cmp(&name)).ok()?;
        let positions = (1..=REACH).flat_map(|distance| [own + distance, own.wrapping_sub(distance)]);
        let files = positions
            .filter_map(|position| listing.get(position))
            .filter(|entry| entry.kind == FileKind::Regular);
        let others = files.filter_map(|entry| {
            let node = entries.by_name.get(&*entry.name)?.node.as_ref()?;
            (!std::ptr::eq(&**node, self) && choose(node)).then(|| (entry.name.to_vec(), node.clone()))
        });
        let (names, nodes): (Vec<_>, Vec<_>) =
            [(name.to_vec(), self.arc())].into_iter().chain(others.take(count)).unzip();
        drop(entries);
        budget.spend(Some(nodes.len() - 1).filter(|extra| *extra > 0)?);
        Some(Candidates { directory, names, nodes })
    }

    /// Tries to learn which of this file and its neighbours have no extended attributes. `ls -l` and `cp -a` ask each file.
    pub(super) fn prefetch_xattrs(&self) -> Option<()> {
        let is_wanted = |node: &Node| node.xattrs_to_prefetch().is_some();
        let sequence = self.files().event_sequence();
        self.xattrs_to_prefetch()?;
        let Candidates { directory, names, nodes } =
            self.prefetch_candidates(&self.files().prefetch_budgets.xattrs, is_wanted)?;
        let generations: Vec<_> = nodes.iter().map(|node| node.xattrs_to_prefetch()).collect();
        let Reply::Verdicts(verdicts) = directory.ask(Operation::LackXattrs(names.clone())).ok()? else {
            return None;
        };
        // The gofer goes by the names, so they must have been these files' throughout.
        self.files().apply_changes();
        let (watch, update) = (directory.watch(), self.files().begin_update(sequence));
        for (((node, name), generation), lacks) in nodes.iter().zip(&names).zip(generations).zip(verdicts) {
            if let Some(generation) =
                generation.filter(|_| lacks && update.covers(&directory, watch, Some(name)))
            {
                node.note_lack_of_xattrs(generation, !std::ptr::eq(&**node, self));
            }
        }
        Some(())
    }

    /// Tries to leave this file and its neighbours with a descriptor for reading.
    pub(super) fn prefetch_opens(&self) -> Option<()> {
        let files = self.files();
        let is_wanted = |node: &Node| {
            let mut state = node.state.lock();
            node.may_keep_descriptor(&state) && state.descriptors.begin_prefetch()
        };
        let Candidates { directory, names, nodes } =
            self.prefetch_candidates(&files.prefetch_budgets.opens, is_wanted)?;
        let operation =
            Operation::OpenMany(names.into_iter().zip(nodes.iter().map(|node| node.identity)).collect());
        let ask = |file_ref| files.gofer.call_for_many(current_cpu(), &Request { file_ref, operation }, None);
        if let Ok((Reply::Verdicts(verdicts), fds)) = directory.file_ref().and_then(ask) {
            let opened = nodes.iter().zip(verdicts).filter(|(_, is_open)| *is_open);
            opened
                .zip(fds)
                .for_each(|((node, _), fd)| node.keep_reader(fd.into(), 0, !std::ptr::eq(&**node, self)));
        }
        nodes.iter().for_each(|node| node.state.lock().descriptors.awaits_prefetch = false);
        Some(())
    }
}

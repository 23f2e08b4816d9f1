//! Removes images, and then the layers and indexes that nothing needs. It makes no file, so it works on a full disk.

use super::images::disk_usage;
use super::lease::{self, Probe, hold_name};
use super::records::Table;
use super::{IMAGES, INDEXES, LAYERS, LEASES, Store, file_names, if_present, sync_directory};
use crate::image::digest::Digest;
use crate::image::reference::Reference;
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashSet;
use std::fs::{self, File};

/// Which of the images that are not in use `prune` removes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Prune {
    /// Those with no name that are no build step.
    Dangling,
    /// Those with no name.
    Steps,
    All,
}

#[derive(Default)]
pub struct Removed {
    pub names: Vec<String>,
    pub images: Vec<Digest>,
    pub bytes: u64,
}

/// Holds the store's lock.
struct Collector<'a> {
    store: &'a Store,
    /// The `hold_name` of all that living writers hold.
    held: HashSet<String>,
    removed: Removed,
    lock: File,
}

impl Store {
    /// Removes a name, and its image if that has no other. Or, given an id, removes the image with its name. `force` takes
    /// several names off at once, and takes them off an image that is in use, which then stays until `prune`.
    pub fn remove(&self, text: &str, force: bool) -> Result<Removed> {
        let mut collector = Collector::new(self)?;
        let name = Reference::parse(text).ok().map(|it| self.record(Table::Names, &it.to_string()));
        let name = name.transpose()?.flatten();
        let id = match &name {
            Some(name) => name.id.clone(),
            None => self.complete_id(text)?.with_context(|| format!("there is no image {text}"))?,
        };
        let names = self.records(Table::Names)?.into_iter().filter(|it| it.id == id).map(|it| it.key);
        let (going, staying): (Vec<_>, Vec<_>) =
            names.partition(|it| name.as_ref().is_none_or(|name| name.key == *it));
        ensure!(force || going.len() <= 1, "the image {text} has several names: remove each, or use --force");
        let claim = if staying.is_empty() { collector.claim(&id)? } else { Probe::Held };
        let is_in_use = staying.is_empty() && matches!(claim, Probe::Held);
        if let Some(snapshot) = snapshot_of(&id)?.filter(|_| is_in_use && (!force || going.is_empty())) {
            bail!("the image {text} is in use by the snapshot {snapshot}");
        }
        ensure!(
            !is_in_use || force && !going.is_empty(),
            "the image {text} is in use by a sandbox, a pull or a build"
        );
        collector.remove_names(going)?;
        if let Probe::Free(_lock) = claim {
            collector.remove_image(id)?;
        }
        collector.finish()
    }

    pub fn prune(&self, which: Prune) -> Result<Removed> {
        let mut collector = Collector::new(self)?;
        let (names, steps) = (self.records(Table::Names)?, self.records(Table::Steps)?);
        for id in self.digests(IMAGES)? {
            let names: Vec<_> = names.iter().filter(|it| it.id == id).map(|it| it.key.clone()).collect();
            let is_kept = which < Prune::All && !names.is_empty()
                || which < Prune::Steps && steps.iter().any(|step| step.id == id);
            if !is_kept && let Probe::Free(_lock) = collector.claim(&id)? {
                collector.remove_names(names)?;
                collector.remove_image(id)?;
            }
        }
        if which >= Prune::Steps {
            collector.removed.bytes += self.remove_cache_mounts()?;
            steps.iter().try_for_each(|step| fs::remove_file(self.record_path(Table::Steps, &step.key)))?;
        }
        collector.finish()
    }
}

fn snapshot_of(image: &Digest) -> Result<Option<String>> {
    crate::snapshot::Store::open()?.user_of_image(image.as_str())
}

impl<'a> Collector<'a> {
    fn new(store: &'a Store) -> Result<Self> {
        let lock = store.lock()?;
        let (living, dead) = lease::list(store)?;
        let mut held = HashSet::new();
        for directory in living {
            held.extend(if_present(file_names(&directory))?.unwrap_or_default());
        }
        let removed = Removed { bytes: dead.iter().map(|path| disk_usage(path)).sum(), ..Removed::default() };
        Ok(Self { store, held, removed, lock })
    }

    fn claim(&self, id: &Digest) -> Result<Probe> {
        if self.held.contains(&hold_name(IMAGES, id)) {
            return Ok(Probe::Held);
        }
        // The lock comes first: a sandbox that has let it go can make no more snapshots.
        let probe = lease::probe(&self.store.path(IMAGES, id).join("lock"))?;
        Ok(if snapshot_of(id)?.is_some() { Probe::Held } else { probe })
    }

    fn remove_names(&mut self, names: Vec<String>) -> Result<()> {
        for name in names {
            fs::remove_file(self.store.record_path(Table::Names, &name))?;
            sync_directory(&self.store.root.join(Table::Names.directory()))?;
            self.removed.names.push(name);
        }
        Ok(())
    }

    fn remove_image(&mut self, id: Digest) -> Result<()> {
        self.discard(IMAGES, &id)?;
        self.removed.images.push(id);
        Ok(())
    }

    /// A directory is first moved among the leases, so that no kill leaves half of it in its place.
    fn discard(&mut self, kind: &str, digest: &Digest) -> Result<()> {
        let path = self.store.path(kind, digest);
        self.removed.bytes += disk_usage(&path);
        if kind == INDEXES {
            return Ok(fs::remove_file(path)?);
        }
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let name = format!("{:016x}", u64::from_ne_bytes(random));
        Ok(if_present(fs::rename(path, self.store.root.join(LEASES).join(name))).map(drop)?)
    }

    fn finish(mut self) -> Result<Removed> {
        let store = self.store;
        sync_directory(&store.root.join(IMAGES))?;
        let images: HashSet<_> = store.digests(IMAGES)?.into_iter().collect();
        for table in [Table::Steps, Table::Sources] {
            for record in store.records(table)?.iter().filter(|record| !images.contains(&record.id)) {
                fs::remove_file(store.record_path(table, &record.key))?;
            }
        }
        for summary in images.iter().filter_map(|id| store.summary(id).transpose()) {
            let summary = summary?;
            self.held.insert(hold_name(INDEXES, &summary.index));
            self.held.extend(summary.layers.iter().map(|layer| hold_name(LAYERS, layer)));
        }
        for kind in [INDEXES, LAYERS] {
            for digest in store.digests(kind)? {
                if !self.held.contains(&hold_name(kind, &digest)) {
                    self.discard(kind, &digest)?;
                }
            }
        }
        drop(self.lock);
        lease::sweep(store)?;
        Ok(self.removed)
    }
}

//! Makes a kernel's objects from their records, each when it is first asked for.

use super::{
    Context, Error, MAGIC, Pages, PagesRecord, Ref, RestoredPagesFiles, Result, Save, VERSION, check, damaged,
};
use crate::base::clock::shift;
use hashbrown::{HashMap, HashSet};
use platform::runtime::Instant;
use serde::de::DeserializeOwned;
use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

/// How many objects may be in the middle of being restored. No kernel nests them so deeply, so this ends a loop.
const MAX_DEPTH: usize = 24;

type Work = Box<dyn FnOnce(&mut Loader) -> Result<()> + Send>;
type TimedWork = Box<dyn FnOnce(&mut Loader, Epoch) + Send>;
pub type BeforeThaw = Box<dyn FnOnce() + Send>;

/// The host's instant that stands for the moment of the save.
#[derive(Clone, Copy)]
pub struct Epoch(Instant);

impl Epoch {
    /// What `Saver::instant` saved.
    pub fn instant(self, nanoseconds: i64) -> Instant {
        Instant(shift(self.0.0, nanoseconds))
    }
}

pub struct Loader {
    pub context: Context,
    records: HashMap<Ref, (&'static str, &'static [u8])>,
    objects: HashMap<Ref, Arc<dyn Any + Send + Sync>>,
    pages_files: RestoredPagesFiles,
    depth: usize,
    later: VecDeque<Work>,
    last: VecDeque<Work>,
    timed: Vec<TimedWork>,
    before_thaw: Vec<BeforeThaw>,
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_record(bytes: &mut &'static [u8]) -> Option<(Ref, (&'static str, &'static [u8]))> {
    let (number, length) = (u32::from_le_bytes(take(bytes)?), u32::from_le_bytes(take(bytes)?));
    let [kind_length] = take(bytes)?;
    let kind = str::from_utf8(bytes.split_off(..usize::from(kind_length))?).ok()?;
    Some((Ref(number), (kind, bytes.split_off(..length as usize)?)))
}

impl Loader {
    pub const KERNEL: Ref = Ref(0);

    pub fn new(state: &'static [u8], pages_files: RestoredPagesFiles) -> Result<Self> {
        let mut rest = state.strip_prefix(MAGIC).ok_or_else(|| damaged("its state is not a kernel's"))?;
        let version = take(&mut rest).map_or(0, u32::from_le_bytes);
        check(version > 0, "its state has no version")?;
        if version > VERSION {
            return Err(Error(format!(
                "the snapshot's state has version {version}, which needs a newer cloison"
            )));
        }
        let mut records = HashMap::new();
        while !rest.is_empty() {
            let (number, record) = take_record(&mut rest).ok_or_else(|| damaged("its state is cut short"))?;
            check(records.insert(number, record).is_none(), "two records have one number")?;
        }
        let (context, objects, later, last, timed, before_thaw) = Default::default();
        Ok(Self { context, records, objects, pages_files, depth: 0, later, last, timed, before_thaw })
    }

    fn entry(&self, number: Ref) -> Result<(&'static str, &'static [u8])> {
        self.records.get(&number).copied().ok_or_else(|| damaged("a record is missing"))
    }

    pub fn kind(&self, number: Ref) -> Result<&'static str> {
        Ok(self.entry(number)?.0)
    }

    /// For a record of a kind that this release lacks, or that does not belong where it is named.
    pub fn unexpected(&self, number: Ref) -> Error {
        let kind = self.kind(number).unwrap_or_default();
        Error(format!("the snapshot is damaged, or needs a newer cloison: it has an unexpected {kind:?}"))
    }

    /// What `Saver::record` saved.
    pub fn record<R: DeserializeOwned>(&self, number: Ref, kind: &str) -> Result<R> {
        let (_, bytes) =
            Some(self.entry(number)?).filter(|it| it.0 == kind).ok_or_else(|| self.unexpected(number))?;
        ciborium::from_reader(bytes).map_err(|error| damaged(&format!("a {kind}: {error}")))
    }

    pub fn object<T: Save>(&mut self, number: Ref) -> Result<Arc<T>> {
        if !self.objects.contains_key(&number) {
            check(self.depth < MAX_DEPTH, "its records form a loop")?;
            self.depth += 1;
            let (mut chain, mut seen, mut next) = (Vec::new(), HashSet::new(), Some(number));
            while let Some(number) = next.filter(|number| !self.objects.contains_key(number)) {
                check(seen.insert(number), "its records form a loop")?;
                let record = self.record(number, T::KIND)?;
                next = T::parent(&record);
                chain.push((number, record));
            }
            for (number, record) in chain.into_iter().rev() {
                let object = T::restore(record, self)?;
                check(self.objects.insert(number, object).is_none(), "its records form a loop")?;
            }
            self.depth -= 1;
        }
        self.objects[&number].clone().downcast().map_err(|_| self.unexpected(number))
    }

    /// `None` if the record is of another kind.
    pub fn object_if<T: Save>(&mut self, number: Ref) -> Result<Option<Arc<T>>> {
        self.optional((self.kind(number)? == T::KIND).then_some(number))
    }

    pub fn optional<T: Save>(&mut self, number: Option<Ref>) -> Result<Option<Arc<T>>> {
        number.map(|number| self.object(number)).transpose()
    }

    /// What `Saver::weak` saved. The object lives until the restore ends, and after that only if another holds it.
    pub fn weak<T: Save>(&mut self, number: Option<Ref>) -> Result<Weak<T>> {
        Ok(self.optional(number)?.as_ref().map_or_else(Weak::new, Arc::downgrade))
    }

    /// Has this object stand for a record, which is then not read. It must come before any use of the number.
    pub fn provide<T: Save>(&mut self, number: Ref, object: Arc<T>) {
        self.objects.insert(number, object);
    }

    /// Runs `work` when no object is in the middle of being restored, so that it may ask for any.
    pub fn later(&mut self, work: impl FnOnce(&mut Self) -> Result<()> + Send + 'static) {
        self.later.push_back(Box::new(work));
    }

    /// Runs `work` after all that `later` has been given, when every object is whole. It is for starting watches.
    pub fn finally(&mut self, work: impl FnOnce(&mut Self) -> Result<()> + Send + 'static) {
        self.last.push_back(Box::new(work));
    }

    /// Runs `work` when guests' clocks start, so that the time that a restore takes is not taken off any timeout.
    pub fn when_clocks_start(&mut self, work: impl FnOnce(&mut Self, Epoch) + Send + 'static) {
        self.timed.push(Box::new(work));
    }

    /// Runs `work` just before guest code runs, by when an engine's hooks have set the container's network up.
    pub fn before_thaw(&mut self, work: impl FnOnce() + Send + 'static) {
        self.before_thaw.push(Box::new(work));
    }

    /// Runs what `later` and `finally` have been given.
    pub fn finish(&mut self) -> Result<()> {
        while let Some(work) = self.later.pop_front().or_else(|| self.last.pop_front()) {
            work(self)?;
        }
        Ok(())
    }

    /// Has the present stand for the moment of the save. Returns what `before_thaw` has been given.
    pub fn start_clocks(mut self) -> Vec<BeforeThaw> {
        let epoch = Epoch(Instant::now());
        std::mem::take(&mut self.timed).into_iter().for_each(|work| work(&mut self, epoch));
        self.before_thaw
    }

    /// What `PagesWriter::record` saved. It checks that the file has so many bytes there.
    pub fn pages(&self, record: PagesRecord, length: u64) -> Result<Pages> {
        self.pages_files.find(record, length)
    }

    pub fn pages_files(&self) -> &RestoredPagesFiles {
        &self.pages_files
    }
}

//! Writes the records of a frozen kernel.

use super::{Context, Error, MAGIC, PagesWriter, Ref, Result, Save, Serialize, VERSION};
use hashbrown::HashMap;
use platform::runtime::Instant;
use std::any::{Any, TypeId};
use std::sync::{Arc, Weak};

/// Records are sent once there are this many bytes of them.
const BATCH_SIZE: usize = 256 << 10;

type Work = Box<dyn FnOnce(&mut Saver) -> Result<()> + Send>;

pub struct Saver {
    pub context: Context,
    pub pages: PagesWriter,
    /// The objects are held, so that no address is used twice.
    known: HashMap<(TypeId, usize), (Ref, Arc<dyn Any + Send + Sync>)>,
    /// Not the call stack, which a guest's chains of objects could overflow.
    pending: Vec<Work>,
    commits: Vec<Box<dyn FnOnce() + Send>>,
    last: u32,
    unsent: Vec<u8>,
    now: Instant,
}

impl Saver {
    /// `now` is the moment at which a restored kernel's clocks go on.
    pub fn new(pages: PagesWriter, now: Instant) -> Self {
        let (context, known, pending, commits) = Default::default();
        Self {
            context,
            pages,
            known,
            pending,
            commits,
            last: 0,
            unsent: [MAGIC, &VERSION.to_le_bytes()].concat(),
            now,
        }
    }

    fn next_ref(&mut self) -> Ref {
        self.last += 1;
        Ref(self.last)
    }

    /// The object is saved later, so this may be called under a lock.
    pub fn object<T: Save>(&mut self, object: &Arc<T>) -> Ref {
        let key = (TypeId::of::<T>(), Arc::as_ptr(object).addr());
        if let Some((number, _)) = self.known.get(&key) {
            return *number;
        }
        let (number, object) = (self.next_ref(), object.clone());
        self.known.insert(key, (number, object.clone()));
        self.pending.push(Box::new(move |saver| {
            let record = object.save(saver)?;
            saver.write(number, T::KIND, &record)
        }));
        number
    }

    /// `None` if the object is gone.
    pub fn weak<T: Save>(&mut self, object: &Weak<T>) -> Option<Ref> {
        object.upgrade().map(|object| self.object(&object))
    }

    /// Saves a value that has one owner, such as the `FileOps` of a file.
    pub fn record(&mut self, kind: &'static str, record: &impl Serialize) -> Result<Ref> {
        let number = self.next_ref();
        self.write(number, kind, record).map(|()| number)
    }

    fn write(&mut self, number: Ref, kind: &str, record: &impl Serialize) -> Result<()> {
        let mut bytes = Vec::new();
        ciborium::into_writer(record, &mut bytes).map_err(|error| Error(error.to_string()))?;
        self.append(number, kind, &bytes)
    }

    fn append(&mut self, number: Ref, kind: &str, record: &[u8]) -> Result<()> {
        let length =
            u32::try_from(record.len()).map_err(|_| Error(format!("a {kind} holds more than 4 GiB")))?;
        let parts = [
            &number.0.to_le_bytes()[..],
            &length.to_le_bytes(),
            &[kind.len() as u8],
            kind.as_bytes(),
            record,
        ];
        parts.into_iter().for_each(|part| self.unsent.extend_from_slice(part));
        if self.unsent.len() >= BATCH_SIZE {
            self.pages.send_state(&std::mem::take(&mut self.unsent))?;
        }
        Ok(())
    }

    /// A monotonic instant, as nanoseconds from the moment of the save.
    pub fn instant(&self, Instant(time): Instant) -> i64 {
        (time.as_nanos() as i128 - self.now.0.as_nanos() as i128).clamp(i64::MIN.into(), i64::MAX.into())
            as i64
    }

    /// Calls `commit` if the save succeeds, once its pages can be read and before the thaw. It is for an object that is to
    /// give up its own copy of them.
    pub fn on_commit(&mut self, commit: impl FnOnce() + Send + 'static) {
        self.commits.push(Box::new(commit));
    }

    /// Writes the kernel's record, and those of all the objects that have been named.
    pub fn finish(&mut self, kind: &'static str, kernel: &impl Serialize) -> Result<()> {
        self.write(Ref(0), kind, kernel)?;
        while let Some(work) = self.pending.pop() {
            work(self)?;
        }
        self.pages.send_state(&self.unsent)?;
        self.pages.finish()?;
        std::mem::take(&mut self.commits).into_iter().for_each(|commit| commit());
        Ok(())
    }
}

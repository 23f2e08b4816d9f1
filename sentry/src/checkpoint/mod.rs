//! Saving the kernel's objects as records, and making them again. docs/reference/snapshot-format.md has the format.
//!
//! Each subsystem has its records in a `checkpoint` module of its own. A record is not the live structure: it has named
//! fields, Linux's own numbers, and nothing that can be worked out again. Every later release must read it, so a field is
//! never renamed or given another meaning, and a new one has `#[serde(default)]`.
//!
//! A record is hostile input. Restoring it checks all that the live structure relies on, and charges what it holds.

mod loader;
mod pages;
mod saver;
mod values;

pub use loader::{BeforeThaw, Epoch, Loader};
pub use pages::{Pages, PagesFile, PagesRecord, PagesWriter, RestoredPagesFiles};
pub use saver::Saver;
pub use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf;
pub use values::{Text, Wire, flag_names, nanoseconds, parse_flags};

use abi::errno::Errno;
use std::any::{Any, TypeId};
use std::sync::Arc;

const MAGIC: &[u8] = b"cloison state\n";
const VERSION: u32 = 1;

/// The number of a record. The kernel's own is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Ref(u32);

/// One line for the user, which names the cause.
#[derive(Debug)]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

impl From<Errno> for Error {
    fn from(error: Errno) -> Self {
        Self(error.to_string())
    }
}

/// Fails for a record that no kernel could have written.
pub fn check(is_valid: bool, what: &str) -> Result<()> {
    if is_valid { Ok(()) } else { Err(damaged(what)) }
}

pub fn damaged(what: &str) -> Error {
    Error(format!("the snapshot is damaged: {what}"))
}

/// For a charge that has failed.
pub fn out_of_memory() -> Error {
    Error("the snapshot needs more memory than the sandbox may use".into())
}

/// An object that several others can hold. It is saved once, and they all get the same one back.
pub trait Save: Any + Send + Sync + Sized {
    /// Names its records in the format.
    const KIND: &'static str;

    type Record: Serialize + serde::de::DeserializeOwned;

    /// The caller holds no lock.
    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record>;

    /// What could lead back to this object must be left to `Loader::later`.
    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>>;

    /// For a kind that a guest can chain to any length: the one of the same kind that `restore` asks for.
    fn parent(_record: &Self::Record) -> Option<Ref> {
        None
    }
}

/// One value of each type, by which the higher layers give a `Saver` or a `Loader` what this module cannot name.
#[derive(Default)]
pub struct Context(hashbrown::HashMap<TypeId, Box<dyn Any + Send>>);

impl Context {
    pub fn insert<T: Any + Send>(&mut self, value: T) {
        self.0.insert(TypeId::of::<T>(), Box::new(value));
    }

    pub fn get<T: Any + Clone>(&self) -> T {
        let found = self.0.get(&TypeId::of::<T>()).and_then(|value| value.downcast_ref());
        found.cloned().expect("the sandbox provides it before any record is saved or restored")
    }

    /// A subsystem's working state, which starts as the default.
    pub fn state<T: Any + Send + Default>(&mut self) -> &mut T {
        let value = self.0.entry(TypeId::of::<T>()).or_insert_with(|| Box::new(T::default()));
        value.downcast_mut().expect("each value is stored under its own type")
    }
}

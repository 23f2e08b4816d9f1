//! The directory that holds layers, indexes, images and their names. docs/reference/image-store.md has the format.
//!
//! A writer builds each thing in its lease and publishes it with a rename, after all that it refers to. So a reader takes no
//! lock but that of the image which it uses. The store's own lock is taken before an image's or a lease's.

mod cache_mounts;
mod collect;
mod images;
mod layers;
mod lease;
mod origins;
mod records;

pub use collect::{Prune, Removed};
pub use images::{Image, Listed};
pub use origins::Origin;
pub use records::Table;

use super::digest::Digest;
use anyhow::{Context, Result, bail, ensure};
use lease::Lease;
use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const VERSION: u32 = 1;

const LAYERS: &str = "layers";
const INDEXES: &str = "indexes";
const IMAGES: &str = "images";
const LEASES: &str = "tmp";

pub struct Store {
    root: PathBuf,
    /// Made at the first write. It keeps what was added through this `Store` from being collected.
    lease: OnceLock<Lease>,
}

impl Store {
    /// The store need not exist.
    pub fn directory() -> Result<PathBuf> {
        let data = crate::host::data_home();
        Ok(data.context("images need a home directory, or XDG_DATA_HOME")?.join("images"))
    }

    /// Makes the store if there is none.
    pub fn open() -> Result<Self> {
        let store = Self { root: Self::directory()?, lease: OnceLock::new() };
        store.check().with_context(|| format!("cannot open the image store {}", store.root.display()))?;
        Ok(store)
    }

    /// The same store, with a lease of its own.
    pub(super) fn reopen(&self) -> Self {
        Self { root: self.root.clone(), lease: OnceLock::new() }
    }

    fn check(&self) -> Result<()> {
        // Under `sudo -E`, root would run a user's files as its images, and leave files that the user cannot remove.
        if let Some(found) = if_present(fs::metadata(&self.root))? {
            ensure!(found.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
        }
        let Some(text) = if_present(fs::read_to_string(self.root.join("version")))? else {
            return self.make();
        };
        match text.trim().parse() {
            Ok(VERSION) => Ok(()),
            Ok(version) if version > VERSION => {
                bail!(
                    "it has version {version}, and this cloison reads only version {VERSION}: upgrade cloison"
                )
            }
            _ => bail!("its version file is damaged"),
        }
    }

    fn make(&self) -> Result<()> {
        for name in [LAYERS, INDEXES, IMAGES, LEASES].into_iter().chain(Table::ALL.map(Table::directory)) {
            DirBuilder::new().recursive(true).mode(0o700).create(self.root.join(name))?;
        }
        fs::set_permissions(&self.root, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        sync_directory(&self.root)?;
        Lease::new(self)?.replace(&self.root.join("version"), format!("{VERSION}\n").as_bytes())
    }

    /// Held briefly: to make a lease, to add to one, to change a name, and to choose what to remove.
    fn lock(&self) -> Result<File> {
        let path = self.root.join("lock");
        let file = File::options().append(true).create(true).mode(0o600).open(&path);
        file.and_then(|file| file.lock().map(|()| file))
            .with_context(|| format!("cannot lock {}", path.display()))
    }

    pub fn lease(&self) -> Result<&Lease> {
        if let Some(lease) = self.lease.get() {
            return Ok(lease);
        }
        let lease = Lease::new(self).with_context(|| format!("cannot write to {}", self.root.display()))?;
        Ok(self.lease.get_or_init(|| lease))
    }

    fn path(&self, kind: &str, digest: &Digest) -> PathBuf {
        self.root.join(kind).join(digest.hex())
    }

    /// Keeps something from being collected while this `Store` lives, whether it is there yet or not. Says whether it is.
    fn hold(&self, kind: &str, digest: &Digest) -> Result<bool> {
        let lease = self.lease()?;
        let _lock = self.lock()?;
        lease.hold(kind, digest).with_context(|| format!("cannot write to {}", self.root.display()))?;
        Ok(self.path(kind, digest).try_exists()?)
    }

    fn digests(&self, kind: &str) -> Result<Vec<Digest>> {
        Ok(file_names(&self.root.join(kind))?.iter().filter_map(|name| Digest::from_hex(name).ok()).collect())
    }

    /// Renames a directory, whose files are synced, into place. Of two writers of the same thing the first wins.
    fn publish(&self, directory: &Path, kind: &str, digest: &Digest) -> Result<()> {
        sync_directory(directory)?;
        match fs::rename(directory, self.path(kind, digest)) {
            Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) => {
            }
            outcome => outcome?,
        }
        sync_directory(&self.root.join(kind))
    }
}

fn if_present<T>(outcome: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn file_names(directory: &Path) -> std::io::Result<Vec<String>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

/// A new file, which only this descriptor can write.
fn create(path: &Path) -> std::io::Result<File> {
    File::options().write(true).create_new(true).mode(0o400).open(path)
}

fn write_synced(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let mut file = create(path)?;
    file.write_all(bytes).and_then(|()| file.sync_all())
}

fn open_stored(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot open {}", path.display()))
}

fn sync_directory(path: &Path) -> Result<()> {
    Ok(File::open(path)?.sync_all()?)
}

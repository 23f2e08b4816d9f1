//! Changes that wait for a person: where they are kept, what they are, and how they reach the workspace.
//!
//! A review is a directory with `review.json`, and the `tree` and `journal` of the gofer's layer. All of this runs
//! outside the sandbox, and reads the layer as a guest's work: no link in it or in the workspace is followed.

pub mod apply;
pub mod changes;
pub mod flags;
pub mod patch;
mod tree;

use crate::plan::{Exports, LayerPlan};
use crate::policy::{Policy, rules, values::Name};
use anyhow::{Context, Result, bail, ensure};
use gofer::layer::{Base, stub_mark};
use gofer::rules::Effect;
use rustix::fs::{FlockOperation, Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Of the description, the tree and the journal together.
const VERSION: u32 = 1;
const DESCRIPTION: &str = "review.json";
/// A sandbox counts as stopped a moment before its supervisor exits and lets go of the lock.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Description {
    version: u32,
    /// Its bytes, since it need not be UTF-8.
    workspace: std::ffi::OsString,
    pub scope: Vec<String>,
}

pub struct Review {
    pub name: String,
    pub description: Description,
    directory: PathBuf,
    /// The directory, which a sandbox, `apply` and `discard` each lock.
    handle: File,
}

fn store() -> Result<PathBuf> {
    Ok(state_home()?.join("reviews"))
}

/// It is on disk, since a review must outlast a restart.
pub fn state_home() -> Result<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state.context("reviews need a home directory, or XDG_STATE_HOME")?.join("cloison"))
}

/// Where reviews are kept, if one of these directories would show it.
pub fn store_within<'a>(mut shares: impl Iterator<Item = &'a Path>) -> Option<PathBuf> {
    Some(rules::resolved(&store().ok()?)).filter(|store| shares.any(|share| store.starts_with(share)))
}

/// Lets this process past the modes of its user's own files, as the gofer is: a guest may have made a file unreadable.
pub fn pass_own_modes() {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    if !uid.is_root() {
        // Without it, only such a file fails, and says why.
        let _ = crate::jail::enter_user_namespace(uid.as_raw(), gid.as_raw());
    }
}

/// Puts the workspace's export under the layer of a new review, or of one that has this name already.
pub fn begin(policy: &Policy, workspace: &Path, exports: &mut Exports) -> Result<Review> {
    let name = policy.name.as_ref().context("--review needs --name")?;
    let overlaps = |source: &Path| source.starts_with(workspace) || workspace.starts_with(source);
    let mut writable = exports.list.iter_mut().filter(|export| export.writable && overlaps(&export.source));
    let export = writable.next().context("--review needs a writable workspace")?;
    if let Some(other) = writable.next() {
        bail!("--rw {} would let changes to the workspace past the review", other.source.display());
    }
    let directory = store()?.join(&name.0);
    if !directory.exists() {
        create(&directory, workspace).with_context(|| format!("cannot make {}", directory.display()))?;
    }
    let mut review = Review::open(name)?;
    review.lock()?;
    ensure!(review.workspace() == workspace, "the review {} is of {}", name.0, review.workspace().display());
    if !policy.scope.is_empty() {
        review.description.scope = policy.scope.iter().map(|glob| glob.text.clone()).collect();
        describe(&directory, &review.description)?;
    }
    review.prepare_to_append()?;
    export.layer = Some(LayerPlan { tree: review.tree(), journal: review.journal() });
    // A mount cannot cover what the layer has yet to make.
    for cover in std::mem::take(&mut export.covers) {
        exports.rules.0.extend(rules::exactly(
            Effect::Protect,
            &workspace.join(cover.path),
            "it is shared by --ro",
        ));
    }
    Ok(review)
}

fn describe(directory: &Path, description: &Description) -> Result<()> {
    let draft = directory.join("draft");
    let mut file = File::create(&draft)?;
    file.write_all(&serde_json::to_vec(description)?)?;
    file.sync_all()?;
    Ok(fs::rename(draft, directory.join(DESCRIPTION))?)
}

/// No review has such a name.
fn aside(directory: &Path) -> PathBuf {
    directory.with_file_name(format!(".{}", directory.file_name().unwrap_or_default().display()))
}

fn create(directory: &Path, workspace: &Path) -> Result<()> {
    let draft = aside(directory).with_added_extension(std::process::id().to_string());
    fs::DirBuilder::new().recursive(true).mode(0o700).create(draft.join("tree"))?;
    let mode = workspace.metadata()?.mode() | stub_mark(abi::file::FileKind::Directory);
    fs::set_permissions(draft.join("tree"), fs::Permissions::from_mode(mode))?;
    File::create(draft.join("journal"))?;
    describe(&draft, &Description { version: VERSION, workspace: workspace.into(), scope: Vec::new() })?;
    Ok(fs::rename(&draft, directory).inspect_err(|_| _ = fs::remove_dir_all(&draft))?)
}

impl Review {
    pub fn open(Name(name): &Name) -> Result<Self> {
        let directory = store()?.join(name);
        let text = match fs::read(directory.join(DESCRIPTION)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let entries = fs::read_dir(store()?).into_iter().flatten().flatten();
                let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
                let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
                names.sort();
                let known = if names.is_empty() { "none".into() } else { names.join(", ") };
                bail!("there is no review named {name}; there are: {known}")
            }
            text => text.with_context(|| format!("cannot read the review {name}"))?,
        };
        let damaged = || format!("{} is damaged", directory.join(DESCRIPTION).display());
        let value: serde_json::Value = serde_json::from_slice(&text).with_context(damaged)?;
        let version = &value["version"];
        ensure!(
            *version == VERSION,
            "the review {name} has format {version}, and this cloison reads {VERSION}"
        );
        let description = serde_json::from_value(value).with_context(damaged)?;
        let handle = rustix::fs::open(&directory, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into();
        Ok(Self { name: name.clone(), description, directory, handle })
    }

    pub fn lock(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            match rustix::fs::flock(&self.handle, FlockOperation::NonBlockingLockExclusive) {
                Err(rustix::io::Errno::WOULDBLOCK) => {
                    ensure!(started.elapsed() < PATIENCE, "the review {} is in use", self.name);
                    std::thread::sleep(Duration::from_millis(5));
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    pub fn workspace(&self) -> &Path {
        self.description.workspace.as_ref()
    }

    fn tree(&self) -> PathBuf {
        self.directory.join("tree")
    }

    fn journal(&self) -> PathBuf {
        self.directory.join("journal")
    }

    /// The latest record of each path, and the length of the journal's whole frames.
    fn bases(&self) -> Result<(BTreeMap<Vec<u8>, Base>, u64)> {
        let journal = fs::read(self.journal()).context("cannot read the review's journal")?;
        let mut rest = &journal[..];
        Ok((Base::latest(&mut rest), (journal.len() - rest.len()) as u64))
    }

    /// Opens the journal, and cuts off the half frame that a crash may have left.
    fn prepare_to_append(&self) -> Result<File> {
        let journal = File::options().append(true).open(self.journal())?;
        journal.set_len(self.bases()?.1)?;
        Ok(journal)
    }

    pub fn announce(&self) {
        if rustix::termios::isatty(std::io::stderr()) {
            log::warn!("any changes wait for `cloison diff {0}` and `cloison apply {0}`", self.name);
        }
    }

    /// It loses its name first, so that no crash leaves half a review.
    pub fn remove(self) -> Result<()> {
        let trash = aside(&self.directory);
        let clear =
            || fs::remove_dir_all(&trash).with_context(|| format!("cannot remove {}", trash.display()));
        if trash.exists() {
            clear()?;
        }
        fs::rename(&self.directory, &trash)?;
        clear()
    }
}

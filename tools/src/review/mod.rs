//! Reviews: a guest's changes that wait in a layer until the user applies or discards them.
//!
//! A review is a directory with `review.json`, the gofer's `layer`, and that layer's journal, `records`. All of this runs
//! outside the sandbox, and reads the layer as a guest's work: no link in it or in the workspace is followed.

pub mod apply;
pub mod changes;
pub mod flags;
pub mod git;
mod kinds;
mod migrate;
pub mod non_patch;
pub mod patch;
mod prune;
pub mod snapshot;
mod times;
pub mod tree;

use crate::plan::{ExportPlan, Exports, LayerPlan};
use crate::policy::{Policy, rules, values::Name};
use anyhow::{Context, Result, bail, ensure};
use gofer::layer::{ORIGINALS, Record, Records, UPPER, WORK};
use gofer::rules::Effect;
use rustix::fs::{FlockOperation, Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use tree::Tree;

/// The format of the description, the layer and the journal together.
const VERSION: u32 = 2;
const DESCRIPTION: &str = "review.json";
/// The prefix of a file's temporary name in the workspace, until `apply` has written all of it.
const TEMPORARY_PREFIX: &str = ".cloison-apply-";
const LAYER: &str = "layer";
/// The directory of a nested review, for a git directory that lies outside the workspace.
const GIT_LAYER: &str = "git";
const JOURNAL: &str = "records";
/// How long to wait for a review's lock. A sandbox counts as stopped a moment before its supervisor exits and releases
/// it.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Description {
    version: u32,
    /// The workspace's path, which need not be UTF-8.
    workspace: std::ffi::OsString,
    pub scope: Vec<String>,
    #[serde(default)]
    is_git_directory: bool,
}

pub struct Review {
    pub name: String,
    pub description: Description,
    pub directory: PathBuf,
    /// The directory, which a sandbox, `apply` and `discard` each lock.
    handle: File,
}

fn store() -> Result<PathBuf> {
    Ok(crate::host::state_home()?.join("reviews"))
}

/// The names of all reviews, sorted.
pub fn names() -> Result<Vec<Name>> {
    let store = store()?;
    let entries = match fs::read_dir(&store) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", store.display()))?,
    };
    let mut names: Vec<Name> =
        entries.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    names.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(names)
}

/// Where reviews are kept, if one of these directories would show it.
pub fn store_within<'a>(mut shares: impl Iterator<Item = &'a Path>) -> Option<PathBuf> {
    Some(rules::resolved(&store().ok()?)).filter(|store| shares.any(|share| store.starts_with(share)))
}

/// Lets this process ignore the modes of its user's own files, as the gofer does, since a guest may have made a file
/// unreadable.
pub fn bypass_own_modes() {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    if !uid.is_root() {
        // If this fails, only an unreadable file fails later, with an error that names it.
        let _ = crate::jail::enter_user_namespace(uid.as_raw(), gid.as_raw());
    }
}

/// Puts the workspace's export under the layer of a new review, or of one that has this name already. With `saved` it is
/// a new one, which starts as a copy of that.
pub fn begin(
    policy: &Policy,
    workspace: &Path,
    saved: Option<snapshot::Saved<'_>>,
    exports: &mut Exports,
) -> Result<Review> {
    let name = policy.name.as_ref().context("--review needs --name")?;
    let overlaps = |source: &Path| source.starts_with(workspace) || workspace.starts_with(source);
    let mut writable = exports.list.iter_mut().filter(|export| export.writable && overlaps(&export.source));
    let export = writable.next().context("--review needs a writable workspace")?;
    if let Some(other) = writable.next() {
        bail!("--rw {} would let changes to the workspace past the review", other.source.display());
    }
    // A mount cannot cover a path that is not in the layer yet, so overmounts become path rules.
    for overmount in std::mem::take(&mut export.overmounts) {
        exports.rules.0.extend(rules::exactly(
            Effect::Protect,
            &workspace.join(overmount.path),
            "it is shared by --ro",
        ));
    }
    let directory = store()?.join(&name.0);
    if let Some(saved) = saved {
        ensure_unused(name)?;
        let fill = |new: &Path| {
            if let Some(source) = &exports.git_directory {
                create(&new.join(GIT_LAYER), source, true, |inner| {
                    saved.unpack(inner, (source, &exports.rules), true)
                })?;
            }
            saved.unpack(new, (workspace, &exports.rules), false)
        };
        create(&directory, workspace, false, fill).context("cannot restore the snapshot's review")?;
    } else if !directory.exists() {
        create(&directory, workspace, false, |_| Ok(()))
            .with_context(|| format!("cannot make {}", directory.display()))?;
    }
    if Review::open_unmigrated(name)?.needs_migration() {
        // The migration needs a user namespace, which the supervisor must not enter, so another process does it. If
        // that fails, `open` says why.
        let mut diff = std::process::Command::new("/proc/self/exe");
        let _ = diff.args(["diff", "--stat", &name.0]).output();
    }
    let mut review = Review::open(name)?;
    review.lock()?;
    ensure!(review.workspace() == workspace, "the review {} is of {}", name.0, review.workspace().display());
    if !policy.scope.is_empty() {
        review.description.scope = policy.scope.iter().map(|glob| glob.text.clone()).collect();
        describe(&directory, &review.description)?;
    }
    review.prepare_for_run().with_context(|| format!("cannot write to the review {}", name.0))?;
    let layer_of = |it: &Review| LayerPlan {
        directory: it.layer(),
        journal: it.journal(),
        is_restored: saved.is_some(),
    };
    export.layer = Some(layer_of(&review));
    let is_outside = |export: &&mut ExportPlan| Some(&export.source) == exports.git_directory.as_ref();
    if let Some(export) = exports.list.iter_mut().find(is_outside) {
        let hold_back = || {
            if !directory.join(GIT_LAYER).exists() {
                create(&directory.join(GIT_LAYER), &export.source, true, |_| Ok(()))?;
            }
            let inner = review.git_layer()?.context("it has gone")?;
            ensure!(
                inner.workspace() == export.source,
                "it has the commits of {}",
                inner.workspace().display()
            );
            inner.prepare_for_run().map(|()| layer_of(&inner))
        };
        export.layer = Some(hold_back().with_context(|| format!("cannot use the review {}", name.0))?);
    }
    Ok(review)
}

/// A sandbox that is restored with a review gets one of its own.
pub fn ensure_unused(Name(name): &Name) -> Result<()> {
    ensure!(
        !store()?.join(name).exists(),
        "there is a review named {name} already: choose another name, or run `cloison discard {name}`"
    );
    Ok(())
}

fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let temporary = path.with_file_name("draft");
    let mut file = File::create(&temporary)?;
    file.write_all(contents)?;
    file.sync_all()?;
    Ok(fs::rename(temporary, path)?)
}

fn describe(directory: &Path, description: &Description) -> Result<()> {
    write_atomically(&directory.join(DESCRIPTION), &serde_json::to_vec(description)?)
}

/// The name of an applied review's directory while it is being removed.
fn applied(directory: &Path) -> PathBuf {
    aside(directory).with_added_extension("+applied")
}

fn clear(trash: &Path) -> Result<()> {
    fs::remove_dir_all(trash).with_context(|| format!("cannot remove {}", trash.display()))
}

/// Removes what is left of a review whose `apply` was killed while removing it. Returns whether there was such a
/// review.
pub fn finish_removal(Name(name): &Name) -> Result<bool> {
    let directory = store()?.join(name);
    let is_left = !directory.exists() && applied(&directory).exists();
    is_left.then(|| clear(&applied(&directory))).transpose().map(|_| is_left)
}

/// A hidden name beside a review's directory, which no review can have.
fn aside(directory: &Path) -> PathBuf {
    directory.with_file_name(format!(".{}", directory.file_name().unwrap_or_default().display()))
}

/// `finish` may add to the review before it gets its name.
fn create(
    directory: &Path,
    workspace: &Path,
    is_git_directory: bool,
    finish: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let temporary = aside(directory).with_added_extension(std::process::id().to_string());
    let fill = || {
        let upper = temporary.join(LAYER).join(UPPER);
        for path in [&upper, &temporary.join(LAYER).join(WORK)] {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            // `apply` keeps the group and the ACL of a file here, so none may come from the directories above.
            std::os::unix::fs::chown(path, None, Some(rustix::process::getegid().as_raw()))?;
            let _ = rustix::fs::removexattr(path, "system.posix_acl_default");
        }
        // The upper tree starts as a copy of the workspace's root.
        let host = Tree::open(workspace)?;
        let (root, copy) = (host.entry(b"")?.context("the workspace has gone")?, File::open(&upper)?);
        let (mut base, mut journal) = (root.as_base(), Vec::new());
        for (name, value) in host.xattrs(b"", &root).unwrap_or_default() {
            let is_set =
                rustix::fs::fsetxattr(&copy, &name[..], &value, rustix::fs::XattrFlags::empty()).is_ok();
            base.xattrs.extend(is_set.then_some((name, value)));
        }
        copy.set_permissions(fs::Permissions::from_mode(root.mode))?;
        copy.set_modified(workspace.metadata()?.modified()?)?;
        Record { base: Some(base), is_removed: false }.encode(b"", &mut journal)?;
        fs::write(temporary.join(JOURNAL), journal)?;
        describe(
            &temporary,
            &Description {
                version: VERSION,
                workspace: workspace.into(),
                scope: Vec::new(),
                is_git_directory,
            },
        )?;
        finish(&temporary)?;
        anyhow::Ok(fs::rename(&temporary, directory)?)
    };
    fill().inspect_err(|_| _ = fs::remove_dir_all(&temporary))
}

impl Review {
    /// Opens a review, and migrates it if it has an older format.
    pub fn open(name: &Name) -> Result<Self> {
        let review = Self::open_unmigrated(name)?;
        if !review.needs_migration() {
            return Ok(review);
        }
        review.lock()?;
        // Another process may have migrated it before we got the lock.
        let mut current = Self::open_unmigrated(name)?;
        if current.needs_migration() {
            current
                .migrate()
                .with_context(|| format!("cannot bring the review {} to format {VERSION}", name.0))?;
        }
        Ok(current)
    }

    /// Opens a review without migrating it. Only its description can be relied on.
    pub fn open_unmigrated(Name(name): &Name) -> Result<Self> {
        Self::open_at(name, store()?.join(name))
    }

    fn reopen(&self) -> Result<Self> {
        Self::open_at(&self.name, self.directory.clone())
    }

    /// The nested review of a git directory outside the workspace. This review's lock covers it.
    fn git_layer(&self) -> Result<Option<Self>> {
        let directory = Some(self.directory.join(GIT_LAYER)).filter(|directory| directory.exists());
        directory.map(|directory| Self::open_at(&self.name, directory)).transpose()
    }

    fn open_at(name: &str, directory: PathBuf) -> Result<Self> {
        let text = match fs::read(directory.join(DESCRIPTION)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let names: Vec<_> = names()?.into_iter().map(|name| name.0).collect();
                ensure!(!names.is_empty(), "there is no review named {name}, nor any other");
                bail!("there is no review named {name}; there are: {}", names.join(", "))
            }
            text => text.with_context(|| format!("cannot read the review {name}"))?,
        };
        let damaged = || format!("{} is damaged", directory.join(DESCRIPTION).display());
        let value: serde_json::Value = serde_json::from_slice(&text).with_context(damaged)?;
        let version = &value["version"];
        ensure!(
            version.as_u64().is_some_and(|version| (1..=VERSION.into()).contains(&version)),
            "the review {name} has format {version}, and this cloison reads 1 to {VERSION}"
        );
        let description = serde_json::from_value(value).with_context(damaged)?;
        let handle = rustix::fs::open(&directory, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into();
        Ok(Self { name: name.into(), description, directory, handle })
    }

    pub fn lock(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            match rustix::fs::flock(&self.handle, FlockOperation::NonBlockingLockExclusive) {
                Err(rustix::io::Errno::WOULDBLOCK) => {
                    ensure!(started.elapsed() < LOCK_TIMEOUT, "the review {} is in use", self.name);
                    std::thread::sleep(Duration::from_millis(5));
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    pub fn is_in_use(&self) -> bool {
        let is_free = rustix::fs::flock(&self.handle, FlockOperation::NonBlockingLockShared).is_ok();
        !is_free || rustix::fs::flock(&self.handle, FlockOperation::Unlock).is_err()
    }

    /// When a sandbox last started on this review.
    pub fn last_run(&self) -> Option<SystemTime> {
        self.directory.join(DESCRIPTION).metadata().ok()?.modified().ok()
    }

    pub fn workspace(&self) -> &Path {
        self.description.workspace.as_ref()
    }

    fn layer(&self) -> PathBuf {
        self.directory.join(LAYER)
    }

    fn upper(&self) -> PathBuf {
        self.layer().join(UPPER)
    }

    fn journal(&self) -> PathBuf {
        self.directory.join(JOURNAL)
    }

    /// Reads the journal, and also returns the length of its complete frames.
    fn records(&self) -> Result<(Records, u64)> {
        let journal = fs::read(self.journal()).context("cannot read the review's journal")?;
        let mut rest = &journal[..];
        Ok((Record::decode_all(&mut rest), (journal.len() - rest.len()) as u64))
    }

    fn prepare_for_run(&self) -> Result<()> {
        fs::create_dir_all(self.layer().join(ORIGINALS))?;
        // A gofer that was killed may have left a copy half made.
        for temporary in fs::read_dir(self.layer().join(WORK))? {
            let temporary = temporary?.path();
            fs::remove_file(&temporary).or_else(|_| fs::remove_dir(&temporary))?;
        }
        File::open(self.directory.join(DESCRIPTION))?.set_modified(SystemTime::now())?;
        self.prune_unchanged(std::iter::empty())
    }

    /// Opens the journal, and cuts off the half frame that a crash may have left.
    fn prepare_to_append(&self) -> Result<File> {
        let journal = File::options().append(true).open(self.journal())?;
        journal.set_len(self.records()?.1)?;
        Ok(journal)
    }

    /// It waits for a sandbox that is ending to let go of the review.
    pub fn rename(self, name: &Name) -> Result<()> {
        self.lock()?;
        ensure_unused(name)?;
        Ok(fs::rename(&self.directory, store()?.join(&name.0))?)
    }

    /// Removes a review whose changes are not wanted.
    pub fn abandon(self) {
        drop(self.handle);
        // It may have files that only a user namespace can reach, which this process must not enter.
        let _ = std::process::Command::new("/proc/self/exe").args(["discard", &self.name]).output();
    }

    pub fn announce(&self) {
        if rustix::termios::isatty(std::io::stderr()) {
            log::warn!("any changes wait for `cloison diff {0}` and `cloison apply {0}`", self.name);
        }
    }

    /// Removes the review. Its directory is renamed first, so that no crash leaves half a review.
    pub fn remove(self, is_applied: bool) -> Result<()> {
        let (discarded, applied) = (aside(&self.directory), applied(&self.directory));
        [&discarded, &applied]
            .into_iter()
            .filter(|trash| trash.exists())
            .try_for_each(|trash| clear(trash))?;
        let trash = if is_applied { applied } else { discarded };
        match fs::rename(&self.directory, &trash) {
            // A new name may need space, which only the removal can give.
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                fs::remove_file(self.directory.join(DESCRIPTION))?;
                clear(&self.directory)
            }
            renamed => renamed.map_err(Into::into).and_then(|()| clear(&trash)),
        }
    }
}

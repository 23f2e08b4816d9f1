//! A snapshot's manifest: what a restore inherits, and what the other files must be like.

use abi::memory::is_page_aligned;
use anyhow::{Context, Result, bail, ensure};
use client::Bytes;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::unix::fs::FileExt;

pub const VERSION: u32 = 1;
pub const MAX_SIZE: u64 = 32 << 20;
pub const MAX_STATE_SIZE: u64 = 4 << 30;
/// With the other files, they fit in one message.
pub const MAX_PAGES_FILES: usize = 16;
/// For each file of pages.
pub const MAX_RANGES: usize = 1 << 15;
const MAX_FILE_SIZE: u64 = 1 << 44;
const MAX_FILE_NUMBER: u32 = i32::MAX as u32;
const MAX_GROUPS: usize = 65536;
const MAX_NAME: usize = 255;
const MAX_ITEMS: usize = 4096;

/// The offsets of a first byte, and of the byte after the last.
pub type Range = (u64, u64);

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    /// In RFC 3339 form.
    pub created: String,
    /// The name of the sandbox that was saved.
    pub sandbox: String,
    /// The process that the sandbox was started with was still running.
    pub has_first_process: bool,
    /// It came by `import`, so its ids of the host's users and groups mean nothing here.
    #[serde(default)]
    pub is_imported: bool,
    pub settings: Settings,
    pub state: Checksum,
    pub review: Option<Checksum>,
    /// By ascending number.
    pub pages: Vec<Pages>,
}

/// How the sandbox was set up. A restore takes no grant from it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub root: Root,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub umask: u32,
    pub env: Vec<Bytes>,
    pub workdir: Bytes,
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub pids: Option<u64>,
    pub disk: Option<u64>,
    /// Only for telling the user what is absent.
    pub shares: Vec<Share>,
    pub secrets: gofer::net::SavedSecrets,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Root {
    /// That of an OCI bundle.
    #[default]
    Bundle,
    /// The host's system directories.
    Host,
    Rootfs(Bytes),
    /// `name` is what the user called it. `id` is the digest of its configuration, and `digest` that of its manifest.
    Image {
        name: String,
        id: String,
        digest: String,
    },
}

/// Host files that the sandbox had at `target`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Share {
    pub flag: ShareFlag,
    /// The flag's value.
    pub value: Bytes,
    pub target: Bytes,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShareFlag {
    Workspace,
    Ro,
    Rw,
    With,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Checksum {
    pub size: u64,
    pub crc32: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pages {
    pub number: u32,
    pub size: u64,
    /// The file's modification time, in seconds since 1970.
    pub modified: i64,
    /// The ranges that were written. The rest of the file is holes.
    pub written: Vec<Range>,
    /// Of the bytes in `written`.
    pub crc32: u32,
    /// The ranges that the state may point to.
    pub used: Vec<Range>,
}

pub fn total(ranges: &[Range]) -> u64 {
    ranges.iter().map(|(start, end)| end - start).sum()
}

pub fn read(file: &File) -> Result<Vec<u8>> {
    let size = file.metadata()?.len();
    ensure!(size <= MAX_SIZE, "its manifest is larger than {} MiB", MAX_SIZE >> 20);
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, 0).context("cannot read its manifest").map(|()| bytes)
}

impl Manifest {
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let damaged = "it is damaged: its manifest";
        let Versioned { version } = serde_json::from_slice(json).context(damaged)?;
        ensure!(
            version <= VERSION.into(),
            "it has format {version}, and this cloison reads only format {VERSION}: upgrade cloison"
        );
        let manifest: Self = serde_json::from_slice(json).context(damaged)?;
        manifest.validate().context(damaged).map(|()| manifest)
    }

    /// Fails for a manifest that `parse` would refuse.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        self.validate().context("the snapshot's manifest")?;
        let json = serde_json::to_vec(self)?;
        ensure!(json.len() as u64 <= MAX_SIZE, "the snapshot's manifest is too large");
        Ok(json)
    }

    /// The bytes that an export has, besides the manifest.
    pub fn size(&self) -> u64 {
        let pages: u64 = self.pages.iter().map(|pages| total(&pages.used)).sum();
        self.state.size + self.review.map_or(0, |review| review.size) + pages
    }

    /// What an audit log says of a snapshot that has this name.
    pub fn describe(&self, name: Option<&str>) -> serde_json::Value {
        serde_json::json!({"snapshot": name, "sandbox": self.sandbox, "created": self.created})
    }

    pub fn image_id(&self) -> Option<&str> {
        if let Root::Image { id, .. } = &self.settings.root { Some(id) } else { None }
    }

    fn validate(&self) -> Result<()> {
        let Settings { uid, gid, groups, umask, env, workdir, shares, .. } = &self.settings;
        let is_valid = |pages: &Pages| {
            let are_valid = |ranges: &[Range]| {
                let edges = || ranges.iter().flat_map(|(start, end)| [*start, *end]).chain([pages.size]);
                ranges.len() <= MAX_RANGES && edges().is_sorted() && edges().all(is_page_aligned)
            };
            pages.number <= MAX_FILE_NUMBER
                && pages.size <= MAX_FILE_SIZE
                && are_valid(&pages.written)
                && are_valid(&pages.used)
        };
        bail!(if self.version == 0 {
            "there is no format 0"
        } else if humantime::parse_rfc3339(&self.created).is_err()
            || self.created.len().max(self.sandbox.len()) > MAX_NAME
        {
            "its time or its sandbox's name is not valid"
        } else if self.state.size > MAX_STATE_SIZE || self.review.is_some_and(|it| it.size > MAX_FILE_SIZE) {
            "a file is too large"
        } else if self.pages.len() > MAX_PAGES_FILES
            || !self.pages.is_sorted_by(|one, next| one.number < next.number)
            || !self.pages.iter().all(is_valid)
        {
            "the list of pages is not valid"
        } else if groups.len() > MAX_GROUPS || groups.iter().chain([uid, gid]).any(|id| *id == u32::MAX) {
            "a user or a group is not valid"
        } else if *umask > 0o777 || !workdir.0.starts_with(b"/") {
            "the umask or the working directory is not valid"
        } else if env.iter().chain([workdir]).any(|text| text.0.contains(&0)) {
            "a variable or a path has a NUL"
        } else if shares.len() > MAX_ITEMS {
            "it lists too many shares"
        } else {
            return Ok(());
        })
    }
}

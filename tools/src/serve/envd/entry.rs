//! How a file is described: `EntryInfo`. All of this blocks.

use super::errors::at;
use super::user::User;
use crate::serve::Result;
use client::Bytes;
use client::protocol::{FileInfo, FileKind};
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

/// The extended attributes that hold a file's metadata start with this.
pub const METADATA_PREFIX: &str = "user.e2b.";
/// The end of the year 9999, beyond which RFC 3339 cannot write a time.
const LAST_SECOND: i64 = 253_402_300_799;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_symlink: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

/// JSON has no way to write other bytes than UTF-8's.
pub fn text(bytes: &Bytes) -> String {
    String::from_utf8_lossy(&bytes.0).into()
}

pub fn base_name(path: &Bytes) -> String {
    text(&std::path::Path::new(path.as_os_str()).file_name().map_or_else(|| path.clone(), Bytes::from))
}

/// As `ls -l` shows them.
fn permissions(&FileInfo { kind, mode, .. }: &FileInfo) -> String {
    let mut text = String::from(match kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'l',
        FileKind::Fifo => 'p',
        FileKind::Socket => 's',
        FileKind::CharDevice => 'c',
        FileKind::BlockDevice => 'b',
        FileKind::File | FileKind::Other => '-',
    });
    for (shift, special, letters) in
        [(6, 0o4000, ['S', 's']), (3, 0o2000, ['S', 's']), (0, 0o1000, ['T', 't'])]
    {
        let has = |bit: u32| usize::from(mode >> shift & bit != 0);
        let execute = if mode & special == 0 { ['-', 'x'] } else { letters };
        text.extend([['-', 'r'][has(4)], ['-', 'w'][has(2)], execute[has(1)]]);
    }
    text
}

impl Entry {
    pub fn of(user: &User, path: &Bytes) -> Result<Self> {
        let info = user.files().with_xattrs(METADATA_PREFIX).lstat(path.clone()).map_err(at(path))?;
        Ok(Self::new(user, path, info))
    }

    /// A symbolic link has the type, mode and metadata of its target, if that exists.
    pub fn new(user: &User, path: &Bytes, info: FileInfo) -> Self {
        let (files, is_symlink) = (user.files(), info.kind == FileKind::Symlink);
        let target = is_symlink.then(|| files.with_xattrs(METADATA_PREFIX).stat(path.clone()).ok()).flatten();
        let symlink_target = match (is_symlink, &target) {
            (false, _) => None,
            (true, Some(_)) => files.real_path(path.clone()).ok(),
            (true, None) => files.lstat(path.clone()).ok().and_then(|info| info.link_target),
        };
        let FileInfo { kind, mode, xattrs, .. } = target.as_ref().unwrap_or(&info);
        let key = |name| text(name).strip_prefix(METADATA_PREFIX).map(String::from);
        let modified = Duration::new(info.modified.0.clamp(0, LAST_SECOND) as u64, info.modified.1);
        Self {
            name: base_name(path),
            // The SDKs leave an entry of any other type out of a listing.
            r#type: if *kind == FileKind::Directory { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
            path: text(path),
            size: info.size.min(i64::MAX as u64).to_string(),
            mode: mode & 0o777,
            permissions: permissions(&info),
            owner: user.user_name(info.uid),
            group: user.group_name(info.gid),
            modified_time: humantime::format_rfc3339_nanos(SystemTime::UNIX_EPOCH + modified).to_string(),
            symlink_target: symlink_target.as_ref().map(text),
            is_symlink,
            metadata: xattrs.iter().filter_map(|(name, value)| Some((key(name)?, text(value)))).collect(),
        }
    }

    /// About how much memory it takes, in itself or as JSON.
    pub fn weight(&self) -> usize {
        let texts =
            [&self.name, &self.path, &self.owner, &self.group].into_iter().chain(&self.symlink_target);
        let metadata = self.metadata.iter().map(|(key, value)| 64 + key.len() + value.len());
        size_of::<Self>() + texts.map(String::len).chain(metadata).sum::<usize>()
    }
}

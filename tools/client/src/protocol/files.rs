//! Operations on a sandbox's files.

use crate::bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileRequest {
    /// In the sandbox. A relative path starts where a new process does.
    pub path: Bytes,
    pub operation: FileOperation,
    /// The user and group ids to act as. By default they are those of a new process.
    #[serde(default)]
    pub user: Option<(u32, u32)>,
    /// Act with every capability of the guest's kernel. Read-only mounts and path rules still hold.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub privileged: bool,
    /// By default paths resolve in the tree that processes see.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<FileRoot>,
    /// Each `FileInfo` has the extended attributes whose names start with this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub xattrs: Option<Bytes>,
}

/// A tree with nothing mounted in it, for a sandbox whose root is a copy-on-write layer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileRoot {
    /// The layer.
    Layer,
    /// What is below the layer, such as an image. It is read-only.
    Lower,
}

/// An operation has no result unless its comment names one.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum FileOperation {
    /// Copies at most `limit` bytes of a regular file to the request's descriptor, which must be a non-blocking pipe or
    /// Unix stream socket, and closes that. The result is the number of bytes.
    Read {
        offset: u64,
        limit: u64,
    },
    /// Copies such a descriptor, up to its end, to a regular file. A new file gets `mode`, less the umask. The result is
    /// the number of bytes.
    Write {
        mode: u32,
        append: bool,
    },
    /// The result is a `FileInfo`.
    Stat {
        follow: bool,
    },
    /// The result is a `DirectoryPage`. `after` is empty for the first.
    List {
        after: Bytes,
    },
    /// The directory gets `mode`, less the umask.
    Mkdir {
        mode: u32,
    },
    /// Removes a file or an empty directory.
    Remove,
    /// Replaces `to` if it exists.
    Rename {
        to: Bytes,
    },
    /// Writes a file or a tree to a descriptor, as `Read` does, as a tar stream in which it is called `name`. With an empty
    /// name, the stream has a directory's contents alone. `follow` is for a link at the path itself.
    Archive {
        name: Bytes,
        follow: bool,
    },
    /// Extracts a tar stream, which comes as for `Write`, in a directory.
    Extract(Extraction),
    /// Writes what has changed in the copy-on-write layer at the path, as `Read` does, as an uncompressed OCI layer.
    Changes,
    /// Mounts at an absolute path the one file or directory at the top of a tar stream, which comes as for `Write`.
    Mount(NewMount),
    /// Removes a file, or a directory with all that is in it.
    RemoveAll,
    /// The result is the absolute path with no link in it.
    RealPath,
    Chown {
        uid: u32,
        gid: u32,
    },
    /// Without a value, it removes the attribute.
    SetXattr {
        name: Bytes,
        value: Option<Bytes>,
    },
    /// Watches a directory until the request's non-blocking Unix stream socket is closed, on which the changes are asked for.
    Watch {
        recursive: bool,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Extraction {
    /// Otherwise each file belongs to the request's user.
    pub keep_owners: bool,
    /// Applied in order to each entry's mode.
    pub modes: Vec<ModeChange>,
    /// Make the directory, and those above it, if they are missing.
    pub make_parents: bool,
}

/// One clause of chmod(1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModeChange {
    pub clear: u32,
    pub set: u32,
    /// Set only for a directory, or for a file that someone may execute.
    pub set_if_executable: u32,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NewMount {
    pub read_only: bool,
    /// Keep the files in a tmpfs of this size, or of the default size if it is 0. Otherwise they take their space from the
    /// root's layer.
    pub tmpfs_size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    pub kind: FileKind,
    /// The permission bits, with the set-id and sticky bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    /// In seconds and nanoseconds since 1970.
    pub modified: (i64, u32),
    /// Of a symbolic link. A listing leaves it out.
    pub link_target: Option<Bytes>,
    /// The names and values that were asked for, as far as they fit in 16 KiB.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub xattrs: Vec<(Bytes, Bytes)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharDevice,
    BlockDevice,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectoryPage {
    /// In the order of their names' bytes, without `.` and `..`.
    pub entries: Vec<DirEntry>,
    /// The `after` of the next page, if there is one.
    pub next: Option<Bytes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirEntry {
    /// One component: the supervisor has checked that it has no slash, and is not `.` or `..`.
    pub name: Bytes,
    /// `None` if the directory can be read but not searched. A symbolic link is not followed.
    pub info: Option<FileInfo>,
}

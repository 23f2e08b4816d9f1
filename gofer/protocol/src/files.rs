//! The file gofer's protocol: the Sentry's requests and the gofer's replies. Both ends are the same binary, so it has
//! no version.

use abi::file::FileKind;
use serde::{Deserialize, Serialize};

/// The most names that one walk takes.
pub const MAX_STEPS: usize = 64;
/// The most files that one request opens, or asks about.
pub const MAX_OPENS: usize = 32;
/// The longest path from an export's root.
pub const MAX_PATH: usize = 1 << 16;

/// The gofer's first message, which carries the inotify instance if the host gave one; or, where names are
/// hidden, a pipe of events and an epoll instance that is readable when `PassChanges` would fill it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub roots: Vec<FileInfo>,
    /// For each root.
    pub xattr_scopes: Vec<XattrScope>,
}

/// Which extended attributes an export serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum XattrScope {
    /// `user.*`
    User,
    /// POSIX ACLs can be read too.
    UserAndReadingAcls,
    /// `user.*`, POSIX ACLs and file capabilities.
    All,
}

impl XattrScope {
    pub fn may_read(self, name: &[u8]) -> bool {
        self.may_write(name) || self == Self::UserAndReadingAcls && abi::acl::is_name(name)
    }

    pub fn may_write(self, name: &[u8]) -> bool {
        name.starts_with(b"user.")
            || self == Self::All && (abi::acl::is_name(name) || name == abi::capability::XATTR_NAME)
    }
}

/// Asks for a channel that is served on this core. The answer is a `bool`, with the channel if it is true.
#[derive(Debug, Serialize, Deserialize)]
pub struct Connect {
    pub cpu: usize,
}

/// A watch of the inotify instance that gofer and Sentry share.
pub type WatchId = i32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
}

/// A file to act on. A request fails with `ESTALE` if the locator no longer leads to that file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileRef {
    pub export: ExportId,
    pub locator: Locator,
    pub identity: Identity,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Locator {
    /// Names joined by slashes, from the export's root. None is a symbolic link, but perhaps the last.
    Path(Vec<u8>),
    /// The descriptor that comes with the request: for a regular file that has lost its name.
    Descriptor,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FileStat {
    pub identity: Identity,
    /// As `st_mode`, with the file type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The host's count.
    pub links: u32,
    /// How many of `links` are names that a layer has removed or replaced.
    pub removed_links: u32,
    /// The major and minor number of a device node.
    pub rdev: (u32, u32),
    pub size: u64,
    pub blocks: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub btime: Option<Time>,
    /// The bits of `InodeFlags::IN_STATX`.
    pub flags: u8,
    /// The file was replaced by a copy-up or by breaking a hard link. It keeps its `identity`, but an earlier
    /// descriptor refers to the old inode.
    pub is_copy: bool,
}

impl FileStat {
    pub fn kind(&self) -> FileKind {
        FileKind::from_mode(self.mode).unwrap_or(FileKind::Anonymous)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileInfo {
    pub status: FileStat,
    /// A directory's inotify watch, which was in place before `status` was read.
    pub watch: Option<WatchId>,
    /// A symbolic link's target.
    pub target: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NewFile {
    Regular,
    /// As `O_TMPFILE` makes. The name is ignored.
    Unnamed,
    Directory,
    Symlink(Vec<u8>),
    Fifo,
    Socket,
    /// A socket file with a host stream socket bound to it, in an export that has shared sockets. The reply has a
    /// channel, which keeps the socket open. On it the Sentry sends `Listen` once, and gets a `Result<(), i32>`. Each
    /// connection then comes as a `Peer` with its stream, and the next only after the Sentry has sent a byte.
    BoundSocket,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Listen {
    pub backlog: u32,
}

/// The user at one end of a connection between two sandboxes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Access {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum NewTime {
    Now,
    At(Time),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Change {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<NewTime>,
    pub modified: Option<NewTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub file_ref: FileRef,
    pub operation: Operation,
}

/// What to do to the request's file. Unless another reply is named, the reply is `Done`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Operation {
    /// `FileInfo`. A directory is watched if `watch` is set, here and below.
    Inspect {
        watch: bool,
    },
    /// `Walked`: looks up names, joined by slashes, for as long as they are directories, and watches those.
    Walk {
        names: Vec<u8>,
        watch: bool,
    },
    /// `Listed`
    List {
        cursor: u64,
        watch: bool,
    },
    /// Returns a descriptor. The reply is `Copied` if this open did a copy-up or broke a hard link, and `FileInfo` if an
    /// earlier request did. Here and from `Create`, the descriptor of a file whose contents are checked is read-only,
    /// and `Write` and `Change` must do the writing.
    Open {
        write: bool,
    },
    /// Without an offset, appends. The reply may be `Unreported`.
    Write {
        offset: Option<u64>,
        bytes: Vec<u8>,
    },
    /// Moves some waiting inotify events to the pipe. The request's `file_ref` is ignored.
    PassChanges,
    /// `Verdicts`, and a descriptor for each that is true: opens entries of this directory for reading, on a guess that they
    /// will be wanted.
    OpenMany(Vec<(Vec<u8>, Identity)>),
    /// `Created`, with a writable descriptor if the file is regular.
    Create {
        name: Vec<u8>,
        file: NewFile,
        access: Access,
    },
    /// Makes a hard link to the file. The reply may be `Unreported`.
    Link {
        directory: FileRef,
        name: Vec<u8>,
    },
    Remove {
        name: Vec<u8>,
        directory: bool,
    },
    /// The reply may be `Unreported`.
    Rename {
        name: Vec<u8>,
        to: FileRef,
        new_name: Vec<u8>,
        mode: RenameMode,
    },
    /// `FileInfo`
    Change(Change),
    SyncDirectory,
    SyncFileSystem,
    /// `Space`
    MeasureSpace,
    /// `Bytes`
    GetXattr {
        name: Vec<u8>,
    },
    SetXattr {
        name: Vec<u8>,
        value: Vec<u8>,
        flags: u32,
    },
    /// `Bytes`: names that each end in a NUL.
    ListXattrs,
    /// `Verdicts`: for each of these entries of the directory, whether `ListXattrs` is known to give no name.
    LackXattrs(Vec<Vec<u8>>),
    RemoveXattr {
        name: Vec<u8>,
    },
    /// Like `Inspect` with a watch, but `ENOSPC` if the host has none left.
    Watch,
    /// Returns a stream that is connected to the `BoundSocket` of this file. `EAGAIN` if its backlog is full.
    Connect(Peer),
}

impl Operation {
    /// Whether it may change a file or a directory.
    pub fn is_change(&self) -> bool {
        use Operation::*;
        matches!(self, Open { write: true } | Write { .. } | Create { .. } | Link { .. } | Remove { .. })
            || matches!(self, Rename { .. } | Change(_) | SetXattr { .. } | RemoveXattr { .. })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// Done, after a copy-up or breaking a hard link: earlier descriptors may refer to the old inode.
    Copied,
    /// Done, but inotify might not report it, and the name may now refer to another inode.
    Unreported,
    FileInfo(FileInfo),
    /// `error` is why the name after the last step could not be looked up.
    Walked {
        start: FileInfo,
        steps: Vec<FileInfo>,
        error: Option<i32>,
    },
    /// `next` is the cursor of what remains.
    Listed {
        directory: FileInfo,
        entries: Vec<(Vec<u8>, FileInfo)>,
        next: Option<u64>,
    },
    /// `empty` says that a directory had no entry once its watch was in place.
    Created {
        file: FileInfo,
        empty: bool,
    },
    /// One for each entry that the request names.
    Verdicts(Vec<bool>),
    Space(Space),
    Bytes(Vec<u8>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Space {
    pub block_size: u64,
    pub blocks: u64,
    pub free_blocks: u64,
    pub available_blocks: u64,
    pub files: u64,
    pub free_files: u64,
}

/// One of the host trees or files that the gofer serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExportId(pub u32);

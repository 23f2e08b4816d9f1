//! File systems whose files are computed when they are read. One is a static tree of `Item`s, each a
//! function of the reader and of a subject, such as the process that a directory of /proc is about.

mod checkpoint;

pub use checkpoint::{SyntheticRestorer, subject_in};

use crate::base::{Charge, Sink, Source};
use crate::checkpoint::{Loader, Ref, Saver};
use crate::kernel::prelude::*;
use crate::vfs::{
    AttributeChange, Attributes, Content, DirEntry, Directory, FileOps, FileSystem, Inode, InodeId, Io,
    LinkTarget, NewNode, Permissions, Pollable, Statistics, parse_number,
};
use abi::file::{DeviceId, FileKind, OpenFlags};
use abi::time::Timespec;
use hashbrown::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

const PAGE_SIZE: usize = 4096;

/// Equal subjects under the same name are the same file.
pub trait Subject: Clone + PartialEq + Send + Sync + 'static {
    /// The file system's type, and its magic number.
    const NAME: &'static str;
    const MAGIC: u64;
    /// The kind of its inodes' records.
    const INODE_KIND: &'static str;

    type Record: serde::Serialize + serde::de::DeserializeOwned;

    fn root() -> &'static Item<Self>;

    fn save(&self, saver: &mut Saver) -> Self::Record;

    fn restore(record: Self::Record, loader: &mut Loader) -> crate::checkpoint::Result<Self>;

    /// The subject of its fixed entry `name`.
    fn entry(&self, _reader: &Task, _name: &str) -> Self {
        self.clone()
    }

    /// How many subdirectories a `Numbered` directory about it has, if they are counted.
    fn count_numbered(&self) -> Option<usize> {
        None
    }

    /// What stat(2) gives as the size of its file with this name.
    fn size(&self, _name: &[u8]) -> u64 {
        0
    }

    /// The owner and mode of a file whose table gives it `mode`.
    fn permissions(&self, _kind: FileKind, mode: u32) -> Permissions {
        Permissions { mode, uid: 0, gid: 0 }
    }
}

pub type Generator<S> = fn(&Task, &S) -> SysResult<Vec<u8>>;
pub type Table<S> = &'static [(&'static str, Item<S>)];

pub enum Item<S: 'static> {
    /// With its mode.
    File(u32, Generator<S>),
    /// A file that takes a new value in one write.
    Setting(u32, Generator<S>, fn(&Task, &S, &[u8]) -> SysResult<()>),
    /// A file that can be polled for changes.
    Watched(u32, Generator<S>, fn(&S) -> SysResult<Box<dyn Pollable>>),
    /// A file that also answers ioctl(2).
    Queried(u32, Generator<S>, fn(&Task, &S, u32, UserAddr) -> SysResult<u64>),
    /// A file that is not text, and opens itself.
    Special(u32, fn(&Task, &S) -> SysResult<Box<dyn FileOps>>),
    Link(fn(&Task, &S) -> SysResult<LinkTarget>),
    Directory(Table<S>),
    /// A directory with these fixed entries, and numbered ones.
    Numbered(Table<S>, &'static Series<S>),
    Named(&'static Names<S>),
}

/// The entries of a directory, which are all alike and come and go.
pub struct Names<S: 'static> {
    pub names: fn(&Task, &S) -> Vec<String>,
    pub subject: fn(&Task, &S, &[u8]) -> SysResult<S>,
    pub item: Item<S>,
}

/// Entries that are named by a prefix and a number, and are all alike.
pub struct Series<S: 'static> {
    /// The mode of the directory that holds the entries.
    pub mode: u32,
    pub prefix: &'static str,
    pub numbers: fn(&Task, &S) -> SysResult<Vec<u32>>,
    pub subject: fn(&Task, &S, u32) -> SysResult<S>,
    pub item: Item<S>,
}

impl<S> Item<S> {
    fn kind(&self) -> FileKind {
        match self {
            Self::File(..)
            | Self::Setting(..)
            | Self::Watched(..)
            | Self::Queried(..)
            | Self::Special(..) => FileKind::Regular,
            Self::Link(_) => FileKind::Symlink,
            Self::Directory(_) | Self::Numbered(..) | Self::Named(_) => FileKind::Directory,
        }
    }

    fn mode(&self) -> u32 {
        match self {
            Self::File(mode, _)
            | Self::Setting(mode, ..)
            | Self::Watched(mode, ..)
            | Self::Queried(mode, ..)
            | Self::Special(mode, _) => *mode,
            Self::Link(_) => 0o777,
            Self::Directory(_) | Self::Named(_) => 0o555,
            Self::Numbered(_, series) => series.mode,
        }
    }

    fn entries(&self) -> (Table<S>, Option<&'static Series<S>>) {
        match self {
            Self::Directory(table) => (table, None),
            Self::Numbered(table, series) => (table, Some(series)),
            _ => (&[], None),
        }
    }
}

/// A value and a newline: the whole of most small files.
pub fn line(value: impl std::fmt::Display) -> SysResult<Vec<u8>> {
    Ok(format!("{value}\n").into_bytes())
}

pub struct Synthetic<S: 'static> {
    root: Arc<Node<S>>,
}

impl<S: Subject> Synthetic<S> {
    pub fn mount(task: &Task, subject: S) -> Arc<dyn FileSystem> {
        let id = InodeId::new(task.vfs().new_device_id(), 1);
        Arc::new(Self { root: Node::new(id, S::root(), subject, None) })
    }
}

impl<S: Subject> FileSystem for Synthetic<S> {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn name(&self) -> &'static str {
        S::NAME
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.root.clone()
    }

    fn statistics(&self) -> SysResult<Statistics> {
        Ok(Statistics { magic: S::MAGIC, block_size: PAGE_SIZE as u64, ..Default::default() })
    }
}

/// The subject of a directory that has these fixed entries.
pub fn subject_of<'a, S: Subject>(inode: &'a dyn Inode, like: &Item<S>) -> Option<&'a S> {
    let node: &Node<S> = (inode as &dyn std::any::Any).downcast_ref()?;
    let names = |item: &Item<S>| item.entries().0.iter().map(|(name, _)| *name);
    names(node.item).eq(names(like)).then_some(&node.subject)
}

struct Node<S: 'static> {
    id: InodeId,
    item: &'static Item<S>,
    subject: S,
    made: Timespec,
    this: Weak<Self>,
    /// Its directory, and its name there.
    entry: Option<(Arc<Self>, Box<[u8]>)>,
    /// The child nodes that may still be referenced, by inode number.
    children: Mutex<HashMap<u64, Weak<Self>>>,
}

impl<S: Subject> Node<S> {
    fn new(
        id: InodeId,
        item: &'static Item<S>,
        subject: S,
        entry: Option<(Arc<Self>, Box<[u8]>)>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            entry,
            id,
            item,
            subject,
            made: crate::base::clock::file_time(),
            children: Mutex::default(),
        })
    }

    /// A function of the path, so that it stays the same with no record kept.
    fn number_of(&self, name: &[u8]) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.id.number, name).hash(&mut hasher);
        (hasher.finish() >> 16) + 2
    }

    fn child(&self, name: &[u8], item: &'static Item<S>, subject: S) -> Arc<Self> {
        let number = self.number_of(name);
        let mut children = self.children.lock();
        if let Some(child) = children.get(&number).and_then(Weak::upgrade)
            && child.subject == subject
        {
            return child;
        }
        if children.len() == children.capacity() {
            children.retain(|_, child| child.strong_count() > 0);
            let held = children.len();
            children.reserve(held);
        }
        let child = Self::new(
            InodeId { number, ..self.id },
            item,
            subject,
            self.this.upgrade().zip(Some(name.into())),
        );
        children.insert(number, Arc::downgrade(&child));
        child
    }

    fn find(&self, task: &Task, name: &[u8]) -> SysResult<(&'static Item<S>, S)> {
        let (table, series) = self.item.entries();
        if let Some((name, item)) = table.iter().find(|(known, _)| known.as_bytes() == name) {
            return Ok((item, self.subject.entry(task, name)));
        }
        if let Item::Named(Names { subject, item, .. }) = self.item {
            return Ok((item, subject(task, &self.subject, name)?));
        }
        let series = series.or_errno(ENOENT)?;
        let number = name.strip_prefix(series.prefix.as_bytes()).and_then(parse_number).or_errno(ENOENT)?;
        Ok((&series.item, (series.subject)(task, &self.subject, number)?))
    }
}

impl<S: Subject> Inode for Node<S> {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        self.id
    }

    fn kind(&self) -> FileKind {
        self.item.kind()
    }

    fn attributes(&self) -> SysResult<Attributes> {
        let directories = self.item.entries().0.iter().filter(|(_, item)| item.kind() == FileKind::Directory);
        Ok(Attributes {
            id: self.id,
            kind: self.kind(),
            permissions: self.permissions()?,
            links: match self.item {
                Item::Numbered([], series) if series.item.kind() != FileKind::Directory => 2,
                // To `find` and its like, one link says that subdirectories are not counted.
                Item::Numbered([], _) => self.subject.count_numbered().map_or(1, |count| 2 + count as u32),
                Item::Directory(_) => 2 + directories.count() as u32,
                _ => 1,
            },
            rdev: DeviceId::default(),
            size: self.entry.as_ref().map_or(0, |(_, name)| self.subject.size(name)),
            blocks: 0,
            accessed: self.made,
            modified: self.made,
            changed: self.made,
            btime: None,
            flags: Default::default(),
        })
    }

    fn permissions(&self) -> SysResult<Permissions> {
        Ok(self.subject.permissions(self.kind(), self.item.mode()))
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        // Truncation is part of opening a setting for writing.
        if change.mode.or(change.uid).or(change.gid).is_some() { err(EPERM) } else { Ok(()) }
    }

    fn open(self: Arc<Self>, task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        let task = Task::of(task);
        match self.item {
            Item::Special(_, open) => open(task, &self.subject),
            Item::File(..) | Item::Watched(..) | Item::Queried(..) if flags.writable() => err(EACCES),
            Item::Watched(_, _, listen) => Ok(Box::new(Generated {
                changes: Arc::new(listen(&self.subject)?.into()),
                node: self,
                text: Mutex::default(),
            })),
            _ => Ok(Box::new(Generated { node: self, text: Mutex::default(), changes: Arc::default() })),
        }
    }

    fn link_target(&self, task: &dyn VfsCaller) -> SysResult<LinkTarget> {
        let task = Task::of(task);
        let Item::Link(target) = self.item else { return err(EINVAL) };
        target(task, &self.subject)
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        (self.kind() == FileKind::Directory).then_some(self)
    }
}

impl<S: Subject> Directory for Node<S> {
    fn lookup(&self, task: &dyn VfsCaller, name: &[u8], _ahead: &[u8]) -> SysResult<Arc<dyn Inode>> {
        let task = Task::of(task);
        let (item, subject) = self.find(task, name)?;
        Ok(self.child(name, item, subject))
    }

    fn list(&self, task: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        let task = Task::of(task);
        let entry = |name: &str, item: &Item<S>| DirEntry {
            name: name.as_bytes().into(),
            number: self.number_of(name.as_bytes()),
            kind: item.kind(),
        };
        let (table, series) = self.item.entries();
        let mut entries: Vec<_> = table.iter().map(|(name, item)| entry(name, item)).collect();
        if let Some(Series { prefix, numbers, item, .. }) = series {
            let numbers = numbers(task, &self.subject)?;
            entries.extend(numbers.iter().map(|number| entry(&format!("{prefix}{number}"), item)));
        }
        if let Item::Named(Names { names, item, .. }) = self.item {
            entries.extend(names(task, &self.subject).iter().map(|name| entry(name, item)));
        }
        Ok(entries.into())
    }

    fn create(&self, _name: &[u8], _node: NewNode<'_>, _: Permissions) -> SysResult<Arc<dyn Inode>> {
        err(ENOENT)
    }
}

type Text = (Vec<u8>, Charge);

/// An open file. Its text is made by a read from the start, and kept so that later reads agree with it.
struct Generated<S: 'static> {
    node: Arc<Node<S>>,
    text: Mutex<Option<Arc<Text>>>,
    changes: Arc<std::sync::OnceLock<Box<dyn Pollable>>>,
}

impl<S: Subject> FileOps for Generated<S> {
    fn save(&self, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        self.changes.get().map(|changes| &**changes)
    }

    fn ioctl(
        &self,
        task: &dyn VfsCaller,
        _: &crate::vfs::File,
        request: u32,
        argument: UserAddr,
    ) -> SysResult<u64> {
        let Item::Queried(_, _, query) = self.node.item else { return err(ENOTTY) };
        query(Task::of(task), &self.node.subject, request, argument)
    }
}

impl<S: Subject> Content for Generated<S> {
    fn read_at(&self, task: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let task = Task::of(task);
        let (Item::File(_, generate)
        | Item::Setting(_, generate, _)
        | Item::Watched(_, generate, _)
        | Item::Queried(_, generate, _)) = self.node.item
        else {
            return err(EINVAL);
        };
        let kept = self.text.lock().clone().filter(|_| offset > 0);
        let text = match kept {
            Some(text) => text,
            None => {
                let bytes = generate(task, &self.node.subject)?;
                let charge = task.kernel.budget.charge(bytes.len() as u64).or_errno(ENOMEM)?;
                self.text.lock().insert(Arc::new((bytes, charge))).clone()
            }
        };
        sink.put(text.0.get(offset as usize..).unwrap_or_default())
    }

    fn write_at(&self, task: &dyn VfsCaller, _offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        let task = Task::of(task);
        let Item::Setting(_, _, set) = self.node.item else { return err(EINVAL) };
        let mut value = [0; PAGE_SIZE];
        let count = source.take(&mut value)?;
        set(task, &self.node.subject, &value[..count])?;
        Ok(count)
    }

    fn size(&self) -> SysResult<u64> {
        Ok(0)
    }

    fn set_size(&self, _size: u64) -> SysResult<()> {
        Ok(())
    }

    fn sync(&self, _data_only: bool) -> SysResult<()> {
        err(EINVAL)
    }
}

//! overlayfs, as a guest mounts it: read-only lower directories under an optional writable one.
//!
//! The upper directory has Linux's format, which container engines read and write themselves. A whiteout is the character
//! device 0:0, and an opaque directory has the attribute `overlay.opaque`. There are no redirects, no index and no copies
//! of metadata alone.
//!
//! The VFS checks the caller's rights on a `Node`. The mounter's rights on each real file are checked here.
//!
//! Lock order: `Stack::tree`; the locks of the layers' file systems; then the leaf locks of a node and of the tables.

mod changes;
mod checkpoint;
mod copy_up;
mod file;
mod lookup;
mod node;
mod options;
mod work;
mod xattrs;

pub use checkpoint::OverlayRestorer;
pub use options::Options;

use crate::auth::Credentials;
use crate::base::{Budget, Charge};
use crate::checkpoint::{Ref, Saver};
use crate::prelude::*;
use crate::vfs::{self, Access, FileSystem, Inode, Lookup, Statistics, VfsCaller, VfsPath, permission};
use abi::file::DeviceId;
use abi::raw::general::OVERLAYFS_SUPER_MAGIC;
use hashbrown::{HashMap, HashSet};
use node::{Node, Real};
use std::any::Any;
use work::WorkDirectory;

/// The most lower directories, as in Linux.
const MAX_LOWERS: usize = 500;
/// An overlay may be a lower layer of another, but that one of no third.
const MAX_DEPTH: u32 = 2;
/// For each depth, the bit from which inode numbers of different devices are kept apart. Most stay exact as doubles.
const DEVICE_SHIFTS: [u32; MAX_DEPTH as usize] = [48, 57];

/// What the nodes of one overlay share.
struct Stack {
    device: DeviceId,
    options: Options,
    /// The top one first. Each path is on a private mount.
    lowers: Vec<Layer>,
    upper: Option<Upper>,
    /// The addresses of the layers' roots and of the work directory, which no lookup may find.
    roots: HashSet<usize>,
    /// The layers' file systems, each once.
    file_systems: Vec<Arc<dyn FileSystem>>,
    depth: u32,
    mounter: Arc<Credentials>,
    /// Uses the layers outside a guest's syscall.
    kernel_task: Arc<dyn VfsCaller>,
    budget: Arc<Budget>,
    /// Held for writing to change a name, and for reading to look one up.
    tree: RwLock<()>,
    table: Mutex<lookup::Table>,
    origins: Mutex<Origins>,
    _charge: Charge,
}

struct Layer {
    root: VfsPath,
    /// What is mixed into the inode numbers of its files.
    tag: u64,
}

struct Upper {
    root: VfsPath,
    work: WorkDirectory,
}

/// The numbers that copied files keep, by the numbers of the copies.
struct Origins {
    numbers: HashMap<u64, u64>,
    charge: Charge,
}

pub struct Overlay {
    root: Arc<Node>,
}

fn address(inode: &Arc<dyn Inode>) -> usize {
    Arc::as_ptr(inode).addr()
}

fn depth_of(layer: &VfsPath) -> u32 {
    (layer.mount().fs() as &dyn Any).downcast_ref::<Overlay>().map_or(0, |overlay| overlay.root.stack.depth)
}

impl Origins {
    fn insert(&mut self, copy: u64, original: u64) -> SysResult<()> {
        const COST: u64 = 48;
        self.charge.resize((self.numbers.len() as u64 + 1) * COST).then_some(()).or_errno(ENOSPC)?;
        self.numbers.insert(copy, original);
        Ok(())
    }

    fn number_of(&self, upper: u64) -> u64 {
        self.numbers.get(&upper).copied().unwrap_or(upper)
    }
}

impl Stack {
    fn new(
        device: DeviceId,
        options: Options,
        (lowers, upper): (Vec<VfsPath>, Option<Upper>),
        mounter: Arc<Credentials>,
        kernel_task: Arc<dyn VfsCaller>,
    ) -> SysResult<Arc<Self>> {
        let all = Vec::from_iter(upper.iter().map(|upper| &upper.root).chain(&lowers).cloned());
        let depth = all.iter().map(depth_of).max().unwrap_or(0) + 1;
        let is_layer = |path: &VfsPath| path.is_directory() && path.mount().fs().is_stored();
        if !(1..=MAX_LOWERS).contains(&lowers.len()) || depth > MAX_DEPTH || !all.iter().all(is_layer) {
            return err(EINVAL);
        }
        let (mut devices, mut file_systems) = (Vec::new(), Vec::new());
        for path in &all {
            let id = path.inode().id();
            if !devices.contains(&(id.device, id.export)) {
                devices.push((id.device, id.export));
                file_systems.push(path.mount().shared_fs());
            }
        }
        // The top bit of an inode number is not a device's.
        if devices.len() > 1 << (63 - DEVICE_SHIFTS[depth as usize - 1]) {
            return err(EINVAL);
        }
        let layer = |root: VfsPath| {
            let index = devices.iter().position(|(device, _)| *device == root.inode().id().device);
            Layer { tag: (index.unwrap_or(0) as u64) << DEVICE_SHIFTS[depth as usize - 1], root }
        };
        let work = upper.iter().map(|upper| &upper.work.inode);
        let budget = kernel_task.budget().clone();
        Ok(Arc::new(Self {
            device,
            roots: all.iter().map(VfsPath::inode).chain(work).map(address).collect(),
            lowers: lowers.into_iter().map(layer).collect(),
            upper,
            file_systems,
            depth,
            mounter,
            kernel_task,
            // Two lock classes for lockdep: one overlay looks names up in another.
            tree: if depth == 1 { RwLock::new(()) } else { RwLock::default() },
            table: Mutex::default(),
            origins: Mutex::new(Origins { numbers: HashMap::new(), charge: budget.open() }),
            _charge: budget.charge(4096 + options.size() as u64).or_errno(ENOMEM)?,
            options,
            budget,
        }))
    }

    fn task(&self) -> &dyn VfsCaller {
        &*self.kernel_task
    }

    /// Checks the mounter's rights on a real file.
    fn check(&self, inode: &Arc<dyn Inode>, access: Access) -> SysResult<()> {
        permission::check(&self.mounter, &**inode, access)
    }

    /// `EROFS` unless the overlay can be changed.
    fn work(&self) -> SysResult<&WorkDirectory> {
        let upper = self.upper.as_ref().or_errno(EROFS)?;
        upper.root.mount().check_writable().map(|()| &upper.work)
    }

    fn top(&self) -> &VfsPath {
        self.upper.as_ref().map_or(&self.lowers[0].root, |upper| &upper.root)
    }
}

fn find_directory(task: &dyn VfsCaller, path: &[u8]) -> SysResult<VfsPath> {
    Some(vfs::resolve(task, Fd::CWD, path, Lookup::empty())?).filter(VfsPath::is_directory).or_errno(EINVAL)
}

fn check_upper(upper: &VfsPath, work: &VfsPath) -> SysResult<()> {
    let is_within = |inner: &VfsPath, outer: &VfsPath| {
        inner.inodes_upward().any(|inode| address(&inode) == address(outer.inode()))
    };
    let are_siblings =
        Arc::ptr_eq(upper.mount(), work.mount()) && !is_within(upper, work) && !is_within(work, upper);
    if are_siblings && !upper.mount().is_read_only() && depth_of(upper) == 0 { Ok(()) } else { err(EINVAL) }
}

/// `ELOOP` if a lower directory is, or is within, another of the overlay's directories.
fn check_overlap(lowers: &[VfsPath], others: &[VfsPath]) -> SysResult<()> {
    let roots: HashSet<_> = lowers.iter().chain(others).map(|path| address(path.inode())).collect();
    let mut above = lowers.iter().flat_map(|path| path.inodes_upward().skip(1));
    if roots.len() < lowers.len() + others.len() || above.any(|inode| roots.contains(&address(&inode))) {
        return err(ELOOP);
    }
    Ok(())
}

impl Overlay {
    pub fn mount(
        task: &dyn VfsCaller,
        kernel_task: Arc<dyn VfsCaller>,
        options: Options,
    ) -> SysResult<Arc<Self>> {
        let find = |path: &String| find_directory(task, path.as_bytes());
        let lowers = options.lower_paths().iter().map(find).collect::<SysResult<Vec<_>>>()?;
        let writable = options.upper_paths()?.iter().flatten().map(find).collect::<SysResult<Vec<_>>>()?;
        if lowers.is_empty() || lowers.len() + writable.len() < 2 {
            return err(EINVAL);
        }
        if let [upper, work] = &writable[..] {
            check_upper(upper, work)?;
        }
        check_overlap(&lowers, &writable)?;
        let (namespace, mounter) = (task.fs().namespace(), task.credentials());
        let private = |path: &VfsPath| namespace.clone_private(task, path);
        let lowers = lowers.iter().map(private).collect::<SysResult<Vec<_>>>()?;
        let upper = match &writable[..] {
            [upper, work] => {
                let (root, prefix) = (private(upper)?, xattrs::usable_prefix(&options, &mounter));
                Some(Upper { root, work: WorkDirectory::prepare(task, private(work)?.inode(), prefix)? })
            }
            _ => None,
        };
        let stack = Stack::new(task.vfs().new_device_id(), options, (lowers, upper), mounter, kernel_task)?;
        let real = |(layer, lower): (usize, &Layer)| Real { inode: lower.root.inode().clone(), layer };
        let upper = stack.upper.as_ref().map(|upper| upper.root.inode().clone());
        let root = Node::new(&stack, upper, stack.lowers.iter().enumerate().map(real).collect(), None)?;
        Ok(Arc::new(Self { root }))
    }
}

impl FileSystem for Overlay {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn name(&self) -> &'static str {
        "overlay"
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.root.clone()
    }

    fn statistics(&self) -> SysResult<Statistics> {
        Ok(Statistics { magic: OVERLAYFS_SUPER_MAGIC.into(), ..self.root.stack.top().statistics()? })
    }

    fn refresh(&self) -> bool {
        self.root.stack.file_systems.iter().any(|fs| fs.refresh())
    }

    fn is_stored(&self) -> bool {
        true
    }

    fn is_always_read_only(&self) -> bool {
        self.root.stack.upper.is_none()
    }

    fn sync(&self) -> SysResult<()> {
        self.root.stack.upper.as_ref().map_or(Ok(()), |upper| upper.root.mount().fs().sync())
    }

    fn options(&self) -> String {
        self.root.stack.options.to_string()
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        self.root.stack.release_recent();
    }
}

//! Landlock: rulesets, and the domains that tasks make of them to confine themselves.
//!
//! A ruleset's lock is a leaf.

mod checkpoint;
pub(super) mod files;

pub use checkpoint::restore_domain;
pub use files::check_unmounted;

use super::dentry::same_inode;
use super::{FileOps, Inode, InodeId, Io, VfsCaller, VfsPath};
use crate::auth::{Credentials, Security};
use crate::base::Charge;
use crate::checkpoint::{Ref, Saver};
use crate::prelude::*;
use abi::landlock::{AccessFs, AccessNet, Scope};
use hashbrown::HashMap;
use std::any::Any;

const MAX_LAYERS: usize = 16;
/// About what a ruleset takes, and each of its rules with the inode that it holds.
const RULE_COST: u64 = 256;

/// What a ruleset denies where no rule allows it.
#[derive(Clone, Copy)]
pub struct Handled {
    pub fs: AccessFs,
    pub net: AccessNet,
    pub scoped: Scope,
}

#[derive(Clone, Default)]
struct Rules {
    /// The inode is held, since a later file can get its number.
    files: HashMap<InodeId, (Arc<dyn Inode>, AccessFs)>,
    ports: HashMap<u16, AccessNet>,
}

impl Rules {
    fn cost(&self) -> u64 {
        (1 + self.files.len() + self.ports.len()) as u64 * RULE_COST
    }

    fn of(&self, inode: &Arc<dyn Inode>) -> AccessFs {
        self.files
            .get(&inode.id())
            .filter(|rule| same_inode(&rule.0, inode))
            .map_or(AccessFs::empty(), |it| it.1)
    }
}

pub struct Ruleset {
    handled: Handled,
    rules: RwLock<(Rules, Charge)>,
}

impl Ruleset {
    pub fn new(task: &dyn VfsCaller, handled: Handled) -> SysResult<Self> {
        Self::with_rules(task, handled, Rules::default())
    }

    fn with_rules(task: &dyn VfsCaller, handled: Handled, rules: Rules) -> SysResult<Self> {
        let charge = task.budget().charge(rules.cost()).or_errno(ENOMEM)?;
        Ok(Self { handled, rules: RwLock::new((rules, charge)) })
    }

    pub fn handled(&self) -> Handled {
        self.handled
    }

    fn add<T>(&self, add: impl FnOnce(&mut Rules) -> T) -> SysResult<T> {
        let (rules, charge) = &mut *self.rules.write();
        if charge.resize(rules.cost() + RULE_COST) { Ok(add(rules)) } else { err(ENOMEM) }
    }

    pub fn allow_beneath(&self, path: &VfsPath, access: AccessFs) -> SysResult<()> {
        if path.is_detached() {
            return err(EBADFD);
        }
        if !path.is_directory() && !AccessFs::FILE.contains(access) {
            return err(EINVAL);
        }
        self.allow_inode(path.inode().clone(), access)
    }

    fn allow_inode(&self, inode: Arc<dyn Inode>, access: AccessFs) -> SysResult<()> {
        let id = inode.id();
        let replaced = self.add(|rules| {
            let access = access | rules.of(&inode);
            rules.files.insert(id, (inode, access))
        });
        replaced.map(drop)
    }

    pub fn allow_port(&self, port: u16, access: AccessNet) -> SysResult<()> {
        self.add(|rules| *rules.ports.entry(port).or_default() |= access)
    }
}

/// A ruleset's descriptor.
pub struct RulesetFile(pub Arc<Ruleset>);

impl FileOps for RulesetFile {
    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn save(&self, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self.0))
    }
}

/// A ruleset that is enforced, on top of those that were before it.
pub struct Domain {
    parent: Option<Arc<Domain>>,
    /// No descriptor refers to it, so it never changes.
    ruleset: Arc<Ruleset>,
}

impl Security for Domain {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }
}

/// The domain of these credentials, and then those that it is nested in.
fn layers(who: &Credentials) -> impl Iterator<Item = &Domain> + Clone {
    layers_of(who.security.as_ref())
}

fn layers_of(security: Option<&Arc<dyn Security>>) -> impl Iterator<Item = &Domain> + Clone {
    let first = security.and_then(|it| (&**it as &dyn Any).downcast_ref::<Domain>());
    std::iter::successors(first, |domain| domain.parent.as_deref())
}

/// landlock_restrict_self(2): the credentials that the task is to have.
pub fn restrict(task: &dyn VfsCaller, ruleset: &Ruleset) -> SysResult<Credentials> {
    let who = task.credentials();
    if layers(&who).count() >= MAX_LAYERS {
        return err(E2BIG);
    }
    let rules = ruleset.rules.read().0.clone();
    let ruleset = Arc::new(Ruleset::with_rules(task, ruleset.handled, rules)?);
    let parent = who.security.clone().and_then(|it| (it as Arc<dyn Any + Send + Sync>).downcast().ok());
    Ok(Credentials { security: Some(Arc::new(Domain { parent, ruleset })), ..Credentials::clone(&who) })
}

impl Domain {
    fn encloses(&self, other: Option<&Arc<dyn Security>>) -> bool {
        layers_of(other).any(|layer| std::ptr::eq(layer, self))
    }
}

/// A task may trace only one that is confined by all of its own layers.
pub fn may_trace(tracer: &Credentials, tracee: &Credentials) -> bool {
    layers(tracer).next().is_none_or(|domain| domain.encloses(tracee.security.as_ref()))
}

/// `EPERM` if `scope` keeps `who` from a process or a socket that is in the domain `target`.
pub fn check_scope(who: &Credentials, scope: Scope, target: Option<&Arc<dyn Security>>) -> SysResult<()> {
    let innermost = layers(who).find(|layer| layer.ruleset.handled.scoped.contains(scope));
    if innermost.is_none_or(|layer| layer.encloses(target)) { Ok(()) } else { err(EPERM) }
}

pub fn check_port(who: &Credentials, port: u16, access: AccessNet) -> SysResult<()> {
    let allows = |layer: &Domain| {
        !layer.ruleset.handled.net.contains(access)
            || layer.ruleset.rules.read().0.ports.get(&port).is_some_and(|rule| rule.contains(access))
    };
    if layers(who).all(allows) { Ok(()) } else { err(EACCES) }
}

/// A change of mounts would change which rules a file is beneath.
pub fn check_mounting(who: &Credentials) -> SysResult<()> {
    if layers(who).all(|layer| layer.ruleset.handled.fs.is_empty()) { Ok(()) } else { err(EPERM) }
}

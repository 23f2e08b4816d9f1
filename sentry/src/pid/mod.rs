//! PID namespaces. An *id* is a pid in the initial namespace, which is what the kernel stores. A *number* is the pid that
//! one namespace shows for it, and each nested namespace has a table between the two. The locks here are leaves.

mod checkpoint;

pub use checkpoint::{InitialPidNamespace, PidRecord};

use crate::auth::{MAX_DEPTH, NamespaceKind, NsCommon, UserNamespace};
use abi::{Pid, errno::*};
use hashbrown::HashMap;
use platform::sync::RwLock;
use std::sync::Arc;

/// `kernel.pid_max`
pub const PID_LIMIT: Pid = 1 << 22;
pub const FIRST_REUSED_PID: Pid = 300;

pub struct PidNamespace {
    pub ns: NsCommon,
    pub parent: Option<Arc<Self>>,
    numbers: RwLock<Numbers>,
}

/// The table between ids and numbers. The initial namespace's lists only ids that have a number in a nested namespace.
#[derive(Default)]
struct Numbers {
    to_namespace_id: HashMap<Pid, Pid>,
    to_kernel_id: HashMap<Pid, Pid>,
    last: Pid,
    /// The namespace's init has exited, so no new task may start in it.
    is_closed: bool,
}

/// Keeps an id's numbers in nested namespaces allocated, for the task, process, group or session that has the id.
#[derive(Clone, Default)]
pub struct PidRef {
    _held: Option<Arc<PidNumbers>>,
}

struct PidNumbers(Arc<PidNamespace>, Pid);

impl Drop for PidNumbers {
    fn drop(&mut self) {
        for namespace in self.0.ancestry() {
            let mut numbers = namespace.numbers.write();
            if let Some(number) = numbers.to_namespace_id.remove(&self.1) {
                numbers.to_kernel_id.remove(&number);
            }
        }
    }
}

impl Numbers {
    /// Allocates the next unused number. `pid_ref` ensures that there is one.
    fn next_free(&mut self) -> Pid {
        loop {
            self.last = if self.last + 1 < PID_LIMIT { self.last + 1 } else { FIRST_REUSED_PID };
            if !self.to_kernel_id.contains_key(&self.last) {
                return self.last;
            }
        }
    }
}

impl PidNamespace {
    pub fn initial(owner: &Arc<UserNamespace>) -> Arc<Self> {
        let ns = NsCommon::initial(NamespaceKind::Pid, owner);
        Arc::new(Self { ns, parent: None, numbers: RwLock::default() })
    }

    /// The initial namespace.
    fn root(&self) -> &Self {
        self.ancestry().last().unwrap_or(self)
    }

    pub fn child(self: &Arc<Self>, ns: NsCommon) -> SysResult<Arc<Self>> {
        if self.ancestry().count() > MAX_DEPTH {
            return err(ENOSPC);
        }
        Ok(Arc::new(Self { ns, parent: Some(self.clone()), numbers: RwLock::default() }))
    }

    pub fn is_initial(&self) -> bool {
        self.parent.is_none()
    }

    /// This namespace, its parent, and so on.
    pub fn ancestry(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |it| it.parent.as_deref())
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.ancestry().any(|it| std::ptr::eq(it, other))
    }

    /// This namespace's number for one of the kernel's ids, or 0.
    pub fn show(&self, id: Pid) -> Pid {
        if self.is_initial() {
            id
        } else {
            self.numbers.read().to_namespace_id.get(&id).copied().unwrap_or(0)
        }
    }

    /// The kernel's id for one of this namespace's numbers.
    pub fn resolve(&self, number: Pid) -> SysResult<Pid> {
        if self.is_initial() {
            Ok(number)
        } else {
            self.numbers.read().to_kernel_id.get(&number).copied().or_errno(ESRCH)
        }
    }

    /// The numbers of an id in each namespace from `viewer` down to this one, as /proc lists them.
    pub fn list_from(&self, viewer: &Self, id: Pid) -> String {
        let visible = self.ancestry().filter(|namespace| namespace.is_within(viewer));
        let mut numbers: Vec<_> = visible.map(|namespace| namespace.show(id).to_string()).collect();
        numbers.reverse();
        if numbers.is_empty() { "0".into() } else { numbers.join("\t") }
    }

    /// The number that this namespace allocated last, or 0. For the initial namespace, `TaskSet` keeps it.
    pub fn last_number(&self) -> Pid {
        self.numbers.read().last
    }

    pub fn set_last_number(&self, number: Pid) {
        self.numbers.write().last = number;
    }

    /// Whether a nested namespace still has a number for this id.
    pub fn is_numbered(&self, id: Pid) -> bool {
        self.root().numbers.read().to_namespace_id.contains_key(&id)
    }

    /// Numbers a new id here and in every ancestor. The task set must be locked.
    pub fn pid_ref(self: &Arc<Self>, id: Pid) -> SysResult<PidRef> {
        if self.ancestry().any(|namespace| namespace.numbers.read().is_closed) {
            return err(ENOMEM);
        }
        if self.is_initial() {
            return Ok(PidRef::default());
        }
        // A pidfd keeps a number allocated, so the limit on tasks does not bound how many are in use.
        if self.root().numbers.read().to_namespace_id.len() >= PID_LIMIT as usize / 2 {
            return err(EAGAIN);
        }
        for namespace in self.ancestry() {
            let mut numbers = namespace.numbers.write();
            let number = if namespace.is_initial() { id } else { numbers.next_free() };
            numbers.to_namespace_id.insert(id, number);
            numbers.to_kernel_id.insert(number, id);
        }
        Ok(PidRef { _held: Some(Arc::new(PidNumbers(self.clone(), id))) })
    }

    /// Refuses new tasks in this namespace and its descendants. The task set must be locked.
    pub fn close(&self) {
        self.numbers.write().is_closed = true;
    }
}

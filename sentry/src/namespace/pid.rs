//! PID namespaces. Each but the first keeps a table between its numbers and the kernel's.

use super::{MAX_DEPTH, NamespaceKind, NsCommon};
use crate::prelude::*;
use crate::task::{FIRST_REUSED_PID, PID_LIMIT};
use hashbrown::HashMap;
use std::sync::LazyLock;

pub struct PidNamespace {
    pub ns: NsCommon,
    pub(super) parent: Option<Arc<Self>>,
    numbers: RwLock<Numbers>,
}

/// In the first namespace, these are only the ids that are leased to others.
#[derive(Default)]
struct Numbers {
    inward: HashMap<Pid, Pid>,
    outward: HashMap<Pid, Pid>,
    last: Pid,
    /// Its init has exited, so nothing new may start.
    is_closed: bool,
}

/// Keeps an id's numbers in nested namespaces, for a task, process, group or session that goes by it.
#[derive(Clone, Default)]
pub struct PidRef {
    _held: Option<Arc<PidNumbers>>,
}

struct PidNumbers(Arc<PidNamespace>, Pid);

impl Drop for PidNumbers {
    fn drop(&mut self) {
        for namespace in self.0.ancestry() {
            let mut numbers = namespace.numbers.write();
            if let Some(number) = numbers.inward.remove(&self.1) {
                numbers.outward.remove(&number);
            }
        }
    }
}

impl Numbers {
    /// `pid_ref` sees to it that there is one.
    fn next_free(&mut self) -> Pid {
        loop {
            self.last = if self.last + 1 < PID_LIMIT { self.last + 1 } else { FIRST_REUSED_PID };
            if !self.outward.contains_key(&self.last) {
                return self.last;
            }
        }
    }
}

impl PidNamespace {
    pub fn first() -> &'static Arc<Self> {
        static FIRST: LazyLock<Arc<PidNamespace>> = LazyLock::new(|| {
            Arc::new(PidNamespace {
                ns: NsCommon::first(NamespaceKind::Pid),
                parent: None,
                numbers: RwLock::default(),
            })
        });
        &FIRST
    }

    pub(super) fn child(self: &Arc<Self>, ns: NsCommon) -> SysResult<Arc<Self>> {
        if self.ancestry().count() > MAX_DEPTH {
            return Err(ENOSPC);
        }
        Ok(Arc::new(Self { ns, parent: Some(self.clone()), numbers: RwLock::default() }))
    }

    pub fn is_initial(&self) -> bool {
        self.parent.is_none()
    }

    /// Itself, its parent, and so on.
    pub fn ancestry(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |it| it.parent.as_deref())
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.ancestry().any(|it| std::ptr::eq(it, other))
    }

    /// This namespace's number for one of the kernel's ids, or 0.
    pub fn show(&self, id: Pid) -> Pid {
        if self.is_initial() { id } else { self.numbers.read().inward.get(&id).copied().unwrap_or(0) }
    }

    /// The kernel's id for one of this namespace's numbers.
    pub fn resolve(&self, number: Pid) -> SysResult<Pid> {
        if self.is_initial() {
            Ok(number)
        } else {
            self.numbers.read().outward.get(&number).copied().ok_or(ESRCH)
        }
    }

    /// The numbers of an id in each namespace from `viewer` down to this one, as /proc lists them.
    pub fn list_from(&self, viewer: &Self, id: Pid) -> String {
        let visible = self.ancestry().filter(|namespace| namespace.is_within(viewer));
        let mut numbers: Vec<_> = visible.map(|namespace| namespace.show(id).to_string()).collect();
        numbers.reverse();
        if numbers.is_empty() { "0".into() } else { numbers.join("\t") }
    }

    /// The number that it gave last, or 0. The first namespace's is the registry's.
    pub fn last_number(&self) -> Pid {
        self.numbers.read().last
    }

    /// Whether a nested namespace still has a number for this id.
    pub fn is_numbered(id: Pid) -> bool {
        Self::first().numbers.read().inward.contains_key(&id)
    }

    /// Numbers a new id here and in every ancestor. The registry must be locked.
    pub fn pid_ref(self: &Arc<Self>, id: Pid) -> SysResult<PidRef> {
        if self.ancestry().any(|namespace| namespace.numbers.read().is_closed) {
            return Err(ENOMEM);
        }
        if self.is_initial() {
            return Ok(PidRef::default());
        }
        // A pidfd keeps a number, so the limit on tasks does not bound them.
        if Self::first().numbers.read().inward.len() >= PID_LIMIT as usize / 2 {
            return Err(EAGAIN);
        }
        for namespace in self.ancestry() {
            let mut numbers = namespace.numbers.write();
            let number = if namespace.is_initial() { id } else { numbers.next_free() };
            numbers.inward.insert(id, number);
            numbers.outward.insert(number, id);
        }
        Ok(PidRef { _held: Some(Arc::new(PidNumbers(self.clone(), id))) })
    }

    /// The registry must be locked.
    pub fn close(&self) {
        self.numbers.write().is_closed = true;
    }
}

impl Task {
    /// A thread, process, group or session id as this task is to see it: 0 if it lies outside its namespace.
    pub fn pid_to_user(&self, id: Pid) -> Pid {
        self.process.pids.show(id)
    }

    /// The kernel's id for one that this task gave, or `ESRCH`. Nothing need go by that id.
    pub fn pid_from_user(&self, number: Pid) -> SysResult<Pid> {
        self.process.pids.resolve(number)
    }

    /// gettid(2)
    pub fn own_tid(&self) -> Pid {
        self.pid_to_user(self.tid())
    }
}

//! System V semaphores. Whoever changes a value carries out the waiting operations that it allows, in order of
//! arrival, so that none misses a value that holds only for a moment.

use super::table::Entry;
use super::{Ipc, now};
use crate::base::{Charge, Notify, ObjectId, WaitError};
use crate::ipc::{IpcCaller, IpcNamespace};
use crate::prelude::*;
use crate::vfs::Access;
use abi::ipc::*;
use hashbrown::HashMap;
use platform::runtime::Instant;
use std::sync::OnceLock;

pub const MAX_VALUE: i32 = 32767;
/// What a set holds for an undo list, besides the adjustments.
pub(super) const UNDO_COST: u64 = 128;

pub struct Set {
    pub(super) semaphores: Vec<Semaphore>,
    pub(super) operated: i64,
    pub(super) waiting: Vec<(Arc<Request>, Operation)>,
    /// What to add to each value when an `UndoList`, known by its address, ends.
    pub(super) adjustments: HashMap<Option<ObjectId>, (Vec<i16>, Charge)>,
    pub(super) _charge: Charge,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Semaphore {
    pub(super) value: i32,
    pub(super) last_user: Pid,
}

pub(super) struct Request {
    operations: Vec<Operation>,
    pid: Pid,
    undo_list: Option<ObjectId>,
    notify: Arc<Notify>,
    outcome: OnceLock<SysResult<()>>,
}

/// The sets in which the tasks that share this have used `SEM_UNDO`, each with the process that last did.
pub struct UndoList {
    pub id: ObjectId,
    pub(super) sets: Mutex<Vec<(Weak<IpcNamespace>, i32, Pid)>>,
}

impl UndoList {
    pub fn new(id: ObjectId) -> Arc<Self> {
        Arc::new(Self { id, sets: Mutex::default() })
    }
}

impl Drop for UndoList {
    fn drop(&mut self) {
        let key = Some(self.id);
        for (namespace, id, pid) in self.sets.get_mut().drain(..) {
            let Some(namespace) = namespace.upgrade() else { continue };
            let mut table = namespace.semaphores.lock();
            let Ok(Entry { object: set, .. }) = table.get(id) else { continue };
            let Some((adjustments, _)) = set.adjustments.remove(&key) else { continue };
            for (semaphore, change) in set.semaphores.iter_mut().zip(adjustments).filter(|(_, it)| *it != 0) {
                *semaphore = Semaphore {
                    value: (semaphore.value + i32::from(change)).clamp(0, MAX_VALUE),
                    last_user: pid,
                };
            }
            set.operated = now();
            set.serve_waiting();
        }
    }
}

fn has(operation: &Operation, flag: u32) -> bool {
    u32::from(operation.flags) & flag != 0
}

impl Set {
    pub fn count(&self) -> usize {
        self.semaphores.len()
    }

    /// Carries out all of a request or none of it. Returns the operation that must wait, if one must.
    fn attempt(&mut self, request: &Request) -> SysResult<Option<Operation>> {
        let mut adjustments = self.adjustments.get_mut(&request.undo_list).map(|(values, _)| values);
        for (done, operation) in request.operations.iter().enumerate() {
            let (index, change) = (usize::from(operation.index), operation.change);
            let value = self.semaphores[index].value + i32::from(change);
            let adjustment =
                adjustments.as_mut().filter(|_| has(operation, SEM_UNDO)).map(|all| &mut all[index]);
            let obstacle = if value < 0 || change == 0 && value != 0 {
                if has(operation, NOWAIT) { err(EAGAIN) } else { Ok(Some(*operation)) }
            } else if value > MAX_VALUE
                || adjustment.as_ref().is_some_and(|it| it.checked_sub(change).is_none())
            {
                err(ERANGE)
            } else {
                self.semaphores[index].value = value;
                adjustment.into_iter().for_each(|adjustment| *adjustment -= change);
                continue;
            };
            for earlier in request.operations[..done].iter().rev() {
                self.semaphores[usize::from(earlier.index)].value -= i32::from(earlier.change);
                if let Some(all) = adjustments.as_mut().filter(|_| has(earlier, SEM_UNDO)) {
                    all[usize::from(earlier.index)] += earlier.change;
                }
            }
            return obstacle;
        }
        request
            .operations
            .iter()
            .for_each(|it| self.semaphores[usize::from(it.index)].last_user = request.pid);
        self.operated = now();
        Ok(None)
    }

    fn serve_waiting(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        // Those that wait for zero go first, or one that raises the value again could starve them.
        waiting.sort_by_key(|(request, _)| request.alters());
        let mut next = 0;
        while let Some((request, obstacle)) = waiting.get_mut(next) {
            match self.attempt(request) {
                Ok(Some(operation)) => (*obstacle, next) = (operation, next + 1),
                outcome => {
                    let (request, _) = waiting.remove(next);
                    request.end(outcome.map(drop));
                    next = if request.alters() { 0 } else { next };
                }
            }
        }
        self.waiting = waiting;
    }
}

impl Request {
    fn alters(&self) -> bool {
        self.operations.iter().any(|operation| operation.change != 0)
    }

    fn end(&self, outcome: SysResult<()>) {
        self.outcome.get_or_init(|| outcome);
        self.notify.wake();
    }
}

impl Entry<Set> {
    pub fn status(&self, task: &dyn IpcCaller) -> SetStatus {
        SetStatus {
            permissions: self.permissions_to_user(task),
            operated: self.object.operated,
            changed: self.changed,
            count: self.object.count() as u64,
            ..SetStatus::default()
        }
    }
}

/// semtimedop(2)
pub async fn operate(
    task: &dyn IpcCaller,
    id: i32,
    operations: Vec<Operation>,
    deadline: Option<Instant>,
) -> SysResult<()> {
    let ipc = task.ipc();
    let list = operations.iter().any(|operation| has(operation, SEM_UNDO)).then(|| task.undo_list());
    let (pid, undo_list) = (task.pid(), list.as_ref().map(|list| list.id));
    let request =
        Request { operations, pid, undo_list, notify: task.notify().clone(), outcome: OnceLock::new() };
    let request = {
        let mut table = ipc.semaphores.lock();
        let entry = table.get(id)?;
        let count = entry.object.count();
        if request.operations.iter().any(|operation| usize::from(operation.index) >= count) {
            return err(EFBIG);
        }
        entry.check(task, if request.alters() { Access::WRITE } else { Access::READ })?;
        if let Some(list) = list.as_ref().filter(|_| !entry.object.adjustments.contains_key(&undo_list)) {
            let charge = task.budget().charge(UNDO_COST + 2 * count as u64).or_errno(ENOMEM)?;
            entry.object.adjustments.insert(undo_list, (vec![0; count], charge));
            let mut sets = list.sets.lock();
            if sets.len() == sets.capacity() {
                sets.retain(|(other, id, _)| other.as_ptr() != Arc::as_ptr(&ipc) || table.get(*id).is_ok());
            }
            sets.push((Arc::downgrade(&ipc), id, pid));
        }
        let set = &mut table.get(id)?.object;
        let Some(obstacle) = set.attempt(&request)? else {
            set.serve_waiting();
            return Ok(());
        };
        let request = Arc::new(request);
        set.waiting.push((request.clone(), obstacle));
        request
    };
    let waited = task.wait_until(deadline, || request.outcome.get().copied()).await;
    waited.unwrap_or_else(|error| {
        if let Ok(entry) = ipc.semaphores.lock().get(id) {
            entry.object.waiting.retain(|(other, _)| !Arc::ptr_eq(other, &request));
        }
        request.outcome.get().copied().unwrap_or(err(if error == WaitError::TimedOut {
            EAGAIN
        } else {
            EINTR
        }))
    })
}

impl Ipc {
    /// semget(2)
    pub fn get_set(&self, task: &dyn IpcCaller, key: i32, count: i32, flags: u32) -> SysResult<i32> {
        let limits = self.limits();
        let count =
            usize::try_from(count).ok().filter(|count| *count as u64 <= limits.semmsl).or_errno(EINVAL)?;
        let make = |table: &super::Table<Set>| {
            if count == 0 {
                return err(EINVAL);
            }
            // The default limit cannot be reached, and then nothing need be counted.
            let may_be_reached = limits.semmns < super::Limits::default().semmns || count > 32000;
            let used = || table.entries().map(|entry| entry.object.count()).sum::<usize>();
            if may_be_reached && (used() + count) as u64 > limits.semmns {
                return err(ENOSPC);
            }
            let charge = task.budget().charge((count * size_of::<Semaphore>()) as u64).or_errno(ENOMEM)?;
            let (semaphores, adjustments) = (vec![Semaphore::default(); count], HashMap::new());
            Ok(Set { semaphores, operated: 0, waiting: Vec::new(), adjustments, _charge: charge })
        };
        self.semaphores.lock().find_or_make(
            task,
            (key, flags),
            limits.semmni,
            |set| set.count() >= count,
            make,
        )
    }

    /// `GETVAL`, `GETPID`, `GETNCNT` and `GETZCNT`
    pub fn query_semaphore(&self, task: &dyn IpcCaller, id: i32, index: i32, query: i32) -> SysResult<i32> {
        let mut table = self.semaphores.lock();
        let set = &table.access(task, id, Access::READ)?.object;
        let semaphore = set.semaphores.get(index as usize).or_errno(EINVAL)?;
        let counts =
            |it: &Operation| i32::from(it.index) == index && (it.change == 0) == (query == command::GETZCNT);
        Ok(match query {
            command::GETVAL => semaphore.value,
            command::GETPID => task.pid_to_user(semaphore.last_user),
            _ => set.waiting.iter().filter(|(_, obstacle)| counts(obstacle)).count() as i32,
        })
    }

    pub fn values(&self, task: &dyn IpcCaller, id: i32, access: Access) -> SysResult<Vec<u16>> {
        let mut table = self.semaphores.lock();
        Ok(table.access(task, id, access)?.object.semaphores.iter().map(|it| it.value as u16).collect())
    }

    /// `SETVAL` and `SETALL`
    pub fn set_values(&self, task: &dyn IpcCaller, id: i32, first: i32, values: &[i32]) -> SysResult<()> {
        if !values.iter().all(|value| (0..=MAX_VALUE).contains(value)) {
            return err(ERANGE);
        }
        let mut table = self.semaphores.lock();
        let entry = table.get(id)?;
        let first = usize::try_from(first).or_errno(EINVAL)?;
        let range =
            Some(first..first + values.len()).filter(|it| it.end <= entry.object.count()).or_errno(EINVAL)?;
        entry.check(task, Access::WRITE)?;
        let set = &mut entry.object;
        for (semaphore, &value) in set.semaphores[range.clone()].iter_mut().zip(values) {
            *semaphore = Semaphore { value, last_user: task.pid() };
        }
        set.adjustments.values_mut().for_each(|(adjustments, _)| adjustments[range.clone()].fill(0));
        set.serve_waiting();
        entry.changed = now();
        Ok(())
    }

    pub fn change_set(&self, task: &dyn IpcCaller, id: i32, new: &SetStatus) -> SysResult<()> {
        self.semaphores.lock().control(task, id)?.set_permissions(task, &new.permissions)
    }

    pub fn remove_set(&self, task: &dyn IpcCaller, id: i32) -> SysResult<()> {
        let mut table = self.semaphores.lock();
        table.control(task, id)?.object.waiting.iter().for_each(|(request, _)| request.end(err(EIDRM)));
        table.remove(id);
        Ok(())
    }
}

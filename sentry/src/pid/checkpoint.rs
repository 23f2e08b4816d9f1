//! The records of PID namespaces, and of the numbers that an id has in them.

use super::{PID_LIMIT, PidNamespace, PidNumbers, PidRef};
use crate::auth::{NamespaceKind, NsRecord};
use crate::checkpoint::*;
use abi::Pid;
use std::sync::Arc;

/// For the `Loader`'s context.
#[derive(Clone)]
pub struct InitialPidNamespace(pub Arc<PidNamespace>);

#[derive(Serialize, Deserialize)]
pub struct PidNamespaceRecord {
    ns: NsRecord,
    parent: Option<Ref>,
    last_pid: Pid,
    is_closed: bool,
}

impl Save for PidNamespace {
    const KIND: &'static str = "pid_namespace";
    type Record = PidNamespaceRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let (ns, parent) = (NsRecord::new(&self.ns, saver), self.parent.as_ref().map(|it| saver.object(it)));
        let numbers = self.numbers.read();
        Ok(PidNamespaceRecord { ns, parent, last_pid: numbers.last, is_closed: numbers.is_closed })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        check((0..PID_LIMIT).contains(&record.last_pid), "a pid is out of range")?;
        check(
            record.parent.is_none() == record.ns.is_initial(NamespaceKind::Pid),
            "a PID namespace has no parent",
        )?;
        let namespace = match loader.optional::<Self>(record.parent)? {
            Some(parent) => parent.child(record.ns.restore(loader)?)?,
            None => loader.context.get::<InitialPidNamespace>().0,
        };
        let mut numbers = namespace.numbers.write();
        (numbers.last, numbers.is_closed) = (record.last_pid, record.is_closed);
        drop(numbers);
        Ok(namespace)
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.parent
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct PidNumbersRecord {
    namespace: Ref,
    /// In that namespace, and then in each above it.
    numbers: Vec<Pid>,
}

impl Save for PidNumbers {
    const KIND: &'static str = "pid";
    type Record = PidNumbersRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let numbers = self.0.ancestry().map(|namespace| namespace.show(self.1)).collect();
        Ok(PidNumbersRecord { namespace: saver.object(&self.0), numbers })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let innermost = loader.object::<PidNamespace>(record.namespace)?;
        let is_valid = record.numbers.len() == innermost.ancestry().count()
            && record.numbers.iter().all(|number| (1..PID_LIMIT).contains(number));
        let id =
            *record.numbers.last().filter(|_| is_valid).ok_or_else(|| damaged("a pid is out of range"))?;
        for (namespace, number) in innermost.ancestry().zip(record.numbers) {
            let mut numbers = namespace.numbers.write();
            let is_new = numbers
                .to_namespace_id
                .insert(id, number)
                .or(numbers.to_kernel_id.insert(number, id))
                .is_none();
            check(is_new, "a pid is used twice")?;
        }
        Ok(Arc::new(Self(innermost, id)))
    }
}

/// The id of a task, a process, a group or a session.
#[derive(Serialize, Deserialize)]
pub struct PidRecord {
    id: Pid,
    /// For an id that has numbers in nested namespaces.
    nested: Option<Ref>,
}

impl PidRecord {
    pub fn new(id: Pid, held: &PidRef, saver: &mut Saver) -> Self {
        Self { id, nested: held._held.as_ref().map(|numbers| saver.object(numbers)) }
    }

    pub fn restore(&self, loader: &mut Loader) -> Result<(Pid, PidRef)> {
        check((0..PID_LIMIT).contains(&self.id), "a pid is out of range")?;
        Ok((self.id, PidRef { _held: loader.optional(self.nested)? }))
    }
}

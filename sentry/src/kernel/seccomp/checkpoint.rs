//! The records of guests' seccomp filters, of their listeners, and of the calls that those hold.

use super::notify::{HeldCall, ListenerState, Stage};
use super::{Answer, Filter, Instruction, Listener, ListenerFile, Mode, Notification, Program};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use abi::seccomp::SeccompData;
use zerocopy::{FromBytes, IntoBytes};

#[derive(Serialize, Deserialize)]
pub struct FilterRecord {
    /// `struct sock_filter`s.
    program: ByteBuf,
    is_logged: bool,
    earlier: Option<Ref>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    listener: Option<Ref>,
}

impl Save for Filter {
    const KIND: &'static str = "seccomp_filter";
    type Record = FilterRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let (program, is_logged) = (self.program.instructions().as_bytes().to_vec().into(), self.is_logged);
        let listener = self.listener.as_ref().map(|it| saver.object(it));
        Ok(FilterRecord {
            program,
            is_logged,
            listener,
            earlier: self.earlier.as_ref().map(|it| saver.object(it)),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let rows =
            record.program.chunks(size_of::<Instruction>()).map(|row| Instruction::read_from_bytes(row).ok());
        let program = rows.collect::<Option<Vec<_>>>().and_then(|rows| Program::new(&rows).ok());
        let program = program.ok_or_else(|| damaged("a seccomp filter is not valid"))?;
        let charge = Kernel::of(loader).budget.charge((size_of::<Self>() + program.size()) as u64);
        let (earlier, _charge) = (loader.optional(record.earlier)?, charge.ok_or_else(out_of_memory)?);
        let listener = loader.optional(record.listener)?;
        Ok(Arc::new(Self {
            program,
            is_logged: record.is_logged,
            listener,
            earlier,
            always_allowed: Default::default(),
            _charge,
        }))
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.earlier
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ModeRecord {
    Disabled,
    Strict,
    /// The newest filter.
    Filter(Ref),
}

impl Mode {
    pub fn save(&self, saver: &mut Saver) -> ModeRecord {
        match self {
            Self::Off => ModeRecord::Disabled,
            Self::Strict => ModeRecord::Strict,
            Self::Filtered(filter) => ModeRecord::Filter(saver.object(filter)),
        }
    }

    pub fn restore(record: ModeRecord, loader: &mut Loader) -> Result<Self> {
        Ok(match record {
            ModeRecord::Disabled => Self::Off,
            ModeRecord::Strict => Self::Strict,
            ModeRecord::Filter(filter) => Self::Filtered(loader.object(filter)?),
        })
    }
}

/// Each call that it holds is in the record of its task.
#[derive(Serialize, Deserialize)]
pub struct ListenerRecord {
    waits_killably: bool,
    last_id: u64,
    is_closed: bool,
    is_orphaned: bool,
}

impl Save for Listener {
    const KIND: &'static str = "seccomp_listener";
    type Record = ListenerRecord;

    fn save(self: &Arc<Self>, _: &mut Saver) -> Result<Self::Record> {
        let ListenerState { last_id, is_closed, is_orphaned, .. } = *self.state.lock();
        Ok(ListenerRecord { waits_killably: self.waits_killably, last_id, is_closed, is_orphaned })
    }

    fn restore(record: Self::Record, _: &mut Loader) -> Result<Arc<Self>> {
        let ListenerRecord { waits_killably, last_id, is_closed, is_orphaned } = record;
        let state = ListenerState { last_id, is_closed, is_orphaned, calls: Default::default() }.into();
        Ok(Arc::new(Self { waits_killably, state, changed: Default::default() }))
    }
}

impl ListenerFile {
    pub fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        loader.object(number).map(Self)
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct NotificationRecord {
    id: u64,
    data: SeccompData,
    stage: StageRecord,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StageRecord {
    Queued,
    Received,
    Skip(u64),
    Continue,
    Interrupted,
}

impl NotificationRecord {
    pub fn new(&Notification { ref listener, id }: &Notification) -> Self {
        let call = listener.state.lock().calls.get(&id).map(|call| (call.data, call.stage));
        let (data, stage) = call.unwrap_or((SeccompData::default(), Stage::Over(Answer::Interrupted)));
        let stage = match stage {
            Stage::Queued => StageRecord::Queued,
            Stage::Received => StageRecord::Received,
            Stage::Over(Answer::Skip(result)) => StageRecord::Skip(result),
            Stage::Over(Answer::Continue) => StageRecord::Continue,
            Stage::Over(Answer::Interrupted) => StageRecord::Interrupted,
        };
        Self { id, data, stage }
    }

    pub fn restore(self, task: &Arc<Task>) -> Result<Notification> {
        let stage = match self.stage {
            StageRecord::Queued => Stage::Queued,
            StageRecord::Received => Stage::Received,
            StageRecord::Skip(result) => Stage::Over(Answer::Skip(result)),
            StageRecord::Continue => Stage::Over(Answer::Continue),
            StageRecord::Interrupted => Stage::Over(Answer::Interrupted),
        };
        // A task has at most one open listener, and only that can hold a call without an answer.
        let open = task.seccomp_mode().listeners().find(|listener| listener.is_open()).cloned();
        let listener = match stage {
            Stage::Over(_) => Listener::new(false),
            _ => open.ok_or_else(|| damaged("a call waits for a listener that is closed"))?,
        };
        let is_new =
            listener.state.lock().calls.insert(self.id, HeldCall::new(task, self.data, stage)).is_none();
        check(is_new, "two calls wait for a listener under one id")?;
        Ok(Notification { listener, id: self.id })
    }
}

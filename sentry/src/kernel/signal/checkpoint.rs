//! The records of signal actions, of pending signals, and of signalfds.

use super::{Actions, Pending, SignalFd, ThreadSignals};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use abi::signal::{SigAction, SigInfo, Signal, SignalSet, SignalStack};
use platform::Fault;

#[derive(Serialize, Deserialize)]
pub struct ActionsRecord {
    /// Each signal that has other than the default, with its `struct sigaction`.
    actions: Vec<(i32, Wire<SigAction>)>,
}

impl Save for Actions {
    const KIND: &'static str = "sighand";
    type Record = ActionsRecord;

    fn save(self: &Arc<Self>, _: &mut Saver) -> Result<Self::Record> {
        let untouched = self.untouched();
        let changed = Signal::all().filter(|signal| !untouched.contains(*signal));
        Ok(ActionsRecord {
            actions: changed.map(|signal| (signal.number(), Wire(self.get(signal)))).collect(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let actions = Self::new(Kernel::of(loader).new_id());
        for (number, Wire(action)) in record.actions {
            let signal = restore_signal(number)?;
            check(!SignalSet::UNBLOCKABLE.contains(signal), "SIGKILL or SIGSTOP has a handler")?;
            actions.set(signal, action);
        }
        Ok(actions)
    }
}

pub fn restore_signal(number: i32) -> Result<Signal> {
    Signal::new(number).map_err(|_| damaged("a signal's number is not valid"))
}

impl Pending {
    /// Each `siginfo_t`, oldest first.
    pub fn save(&self) -> Vec<Wire<SigInfo>> {
        self.queued().map(Wire).collect()
    }

    pub fn restore(queued: Vec<Wire<SigInfo>>, kernel: &'static Kernel) -> Result<Self> {
        let mut pending = Self::default();
        for Wire(info) in queued {
            restore_signal(info.number)?;
            pending.append(info, &kernel.queued_signals);
        }
        Ok(pending)
    }
}

#[derive(Serialize, Deserialize)]
pub struct ThreadSignalsRecord {
    mask: u64,
    saved_mask: Option<u64>,
    pending: Vec<Wire<SigInfo>>,
    sigaltstack: Wire<SignalStack>,
    last_fault: Option<FaultRecord>,
}

#[derive(Serialize, Deserialize)]
struct FaultRecord {
    signal: i32,
    code: i32,
    address: u64,
    trap_number: u64,
    error_code: u64,
}

impl ThreadSignals {
    pub fn save(&self) -> ThreadSignalsRecord {
        let save_fault = |Fault { signal, code, address, trap_number, error_code }| FaultRecord {
            signal: signal.number(),
            code,
            address,
            trap_number,
            error_code,
        };
        ThreadSignalsRecord {
            mask: self.mask.0,
            saved_mask: self.saved_mask.map(|mask| mask.0),
            pending: self.pending.save(),
            sigaltstack: Wire(self.stack),
            last_fault: self.last_fault.map(save_fault),
        }
    }

    pub fn restore(record: ThreadSignalsRecord, kernel: &'static Kernel) -> Result<Self> {
        let mask = |bits| SignalSet(bits) - SignalSet::UNBLOCKABLE;
        let restore_fault = |FaultRecord { signal, code, address, trap_number, error_code }| {
            restore_signal(signal).map(|signal| Fault { signal, code, address, trap_number, error_code })
        };
        Ok(Self {
            mask: mask(record.mask),
            saved_mask: record.saved_mask.map(mask),
            awaited: SignalSet::EMPTY,
            pending: Pending::restore(record.pending, kernel)?,
            stack: record.sigaltstack.0,
            last_fault: record.last_fault.map(restore_fault).transpose()?,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct SignalFdRecord {
    mask: u64,
}

impl SignalFd {
    pub const KIND: &str = "signalfd";

    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        saver.record(Self::KIND, &SignalFdRecord { mask: self.mask().0 })
    }

    pub fn restore(number: Ref, loader: &Loader) -> Result<Self> {
        let SignalFdRecord { mask } = loader.record(number, Self::KIND)?;
        Ok(Self(Mutex::new(SignalSet(mask) - SignalSet::UNBLOCKABLE)))
    }
}

//! A process's signal actions, as sigaction(2) sets them.

use crate::base::ObjectId;
use crate::kernel::prelude::*;
use abi::signal::{SigAction, Signal, SignalSet};
use zerocopy::IntoBytes;

pub struct Actions {
    pub id: ObjectId,
    table: Mutex<[SigAction; Signal::COUNT]>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Disposition {
    Ignore,
    Stop,
    Terminate,
    Handle,
}

impl Disposition {
    pub fn of(signal: Signal, action: &SigAction) -> Self {
        const HARMLESS: SignalSet = SignalSet::of(&[Signal::CHLD, Signal::CONT, Signal::URG, Signal::WINCH]);
        match action.handler {
            SigAction::IGNORE => Self::Ignore,
            SigAction::DEFAULT if HARMLESS.contains(signal) => Self::Ignore,
            SigAction::DEFAULT if SignalSet::STOPS.contains(signal) => Self::Stop,
            SigAction::DEFAULT => Self::Terminate,
            _ => Self::Handle,
        }
    }
}

impl Actions {
    pub fn new(id: ObjectId) -> Arc<Self> {
        Arc::new(Self { id, table: [SigAction::default(); Signal::COUNT].into() })
    }

    pub fn get(&self, signal: Signal) -> SigAction {
        self.table.lock()[signal.index()]
    }

    pub(super) fn set(&self, signal: Signal, action: SigAction) {
        self.table.lock()[signal.index()] = action;
    }

    /// Restores the default, and leaves the flags.
    pub(super) fn reset(&self, signal: Signal) {
        self.table.lock()[signal.index()].handler = SigAction::DEFAULT;
    }

    pub fn copy(&self, id: ObjectId) -> Arc<Self> {
        Arc::new(Self { id, table: Mutex::new(*self.table.lock()) })
    }

    /// What a new program starts with: only being ignored carries over.
    pub fn without_handlers(&self, id: ObjectId) -> Arc<Self> {
        let keep = |action: SigAction| SigAction {
            handler: (action.handler == SigAction::IGNORE).into(),
            ..SigAction::default()
        };
        Arc::new(Self { id, table: self.table.lock().map(keep).into() })
    }

    /// The signals whose action is the default, without flags or a mask.
    pub fn untouched(&self) -> SignalSet {
        let actions = self.table.lock();
        Signal::all()
            .filter(|signal| actions[signal.index()].as_bytes() == SigAction::default().as_bytes())
            .fold(SignalSet::EMPTY, |set, signal| set | signal)
    }

    /// The signals that are set to be ignored, and those that have handlers.
    pub fn ignored_and_caught(&self) -> (SignalSet, SignalSet) {
        let actions = self.table.lock();
        let those = |test: fn(u64) -> bool| {
            Signal::all()
                .filter(|signal| test(actions[signal.index()].handler))
                .fold(SignalSet::EMPTY, |set, signal| set | signal)
        };
        (those(|handler| handler == SigAction::IGNORE), those(|handler| handler > SigAction::IGNORE))
    }
}

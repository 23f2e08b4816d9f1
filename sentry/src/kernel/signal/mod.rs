//! Signals: their actions, their queues, sending them, and what a task does about them.
//!
//! A process's `state` lock guards its shared queue and its stop; it comes before any `Task::signals`.

mod actions;
mod checkpoint;
mod deliver;
mod frame;
mod pending;
mod send;
mod signalfd;
mod thread;

pub use actions::Actions;
pub use checkpoint::{ThreadSignalsRecord, restore_signal};
pub use deliver::{
    Interrupted, finish_group_stop, finish_signal_delivery_stop, handle_signals, wait_in_group_stop,
};
pub use frame::return_from_handler;
pub use pending::{FROM_TIMER, Pending, QueueCount};
pub use signalfd::SignalFd;
pub use thread::ThreadSignals;

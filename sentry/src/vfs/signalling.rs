//! Signal-driven I/O (`O_ASYNC`): a file's owner, and the signal that it gets.

use super::File;
use crate::auth::Credentials;
use crate::base::{Watch, Watcher};
use crate::caller::SignalTarget;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::{FileKind, OpenFlags};
use abi::poll::Events;
use abi::raw::general::{F_OWNER_PID, POLL_ERR, POLL_HUP, POLL_IN, POLL_MSG, POLL_OUT, POLL_PRI};
use abi::signal::{SigInfo, Signal};
use platform::runtime;

/// As `struct f_owner_ex`.
#[derive(Clone)]
pub struct Recipient {
    /// An `F_OWNER_*` number.
    pub kind: u32,
    pub target: Weak<dyn SignalTarget>,
}

pub struct FileOwner {
    own: Weak<Self>,
    pub(super) settings: Mutex<Settings>,
    /// The events for which a signal has yet to be sent.
    pub(super) unsent: Mutex<Events>,
    /// `Some` while the file has `O_ASYNC`.
    watch: Mutex<Option<Watch>>,
}

#[derive(Clone, Default)]
pub(super) struct Settings {
    /// With the credentials of whoever chose it.
    pub recipient: Option<(Recipient, Arc<Credentials>)>,
    /// `None` for a plain `SIGIO`.
    pub signal: Option<Signal>,
    pub fd: i32,
}

impl FileOwner {
    pub fn recipient(&self) -> Option<Recipient> {
        Some(self.settings.lock().recipient.as_ref()?.0.clone())
    }

    pub fn set_recipient(&self, task: &dyn VfsCaller, recipient: Option<Recipient>) {
        self.settings.lock().recipient = recipient.map(|recipient| (recipient, task.credentials()));
    }

    pub fn signal(&self) -> Option<Signal> {
        self.settings.lock().signal
    }

    pub fn set_signal(&self, signal: Option<Signal>) {
        self.settings.lock().signal = signal;
    }

    /// For a lease or `F_NOTIFY`: the signal names `fd`, and goes to the caller's process unless another was chosen.
    pub(super) fn prepare(&self, task: &dyn VfsCaller, fd: Fd) {
        let mut settings = self.settings.lock();
        settings.fd = fd.0;
        settings.recipient.get_or_insert((
            Recipient { kind: F_OWNER_PID, target: task.process_as_target() },
            task.credentials(),
        ));
    }

    /// Sends the signal for a lease that is being broken, or for a directory that has changed.
    pub(super) fn send_message(&self) {
        /// `POLLMSG`
        const MESSAGE: u32 = 0x400;
        self.send(POLL_MSG, Events::READABLE.bits() | MESSAGE);
    }

    fn send_unsent(&self) {
        let events = std::mem::replace(&mut *self.unsent.lock(), Events::empty());
        let reasons = [
            (POLL_IN, Events::READABLE),
            (POLL_PRI, Events::PRI),
            (POLL_OUT, Events::WRITABLE),
            (POLL_ERR, Events::ERR),
            (POLL_HUP, Events::HUP),
        ];
        if let Some((reason, band)) = reasons.into_iter().find(|(_, band)| events.intersects(*band)) {
            self.send(reason, band.bits());
        }
    }

    fn send(&self, reason: u32, band: u32) {
        let Settings { recipient: Some((recipient, sender)), signal, fd } = self.settings.lock().clone()
        else {
            return;
        };
        let plain = SigInfo::kernel(Signal::IO);
        let info = signal
            .map_or(plain, |signal| SigInfo::new(signal, reason as i32, &[band.into(), fd as u32 as u64]));
        let may_signal = |theirs: &Credentials| {
            let is_theirs = |uid| [theirs.uid.real, theirs.uid.saved].contains(&uid);
            (sender.uid.effective == 0 || is_theirs(sender.uid.real) || is_theirs(sender.uid.effective))
                && super::landlock::check_scope(
                    &sender,
                    abi::landlock::Scope::SIGNAL,
                    theirs.security.as_ref(),
                )
                .is_ok()
        };
        // A plain signal says that the queue of real-time ones has overflowed.
        recipient.target.upgrade().inspect(|target| target.signal_if(info, Some(plain), &may_signal));
    }
}

impl Watcher for FileOwner {
    /// The locks that sending a signal needs may not be taken here, so a spawned future sends it.
    fn notify(&self, events: Events) {
        let mut unsent = self.unsent.lock();
        let is_first = unsent.is_empty();
        *unsent |= events;
        drop(unsent);
        let Some(own) = self.own.upgrade().filter(|_| is_first) else { return };
        // As with a timer, a save sees either the events or their signal.
        runtime::spawn(async move { runtime::without_timers(|| own.send_unsent()) });
    }
}

impl File {
    pub fn owner(&self) -> &Arc<FileOwner> {
        self.owner.get_or_init(|| {
            Arc::new_cyclic(|own| FileOwner {
                own: own.clone(),
                settings: Mutex::default(),
                unsent: Mutex::new(Events::empty()),
                watch: Mutex::default(),
            })
        })
    }

    /// Turns `O_ASYNC` on or off. False if this kind of file does not support it.
    pub fn set_signalling(&self, task: &dyn VfsCaller, fd: Fd, on: bool) -> bool {
        if self.ops().as_pollable().is_none() {
            return false;
        }
        // A terminal or a pipe that is open for reading does not signal when it becomes writable.
        let tells_of_room = !self.flags().readable() || self.location.kind() == FileKind::Socket;
        let events =
            Events::READABLE | Events::PRI | if tells_of_room { Events::WRITABLE } else { Events::empty() };
        let owner = self.owner();
        owner.settings.lock().fd = fd.0;
        let watch = on.then(|| self.watch(task, events, owner.clone()));
        let _old = std::mem::replace(&mut *owner.watch.lock(), watch);
        self.set_flags(OpenFlags::ASYNC, if on { OpenFlags::ASYNC } else { OpenFlags::empty() });
        true
    }

    /// Breaks the reference cycle between the `Watch` and the `FileOwner`.
    pub(super) fn stop_signalling(&self) {
        let _watch = self.owner.get().and_then(|owner| owner.watch.lock().take());
    }
}

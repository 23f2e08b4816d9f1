//! One sandbox, from its creation through its pauses to its end.
//!
//! Every change blocks, under the sandbox's `Turn`, and so runs to its end even if the client goes away. A crash between any
//! two steps leaves what `recover` can read: a sandbox runs if its supervisor does, is paused if its snapshot exists, and
//! otherwise has ended.

use super::ceiling::Size;
use super::network::Network;
use super::record::{self, Record};
use super::supervisors::{self, Slot, Supervisors};
use super::templates::Source;
use super::usage::Samples;
use super::{Error, Result, Sandbox, blocking, logging, state};
use crate::snapshot::Store;
use client::{Client, ErrorKind};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a pause may take, and a little longer than a supervisor gives the one at its deadline.
const END_TIMEOUT: Duration = Duration::from_secs(660);
/// For this long after a request, a sandbox counts as in use.
const IN_USE: Duration = Duration::from_secs(60);

pub struct Lifecycle {
    pub id: String,
    supervisors: Arc<Supervisors>,
    /// Taken before the others, which are held only briefly and never together.
    turn: Mutex<()>,
    /// It changes only under a `Turn`, as does `run`.
    record: Mutex<Arc<Record>>,
    run: Mutex<Run>,
    pub samples: Mutex<Samples>,
    /// Held while a tick's work on it is under way, so that the next tick adds none.
    pub maintenance: tokio::sync::Mutex<()>,
}

enum Run {
    Starting,
    Running { sandbox: Arc<Sandbox>, due: Instant, last_request: Option<Instant>, _slot: Slot },
    Paused,
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Starting,
    Running,
    Paused,
    Ended,
}

/// The right to change a sandbox.
pub struct Turn<'a> {
    lifecycle: &'a Arc<Lifecycle>,
    supervisors: &'a Supervisors,
    _guard: MutexGuard<'a, ()>,
}

impl Lifecycle {
    pub fn new(record: Record, supervisors: Arc<Supervisors>) -> Arc<Self> {
        let (id, record, run) = (record.id.clone(), Arc::new(record).into(), Run::Starting.into());
        Arc::new(Self {
            id,
            supervisors,
            turn: Mutex::default(),
            record,
            run,
            samples: Mutex::default(),
            maintenance: Default::default(),
        })
    }

    pub fn record(&self) -> Arc<Record> {
        self.record.lock().clone()
    }

    /// It is out of date if `is_overdue`.
    pub fn state(&self) -> State {
        match *self.run.lock() {
            Run::Starting => State::Starting,
            Run::Running { .. } => State::Running,
            Run::Paused => State::Paused,
            Run::Ended => State::Ended,
        }
    }

    /// The run, with its deadline.
    fn current(&self) -> Option<(Arc<Sandbox>, Instant)> {
        let Run::Running { sandbox, due, .. } = &*self.run.lock() else { return None };
        Some((sandbox.clone(), *due))
    }

    /// The run that a request is to go to, unless that is ending.
    pub fn for_request(&self) -> Option<Arc<Sandbox>> {
        let Run::Running { sandbox, due, last_request, .. } = &mut *self.run.lock() else { return None };
        let now = *last_request.insert(Instant::now());
        (now < *due && !sandbox.has_ended()).then(|| sandbox.clone())
    }

    /// Whether it has had a request of late, or has one open.
    pub fn is_in_use(&self) -> bool {
        let Run::Running { sandbox, last_request, .. } = &*self.run.lock() else { return false };
        Arc::strong_count(sandbox) > 1 || last_request.is_some_and(|it| it.elapsed() < IN_USE)
    }

    /// Whether its deadline or its retention has passed, which the next turn acts on.
    pub fn is_overdue(&self) -> bool {
        let expires_at = || self.record().expires_at(&self.supervisors.settings.ceiling);
        match self.current() {
            Some((_, due)) => due <= Instant::now(),
            None => self.state() == State::Paused && expires_at().is_some_and(|it| it <= record::now()),
        }
    }

    /// Adds to `samples`, if it runs. It blocks.
    pub fn sample(&self) {
        if let Some(usage) = self.current().and_then(|(sandbox, _)| sandbox.client.usage().ok()) {
            let started_at = self.record().started_at;
            self.samples.lock().add(usage, started_at);
        }
    }

    /// Waits for any other change, and catches up with what has happened by itself. Fails if the sandbox has ended.
    pub fn turn(self: &Arc<Self>) -> Result<Turn<'_>> {
        let turn = Turn { lifecycle: self, supervisors: &self.supervisors, _guard: self.turn.lock() };
        turn.catch_up()?;
        if self.state() == State::Ended { Err(Error::no_sandbox(&self.id)) } else { Ok(turn) }
    }

    /// It does not wait for a save, which a stalled transfer or a broken Sentry could draw out.
    pub fn kill(self: &Arc<Self>) -> Result<()> {
        let busy = self.current().filter(|_| self.turn.is_locked());
        let is_killed = busy.is_some_and(|(sandbox, _)| sandbox.client.kill(libc::SIGKILL, true).is_ok());
        match self.turn() {
            Err(_) if is_killed && self.state() == State::Ended => Ok(()),
            turn => turn?.kill(),
        }
    }

    /// Takes a turn for the sake of its catching up.
    pub fn catch_up(self: &Arc<Self>) {
        if let Some(error) = self.turn().err().filter(|error| error.status.is_server_error()) {
            logging::write("error", &error.message, json!({"sandbox": self.id}));
        }
    }
}

impl Turn<'_> {
    pub fn record(&self) -> Arc<Record> {
        self.lifecycle.record()
    }

    fn path(&self) -> PathBuf {
        self.supervisors.settings.records_directory().join(format!("{}.json", self.lifecycle.id))
    }

    pub fn note(&self, event: &'static str) {
        self.supervisors.counters.add_event(event);
        logging::info(
            event,
            json!({"sandbox": self.lifecycle.id, "template": self.record().options.template_id}),
        );
    }

    fn changed(&self, change: impl FnOnce(&mut Record)) -> Record {
        let mut record = Record::clone(&self.record());
        change(&mut record);
        record
    }

    /// A sandbox that cannot be paused without the server does not outlive the host, so its record need not either.
    fn store(&self, record: Record) -> Result<()> {
        let may_be_paused = record.options.auto_pause || self.is_paused();
        let write = if may_be_paused { state::write } else { state::write_unsynced };
        write(&self.path(), record::VERSION, &record)?;
        *self.lifecycle.record.lock() = record.into();
        Ok(())
    }

    fn is_paused(&self) -> bool {
        self.lifecycle.state() == State::Paused
    }

    fn set_run(&self, run: Run) {
        let earlier = std::mem::replace(&mut *self.lifecycle.run.lock(), run);
        if let Run::Running { sandbox, .. } = earlier {
            sandbox.end();
        }
    }

    pub fn running(&self) -> Result<Arc<Sandbox>> {
        let paused = || Error::conflict(format!("the sandbox {} is paused", self.lifecycle.id));
        Ok(self.lifecycle.current().ok_or_else(paused)?.0)
    }

    fn sandbox_on(&self, client: Client) -> Arc<Sandbox> {
        let Record { id, options, .. } = &*self.record();
        Arc::new(Sandbox::new(id.clone(), client, options.defaults.clone(), options.network.ingress()))
    }

    fn set_running(&self, client: Client, timeout: Duration, slot: Slot) {
        let (sandbox, lifecycle) = (self.sandbox_on(client.clone()), self.lifecycle.clone());
        self.set_run(Run::Running {
            sandbox,
            due: Instant::now() + timeout,
            last_request: None,
            _slot: slot,
        });
        tokio::spawn(async move {
            // If the host cannot watch it, the next turn notices its end.
            if supervisors::ended(client).await.is_ok() {
                blocking(move || lifecycle.catch_up()).await
            }
        });
    }

    fn catch_up(&self) -> Result<()> {
        if let Some((sandbox, due)) = self.lifecycle.current()
            && let is_due = due <= Instant::now()
            && (is_due || supervisors::has_ended(&sandbox.client, Duration::ZERO))
        {
            // A save waits for the transfers of files, which this cuts.
            sandbox.end();
            supervisors::has_ended(&sandbox.client, END_TIMEOUT);
            self.conclude(if is_due { "timed_out" } else { "died" })?;
        }
        if self.is_paused() && !Store::open()?.has(&self.record().snapshot()) {
            return self.remove("died");
        }
        if self.is_paused() && self.lifecycle.is_overdue() { self.remove("expired") } else { Ok(()) }
    }

    /// Acts on the end of a supervisor that the server did not kill.
    fn conclude(&self, event: &'static str) -> Result<()> {
        self.supervisors.reap(&self.lifecycle.id)?;
        if !Store::open()?.has(&self.record().snapshot()) {
            return self.remove(event);
        }
        if self.lifecycle.state() == State::Running {
            self.note("paused");
        }
        self.set_run(Run::Paused);
        Ok(())
    }

    /// The record goes last, so that a crash leaves nothing that has none.
    fn remove(&self, event: &'static str) -> Result<()> {
        let record = self.record();
        self.remove_snapshot()?;
        record.own_image.iter().for_each(Source::remove);
        self.set_run(Run::Ended);
        self.note(event);
        Ok(state::remove(&self.path())?)
    }

    fn remove_snapshot(&self) -> Result<()> {
        let (store, name) = (Store::open()?, self.record().snapshot());
        Ok(if store.has(&name) { store.remove(&name) } else { Ok(()) }?)
    }

    /// Finds what has become of a sandbox of an earlier server's.
    pub fn recover(&self) -> Result<()> {
        let record = self.record();
        let client = match self.supervisors.settings.launcher.connect(&record.id) {
            Err(error) if error.kind == ErrorKind::NotRunning => return self.conclude("ended"),
            client => client?,
        };
        let left = record.time_left();
        // A resume that has not been stored has not been answered either, so it is undone.
        if left.is_zero() && Store::open()?.has(&record.snapshot()) {
            return self.supervisors.kill(&record.id).and_then(|()| self.conclude("ended"));
        }
        // This fails if the deadline has passed, and then the supervisor is about to end.
        if supervisors::set_deadline(&client, &record, left).is_ok() && !left.is_zero() {
            // The crash may have come in the middle of a pause, a resume or a change of the network.
            self.remove_snapshot()?;
            let (options, ceiling) = (&record.options, &self.supervisors.settings.ceiling);
            let _ = client.set_filter(options.network.filter(options.allows_internet, ceiling));
            let _ = client.notify(&client::protocol::Request::Thaw);
        }
        self.set_running(client, left, self.supervisors.count());
        Ok(())
    }

    /// Has the supervisor save the sandbox at its deadline, if it is to.
    fn arm_auto_pause(&self) -> Result<()> {
        let Some((sandbox, due)) = self.lifecycle.current().filter(|_| self.record().options.auto_pause)
        else {
            return Ok(());
        };
        Ok(supervisors::set_deadline(&sandbox.client, &self.record(), due.duration_since(Instant::now()))?)
    }

    pub fn start(&self, source: &Source, slot: Slot) -> Result<()> {
        let timeout = self.record().options.timeout;
        // The record comes first, so that no supervisor is without one.
        let stored = self.store(self.changed(|record| record.begin_run(timeout)));
        let client = stored.and_then(|()| self.supervisors.start(&self.record(), source, timeout));
        self.set_running(client.inspect_err(|_| _ = self.remove("failed"))?, timeout, slot);
        self.note("created");
        self.arm_auto_pause()
    }

    fn kill(&self) -> Result<()> {
        if let Ok(sandbox) = self.running() {
            sandbox.end();
            self.supervisors.kill(&sandbox.id)?;
        }
        self.remove("killed")
    }

    pub fn pause(&self, keeps_memory: bool) -> Result<()> {
        let (sandbox, name) = (self.running()?, self.record().snapshot());
        // The deadline must not come in the middle of the save, nor early if the server dies meanwhile.
        supervisors::set_deadline(
            &sandbox.client,
            &self.record(),
            self.record().time_left().max(END_TIMEOUT),
        )?;
        // New requests would change what is being saved, and a save waits for the transfers of files.
        sandbox.end();
        let save = || {
            let record = self.changed(|record| record.reboots = !keeps_memory);
            state::write(&self.path(), record::VERSION, &record)?;
            sandbox.client.freeze()?;
            Store::open()?.save(&sandbox.client, &name, true)
        };
        if let Err(error) = save() {
            // The first error is the one to report.
            let _ = self.run_on(&sandbox.client);
            return Err(error.context("cannot pause the sandbox").into());
        }
        self.supervisors.kill(&sandbox.id)?;
        self.set_run(Run::Paused);
        self.note("paused");
        self.store(self.changed(|record| (record.end_at, record.reboots) = (record::now(), !keeps_memory)))
    }

    /// Undoes a pause that has failed.
    fn run_on(&self, client: &Client) -> Result<()> {
        let (next, record) = (self.sandbox_on(client.clone()), self.changed(|_| ()));
        if let Run::Running { sandbox, .. } = &mut *self.lifecycle.run.lock() {
            *sandbox = next;
        }
        client.thaw()?;
        supervisors::set_deadline(client, &record, record.time_left())?;
        self.store(record)
    }

    /// Resumes it if it is paused, and returns whether it was. `size` can change only then.
    pub fn resume(&self, timeout: Duration, keeps_memory: bool, size: Size) -> Result<bool> {
        if !self.is_paused() {
            return Ok(false);
        }
        let (paused, ceiling) = (self.record(), &self.supervisors.settings.ceiling);
        let size = ceiling.grant(size, paused.options.size)?;
        let (slot, mut record) = (self.supervisors.reserve()?, self.changed(|it| it.options.size = size));
        let (reboots, mut source) = (paused.reboots || !keeps_memory, Source::Snapshot(paused.snapshot()));
        if reboots {
            (source, record.options.image) = self.supervisors.commit_paused(&paused)?;
            record.own_image = Some(source.clone());
        }
        let timeout = timeout.min(ceiling.lifetime());
        record.begin_run(timeout);
        let start = || {
            let client = self.supervisors.start(&record, &source, timeout)?;
            self.store(record).inspect_err(|_| _ = self.supervisors.kill(&paused.id)).and(Ok(client))
        };
        self.set_running(start().inspect_err(|_| _ = reboots.then(|| source.remove()))?, timeout, slot);
        self.note("resumed");
        // The next pause's snapshot has the same name, so this one goes first.
        let removed = self.remove_snapshot();
        paused.own_image.iter().filter(|_| reboots).for_each(Source::remove);
        self.arm_auto_pause().and(removed).and(Ok(true))
    }

    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let (sandbox, record) = (self.running()?, self.changed(|it| it.end_at = record::now() + timeout));
        supervisors::set_deadline(&sandbox.client, &record, timeout)?;
        if let Run::Running { due, .. } = &mut *self.lifecycle.run.lock() {
            *due = Instant::now() + timeout;
        }
        self.store(record)
    }

    pub fn set_network(&self, network: Network, allows_internet: Option<bool>) -> Result<()> {
        let ceiling = &self.supervisors.settings.ceiling;
        network.check(allows_internet, ceiling)?;
        if let Ok(sandbox) = self.running() {
            sandbox.client.set_filter(network.filter(allows_internet, ceiling))?;
        }
        self.store(
            self.changed(|it| (it.options.network, it.options.allows_internet) = (network, allows_internet)),
        )
    }

    pub fn set_retention(&self, retention: Option<Duration>) -> Result<()> {
        self.store(self.changed(|record| record.options.retention = retention))
    }
}

//! One sandbox, from its creation through its pauses to its end.
//!
//! Every change blocks, under the sandbox's `Turn`, and so runs to its end even if the client goes away. A crash between any
//! two steps leaves what `recover` can read: a sandbox runs if its supervisor does, is paused if its snapshot exists, and
//! otherwise has ended. `publishing` has what a replica adds to that.

mod publishing;

pub use publishing::read_published;

use super::ceiling::Size;
use super::network::Network;
use super::record::{self, Record};
use super::supervisors::{self, Slot, Supervisors};
use super::templates::Source;
use super::usage::Samples;
use super::{Error, Result, Sandbox, blocking, logging, state};
use crate::image::Artifact;
use crate::snapshot::Store;
use client::{Client, ErrorKind};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

/// How long a pause may take, and a little longer than a supervisor gives the one at its deadline.
const END_TIMEOUT: Duration = Duration::from_secs(660);
/// How often a supervisor that is past its deadline is asked whether its save has failed.
const END_POLL: Duration = Duration::from_millis(100);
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
    /// The artifact that the record names, until the registry is known to have it.
    unsent: Mutex<Option<Arc<Artifact>>>,
    pub samples: Mutex<Samples>,
    /// Held while a tick's work on it is under way, so that the next tick adds none.
    pub maintenance: tokio::sync::Mutex<()>,
}

enum Run {
    Starting,
    Running {
        sandbox: Arc<Sandbox>,
        due: Instant,
        last_request: Option<Instant>,
        slot: Slot,
    },
    /// The save at its deadline has failed. Its supervisor holds it still, and tries again.
    Unsaved {
        client: Client,
        slot: Slot,
    },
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
            unsent: Mutex::default(),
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
            Run::Unsaved { .. } | Run::Paused => State::Paused,
            Run::Ended => State::Ended,
        }
    }

    /// The run, with its deadline.
    fn current(&self) -> Option<(Arc<Sandbox>, Instant)> {
        let Run::Running { sandbox, due, .. } = &*self.run.lock() else { return None };
        Some((sandbox.clone(), *due))
    }

    fn unsaved(&self) -> Option<Client> {
        let Run::Unsaved { client, .. } = &*self.run.lock() else { return None };
        Some(client.clone())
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

    /// Whether `catch_up` has something to do.
    pub fn has_work_due(&self) -> bool {
        self.is_overdue() || self.awaits_publishing()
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
        if let Some(error) =
            self.turn().and_then(|turn| turn.publish()).err().filter(|error| error.status.is_server_error())
        {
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
        self.set_run(Run::Running { sandbox, due: Instant::now() + timeout, last_request: None, slot });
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
            match self.wait_for_end(&sandbox.client) {
                true => self.conclude(if is_due { "timed_out" } else { "died" })?,
                false => self.set_unsaved(),
            }
        }
        match self.lifecycle.unsaved() {
            Some(client) if supervisors::has_ended(&client, Duration::ZERO) => self.conclude("died")?,
            None if self.is_paused() && !self.is_saved()? => return self.remove("died"),
            _ => {}
        }
        if self.is_paused() && self.lifecycle.is_overdue() { self.remove("expired") } else { Ok(()) }
    }

    fn is_saved(&self) -> Result<bool> {
        Ok(self.record().artifact.is_some() || Store::open()?.has(&self.record().snapshot()))
    }

    /// Returns false if the supervisor has paused the sandbox instead, since it cannot save it.
    fn wait_for_end(&self, client: &Client) -> bool {
        let (started, may_be_saved) = (Instant::now(), self.record().options.auto_pause);
        while !supervisors::has_ended(client, END_POLL) && started.elapsed() < END_TIMEOUT {
            if may_be_saved && client.is_paused() {
                return false;
            }
        }
        true
    }

    fn set_unsaved(&self) {
        let mut run = self.lifecycle.run.lock();
        *run = match std::mem::replace(&mut *run, Run::Paused) {
            Run::Running { sandbox, slot, .. } => Run::Unsaved { client: sandbox.client.clone(), slot },
            other => other,
        };
        drop(run);
        self.note("unsaved");
    }

    /// Lets an unsaved sandbox run on.
    fn resume_unsaved(&self, client: Client, timeout: Duration) -> Result<()> {
        let record = self.changed(|record| record.begin_run(timeout));
        supervisors::set_deadline(&client, &record, timeout).map_err(|error| match error.kind {
            ErrorKind::WrongState | ErrorKind::NotRunning => {
                Error::unavailable("the sandbox is being saved: try again")
            }
            _ => error.into(),
        })?;
        let (options, ceiling) = (&record.options, &self.supervisors.settings.ceiling);
        client.set_filter(options.network.filter(options.allows_internet, ceiling))?;
        // The supervisor has resumed it even if a full disk keeps it from recording that.
        client.resume().or_else(|error| if client.is_paused() { Err(error) } else { Ok(()) })?;
        client.thaw()?;
        let (sandbox, mut run) = (self.sandbox_on(client), self.lifecycle.run.lock());
        *run = match std::mem::replace(&mut *run, Run::Paused) {
            Run::Unsaved { slot, .. } => {
                Run::Running { sandbox, due: Instant::now() + timeout, last_request: None, slot }
            }
            other => other,
        };
        drop(run);
        self.note("resumed");
        // Likewise for the record. A later server would only find the deadline passed, and pause it.
        if let Err(error) = self.store(record.clone()) {
            logging::write("error", &error.message, json!({"sandbox": record.id}));
            *self.lifecycle.record.lock() = record.into();
        }
        Ok(())
    }

    /// Acts on the end of a supervisor that the server did not kill.
    fn conclude(&self, event: &'static str) -> Result<()> {
        self.supervisors.reap(&self.lifecycle.id)?;
        if !self.is_saved()? {
            return self.remove(event);
        }
        if self.lifecycle.state() != State::Starting {
            self.note("paused");
        }
        self.set_run(Run::Paused);
        Ok(())
    }

    /// Ends a sandbox that does not run.
    fn remove(&self, event: &'static str) -> Result<()> {
        if self.lifecycle.unsaved().is_some() {
            self.supervisors.kill(&self.lifecycle.id)?;
        }
        self.claim(false)?;
        self.forget(event)
    }

    /// Removes all that this server has of it. The record goes last, so that a crash leaves nothing that has none.
    fn forget(&self, event: &'static str) -> Result<()> {
        let record = self.record();
        self.remove_snapshot()?;
        record.own_image.iter().for_each(Source::remove);
        let removed = state::remove(&self.path());
        // From now on the same id may be adopted again.
        self.set_run(Run::Ended);
        self.note(event);
        Ok(removed?)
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
        self.save(keeps_memory, None)
    }

    fn save(&self, keeps_memory: bool, evicted_until: Option<SystemTime>) -> Result<()> {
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
        let saved = save().map_err(Error::from).and_then(|()| self.upload());
        let layers = saved.map_err(|error| {
            // If it has ended meanwhile, the snapshot is all that is left. The first error is the one to report.
            if !supervisors::has_ended(&sandbox.client, Duration::ZERO) {
                let _ = [self.remove_snapshot(), self.run_on(&sandbox.client)];
            }
            Error::new(error.status, format!("cannot pause the sandbox: {error}"))
        })?;
        self.supervisors.kill(&sandbox.id)?;
        self.set_run(Run::Paused);
        self.note("paused");
        let record = self.changed(|_| ());
        self.store(Record { end_at: record::now(), reboots: !keeps_memory, evicted_until, ..record })?;
        layers.map_or(Ok(()), |layers| self.publish_with(layers))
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
        let ceiling = &self.supervisors.settings.ceiling;
        let timeout = timeout.min(ceiling.lifetime());
        if let Some(client) = self.lifecycle.unsaved() {
            if !keeps_memory || size.cpu_count.is_some() || size.memory_mb.is_some() {
                return Err(Error::conflict(
                    "the sandbox could not be saved, so it can only run on as it is",
                ));
            }
            return self.resume_unsaved(client, timeout).and(Ok(true));
        }
        let (size, slot) = (ceiling.grant(size, self.record().options.size)?, self.supervisors.reserve()?);
        // If the start fails, the next tick publishes it again.
        self.claim(true)?;
        let (paused, mut record) = (self.record(), self.changed(|it| it.options.size = size));
        let (reboots, mut source) = (paused.reboots || !keeps_memory, Source::Snapshot(paused.snapshot()));
        if reboots {
            (source, record.options.image) = self.supervisors.commit_paused(&paused)?;
            record.own_image = Some(source.clone());
        }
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

    /// Resumes it if only the end of its replica has paused it.
    pub fn resume_if_evicted(&self) -> Result<()> {
        let left = self.record().time_left_after_eviction();
        left.map_or(Ok(()), |left| self.resume(left, true, Size::default()).map(drop))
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
        self.amend(
            self.changed(|it| (it.options.network, it.options.allows_internet) = (network, allows_internet)),
        )
    }

    pub fn set_retention(&self, retention: Option<Duration>) -> Result<()> {
        self.amend(self.changed(|record| record.options.retention = retention))
    }
}

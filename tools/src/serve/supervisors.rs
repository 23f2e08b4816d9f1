//! Starts the sandboxes' supervisors, keeps their number within the ceiling, and notices their ends.

use super::counters::Counters;
use super::record::Record;
use super::templates::Source;
use super::{Error, Result, Settings};
use crate::container::{Container, StateRoot};
use crate::host;
use crate::policy::{Policy, values::Name};
use axum::http::StatusCode;
use client::Client;
use rustix::event::{PollFd, PollFlags};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use tokio::io::{Interest, unix::AsyncFd};

/// How long a supervisor that has closed its connections may take to clean up.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// A sandbox that is to be saved at its deadline starts with a later one, so that it is not killed before it has been told.
const SETUP_TIME: Duration = Duration::from_secs(60);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Supervisors {
    pub settings: Arc<Settings>,
    pub counters: Arc<Counters>,
    running: Arc<AtomicUsize>,
    is_stopping: AtomicBool,
}

/// Counts a sandbox as running, until it is dropped.
pub struct Slot(Arc<AtomicUsize>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Supervisors {
    pub fn new(settings: Arc<Settings>, counters: Arc<Counters>) -> Self {
        Self { settings, counters, running: Arc::default(), is_stopping: false.into() }
    }

    /// No sandbox starts after this.
    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    /// How many more can run.
    pub fn room(&self) -> usize {
        if self.is_stopping() {
            0
        } else {
            self.settings.ceiling.sandboxes.saturating_sub(self.running.load(SeqCst))
        }
    }

    pub fn reserve(&self) -> Result<Slot> {
        if self.is_stopping() {
            return Err(Error::at_capacity("it is stopping"));
        }
        let most = self.settings.ceiling.sandboxes;
        match self.running.fetch_update(SeqCst, SeqCst, |count| (count < most).then_some(count + 1)) {
            Ok(_) => Ok(Slot(self.running.clone())),
            Err(_) => Err(Error::at_capacity(format!("{most} sandboxes are running (--max-sandboxes)"))),
        }
    }

    /// For a sandbox that runs already, whatever the ceiling is now.
    pub fn count(&self) -> Slot {
        self.running.fetch_add(1, SeqCst);
        Slot(self.running.clone())
    }

    fn policy(&self, record: &Record) -> Policy {
        Policy {
            name: Some(Name(record.id.clone())),
            audit: Some(self.settings.audit_directory().join(format!("{}.jsonl", record.id))),
            ..self.settings.ceiling.policy_for(record.options.size)
        }
    }

    fn launch(&self, source: &Source, policy: Policy) -> Result<Client> {
        let (launcher, started) = (&self.settings.launcher, Instant::now());
        let outcome = match source {
            Source::Image(image) => launcher.start(&Policy { image: Some(image.clone()), ..policy }),
            Source::Snapshot(name) => launcher.restore(&name.0, &policy),
        };
        outcome.inspect(|_| self.counters.add_start(started.elapsed())).map_err(|error| {
            match host::host_limit_in(&error.message) {
                Some(_) => Error::at_capacity(error.message),
                None => Error::new(StatusCode::INTERNAL_SERVER_ERROR, error.message),
            }
        })
    }

    /// With `auto_pause`, `set_deadline` must follow.
    pub fn start(&self, record: &Record, source: &Source, timeout: Duration) -> Result<Client> {
        let options = &record.options;
        let filter = options.network.filter(options.allows_internet, &self.settings.ceiling);
        let margin = if options.auto_pause { SETUP_TIME } else { Duration::ZERO };
        let policy = Policy {
            detach: true,
            timeout: Some((timeout + margin).max(Duration::from_millis(1))),
            filter: Some(filter.clone().without_headers()).filter(|it| *it != Default::default()),
            ..self.policy(record)
        };
        let client = self.launch(source, policy)?;
        if !filter.headers.is_empty() {
            client.set_filter(filter).inspect_err(|_| _ = self.kill(&record.id))?;
        }
        Ok(client)
    }

    /// Stores the files of a paused sandbox as an image, and gives that with its id. Only a Sentry can read them, so the
    /// sandbox is restored for as long as that takes, with no network.
    pub fn commit_paused(&self, record: &Record) -> Result<(Source, String)> {
        let name = format!("{}-files", record.id);
        let closed =
            Policy { network: None, allow_host: Vec::new(), secret: Vec::new(), ..self.policy(record) };
        let policy = Policy { name: Some(Name(name.clone())), timeout: Some(COMMIT_TIMEOUT), ..closed };
        let client = self.launch(&Source::Snapshot(record.snapshot()), policy)?;
        let image = client.freeze().map_err(Into::into);
        let image = image.and_then(|()| super::templates::commit(&client, &record.options.image));
        self.kill(&name).and(Ok(image?))
    }

    pub fn kill(&self, id: &str) -> Result<()> {
        Ok(self.settings.launcher.delete(id)?)
    }

    /// Like `kill`, for a supervisor that is ending by itself. A signal now could keep it from removing its cgroup.
    pub fn reap(&self, id: &str) -> Result<()> {
        let (root, started) = (StateRoot(self.settings.launcher.state_root.clone()), Instant::now());
        let container = Container::find(&root, id)?;
        while container.as_ref().is_some_and(Container::is_alive) && started.elapsed() < EXIT_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.kill(id)
    }
}

pub fn set_deadline(client: &Client, record: &Record, after: Duration) -> client::Result<()> {
    client.set_deadline(after, record.options.auto_pause.then(|| record.snapshot().0).as_deref())
}

/// Whether the supervisor has closed the connection, or does within `timeout`.
pub fn has_ended(client: &Client, timeout: Duration) -> bool {
    let (mut polled, timeout) = ([PollFd::new(client, PollFlags::empty())], timeout.try_into().ok());
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, timeout.as_ref())) == Ok(1)
}

struct Connection(Client);

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// Returns once the supervisor has closed the connection. It takes no thread and no descriptor.
pub async fn ended(client: Client) -> std::io::Result<()> {
    // No urgent data ever comes, so only a hang-up ends the wait, and replies do not.
    // SAFETY: the client keeps its socket open, and gives the same descriptor each time.
    let socket = unsafe { AsyncFd::register_with_interest(Connection(client), Interest::PRIORITY) }?;
    socket.ready(Interest::PRIORITY).await.map(drop)
}

//! All of the server's sandboxes.

use super::counters::Counters;
use super::lifecycle::{self, Lifecycle, State};
use super::record::{self, Record};
use super::registry::Registry;
use super::supervisors::Supervisors;
use super::templates::Source;
use super::{Error, Result, Settings, blocking, logging, state, tokens};
use crate::policy::values::Name;
use crate::snapshot::Store;
use parking_lot::Mutex;
use serde_json::json;
use std::collections::HashMap;
use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;

/// How the snapshot that a fork's clones start from is named. It goes once they have.
pub const FORK_PREFIX: &str = "serve-fork-";

/// How often usage is sampled, and retention is checked.
const TICK: Duration = Duration::from_secs(5);
/// How many samples are taken at once. Each takes a thread.
const SAMPLERS: usize = 8;
/// How long the audit log of a sandbox that has ended is kept, unless the operator has named the directory.
const AUDIT_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const AUDIT_INTERVAL: Duration = Duration::from_secs(3600);

pub struct Sandboxes {
    supervisors: Arc<Supervisors>,
    /// Those that have ended stay until the next tick. It is taken after a turn, and before a lifecycle's other locks.
    all: Mutex<HashMap<String, Arc<Lifecycle>>>,
}

impl Sandboxes {
    /// Finds the sandboxes of earlier servers. It blocks, and needs a runtime.
    pub fn recover(settings: Arc<Settings>, counters: Arc<Counters>) -> anyhow::Result<Self> {
        let directory = settings.records_directory();
        [&directory, &settings.audit_directory()].into_iter().try_for_each(|it| state::make_directory(it))?;
        let (supervisors, mut all) = (Arc::new(Supervisors::new(settings, counters)), HashMap::new());
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            let mut recover = || {
                let is_whole = path.extension().is_some_and(|it| it == "json");
                let record = is_whole.then(|| state::read(&path, record::VERSION)).transpose()?.flatten();
                let Some(record) = record else { return Ok(state::remove(&path)?) };
                let lifecycle = Lifecycle::new(record, supervisors.clone());
                lifecycle.turn()?.recover()?;
                all.insert(lifecycle.id.clone(), lifecycle);
                Result::<()>::Ok(())
            };
            // The file stays, for a server that can read it.
            if let Err(error) = recover() {
                logging::write(
                    "error",
                    "cannot recover a sandbox",
                    json!({"file": path.to_str(), "error": error.message}),
                );
            }
        }
        let store = Store::open()?;
        for (name, _) in store.list()?.into_iter().filter(|(name, _)| name.starts_with(FORK_PREFIX)) {
            store.remove(&Name(name))?;
        }
        Ok(Self { supervisors, all: all.into() })
    }

    pub fn get(&self, id: &str) -> Option<Arc<Lifecycle>> {
        self.all.lock().get(id).filter(|it| it.state() != State::Ended).cloned()
    }

    /// Those that run or are paused.
    pub fn list(&self) -> Vec<Arc<Lifecycle>> {
        self.all
            .lock()
            .values()
            .filter(|it| matches!(it.state(), State::Running | State::Paused))
            .cloned()
            .collect()
    }

    pub fn count(&self, state: State) -> usize {
        self.all.lock().values().filter(|it| it.state() == state).count()
    }

    pub fn room(&self) -> usize {
        self.supervisors.room()
    }

    pub fn is_stopping(&self) -> bool {
        self.supervisors.is_stopping()
    }

    /// Starts no more, and gives all that there are, with those that are starting.
    pub fn stop(&self) -> Vec<Arc<Lifecycle>> {
        self.supervisors.stop();
        self.all.lock().values().filter(|it| it.state() != State::Ended).cloned().collect()
    }

    pub fn with_idempotency_key(&self, key: &str) -> Option<Arc<Lifecycle>> {
        with_idempotency_key(&self.all.lock(), key)
    }

    /// Takes the record of a paused sandbox from the registry, and returns whether the sandbox is here now. It blocks.
    pub fn adopt(&self, registry: &Registry, id: &str) -> Result<bool> {
        let is_new = tokens::is_id(id) && self.get(id).is_none();
        if let Some(record) = is_new.then(|| lifecycle::read_published(registry, id)).transpose()?.flatten() {
            let lifecycle = Lifecycle::new(record, self.supervisors.clone());
            let (turn, mut all) = (lifecycle.turn()?, self.all.lock());
            if all.get(id).is_none_or(|it| it.state() == State::Ended) {
                all.insert(id.into(), lifecycle.clone());
                drop(all);
                turn.adopt()?;
            }
        }
        Ok(self.get(id).is_some())
    }

    /// Starts a sandbox, or gives the one that has the record's idempotency key. It blocks.
    pub fn create(&self, record: Record, source: &Source) -> Result<Arc<Record>> {
        let (key, most) = (record.idempotency_key.clone(), self.supervisors.settings.ceiling.paused);
        let (lifecycle, is_full) =
            (Lifecycle::new(record, self.supervisors.clone()), self.count(State::Paused) >= most);
        let (turn, mut all) = (lifecycle.turn()?, self.all.lock());
        if let Some(earlier) = key.and_then(|key| with_idempotency_key(&all, &key)) {
            drop(all);
            return earlier.turn().map(|turn| turn.record());
        }
        if is_full {
            return Err(Error::at_capacity(format!("{most} sandboxes are paused (--max-paused)")));
        }
        let slot = self.supervisors.reserve()?;
        all.insert(lifecycle.id.clone(), lifecycle.clone());
        drop(all);
        turn.start(source, slot).map(|()| turn.record())
    }

    /// Does what is due from time to time, for ever.
    pub async fn maintain(self: Arc<Self>) {
        let (mut next_pruning, samplers) = (Instant::now(), Arc::new(Semaphore::new(SAMPLERS)));
        loop {
            self.all.lock().retain(|_, it| it.state() != State::Ended);
            for lifecycle in self.list().into_iter().filter(|it| it.has_work_due() || it.is_in_use()) {
                tokio::spawn(tend(lifecycle, samplers.clone()));
            }
            if next_pruning <= Instant::now() && self.supervisors.settings.ceiling.policy.audit.is_none() {
                let sandboxes = self.clone();
                blocking(move || sandboxes.prune_audit_logs()).await;
                next_pruning += AUDIT_INTERVAL;
            }
            tokio::time::sleep(TICK).await;
        }
    }

    fn prune_audit_logs(&self) {
        for entry in fs::read_dir(self.supervisors.settings.audit_directory()).into_iter().flatten().flatten()
        {
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            let name = entry.file_name();
            let id = name.to_str().and_then(|name| name.strip_suffix(".jsonl"));
            if age > Some(AUDIT_RETENTION) && id.is_some_and(|id| self.get(id).is_none()) {
                // The next pruning tries again.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn with_idempotency_key(all: &HashMap<String, Arc<Lifecycle>>, key: &str) -> Option<Arc<Lifecycle>> {
    let has_key = |it: &&Arc<Lifecycle>| it.record().idempotency_key.as_deref() == Some(key);
    all.values().filter(has_key).find(|it| it.state() != State::Ended).cloned()
}

/// A save or a stopped supervisor may keep this waiting for many ticks.
async fn tend(lifecycle: Arc<Lifecycle>, samplers: Arc<Semaphore>) {
    let (Ok(_guard), own) = (lifecycle.maintenance.try_lock(), lifecycle.clone()) else { return };
    if lifecycle.has_work_due() {
        blocking(move || own.catch_up()).await
    } else if let Ok(_permit) = samplers.acquire().await {
        blocking(move || own.sample()).await
    }
}

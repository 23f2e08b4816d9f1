//! The sandbox and its snapshots. Every call here blocks.

use super::output::Output;
use crate::failure::Failure;
use crate::launcher::Launcher;
use crate::policy::{Policy, values::Name};
use crate::review::Review;
use crate::serve::tokens;
use crate::snapshot::Store;
use anyhow::{Context, Result, ensure};
use client::Client;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const MAX_SNAPSHOTS: usize = 16;

pub struct Session {
    launcher: Launcher,
    /// It has a name, and names its workspace if it has one, as a restore needs.
    policy: Policy,
    name: Name,
    /// A rollback does not move it.
    deadline: Option<Instant>,
    state: Mutex<State>,
}

struct State {
    client: Client,
    /// How many of the supervisor's messages have been passed on.
    messages: usize,
    /// For each of the client's names, the one in the store.
    snapshots: BTreeMap<String, Name>,
}

fn new_name() -> Name {
    Name(format!("mcp-{:.10}", tokens::new_id()))
}

fn warn(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| log::warn!("{}", Failure::from(error)));
}

impl Session {
    pub fn start(launcher: Launcher, mut policy: Policy) -> Result<Self> {
        ensure!(!policy.detach, "--detach cannot be used: the sandbox ends with the client's session");
        let name = policy.name.get_or_insert_with(new_name).clone();
        policy.check_combinations()?;
        policy.workspace = (!policy.no_workspace).then(|| policy.find_workspace()).transpose()?;
        let client = launcher.start(&policy)?;
        let deadline = policy.timeout.map(|timeout| Instant::now() + timeout);
        let state = Mutex::new(State { client, messages: 0, snapshots: BTreeMap::new() });
        let session = Self { launcher, policy, name, deadline, state };
        session.take_messages().iter().for_each(|line| log::warn!("{line}"));
        Ok(session)
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// It waits for a save or a rollback.
    pub fn client(&self) -> Client {
        self.state.lock().client.clone()
    }

    /// What the supervisor has said since the last call, such as denials.
    pub fn take_messages(&self) -> Vec<String> {
        let mut state = self.state.lock();
        let Ok(messages) = state.client.messages(state.messages) else { return Vec::new() };
        state.messages = messages.count;
        messages.lines
    }

    pub fn save(&self, name: String) -> Result<()> {
        ensure!((1..=128).contains(&name.len()), "a snapshot's name has 1 to 128 bytes");
        let mut state = self.state.lock();
        let known = state.snapshots.get(&name).cloned();
        ensure!(
            known.is_some() || state.snapshots.len() < MAX_SNAPSHOTS,
            "there are {MAX_SNAPSHOTS} snapshots already: use one of their names, which replaces it"
        );
        let stored = known.unwrap_or_else(new_name);
        Store::open()?.save(&state.client, &stored, true)?;
        state.snapshots.insert(name, stored);
        Ok(())
    }

    /// Replaces the sandbox with one that goes on from a snapshot.
    pub fn roll_back(&self, name: &str) -> Result<()> {
        let mut state = self.state.lock();
        let stored = state.snapshots.get(name).cloned().with_context(|| {
            format!("there is no snapshot {name:?}; there are: {:?}", Vec::from_iter(state.snapshots.keys()))
        })?;
        let timeout = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        ensure!(timeout != Some(Duration::ZERO), "the sandbox has reached its time limit");
        let policy = Policy { timeout, ..self.policy.clone() };
        // A damaged snapshot must not cost the sandbox.
        Store::open()?.get(&stored)?;
        // The two cannot share a name, an audit log or published ports.
        self.launcher.delete(&self.name.0)?;
        let (client, outcome) = match self.restore(&stored, &policy) {
            Ok(client) => (client, Ok(())),
            Err(error) => {
                let client = self.launcher.start(&policy).with_context(|| format!("{error:#}"))?;
                (
                    client,
                    Err(error.context("the rollback failed, so a new sandbox has the workspace as it was")),
                )
            }
        };
        (state.client, state.messages) = (client, 0);
        outcome
    }

    /// A restore makes the review anew. The old one is kept under another name until that has succeeded.
    fn restore(&self, snapshot: &Name, policy: &Policy) -> Result<Client> {
        if !policy.review {
            return Ok(self.launcher.restore(&snapshot.0, policy)?);
        }
        let aside = new_name();
        Review::open(&self.name)?.rename(&aside)?;
        let outcome = self.launcher.restore(&snapshot.0, policy);
        let old = Review::open(&aside)?;
        if outcome.is_ok() {
            old.abandon()
        } else {
            old.rename(&self.name)?
        }
        Ok(outcome?)
    }

    /// What `cloison diff` prints, with its warnings last. It needs a process of its own, for a user namespace.
    pub fn diff(&self, stat: bool) -> Result<Output> {
        let _no_rollback = self.state.lock();
        let (mut reader, writer) = std::io::pipe()?;
        let mut child = Command::new(&self.launcher.binary)
            .args(["diff", "--running", &self.name.0])
            .args(stat.then_some("--stat"))
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let mut output = Output::default();
        let copied = std::io::copy(&mut reader, &mut output);
        let status = child.wait()?;
        copied?;
        ensure!(status.success(), "the diff failed: {}", output.last_line());
        Ok(output)
    }

    /// Ends the sandbox and removes its snapshots. A review stays.
    pub fn end(&self) {
        let mut state = self.state.lock();
        warn(self.launcher.delete(&self.name.0).map_err(Into::into));
        for name in std::mem::take(&mut state.snapshots).into_values() {
            warn(Store::open().and_then(|store| store.remove(&name)));
        }
        if self.policy.review {
            log::warn!("any changes wait for `cloison diff {0}` and `cloison apply {0}`", self.name.0);
        }
    }
}

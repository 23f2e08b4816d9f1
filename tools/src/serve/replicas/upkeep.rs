//! Follows the list, takes over what no replica has, and hands everything over at the end.

use super::Replicas;
use crate::serve::lifecycle::{Lifecycle, State};
use crate::serve::peers::calls::{Call, Subject};
use crate::serve::registry::Kind;
use crate::serve::{Result, blocking, logging};
use futures_util::{StreamExt, stream};
use serde_json::json;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// After a sweep that has failed.
const SWEEP_RETRY: Duration = Duration::from_secs(5);
const EVICTION_RETRY: Duration = Duration::from_secs(2);
/// How many sandboxes are adopted, or paused at the end, at once.
const CONCURRENCY: usize = 8;

impl Replicas {
    /// Returns once the others know of this replica, and it has dropped the copies that went void while it was away.
    pub async fn join(self: &Arc<Self>) {
        self.peers.refresh().await;
        self.ask_for_sweeps().await;
        let (mut wait, follower, sweeper) = (self.sweep_and_log().await, self.clone(), self.clone());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(LOOKUP_INTERVAL).await;
                if follower.peers.refresh().await {
                    follower.sweep_is_due.notify_one();
                }
            }
        });
        tokio::spawn(async move {
            loop {
                let _ = tokio::time::timeout(wait, sweeper.sweep_is_due.notified()).await;
                wait = sweeper.sweep_and_log().await;
            }
        });
    }

    async fn ask_for_sweeps(&self) {
        // One that does not hear sweeps in its own time.
        let answers: Vec<_> = self.peers.call_all::<Vec<SocketAddr>>(&Call::Sweep).collect().await;
        // A pod leaves the list before it stops, so a newer one would not know to ask it for its sandboxes.
        answers
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|(_, known)| known)
            .for_each(|it| self.peers.add(it));
    }

    /// Gives the time until the next.
    async fn sweep_and_log(&self) -> Duration {
        let Err(error) = self.sweep().await else { return SWEEP_INTERVAL };
        logging::write("warn", "cannot look for paused sandboxes", json!({"error": error.message}));
        SWEEP_RETRY
    }

    /// Adopts this replica's share of the paused sandboxes that none has, so that they are listed and expire.
    async fn sweep(&self) -> Result<()> {
        let (registry, templates) = (self.registry.clone(), self.server.templates.clone());
        let tags = blocking(move || registry.tags().inspect(|tags| templates.forget_deleted(tags))).await?;
        let (paused, own, mut elsewhere) = (Kind::Sandbox.ids(&tags), self.held(), BTreeSet::new());
        let answers: Vec<_> = self.peers.call_all::<Vec<String>>(&Call::ListHeld).collect().await;
        let failure = answers.iter().find_map(|answer| answer.as_ref().err().cloned());
        elsewhere.extend(answers.into_iter().flatten().flatten().flat_map(|(_, ids)| ids));
        for id in own.iter().filter(|id| !paused.contains(id.as_str()) || elsewhere.contains(*id)) {
            // This drops a void copy.
            self.find_here(&Subject::Sandbox(id.clone())).await;
        }
        failure.map_or(Ok(()), Err)?;
        let is_own_share = |id: &str| {
            let arbiter = self.peers.arbiter(&Kind::Sandbox.tag(id));
            !self.server.sandboxes.is_stopping() && arbiter.is_ok_and(|arbiter| arbiter == self.peers.own)
        };
        let orphans = paused
            .into_iter()
            .filter(|id| !own.contains(*id) && !elsewhere.contains(*id) && is_own_share(id));
        let orphans = Vec::from_iter(orphans.map(String::from));
        // One that cannot be read must not keep the rest waiting.
        let outcomes = stream::iter(orphans).map(|id| self.adopt(id)).buffer_unordered(CONCURRENCY);
        outcomes.collect::<Vec<_>>().await.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// Takes no more sandboxes, and leaves all that it has to the others. Since those that stay would be lost with the pod,
    /// it keeps trying until `give_up`. Returns how many are left.
    pub async fn leave(&self, give_up: impl Future<Output = ()>) -> usize {
        let mut give_up = std::pin::pin!(give_up);
        loop {
            let left = self.evict_all().await;
            if left == 0 || tokio::time::timeout(EVICTION_RETRY, &mut give_up).await.is_ok() {
                return left;
            }
        }
    }

    async fn evict_all(&self) -> usize {
        let mut all = self.server.sandboxes.stop();
        logging::info("stopping", json!({"sandboxes": all.len()}));
        // Those that are paused are safe already, if the time runs out.
        all.sort_by_key(|lifecycle| lifecycle.is_published());
        let evict = |lifecycle: Arc<Lifecycle>| {
            blocking(move || {
                let outcome = lifecycle.turn().and_then(|turn| turn.evict());
                let error = outcome.err().filter(|_| lifecycle.state() != State::Ended)?;
                let fields = json!({"sandbox": lifecycle.id, "error": error.message});
                logging::write("error", "cannot hand a sandbox over", fields);
                Some(error)
            })
        };
        let outcomes: Vec<_> = stream::iter(all).map(evict).buffer_unordered(CONCURRENCY).collect().await;
        self.ask_for_sweeps().await;
        outcomes.into_iter().flatten().count()
    }
}

//! Finds the replica that has something, or that is to take it. This one counts as any other, under `Peers::own`.

use super::Replicas;
use crate::serve::peers::calls::{Call, Found, Has, Subject};
use crate::serve::peers::rank;
use crate::serve::{Error, Result, tokens};
use futures_util::StreamExt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub const MAX_SEARCHES: usize = 256;
const MAX_OWNERS: usize = 1 << 16;
/// How long a request waits for a sandbox that a stopping replica is pausing. The SDKs give it 60 seconds.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(45);
const LEAVING_POLL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Search {
    /// It ends with the first that `Has::Yes`.
    pub answers: Vec<(SocketAddr, Found)>,
    /// Why the answers may not be all, if none `Has::Yes`.
    pub failure: Option<Error>,
}

impl Search {
    pub fn that(&self, has: Has) -> Option<SocketAddr> {
        self.answers.iter().filter(|(_, found)| found.has == has).map(|(replica, _)| *replica).min()
    }

    /// Those that can run another sandbox, in the same order for whoever asks with this key.
    pub fn with_room(&self, key: &str) -> Vec<SocketAddr> {
        let mut all = Vec::from_iter(self.answers.iter().filter(|(_, found)| found.room > 0).map(|it| it.0));
        all.sort_by_cached_key(|replica| std::cmp::Reverse(rank(key, *replica)));
        all
    }

    /// The replica that has it. That none has is known only if every listed one has said so.
    pub fn owner(&self) -> Result<Option<SocketAddr>> {
        self.that(Has::Yes)
            .map_or_else(|| self.failure.clone().map_or(Ok(None), Err), |owner| Ok(Some(owner)))
    }
}

/// Whether a request for the sandbox goes to the replica that has said this, whatever the others say.
fn settles(Found { has, room }: Found) -> bool {
    has == Has::Yes || has == Has::Published && room > 0
}

impl Replicas {
    pub(super) async fn search(&self, subject: Subject) -> Search {
        let here = self.find_here(&subject).await;
        let mut search = Search { answers: vec![(self.peers.own, here)], failure: None };
        if here.has == Has::Yes {
            return search;
        }
        let (_permit, call) = (self.searches.acquire().await, Call::Find(subject));
        search.failure = self.peers.arbiter("").err();
        let mut calls = self.peers.call_all::<Found>(&call);
        while search.that(Has::Yes).is_none()
            && let Some(answer) = calls.next().await
        {
            match answer {
                Ok(answer) => search.answers.extend(answer),
                Err(error) => search.failure = Some(error),
            }
        }
        search
    }

    /// Whether a sandbox that was found on `owner` is now elsewhere.
    pub(super) async fn has_moved(&self, id: &str, owner: SocketAddr) -> Result<bool> {
        let subject = Subject::Sandbox(id.into());
        let found = match owner == self.peers.own {
            true => Ok(self.find_here(&subject).await),
            false => self.peers.call(owner, &Call::Find(subject)).await,
        };
        Ok(!found.is_ok_and(|it| it.has != Has::No) && self.owner_of(id).await?.is_some())
    }

    /// The replica that answers for a sandbox, if that exists.
    pub(super) async fn owner_of(&self, id: &str) -> Result<Option<SocketAddr>> {
        let (subject, started) = (Subject::Sandbox(id.into()), Instant::now());
        if !tokens::is_id(id) {
            return Ok(None);
        } else if settles(self.find_here(&subject).await) {
            return Ok(Some(self.peers.own));
        }
        // It is asked first, since a request whose body has begun cannot be sent elsewhere.
        let last = self.owners.lock().get(id).copied();
        if let Some(last) = last
            && self.peers.call(last, &Call::Find(subject.clone())).await.is_ok_and(settles)
        {
            return Ok(Some(last));
        }
        self.owners.lock().remove(id);
        let mut search = self.search(subject.clone()).await;
        while search.that(Has::Yes).is_none() && search.that(Has::Leaving).is_some() {
            if started.elapsed() > LEAVING_TIMEOUT {
                return Err(Error::unavailable(
                    "the sandbox's replica is stopping, and has not paused it yet",
                ));
            }
            tokio::time::sleep(LEAVING_POLL).await;
            search = self.search(subject.clone()).await;
        }
        let owner = self.choose(id, &search).await?;
        if let Some(owner) = owner.filter(|owner| *owner != self.peers.own) {
            let mut owners = self.owners.lock();
            if owners.len() >= MAX_OWNERS {
                owners.clear();
            }
            owners.insert(id.into(), owner);
        }
        Ok(owner)
    }

    /// A paused sandbox that has no replica, or one that is full, goes to one that has room to resume it.
    async fn choose(&self, id: &str, search: &Search) -> Result<Option<SocketAddr>> {
        let settled = search.answers.iter().find(|(_, found)| settles(*found)).map(|it| it.0);
        if let Some(owner) = search.that(Has::Yes).or(settled) {
            return Ok(Some(owner));
        }
        let (full, heir) = (search.that(Has::Published), search.with_room(id).first().copied());
        match (full, heir) {
            (Some(_), None) => return Ok(full),
            (None, _) => _ = search.owner()?,
            (Some(_), Some(_)) => {}
        }
        let heir = heir.unwrap_or(self.peers.own);
        let is_adopted = match heir == self.peers.own {
            true => self.adopt(id.into()).await?,
            false => self.peers.call(heir, &Call::Adopt(id.into())).await?,
        };
        if let Some(full) = full.filter(|_| is_adopted) {
            // A copy that stays is found to be void later.
            let _: Result<()> = match full == self.peers.own {
                true => self.release(id).await,
                false => self.peers.call(full, &Call::Release(id.into())).await,
            };
        }
        Ok(is_adopted.then_some(heir).or(full))
    }
}

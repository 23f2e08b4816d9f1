//! What replicas ask each other, in JSON. A change that an older replica would misread needs a new `Protocol::name`.

use crate::image::Digest;
use crate::serve::signature::Signature;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

#[derive(Serialize, Deserialize)]
pub struct Envelope<C> {
    /// Where the caller listens.
    pub from: SocketAddr,
    pub call: C,
}

/// The comment of each names its reply.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// `Found`
    Find(Subject),
    /// The ids of the sandboxes that the replica has.
    ListHeld,
    /// Take this paused sandbox from the registry. Whether the replica has it now.
    Adopt(String),
    /// Give up this paused sandbox, which another replica has adopted. Null.
    Release(String),
    /// Whether the tag was as expected.
    Swap(Swap),
    /// Look soon for paused sandboxes that no replica has. The other replicas that are known, listed or not.
    Sweep,
}

/// What a request is about.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    /// Only the room is of interest.
    Nothing,
    Sandbox(String),
    /// The sandbox whose token has signed a URL.
    Signer(Signature),
    /// The sandbox that a create with this key has made.
    IdempotencyKey(String),
    /// The id of a build that is under way, or of its template.
    Build(String),
    /// The token of an upload.
    Upload(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Found {
    pub has: Has,
    /// How many more sandboxes it can run.
    pub room: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Has {
    No,
    Yes,
    /// It is paused and in the registry, so any replica could take it.
    Published,
    /// The replica is stopping, and is about to give it up.
    Leaving,
}

/// Changes a tag of the registry, if it still leads to `old`.
#[derive(Serialize, Deserialize)]
pub struct Swap {
    pub tag: String,
    pub old: Option<Digest>,
    /// A manifest. Without one the tag is deleted.
    pub new: Option<String>,
}

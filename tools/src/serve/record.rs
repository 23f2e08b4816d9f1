//! What the server stores of a sandbox. Whether it runs is not stored: its supervisor or its snapshot shows that.

use super::ceiling::{Ceiling, Size};
use super::network::Network;
use super::templates::Source;
use super::{Defaults, tokens};
use crate::image::Digest;
use crate::policy::values::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

pub const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub access_token: String,
    /// Needed at the guest's ports, unless they are public.
    pub traffic_token: String,
    pub idempotency_key: Option<String>,
    /// Of the last run. The end is the deadline, until a pause comes before it.
    pub started_at: SystemTime,
    pub end_at: SystemTime,
    /// The next resume keeps only the files.
    pub reboots: bool,
    /// The image of its files that the last such resume made.
    pub own_image: Option<Source>,
    /// The manifest by which the registry has it, while a replica's sandbox is paused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<Digest>,
    /// Its replica has paused it in order to stop, and it was to run until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evicted_until: Option<SystemTime>,
    pub options: Options,
}

/// What a fork inherits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Options {
    pub template_id: String,
    pub alias: Option<String>,
    /// The id of the image below its files.
    pub image: String,
    pub defaults: Defaults,
    pub metadata: BTreeMap<String, String>,
    pub size: Size,
    pub network: Network,
    pub allows_internet: Option<bool>,
    /// Of the first run, and of each that traffic begins.
    pub timeout: Duration,
    pub auto_pause: bool,
    pub auto_pause_memory: bool,
    pub auto_resume: bool,
    pub retention: Option<Duration>,
}

/// In whole microseconds, so that a time that a client gives back compares as equal.
pub fn now() -> SystemTime {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    SystemTime::UNIX_EPOCH + Duration::from_micros(since.as_micros() as u64)
}

impl Record {
    pub fn new(mut options: Options) -> Self {
        let id = tokens::new_id();
        let own =
            [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &id), ("E2B_TEMPLATE_ID", &options.template_id)];
        options.defaults.env.extend(own.map(|(name, value)| (name.into(), value.into())));
        Self {
            id,
            access_token: tokens::new_token(),
            traffic_token: tokens::new_token(),
            idempotency_key: None,
            started_at: now(),
            end_at: now(),
            reboots: false,
            own_image: None,
            artifact: None,
            evicted_until: None,
            options,
        }
    }

    pub fn begin_run(&mut self, timeout: Duration) {
        (self.started_at, self.reboots) = (now(), !self.options.auto_pause_memory);
        (self.end_at, self.evicted_until) = (self.started_at + timeout, None);
    }

    pub fn time_left(&self) -> Duration {
        self.end_at.duration_since(now()).unwrap_or_default()
    }

    /// The snapshot that holds the sandbox while it is paused.
    pub fn snapshot(&self) -> Name {
        Name(format!("serve-paused-{}", self.id))
    }

    pub fn is_public(&self) -> bool {
        self.options.network.allow_public_traffic != Some(false)
    }

    pub fn retention(&self, ceiling: &Ceiling) -> Option<Duration> {
        self.options.retention.into_iter().chain(ceiling.retention).min()
    }

    /// When it is deleted, if it is paused.
    pub fn expires_at(&self, ceiling: &Ceiling) -> Option<SystemTime> {
        match self.evicted_until {
            Some(deadline) if !self.options.auto_pause => Some(deadline),
            deadline => deadline.unwrap_or(self.end_at).checked_add(self.retention(ceiling)?),
        }
    }

    /// What is left of a run that no client has paused. Any request resumes it for so long.
    pub fn time_left_after_eviction(&self) -> Option<Duration> {
        self.evicted_until?.duration_since(now()).ok()
    }
}

//! The sandboxes of a build.

use super::Settings;
use crate::image::Image;
use crate::policy::Policy;
use anyhow::{Error, Result};
use client::protocol::FileRoot;
use client::{Client, Files};
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// It has ended, and its name is free, once this has been dropped.
pub struct Sandbox<'a> {
    pub client: Client,
    settings: &'a Settings<'a>,
}

impl Settings<'_> {
    /// What a step may reach, for its key in the cache. `apt-get update` succeeds even if it reaches nothing.
    pub(super) fn network(&self) -> Value {
        let Policy { network, allow_host, secret, .. } = &self.policy;
        let hosts = BTreeSet::from_iter(allow_host.iter().map(ToString::to_string));
        json!([network, hosts, BTreeSet::from_iter(secret.iter().map(|it| (&it.name, it.rule.to_string())))])
    }

    /// A policy with the build's limits and nothing of the host's. With `has_network`, it has the network flags and secrets too.
    pub(super) fn policy_for(&self, has_network: bool) -> Policy {
        let policy = Policy { no_workspace: true, workdir: Some("/".into()), ..self.policy.clone() };
        if has_network {
            policy
        } else {
            Policy { allow_host: Vec::new(), network: None, secret: Vec::new(), ..policy }
        }
    }
}

impl<'a> Sandbox<'a> {
    pub fn start(settings: &'a Settings<'a>, policy: &Policy) -> Result<Self> {
        Ok(Self { client: settings.launcher.start(policy)?, settings })
    }

    pub fn in_image(settings: &'a Settings<'a>, policy: Policy, image: &Image, user: &str) -> Result<Self> {
        let user = Some(user.parse().map_err(Error::msg)?);
        Self::start(settings, &Policy { image: Some(image.id.to_string()), user, ..policy })
    }

    /// One in which no process runs. It has no audit log, which only one sandbox at a time can write.
    pub fn for_files(settings: &'a Settings<'a>, image: &Image, user: &str) -> Result<Self> {
        Self::in_image(settings, Policy { audit: None, ..settings.policy_for(false) }, image, user)
    }

    /// What processes see, as root.
    pub fn files(&self) -> Files<'_> {
        self.client.files_as(0, 0).privileged()
    }

    /// The root with no mounts on it. New files are the sandbox's user's.
    pub fn layer(&self) -> Files<'_> {
        self.client.files().privileged().in_root(FileRoot::Layer)
    }

    /// The image alone.
    pub fn lower(&self) -> Files<'_> {
        self.files().in_root(FileRoot::Lower)
    }

    pub fn end(&self) {
        // If this fails, the sandbox ends all the same when its connection closes.
        let _ = self.settings.launcher.delete(&self.client.greeting().name);
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

//! The registries that are known to have a layer, and in what form. Pulls and pushes use this to transfer less.

use super::{LAYERS, Store};
use crate::image::digest::Digest;
use crate::image::layer::compression::Compression;
use crate::image::reference::Reference;
use anyhow::Result;
use serde::{Deserialize, Serialize};

const FILE: &str = "origins.json";
const MOST: usize = 4;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub host: String,
    pub repository: String,
    pub digest: Digest,
    pub size: u64,
    pub compression: Option<Compression>,
}

impl Origin {
    pub fn new(at: &Reference, digest: Digest, size: u64, compression: Option<Compression>) -> Self {
        Self { host: at.host.clone(), repository: at.repository.clone(), digest, size, compression }
    }
}

impl Store {
    /// The latest first.
    pub fn origins(&self, diff_id: &Digest) -> Vec<Origin> {
        let bytes = std::fs::read(self.path(LAYERS, diff_id).join(FILE)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    /// The blob must have been seen to hold the layer: a manifest's word is not enough.
    pub fn add_origin(&self, diff_id: &Digest, origin: Origin) -> Result<()> {
        let others = self.origins(diff_id).into_iter().filter(|other| *other != origin);
        let origins: Vec<_> = [origin.clone()].into_iter().chain(others).take(MOST).collect();
        self.lease()?.replace(&self.path(LAYERS, diff_id).join(FILE), &serde_json::to_vec(&origins)?)
    }
}

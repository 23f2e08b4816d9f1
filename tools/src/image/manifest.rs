//! Manifests and indexes of manifests, in OCI's and Docker's forms, as far as they are needed.
//!
//! oci-spec's types refuse documents that Docker takes, such as a descriptor with no media type.

use super::digest::Digest;
use super::limits;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::BTreeMap;
use std::io::Read;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";

pub const REF_NAME: &str = "org.opencontainers.image.ref.name";
/// containerd and Docker put the whole name here, and only the tag in `REF_NAME`.
pub const IMAGE_NAME: &str = "io.containerd.image.name";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(skip_serializing)]
    pub platform: Option<Platform>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

pub enum Document {
    Index(Vec<Descriptor>),
    Manifest { config: Descriptor, layers: Vec<Descriptor> },
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self { media_type: media_type.into(), digest, size, platform: None, annotations: None }
    }

    pub fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self::new(media_type, Digest::of(bytes), bytes.len() as u64)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// Lower is better, and `None` cannot run here.
    fn rank(&self) -> Option<u8> {
        let Some(Platform { os, architecture, variant }) = &self.platform else { return Some(1) };
        let is_baseline = matches!(variant.as_deref(), None | Some("" | "v1"));
        platform_rank(os, architecture).map(|rank| rank + if is_baseline { 0 } else { 2 })
    }

    pub fn can_run(&self) -> bool {
        self.rank().is_some()
    }
}

pub fn platform_rank(os: &str, architecture: &str) -> Option<u8> {
    (os == "linux" && matches!(architecture, "amd64" | "x86_64")).then_some(0)
}

/// The manifest for this host.
pub fn choose(manifests: &[Descriptor]) -> Result<&Descriptor> {
    manifests.iter().filter(|it| it.can_run()).min_by_key(|it| it.rank()).with_context(|| {
        let platforms =
            manifests.iter().filter_map(|it| it.platform.as_ref()).filter(|it| it.os != "unknown");
        let names: Vec<_> = platforms.map(|it| format!("{}/{}", it.os, it.architecture)).collect();
        format!("it has no image for linux/amd64, only for: {:.300}", names.join(", "))
    })
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Either {
            schema_version: u32,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        let Either { schema_version, manifests, config, layers } = parse_json(bytes, "manifest")?;
        ensure!(schema_version == 2, "a manifest of schema {schema_version} is not supported");
        match (manifests, config, layers) {
            (manifests, None, None) => Ok(Self::Index(manifests.unwrap_or_default())),
            (None, Some(config), layers) => {
                let kind = &config.media_type;
                let is_image =
                    ["", CONFIG, DOCKER_CONFIG, "application/octet-stream"].contains(&kind.as_str());
                ensure!(is_image, "it is not an image, but an artifact of the type {kind:.200}");
                Ok(Self::Manifest { config, layers: layers.unwrap_or_default() })
            }
            _ => bail!("its manifest is neither an image's nor an index"),
        }
    }
}

pub fn write(config: &Descriptor, layers: &[Descriptor]) -> Vec<u8> {
    json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}).to_string().into()
}

pub fn parse_json<T: serde::de::DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).or_else(|error| bail!("its {what} is invalid: {:.300}", error.to_string()))
}

/// Reads a document, up to the limit on its size.
pub fn read_json(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limits::JSON_SIZE + 1).read_to_end(&mut bytes)?;
    let most = limits::JSON_SIZE;
    ensure!(bytes.len() as u64 <= most, "a manifest or configuration is larger than {} MiB", most >> 20);
    Ok(bytes)
}

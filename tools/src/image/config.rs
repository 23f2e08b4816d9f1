//! An image's configuration: the part of it that a run needs.

use super::digest::Digest;
use super::{limits, manifest};
use anyhow::{Result, ensure};
use oci_spec::image::ImageConfiguration;
use serde_json::{Map, Value, json};

/// Checks a configuration, and returns it without its history, its labels and what is Docker's own, which can be large.
pub fn reduce(bytes: &[u8]) -> Result<ImageConfiguration> {
    let whole: Value = manifest::parse_json(bytes, "configuration")?;
    let text = |key: &str, default| whole[key].as_str().filter(|it| !it.is_empty()).unwrap_or(default);
    let (os, architecture) = (text("os", "linux"), text("architecture", "amd64"));
    let can_run = manifest::platform_rank(os, architecture).is_some();
    ensure!(can_run, "it is for {os:.40}/{architecture:.40}, and only linux/amd64 can run");
    let mut config = Map::new();
    for key in ["User", "Env", "Entrypoint", "Cmd", "WorkingDir", "StopSignal", "Volumes", "ExposedPorts"] {
        let value = match (key, &whole["config"][key]) {
            // Docker takes one word for a list of one.
            ("Entrypoint" | "Cmd", word @ Value::String(_)) => json!([word]),
            (_, Value::Object(set)) => set.keys().map(|name| (name, json!({}))).collect(),
            (_, value) => value.clone(),
        };
        config.insert(key.into(), value);
    }
    let diff_ids =
        Some(&whole["rootfs"]["diff_ids"]).filter(|it| !it.is_null()).cloned().unwrap_or(json!([]));
    let reduced = json!({
        "created": whole["created"],
        "architecture": "amd64",
        "os": "linux",
        "config": config,
        "rootfs": {"type": whole["rootfs"]["type"], "diff_ids": diff_ids},
    });
    manifest::parse_json(reduced.to_string().as_bytes(), "configuration")
}

pub fn diff_ids(config: &ImageConfiguration) -> Result<Vec<Digest>> {
    let ids = config.rootfs().diff_ids();
    ensure!(ids.len() <= limits::LAYERS, "it has more than {} layers", limits::LAYERS);
    ids.iter().map(|id| id.clone().try_into()).collect()
}

/// Names a stack of layers.
pub fn chain_id(diff_ids: &[Digest]) -> Digest {
    Digest::of(diff_ids.iter().map(|id| format!("{id}\n")).collect::<String>().as_bytes())
}

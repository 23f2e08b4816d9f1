//! The parts of config.json that we honour. Unknown properties are ignored, as the specification requires.

use crate::cgroup::Resources;
use crate::container::hooks::Hooks;
use anyhow::{Context, Result, bail};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Properties that we do not implement.
const REFUSED: [&str; 11] = [
    "/process/selinuxLabel",
    "/process/scheduler",
    "/process/ioPriority",
    "/process/execCPUAffinity",
    "/linux/timeOffsets",
    "/linux/netDevices",
    "/linux/mountLabel",
    "/linux/intelRdt",
    "/linux/memoryPolicy",
    "/linux/resources/network",
    "/linux/resources/rdma",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub oci_version: String,
    pub root: Root,
    pub process: Process,
    #[serde(default)]
    pub hostname: String,
    #[serde(default)]
    pub domainname: String,
    #[serde(default)]
    pub hooks: Hooks,
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
    #[serde(default)]
    pub mounts: Vec<Mount>,
    #[serde(default)]
    pub linux: Linux,
}

#[derive(Deserialize)]
pub struct Root {
    pub path: PathBuf,
    #[serde(default)]
    pub readonly: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    pub terminal: bool,
    pub user: User,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub cwd: String,
    pub capabilities: Option<Capabilities>,
    pub rlimits: Vec<Rlimit>,
    pub no_new_privileges: bool,
    pub console_size: ConsoleSize,
    pub oom_score_adj: Option<i32>,
    pub apparmor_profile: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConsoleSize {
    pub height: u16,
    pub width: u16,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub umask: Option<u32>,
    pub additional_gids: Vec<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    pub bounding: Vec<String>,
    pub effective: Vec<String>,
    pub permitted: Vec<String>,
    pub inheritable: Vec<String>,
    pub ambient: Vec<String>,
}

#[derive(Deserialize)]
pub struct Rlimit {
    pub r#type: String,
    pub soft: u64,
    pub hard: u64,
}

#[derive(Deserialize)]
pub struct Mount {
    pub destination: PathBuf,
    #[serde(default)]
    pub r#type: String,
    #[serde(default)]
    pub source: PathBuf,
    #[serde(default)]
    pub options: Vec<String>,
    #[serde(rename = "uidMappings")]
    pub uid_mappings: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Linux {
    pub namespaces: Vec<Namespace>,
    pub sysctl: BTreeMap<String, String>,
    pub masked_paths: Vec<String>,
    pub readonly_paths: Vec<String>,
    pub cgroups_path: String,
    pub resources: Resources,
    pub seccomp: super::seccomp::Profile,
    pub devices: Vec<Device>,
    pub uid_mappings: Vec<IdMapping>,
    pub gid_mappings: Vec<IdMapping>,
    pub rootfs_propagation: String,
    pub personality: Personality,
}

#[derive(Deserialize)]
pub struct Device {
    pub path: String,
    pub major: Option<u32>,
    pub minor: Option<u32>,
}

#[derive(PartialEq, Deserialize)]
pub struct IdMapping {
    #[serde(rename = "containerID")]
    pub container_id: u32,
    #[serde(rename = "hostID")]
    pub host_id: u32,
    pub size: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Personality {
    pub domain: String,
}

#[derive(Deserialize)]
pub struct Namespace {
    pub r#type: String,
    #[serde(default)]
    pub path: String,
}

/// Whether a property asks for nothing, as engines' empty placeholders do.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Bool(true) => false,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_blank),
    }
}

/// Go writes `null` for what is not set.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}

/// Reads a file that holds the part of a config.json at `pointer`. `-` is standard input.
pub fn load<T: DeserializeOwned>(path: &Path, pointer: &str) -> Result<T> {
    let bytes = if path == "-" {
        std::io::read_to_string(std::io::stdin()).map(String::into_bytes)
    } else {
        std::fs::read(path)
    };
    let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes, pointer).with_context(|| path.display().to_string())
}

pub fn load_resources(path: &Path) -> Result<oci_spec::runtime::LinuxResources> {
    load(path, "/linux/resources")
}

fn parse<T: DeserializeOwned>(bytes: &[u8], pointer: &str) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut all: Value = serde_json::from_slice(bytes)?;
    let is_asked_for = |name: &str| {
        match name.strip_prefix(pointer).and_then(|name| all.pointer(name)) {
            // It asks for something even when empty, and so does each key of the other two.
            Some(Value::Object(_)) if name.ends_with("intelRdt") => true,
            Some(Value::Object(members)) if name.ends_with("netDevices") || name.ends_with("rdma") => {
                !members.is_empty()
            }
            value => value.is_some_and(|value| !is_blank(value)),
        }
    };
    if let Some(name) = REFUSED.iter().find(|name| is_asked_for(name)) {
        bail!("{} is not supported", name[1..].replace('/', "."));
    }
    drop_nulls(&mut all);
    // Only an error in the text knows its line.
    Ok(serde_json::from_value(all).or_else(|_| serde_json::from_slice(bytes))?)
}

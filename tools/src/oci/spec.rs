//! Reads config.json into the types of the oci-spec crate.
//!
//! That crate ignores properties that it does not know, and refuses some files that other runtimes accept. So the JSON is
//! checked for properties that we do not implement, and tidied, before the crate sees it.

use abi::capability::Caps;
use anyhow::{Context, Result, bail};
use oci_spec::runtime::{
    self, Hooks, Linux, LinuxCapabilities, LinuxNamespace, LinuxNamespaceType, LinuxResources, Mount,
    PosixRlimit, Root, User,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Properties that we do not implement. `cgroup::Resources` checks those of `linux.resources`.
const REFUSED: [&str; 6] = [
    "/process/scheduler",
    "/process/ioPriority",
    "/process/execCPUAffinity",
    "/linux/netDevices",
    "/linux/intelRdt",
    "/linux/memoryPolicy",
];

/// Properties that have no effect here, so that a value which oci-spec does not know must not be an error.
const IGNORED: [&str; 4] = [
    "/linux/seccomp/architectures",
    "/linux/seccomp/flags",
    "/linux/resources/devices",
    "/linux/resources/hugepageLimits",
];

/// Replaces oci-spec's type, which contains oci-spec's `Process`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    #[serde(default)]
    pub oci_version: String,
    pub hostname: Option<String>,
    pub domainname: Option<String>,
    pub hooks: Option<Hooks>,
    root: Option<Root>,
    mounts: Option<Vec<Mount>>,
    process: Option<Process>,
    annotations: Option<BTreeMap<String, String>>,
    linux: Option<Linux>,
}

/// Replaces oci-spec's type, which links a regex engine whose relocated tables take 0.3 MiB in every sandbox.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pub terminal: Option<bool>,
    pub console_size: Option<runtime::Box>,
    pub user: User,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub cwd: PathBuf,
    pub capabilities: Option<LinuxCapabilities>,
    pub rlimits: Option<Vec<PosixRlimit>>,
    pub no_new_privileges: Option<bool>,
    pub apparmor_profile: Option<String>,
    pub selinux_label: Option<String>,
    pub oom_score_adj: Option<i32>,
}

/// A config.json that has the parts that every container needs.
pub struct Config {
    pub spec: Spec,
    pub root: Root,
    pub process: Process,
    pub linux: Linux,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let mut spec: Spec = load(path, "")?;
        let missing = |name| format!("{}: missing field `{name}`", path.display());
        Ok(Self {
            root: spec
                .root
                .take()
                .filter(|root| *root.path() != *"")
                .with_context(|| missing("root.path"))?,
            process: spec.process.take().with_context(|| missing("process"))?,
            linux: spec.linux.take().with_context(|| missing("linux"))?,
            spec,
        })
    }

    pub fn annotations(&self) -> BTreeMap<String, String> {
        self.spec.annotations.clone().unwrap_or_default()
    }

    pub fn mounts(&self) -> &[Mount] {
        self.spec.mounts.as_deref().unwrap_or_default()
    }

    pub fn namespaces(&self) -> &[LinuxNamespace] {
        self.linux.namespaces().as_deref().unwrap_or_default()
    }

    pub fn namespace(&self, kind: LinuxNamespaceType) -> Option<&LinuxNamespace> {
        self.namespaces().iter().find(|namespace| namespace.typ() == kind)
    }

    /// By their dotted names, and in that order.
    pub fn sysctls(&self) -> BTreeMap<String, String> {
        let dotted = |name: String| match name.chars().find(|it| matches!(it, '.' | '/')) {
            Some('/') => crate::plan::swap_separators(&name),
            _ => name,
        };
        self.linux.sysctl().clone().into_iter().flatten().map(|(name, value)| (dotted(name), value)).collect()
    }
}

/// The namespace to join, or `None` for a new one.
pub fn joined_path(namespace: &LinuxNamespace) -> Option<&Path> {
    namespace.path().as_deref().filter(|path| *path != "")
}

/// A mount's source on the host.
pub fn source_of(bundle: &Path, mount: &Mount) -> PathBuf {
    bundle.join(mount.source().as_deref().unwrap_or("".as_ref()))
}

pub fn load_process(path: &Path) -> Result<Process> {
    load(path, "/process")
}

pub fn load_resources(path: &Path) -> Result<LinuxResources> {
    load(path, "/linux/resources")
}

/// Reads a file that holds the part of a config.json at the JSON pointer `part`. The path `-` is standard input.
fn load<T: DeserializeOwned>(path: &Path, part: &str) -> Result<T> {
    let bytes = if path == "-" {
        std::io::read_to_string(std::io::stdin()).map(String::into_bytes)
    } else {
        std::fs::read(path)
    };
    let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes, part).with_context(|| path.display().to_string())
}

fn parse<T: DeserializeOwned>(bytes: &[u8], part: &str) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let nest = |inner, key: &str| json!({key: inner});
    let mut config =
        part.rsplit('/').filter(|key| !key.is_empty()).fold(serde_json::from_slice(bytes)?, nest);
    drop_nulls(&mut config);
    check_refused(&mut config)?;
    tidy(&mut config);
    serde_json::from_value(config.pointer_mut(part).map(Value::take).unwrap_or_default()).map_err(|error| {
        // Only an error from the text has a line number, but the text was not tidied and may fail earlier.
        let with_line = serde_json::from_slice::<T>(bytes).err();
        with_line.filter(|it| it.to_string().starts_with(&error.to_string())).unwrap_or(error).into()
    })
}

fn remove(config: &mut Value, pointer: &str) -> Option<Value> {
    let (parent, key) = pointer.rsplit_once('/')?;
    config.pointer_mut(parent)?.as_object_mut()?.remove(key)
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

/// Fails if a refused property asks for something, and otherwise removes them all.
fn check_refused(config: &mut Value) -> Result<()> {
    for pointer in REFUSED {
        let is_asked_for = match (pointer, remove(config, pointer)) {
            // An empty intelRdt asks for the default class, and an empty entry of netDevices for a device.
            ("/linux/intelRdt", Some(Value::Object(_))) => true,
            ("/linux/netDevices", Some(Value::Object(devices))) => !devices.is_empty(),
            (_, value) => value.is_some_and(|value| !is_blank(&value)),
        };
        if is_asked_for {
            bail!("{} is not supported", pointer[1..].replace('/', "."));
        }
    }
    Ok(())
}

fn items<'a>(value: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}

fn set_default(object: &mut Value, key: &str, default: Value) {
    object.as_object_mut().map(|members| members.entry(key).or_insert(default));
}

/// Makes oci-spec accept what runtimes in Go do, which give every missing property its zero value.
fn tidy(config: &mut Value) {
    IGNORED.iter().for_each(|pointer| _ = remove(config, pointer));
    for pointer in ["/linux/seccomp", "/linux/personality"] {
        if config.pointer(pointer).is_some_and(is_blank) {
            remove(config, pointer);
        }
    }
    set_default(config, "linux", json!({}));
    config.pointer_mut("/process").into_iter().for_each(|process| set_default(process, "user", json!({})));
    items(config, "/linux/devices").for_each(|device| set_default(device, "type", json!("c")));
    let conditions = items(config, "/linux/seccomp/syscalls").flat_map(|rule| items(rule, "/args"));
    conditions.for_each(|condition| set_default(condition, "value", json!(0)));

    // The specification asks for a warning, not a failure, on a capability that the kernel lacks.
    let is_usable = |name: &Value| {
        let unknown =
            name.as_str().filter(|name| name.strip_prefix("CAP_").and_then(Caps::from_name).is_none());
        unknown.inspect(|name| log::warn!("ignoring the unknown capability {name}")).is_none()
    };
    let sets = config.pointer_mut("/process/capabilities").and_then(Value::as_object_mut);
    sets.into_iter()
        .flatten()
        .filter_map(|(_, set)| set.as_array_mut())
        .for_each(|set| set.retain(is_usable));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_other_runtimes_accept_is_read() {
        let config = json!({
            "process": {"cwd": "/", "scheduler": {}, "capabilities": {"bounding": ["CAP_KILL", "CAP_NEW"], "ambient": null}},
            "windows": {"layerFolders": 7},
            "linux": {
                "personality": {"domain": ""},
                "devices": [{"path": "/dev/null"}],
                "resources": {"devices": [{"allow": false, "type": ""}]},
                "seccomp": {
                    "defaultAction": "SCMP_ACT_ALLOW",
                    "architectures": ["SCMP_ARCH_LOONGARCH64"],
                    "syscalls": [{"names": ["kill"], "action": "SCMP_ACT_LOG", "args": [{"index": 1, "op": "SCMP_CMP_EQ"}]}],
                },
            },
        });
        let spec: Spec = parse(config.to_string().as_bytes(), "").unwrap();
        assert_eq!(json!(spec.process.unwrap().capabilities), json!({"bounding": ["CAP_KILL"]}));
        assert_eq!(json!(spec.linux)["seccomp"]["syscalls"][0]["args"][0]["value"], 0);
        // oci-spec's own default has namespaces and masked paths.
        assert_eq!(json!(parse::<Spec>(b"{}", "").unwrap().linux), json!({}));
    }

    #[test]
    fn an_error_has_its_line_unless_that_would_name_another_cause() {
        let error = |text: &str| parse::<Process>(text.as_bytes(), "/process").unwrap_err().to_string();
        assert!(error("{\"cwd\": \"/\",\n\"args\": 7}").contains("expected a sequence at line 2"));
        assert!(error(r#"{"scheduler": {}, "cwd": 7}"#).starts_with("invalid type: integer `7`"));
        assert_eq!(error(r#"{"ioPriority": {"priority": 1}}"#), "process.ioPriority is not supported");
    }
}

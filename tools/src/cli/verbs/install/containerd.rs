//! containerd's config.toml, of any version.

use super::NAME;
use anyhow::{Context, Result, bail};
use std::path::Path;
use toml_edit::{DocumentMut, Item, Table, TableLike, value};

const SHIM: &str = "containerd-shim-cloison-v1";
const OWN_TYPE: &str = "io.containerd.cloison.v1";
const RUNC_TYPE: &str = "io.containerd.runc.v2";

/// Returns a table, which is created if it is missing. It gets no heading until it has a value.
fn table<'a>(parent: &'a mut dyn TableLike, name: &str) -> Result<&'a mut dyn TableLike> {
    if !parent.contains_key(name) {
        let mut table = Table::new();
        table.set_implicit(true);
        parent.insert(name, Item::Table(table));
    }
    parent.get_mut(name).and_then(Item::as_table_like_mut).with_context(|| format!("{name} is not a table"))
}

/// Sets a string. A value that is right already keeps its formatting.
fn set(table: &mut dyn TableLike, name: &str, text: &str) {
    if table.get(name).and_then(Item::as_str) != Some(text) {
        table.insert(name, value(text));
    }
}

pub fn edit(text: &str, binary: &str) -> Result<Option<String>> {
    let mut config: DocumentMut = text.parse()?;
    let before = config.to_string();
    if config.is_empty() {
        config["version"] = value(2);
    }
    let plugin = match config.get("version").map(Item::as_integer) {
        None | Some(Some(1)) => "cri",
        Some(Some(2)) => "io.containerd.grpc.v1.cri",
        Some(Some(3 | 4)) => "io.containerd.cri.v1.runtime",
        _ => bail!("its version is not one that cloison knows"),
    };
    let disabled = config.get("disabled_plugins").and_then(Item::as_array);
    if disabled
        .into_iter()
        .flatten()
        .any(|name| matches!(name.as_str(), Some("cri" | "io.containerd.grpc.v1.cri")))
    {
        log::warn!("disabled_plugins lists the CRI, which Kubernetes needs");
    }
    let path = ["plugins", plugin, "containerd", "runtimes"];
    let runtimes = path.into_iter().try_fold(config.as_table_mut() as &mut dyn TableLike, table)?;
    // A list of runtimes replaces the built-in one.
    if runtimes.is_empty() {
        set(table(runtimes, "runc")?, "runtime_type", RUNC_TYPE);
    }
    let systemd = runtimes.get("runc").and_then(|runc| runc.get("options")?.get("SystemdCgroup")?.as_bool());
    let (own, shim) = (table(runtimes, NAME)?, Path::new(binary).with_file_name(SHIM));
    if shim.exists() {
        set(own, "runtime_type", OWN_TYPE);
        set(own, "runtime_path", &shim.to_string_lossy());
    } else {
        set(own, "runtime_type", RUNC_TYPE);
        own.remove("runtime_path");
        let options = table(own, "options")?;
        set(options, "BinaryName", binary);
        if let Some(systemd) = systemd.filter(|_| !options.contains_key("SystemdCgroup")) {
            options.insert("SystemdCgroup", value(systemd));
        }
    }
    if !own.contains_key("pod_annotations") {
        own.insert("pod_annotations", value(toml_edit::Array::from_iter(["dev.cloison.*"])));
    }
    Ok(Some(config.to_string()).filter(|after| *after != before))
}

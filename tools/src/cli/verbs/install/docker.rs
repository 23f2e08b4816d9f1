//! Docker's daemon.json.

use super::NAME;
use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Value, json};

pub fn edit(text: &str, binary: &str) -> Result<Option<String>> {
    let mut config = if text.trim().is_empty() { json!({}) } else { serde_json::from_str(text)? };
    let mut place = &mut config;
    for name in ["runtimes", NAME, "path"] {
        if place.is_null() {
            *place = json!({});
        }
        let members =
            place.as_object_mut().with_context(|| format!("expected an object to hold \"{name}\""))?;
        place = members.entry(name).or_insert(Value::Null);
    }
    if std::mem::replace(place, binary.into()) == binary {
        return Ok(None);
    }
    let mut indents =
        text.lines().map(|line| &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]);
    let formatter =
        PrettyFormatter::with_indent(indents.find(|it| !it.is_empty()).unwrap_or("  ").as_bytes());
    let mut bytes = Vec::new();
    config.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))?;
    Ok(Some(String::from_utf8(bytes)? + "\n"))
}

//! Turns a kernel's messages into the lines that the SDKs read.

use super::jupyter::Message;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use std::collections::BTreeMap;
use std::io::Result;

/// The SDKs' names for media types.
const FORMATS: [(&str, &str); 12] = [
    ("text", "text/plain"),
    ("html", "text/html"),
    ("markdown", "text/markdown"),
    ("svg", "image/svg+xml"),
    ("png", "image/png"),
    ("jpeg", "image/jpeg"),
    ("pdf", "application/pdf"),
    ("latex", "text/latex"),
    ("json", "application/json"),
    ("javascript", "application/javascript"),
    ("data", "e2b/data"),
    ("chart", "e2b/chart"),
];

/// The values stay text, since a tree of them would take many times the memory.
type Bundle = BTreeMap<String, Box<RawValue>>;

/// The fields of all the messages that matter here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Content {
    name: String,
    text: String,
    data: Bundle,
    ename: String,
    evalue: String,
    traceback: Vec<String>,
    execution_count: Option<u64>,
    execution_state: String,
}

pub enum Output {
    Line(Bytes),
    /// The kernel has published all of the cell's output.
    Idle,
    Other,
}

/// One line of ASCII. Python's SDK also ends a line at U+2028 and its kin.
pub fn line(value: &impl Serialize) -> Bytes {
    let mut line = String::new();
    for character in serde_json::to_string(value).unwrap_or_default().chars() {
        match character {
            '\n' | '\r' => line.push(' '),
            _ if character.is_ascii() => line.push(character),
            _ => line.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}"))),
        }
    }
    (line + "\n").into()
}

pub fn error(name: &str, value: &str, traceback: &str) -> Bytes {
    line(&json!({"type": "error", "name": name, "value": value, "traceback": traceback}))
}

/// As E2B does, this takes the quotes off the `repr` of a string.
fn unquoted(text: &str) -> &str {
    ['\'', '"'].iter().find_map(|quote| text.strip_prefix(*quote)?.strip_suffix(*quote)).unwrap_or(text)
}

fn result(mut data: Bundle, is_main: bool) -> Result<Bytes> {
    let mut fields =
        BTreeMap::from_iter(FORMATS.iter().filter_map(|(name, kind)| Some((*name, data.remove(*kind)?))));
    if let Some(text) = fields.get_mut("text") {
        *text = to_raw_value(unquoted(&serde_json::from_str::<String>(text.get())?))?;
    }
    fields.extend([("type", to_raw_value("result")?), ("is_main_result", to_raw_value(&is_main)?)]);
    fields.insert("extra", to_raw_value(&data)?);
    Ok(line(&fields))
}

pub fn of(message: &Message) -> Result<Output> {
    let content = || serde_json::from_slice::<Content>(&message.content);
    Ok(Output::Line(match message.kind.as_str() {
        "status" if content()?.execution_state == "idle" => return Ok(Output::Idle),
        "stream" => {
            let Content { name, text, .. } = content()?;
            let kind = if name == "stderr" { "stderr" } else { "stdout" };
            let nanoseconds = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            line(&json!({"type": kind, "text": text, "timestamp": nanoseconds}))
        }
        "display_data" => result(content()?.data, false)?,
        "execute_result" => result(content()?.data, true)?,
        "error" => content().map(|it| error(&it.ename, &it.evalue, &it.traceback.join("\n")))?,
        "execute_input" => {
            line(&json!({"type": "number_of_executions", "execution_count": content()?.execution_count}))
        }
        _ => return Ok(Output::Other),
    }))
}

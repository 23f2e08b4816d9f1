//! The server's log: a line of JSON on standard error for each event.

use crate::text::{escape_json, now};
use serde_json::{Value, json};
use std::io::Write;

pub fn info(message: &str, fields: Value) {
    write("info", message, fields)
}

/// Those of `fields` that are null are left out.
pub fn write(level: &str, message: &str, fields: Value) {
    let mut record = json!({"time": now(), "level": level, "msg": message});
    if let (Some(record), Value::Object(fields)) = (record.as_object_mut(), fields) {
        record.extend(fields.into_iter().filter(|(_, value)| !value.is_null()));
    }
    // There is nowhere to report a failure to write the log.
    let _ = std::io::stderr().write_all((escape_json(&record.to_string()) + "\n").as_bytes());
}

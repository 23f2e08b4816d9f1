//! `cloison reviews`

use super::output::{print, print_table};
use crate::failure::Failure;
use crate::policy::values::Name;
use crate::review::{self, Review};
use crate::text::escape_json;
use anyhow::Result;
use serde_json::{Value, json};

const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print them as JSON
    #[arg(long)]
    json: bool,
}

/// A review that cannot be read is listed all the same, so that it can be discarded.
fn describe(name: &Name) -> Value {
    let warn = |error: anyhow::Error| {
        log::warn!("{}", Failure::from(error.context(format!("the review {}", name.0))))
    };
    let review = Review::open_unmigrated(name).map_err(warn).ok();
    let (is_in_use, time) =
        (review.as_ref().map(Review::is_in_use), review.as_ref().and_then(Review::last_run));
    let count = || anyhow::Ok(Review::open(name)?.changes()?.items()?.len());
    json!({
        "name": name.0,
        "workspace": review.as_ref().map(|review| review.workspace().to_string_lossy()),
        "changes": review.as_ref().and_then(|_| count().map_err(warn).ok()),
        "in_use": is_in_use,
        "last_run": time.map(|time| humantime::format_rfc3339_seconds(time).to_string()),
    })
}

pub fn run(Arguments { json }: Arguments) -> Result<u8> {
    review::bypass_own_modes();
    let reviews: Vec<_> = review::names()?.iter().map(describe).collect();
    if json {
        return print(escape_json(&format!("{:#}", json!({"version": JSON_VERSION, "reviews": reviews}))));
    }
    let cell = |value: &Value| match value {
        Value::Null => "?".into(),
        Value::Bool(is_in_use) => if *is_in_use { "in use" } else { "waiting" }.into(),
        Value::String(text) => text.clone(),
        number => number.to_string(),
    };
    let row =
        |review: &Value| ["name", "in_use", "changes", "last_run", "workspace"].map(|key| cell(&review[key]));
    print_table(["NAME", "STATUS", "FILES", "LAST RUN", "WORKSPACE"], reviews.iter().map(row))
}

//! A policy's values in serde formats. Each that has a syntax of its own is a string, spelled as in a flag.

use super::network::Publication;
use super::user::UserSpec;
use super::values::{self, Glob, Name, Variable};
use client::Bytes;
use gofer::net::{Rule, Secret};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::time::Duration;

/// Stands for a value, or for an `Option` or a `Vec` of values, in `#[serde(with = "serialize")]`.
pub trait AsText: Sized {
    type Text: Serialize + for<'de> Deserialize<'de>;

    fn to_text(&self) -> Self::Text;
    fn from_text(text: Self::Text) -> Result<Self, String>;
}

pub fn serialize<S: Serializer>(value: &impl AsText, serializer: S) -> Result<S::Ok, S::Error> {
    value.to_text().serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>, T: AsText>(deserializer: D) -> Result<T, D::Error> {
    T::from_text(Deserialize::deserialize(deserializer)?).map_err(D::Error::custom)
}

impl<T: AsText> AsText for Option<T> {
    type Text = Option<T::Text>;

    fn to_text(&self) -> Self::Text {
        self.as_ref().map(T::to_text)
    }

    fn from_text(text: Self::Text) -> Result<Self, String> {
        text.map(T::from_text).transpose()
    }
}

impl<T: AsText> AsText for Vec<T> {
    type Text = Vec<T::Text>;

    fn to_text(&self) -> Self::Text {
        self.iter().map(T::to_text).collect()
    }

    fn from_text(text: Self::Text) -> Result<Self, String> {
        text.into_iter().map(T::from_text).collect()
    }
}

macro_rules! as_string {
    ($type:ty, $format:expr, $parse:expr) => {
        impl AsText for $type {
            type Text = String;

            fn to_text(&self) -> String {
                $format(self)
            }

            fn from_text(text: String) -> Result<Self, String> {
                $parse(&text).map_err(|error| format!("invalid value {text:?}: {error}"))
            }
        }
    };
}

as_string!(Glob, |it: &Glob| it.text.clone(), str::parse);
as_string!(Name, |it: &Name| it.0.clone(), str::parse);
as_string!(UserSpec, UserSpec::to_string, str::parse);
as_string!(Rule, Rule::to_string, str::parse);
as_string!(Secret, |it: &Secret| format!("{}@{}", it.name, it.rule), str::parse);
as_string!(Publication, |it: &Publication| format!("{}:{}", it.address, it.port), str::parse);
as_string!(Duration, |it: &Duration| humantime::format_duration(*it).to_string(), values::parse_duration);

impl AsText for Variable {
    type Text = Bytes;

    fn to_text(&self) -> Bytes {
        let mut text = self.name.clone();
        text.extend(self.value.iter().flat_map(|value| ["=".as_ref(), value.as_os_str()]));
        text.into()
    }

    fn from_text(text: Bytes) -> Result<Self, String> {
        Ok(Self::parse(text.as_os_str().into())?)
    }
}

#[cfg(test)]
mod tests {
    use crate::policy::{KEYS, Policy};
    use serde_json::{Value, json};

    #[test]
    fn every_key_survives_a_round_trip() {
        let all = json!({
            "workspace": "/w", "ro": [{"source": "/a", "target": "/b"}], "rw": [{"source": "/c", "target": null}],
            "with": ["rust", "go"], "env": ["A", "B=", "C=d=e", [68, 61, 255]], "user": "1:staff", "rootfs": "/r",
            "no-workspace": true, "workdir": "/d", "image": "debian:12", "entrypoint": "", "disk": 1 << 30,
            "hide": ["~/x", "!*.y"], "protect": ["/z/"], "writable-git": true, "review": true, "scope": ["src"],
            "timeout": "1h 30m 5ms", "detach": true, "name": "box", "audit": "/log", "audit-limit": 1 << 20,
            "task-id": "t", "memory": 1 << 30, "cpus": 0.5, "pids": 9,
            "allow-host": ["*.example.com:443", "10.0.0.0/8", "[2001:db8::1]:80", "2001:db8::/32"], "network": "open",
            "publish": ["127.0.0.1:8080:80", "[::1]:81:82"], "secret": ["KEY@example.com:8443"],
            "file": "/p.toml", "digest": "00",
        });
        assert!(KEYS.iter().all(|key| *key == "version" || all.get(key).is_some()));
        let policy: Policy = serde_json::from_value(all.clone()).unwrap();
        policy.validate().unwrap();
        assert_eq!(serde_json::to_value(policy).unwrap(), all);
    }

    #[test]
    fn what_a_flag_would_refuse_is_refused() {
        let error = |value: Value| {
            let read = serde_json::from_value::<Policy>(value).map_err(anyhow::Error::from);
            read.and_then(|policy| policy.validate()).unwrap_err().to_string()
        };
        for (value, cause) in [
            (json!({"hidden": []}), "unknown field `hidden`"),
            (json!({"name": "../up"}), "invalid value \"../up\""),
            (json!({"timeout": "0s"}), "expected a time"),
            (json!({"env": ["=1"]}), "a variable needs a name"),
            (json!({"memory": 5}), "memory: expected a size"),
            (json!({"cpus": -1}), "cpus: expected a number"),
            (json!({"pids": 0}), "pids: expected a whole number"),
            (json!({"user": "4294967295"}), "expected numbers"),
            (json!({"ro": [{"source": "/a", "target": "b"}]}), "ro: the destination"),
            (json!({"rw": [{"source": "/a", "target": "/b/.."}]}), "rw: the destination"),
        ] {
            assert!(error(value.clone()).contains(cause), "{value}: {}", error(value.clone()));
        }
    }
}

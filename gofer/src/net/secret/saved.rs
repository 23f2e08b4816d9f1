//! What guests have seen of their secrets, which a restored sandbox must go on honouring.

use super::{Error, PLACEHOLDER_PREFIX};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::collections::BTreeMap;

/// It has no value, nor the key of an authority. It may be a stranger's, so the gofer shows it only to the guest: no
/// connection to the outside trusts any of it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SavedSecrets {
    /// The certificates of the sandbox's authorities, oldest first. A restore that adds a host needs another.
    pub authorities: Vec<Der>,
    /// By the variable's name.
    pub(super) placeholders: BTreeMap<String, String>,
    pub(super) hosts: BTreeMap<String, Identity>,
}

/// What the gofer presents to a guest as a host's.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Identity {
    pub certificate: Der,
    /// In PKCS #8.
    pub key: Der,
}

/// In JSON it is Base64.
#[derive(Clone)]
pub struct Der(pub Vec<u8>);

impl Serialize for Der {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Der {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

impl SavedSecrets {
    /// A placeholder that were ordinary text would have the value put in its place.
    pub(super) fn check(&self) -> Result<(), Error> {
        let is_valid = |placeholder: &String| {
            let random = placeholder.strip_prefix(PLACEHOLDER_PREFIX).unwrap_or_default();
            random.len() == 32 && random.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let distinct = std::collections::BTreeSet::from_iter(self.placeholders.values());
        if distinct.len() == self.placeholders.len() && distinct.into_iter().all(is_valid) {
            Ok(())
        } else {
            Err("the snapshot has a placeholder that is not valid".into())
        }
    }
}

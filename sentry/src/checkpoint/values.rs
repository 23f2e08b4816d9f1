//! How records hold Linux's structures, sets of flags and spans of time.

use super::{Result, damaged};
use bitflags::Flags;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A structure of Linux's ABI, as its bytes.
pub struct Wire<T>(pub T);

impl<T: IntoBytes + Immutable> Serialize for Wire<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_bytes())
    }
}

impl<'de, T: FromBytes> Deserialize<'de> for Wire<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
        T::read_from_bytes(&bytes).map(Self).map_err(|_| D::Error::custom("a structure has the wrong size"))
    }
}

/// A value as the text that it is usually written as, such as an IP address.
pub struct Text<T>(pub T);

impl<T: std::fmt::Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.to_string())
    }
}

impl<'de, T: std::str::FromStr<Err: std::fmt::Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(D::Error::custom)
    }
}

/// For flags whose numbers are not Linux's: their names, joined by `|`.
pub fn flag_names<T: Flags>(flags: T) -> String {
    Vec::from_iter(flags.iter_names().map(|(name, _)| name)).join("|")
}

pub fn parse_flags<T: Flags>(names: &str) -> Result<T> {
    bitflags::parser::from_str_strict(names).map_err(|_| damaged("it has an unknown flag"))
}

/// For time that has been used, where a sum of any such values must not overflow a `Duration`.
pub fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

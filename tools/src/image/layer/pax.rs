//! The records of a PAX extended header.

use crate::image::limits;
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;

const INVALID: &str = "the tar has an invalid PAX header";

#[derive(Default)]
pub struct Pax {
    pub path: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub mtime: Option<(i64, u32)>,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    pub sparse_name: Option<Vec<u8>>,
    pub sparse_size: Option<u64>,
    /// Offsets and lengths, in GNU's sparse formats 0.0 and 0.1.
    pub sparse_map: Vec<u64>,
    /// GNU's sparse format 1.0.
    pub has_map_in_contents: bool,
}

impl Pax {
    /// Each record is `LENGTH KEY=VALUE\n`, where the length counts all of it.
    pub fn parse(mut records: &[u8]) -> Result<Self> {
        let mut pax = Self::default();
        while !records.is_empty() {
            let (digits, _) = split(records, b' ').context(INVALID)?;
            let (record, rest) = records.split_at_checked(decimal(digits)? as usize).context(INVALID)?;
            let pair = record.get(digits.len() + 1..).and_then(|pair| pair.strip_suffix(b"\n"));
            let (key, value) = pair.and_then(|pair| split(pair, b'=')).context(INVALID)?;
            pax.set(key, value)?;
            records = rest;
        }
        let size: usize = pax.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum();
        let most = limits::XATTRS_SIZE;
        ensure!(size <= most, "a file has more than {} KiB of extended attributes", most >> 10);
        Ok(pax)
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            let is_valid = name.len() <= limits::NAME && !name.contains(&0);
            ensure!(is_valid, "the name of an extended attribute is invalid");
            self.xattrs.insert(name.into(), value.into());
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.into()),
            b"linkpath" => self.link = Some(value.into()),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(decimal(value)?),
            b"gid" => self.gid = Some(decimal(value)?),
            b"mtime" => self.mtime = Some(time(value).context(INVALID)?),
            b"GNU.sparse.name" => self.sparse_name = Some(value.into()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_size = Some(decimal(value)?),
            b"GNU.sparse.major" => self.has_map_in_contents = value == b"1",
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|byte| *byte == b',') {
                    self.sparse_map.push(decimal(number)?);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|byte| *byte == separator).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

pub fn decimal(digits: &[u8]) -> Result<u64> {
    str::from_utf8(digits).ok().and_then(|text| text.parse().ok()).context(INVALID)
}

fn time(value: &[u8]) -> Option<(i64, u32)> {
    let (whole, fraction) = split(value, b'.').unwrap_or((value, b""));
    let seconds: i64 = str::from_utf8(whole).ok()?.parse().ok()?;
    let mut digits = fraction.iter().chain(&[b'0'; 9]).take(9);
    let nanoseconds = digits.try_fold(0, |sum, digit| Some(sum * 10 + char::from(*digit).to_digit(10)?))?;
    if whole.starts_with(b"-") && nanoseconds > 0 {
        Some((seconds.checked_sub(1)?, 1_000_000_000 - nanoseconds))
    } else {
        Some((seconds, nanoseconds))
    }
}

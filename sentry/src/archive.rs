//! The entries of a tar stream, with no I/O, so that the Sentry can stream them without blocking.
//!
//! It reads the v7, ustar, GNU and pax formats. It writes GNU's headers and long names, and pax records for extended
//! attributes and fractions of a second.

use abi::file::{DeviceId, FileKind, PATH_MAX};
use abi::time::Timespec;
use tar::{EntryType, Header};

pub const BLOCK: usize = 512;
/// What follows the last entry.
pub const END: [u8; 2 * BLOCK] = [0; 2 * BLOCK];
/// The most bytes of long names and pax records that one entry may have.
pub const MAX_EXTENSIONS: u64 = 1 << 20;
const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";
const DAMAGED: Malformed = Malformed("this is not a tar archive, or it is damaged");
const SPARSE: Malformed = Malformed("sparse tar entries are not supported");

/// Why a stream cannot be read.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl std::fmt::Display for Malformed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Malformed {}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// This many bytes follow the entry, and then their `padding`.
    Regular(u64),
    Directory,
    Symlink(Vec<u8>),
    /// Another name for the earlier entry that has this path.
    HardLink(Vec<u8>),
    /// A FIFO or a device.
    Special(FileKind, DeviceId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// A decoded one is relative, and has no empty, `.` or `..` component. It is empty for the archive's own top.
    pub path: Vec<u8>,
    pub kind: Kind,
    /// The low twelve bits of `st_mode`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Timespec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// How many zeros follow this much data.
pub fn padding(size: u64) -> usize {
    (size.wrapping_neg() % BLOCK as u64) as usize
}

/// `parent/name`, or the one of them that is not empty.
pub fn join(parent: &[u8], name: &[u8]) -> Vec<u8> {
    [parent, if parent.is_empty() || name.is_empty() { b"" } else { b"/" }, name].concat()
}

/// Whether a decoded path lies below another.
pub fn is_below(path: &[u8], directory: &[u8]) -> bool {
    path.strip_prefix(directory).is_some_and(|rest| rest.starts_with(b"/"))
}

/// A header of a file that is root's, with as much of the name as fits.
fn new_header(kind: EntryType, name: &[u8], size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.as_old_mut().name.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn put_extension(out: &mut Vec<u8>, kind: EntryType, name: &[u8], data: &[u8]) {
    let mut header = new_header(kind, name, data.len() as u64);
    header.set_cksum();
    out.extend([header.as_bytes(), data, &END[..padding(data.len() as u64)]].concat());
}

fn put_record(out: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    // The length counts its own digits.
    let rest = key.len() + value.len() + 3;
    let length = rest + (rest + rest.to_string().len()).to_string().len();
    out.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
}

impl Entry {
    /// An entry of root's from the start of 1970.
    pub fn new(path: impl Into<Vec<u8>>, kind: Kind, mode: u32) -> Self {
        Self {
            path: path.into(),
            kind,
            mode,
            uid: 0,
            gid: 0,
            modified: Timespec::default(),
            xattrs: Vec::new(),
        }
    }

    /// How many bytes of data follow it.
    pub fn size(&self) -> u64 {
        if let Kind::Regular(size) = self.kind { size } else { 0 }
    }

    /// The blocks that come before the data.
    pub fn encode(&self) -> Vec<u8> {
        let (mut out, mut records) = (Vec::with_capacity(BLOCK), Vec::new());
        match self.modified {
            Timespec { seconds: seconds @ ..0, .. } => {
                put_record(&mut records, b"mtime", seconds.to_string().as_bytes())
            }
            Timespec { nanos: 0, .. } => {}
            Timespec { seconds, nanos } => {
                put_record(&mut records, b"mtime", format!("{seconds}.{nanos:09}").as_bytes())
            }
        }
        for (name, value) in &self.xattrs {
            // A record's key ends at its first `=`. GNU tar escapes that in the same way.
            let name = name.split(|byte| *byte == b'=').collect::<Vec<_>>().join(&b"%3D"[..]);
            put_record(&mut records, &[XATTR_PREFIX, &name].concat(), value);
        }
        if !records.is_empty() {
            put_extension(&mut out, EntryType::XHeader, b"PaxHeader", &records);
        }
        let (kind, target): (_, &[u8]) = match &self.kind {
            Kind::Regular(_) => (EntryType::Regular, b""),
            Kind::Directory => (EntryType::Directory, b""),
            Kind::Symlink(target) => (EntryType::Symlink, target),
            Kind::HardLink(target) => (EntryType::Link, target),
            Kind::Special(FileKind::CharDevice, _) => (EntryType::Char, b""),
            Kind::Special(FileKind::BlockDevice, _) => (EntryType::Block, b""),
            Kind::Special(..) => (EntryType::Fifo, b""),
        };
        let path = [&self.path[..], if kind.is_dir() { b"/" } else { b"" }].concat();
        let mut header = new_header(kind, &path, self.size());
        for (kind, name) in [(EntryType::GNULongName, &path[..]), (EntryType::GNULongLink, target)] {
            if name.len() > header.as_old().name.len() {
                put_extension(&mut out, kind, b"././@LongLink", &[name, b"\0"].concat());
            }
        }
        header.as_old_mut().linkname.iter_mut().zip(target).for_each(|(to, from)| *to = *from);
        header.set_mode(self.mode);
        header.set_uid(self.uid.into());
        header.set_gid(self.gid.into());
        header.set_mtime(self.modified.seconds.max(0) as u64);
        if let (Kind::Special(_, device), Some(header)) = (&self.kind, header.as_gnu_mut()) {
            header.set_device_major(device.major);
            header.set_device_minor(device.minor);
        }
        header.set_cksum();
        out.extend(header.as_bytes());
        out
    }
}

/// What a header block turned out to be.
pub enum Decoded {
    End,
    /// Pass this many of the next bytes to `Decoder::extend`, and then the next block to `Decoder::header`.
    Extension(usize),
    Entry(Entry),
}

/// Holds what extensions have said about the entry that follows them.
#[derive(Default)]
pub struct Decoder {
    /// The type and size of the extension whose data comes next.
    awaited: Option<(EntryType, usize)>,
    extension_bytes: u64,
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
    size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    modified: Option<Timespec>,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Whether a block has the checksum of a header.
pub fn is_header(block: &[u8; BLOCK]) -> bool {
    let sum = block[..148].iter().chain(b"        ").chain(&block[156..]).map(|byte| u32::from(*byte)).sum();
    Header::from_byte_slice(block).cksum().is_ok_and(|stored| stored == sum)
}

fn number<T: std::str::FromStr>(text: &[u8]) -> Result<T, Malformed> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(DAMAGED)
}

fn split_once(bytes: &[u8], at: u8) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|byte| *byte == at).map(|index| (&bytes[..index], &bytes[index + 1..]))
}

fn time(text: &[u8]) -> Result<Timespec, Malformed> {
    let (seconds, fraction) = split_once(text, b'.').unwrap_or((text, b""));
    let digits: Vec<_> = fraction.iter().chain(&[b'0'; 9]).take(9).copied().collect();
    let nanos = if text.starts_with(b"-") { 0 } else { number::<u32>(&digits)?.into() };
    Ok(Timespec { seconds: number(seconds)?, nanos })
}

fn checked(name: &[u8]) -> Result<&[u8], Malformed> {
    let is_valid = name.len() < PATH_MAX && !name.contains(&0);
    is_valid.then_some(name).ok_or(Malformed("a name in the archive is too long, or has a NUL"))
}

fn relative(path: &[u8]) -> Result<Vec<u8>, Malformed> {
    let names = checked(path)?.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let names: Vec<_> = names.collect();
    let goes_up = names.contains(&&b".."[..]);
    if goes_up { Err(Malformed("a name in the archive has \"..\"")) } else { Ok(names.join(&b'/')) }
}

impl Decoder {
    pub fn header(&mut self, block: &[u8; BLOCK]) -> Result<Decoded, Malformed> {
        if block[..] == END[..BLOCK] {
            return self.finish().map(|()| Decoded::End);
        }
        let header = is_header(block).then(|| Header::from_byte_slice(block)).ok_or(DAMAGED)?;
        let (kind, size) = (header.entry_type(), header.entry_size().or(Err(DAMAGED))?);
        if matches!(
            kind,
            EntryType::GNULongName | EntryType::GNULongLink | EntryType::XHeader | EntryType::XGlobalHeader
        ) {
            self.extension_bytes = self.extension_bytes.saturating_add(size).saturating_add(BLOCK as u64);
            if self.extension_bytes > MAX_EXTENSIONS {
                return Err(Malformed("an entry in the archive has more than 1 MiB of headers"));
            }
            self.awaited = Some((kind, size as usize));
            return Ok(Decoded::Extension(size as usize + padding(size)));
        }
        std::mem::take(self).entry(header, size).map(Decoded::Entry)
    }

    /// Checks that the stream may end here.
    pub fn finish(&self) -> Result<(), Malformed> {
        if self.path.is_some() || self.target.is_some() { Err(DAMAGED) } else { Ok(()) }
    }

    pub fn extend(&mut self, data: &[u8]) -> Result<(), Malformed> {
        let (kind, size) = self.awaited.take().ok_or(DAMAGED)?;
        let mut data = data.get(..size).ok_or(DAMAGED)?;
        let name = || Some(split_once(data, 0).map_or(data, |(name, _)| name).to_vec());
        match kind {
            EntryType::GNULongName => self.path = name(),
            EntryType::GNULongLink => self.target = name(),
            // A value may hold line feeds, so only its length tells where a record ends.
            EntryType::XHeader => {
                while let Some((digits, _)) = split_once(data, b' ') {
                    let (record, rest) = data.split_at_checked(number(digits)?).ok_or(DAMAGED)?;
                    let pair = record.get(digits.len() + 1..).and_then(|pair| pair.strip_suffix(b"\n"));
                    let (key, value) = pair.and_then(|pair| split_once(pair, b'=')).ok_or(DAMAGED)?;
                    self.record(key, value)?;
                    data = rest;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn record(&mut self, key: &[u8], value: &[u8]) -> Result<(), Malformed> {
        match key {
            b"path" => self.path = Some(value.into()),
            b"linkpath" => self.target = Some(value.into()),
            b"size" => self.size = Some(number(value)?),
            b"uid" => self.uid = Some(number(value)?),
            b"gid" => self.gid = Some(number(value)?),
            b"mtime" => self.modified = Some(time(value)?),
            _ if key.starts_with(b"GNU.sparse.") => return Err(SPARSE),
            _ => self.xattrs.extend(key.strip_prefix(XATTR_PREFIX).map(|name| (name.into(), value.into()))),
        }
        Ok(())
    }

    fn entry(self, header: &Header, size: u64) -> Result<Entry, Malformed> {
        let path = self.path.unwrap_or_else(|| header.path_bytes().into());
        let target = self.target.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
        let device = |kind| match (header.device_major(), header.device_minor()) {
            (Ok(Some(major)), Ok(Some(minor))) => Ok(Kind::Special(kind, DeviceId::new(major, minor))),
            _ => Err(DAMAGED),
        };
        let kind = match header.entry_type() {
            EntryType::Regular if path.ends_with(b"/") && size == 0 => Kind::Directory,
            EntryType::Regular | EntryType::Continuous => Kind::Regular(self.size.unwrap_or(size)),
            EntryType::Directory => Kind::Directory,
            EntryType::Symlink if target.is_empty() => return Err(DAMAGED),
            EntryType::Symlink => Kind::Symlink(checked(&target)?.into()),
            EntryType::Link => Kind::HardLink(relative(&target)?),
            EntryType::Char => device(FileKind::CharDevice)?,
            EntryType::Block => device(FileKind::BlockDevice)?,
            EntryType::Fifo => Kind::Special(FileKind::Fifo, DeviceId::default()),
            EntryType::GNUSparse => return Err(SPARSE),
            _ => return Err(Malformed("an entry in the archive has an unknown type")),
        };
        // Some programs leave a field blank for zero.
        let field = |value: std::io::Result<u64>, raw: &[u8]| {
            if raw.iter().all(|byte| matches!(byte, 0 | b' ')) { Ok(0) } else { value.or(Err(DAMAGED)) }
        };
        let id = |id: u64| u32::try_from(id).ok().filter(|id| *id != u32::MAX).ok_or(DAMAGED);
        let raw = header.as_old();
        Ok(Entry {
            path: relative(&path)?,
            kind,
            mode: field(header.mode().map(u64::from), &raw.mode)? as u32 & 0o7777,
            uid: id(self.uid.map_or_else(|| field(header.uid(), &raw.uid), Ok)?)?,
            gid: id(self.gid.map_or_else(|| field(header.gid(), &raw.gid), Ok)?)?,
            modified: match self.modified {
                Some(time) => time,
                None => Timespec { seconds: field(header.mtime(), &raw.mtime)? as i64, nanos: 0 },
            },
            xattrs: self.xattrs,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(mut bytes: &[u8]) -> Result<Option<Entry>, Malformed> {
        let mut decoder = Decoder::default();
        while let Some((block, rest)) = bytes.split_first_chunk() {
            match decoder.header(block)? {
                Decoded::End => break,
                Decoded::Entry(entry) => return Ok(Some(entry)),
                Decoded::Extension(size) => {
                    let (data, rest) = rest.split_at_checked(size).ok_or(DAMAGED)?;
                    decoder.extend(data)?;
                    bytes = rest;
                }
            }
        }
        Ok(None)
    }

    fn awkward(length: usize) -> Entry {
        Entry {
            uid: 4_000_000_000,
            modified: Timespec { seconds: 1 << 34, nanos: 1200 },
            xattrs: vec![
                (b"user.lines".into(), b"\n12 a=b\n".repeat(length)),
                (b"user.v".into(), vec![0; length]),
            ],
            ..Entry::new(b"a\n\xff".repeat(length), Kind::Symlink(vec![b'x'; length]), 0o4755)
        }
    }

    #[test]
    fn an_entry_is_read_as_it_was_written() {
        let kinds = [
            Kind::Regular(1 << 40),
            Kind::Directory,
            Kind::Special(FileKind::CharDevice, DeviceId::new(1, 3)),
        ];
        for entry in (1..1100).map(awkward).chain(kinds.map(|kind| Entry::new("a/b", kind, 0))) {
            assert_eq!(decode(&entry.encode()), Ok(Some(entry)));
        }
    }

    #[test]
    fn a_name_cannot_leave_the_top() {
        let path = |path: &str| Ok(decode(&Entry::new(path, Kind::Regular(1), 0).encode())?.unwrap().path);
        assert_eq!(path("/./a//.../b"), Ok::<_, Malformed>(b"a/.../b".into()));
        assert!(["..", "a/../b", "/../a", &"a/".repeat(2048)].iter().all(|name| path(name).is_err()));
        assert!(decode(&Entry::new("a", Kind::HardLink(b"../b".into()), 0).encode()).is_err());
    }

    #[test]
    fn no_changed_byte_causes_a_panic_or_a_name_that_goes_up() {
        let whole = awkward(40).encode();
        for (index, value) in
            (0..whole.len()).flat_map(|index| b"\0 /.09=\n\x80\xff".map(|value| (index, value)))
        {
            let mut bytes = whole.clone();
            bytes[index] = value;
            let block = &mut bytes[index / BLOCK * BLOCK..][..BLOCK];
            if is_header(whole[index / BLOCK * BLOCK..].first_chunk().unwrap()) {
                let mut header = Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
            if let Ok(Some(entry)) = decode(&bytes) {
                assert_eq!(relative(&entry.path), Ok(entry.path));
            }
        }
    }
}

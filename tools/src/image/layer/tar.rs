//! Reads the headers of a tar as Go's archive/tar does, which is what Docker and containerd use.
//!
//! The `tar` crate decodes the fields. Its reader is not used, since it reads extensions without a bound and
//! knows no PAX sparse files.

use super::pax::{self, Pax};
use crate::image::limits;
use anyhow::{Context, Result, bail, ensure};
use std::io::{BufRead, Read, Write};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

pub const BLOCK: u64 = 512;
pub const TRUNCATED: &str = "the tar is truncated";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The tar has the bytes of each extent in turn. The rest of the file is holes.
    File {
        size: u64,
        extents: Vec<Extent>,
    },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    CharacterDevice(u32),
    BlockDevice(u32),
    Fifo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    /// Without the file's type.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: (i64, u32),
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Debug)]
pub struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
}

/// Reads all of a tar but the contents of its files, and writes what it reads to `copy`. If `input` has those contents, the
/// caller takes them from it after each entry.
pub struct Reader<R, W> {
    pub input: R,
    pub copy: W,
    /// How many bytes have been read.
    pub size: u64,
    entries: usize,
    /// What follows the last entry's contents.
    padding: u64,
}

impl<R: BufRead, W: Write> Reader<R, W> {
    pub fn new(input: R, copy: W) -> Self {
        Self { input, copy, size: 0, entries: 0, padding: 0 }
    }

    /// Returns fewer than `count` bytes only at the end of the input.
    fn read_up_to(&mut self, count: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count as usize);
        self.size += self.input.by_ref().take(count).read_to_end(&mut bytes)? as u64;
        let most = limits::HEADERS_SIZE;
        ensure!(self.size <= most, "the tar has more than {} GiB of headers", most >> 30);
        self.copy.write_all(&bytes)?;
        Ok(bytes)
    }

    fn read(&mut self, count: u64) -> Result<Vec<u8>> {
        Some(self.read_up_to(count)?).filter(|bytes| bytes.len() as u64 == count).context(TRUNCATED)
    }

    fn read_extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let (size, most) = (number(&header.as_old().size)?, limits::EXTENSION_SIZE);
        ensure!(size <= most, "the tar has a PAX header or a long name of more than {} MiB", most >> 20);
        self.padding = size.wrapping_neg() % BLOCK;
        self.read(size)
    }

    /// Some tools write neither the last padding nor the blocks that mark the end.
    fn read_header(&mut self) -> Result<Option<Header>> {
        let padding = std::mem::take(&mut self.padding);
        self.read_up_to(padding)?;
        let block = self.read_up_to(BLOCK)?;
        if block.iter().all(|byte| *byte == 0) {
            ensure!(self.read_up_to(BLOCK)?.iter().all(|byte| *byte == 0), "the tar goes on after its end");
            while !self.read_up_to(64 << 10)?.is_empty() {}
            return Ok(None);
        }
        ensure!(block.len() as u64 == BLOCK, TRUNCATED);
        let header = Header::from_byte_slice(&block).clone();
        let summed = || block[..148].iter().chain(b"        ").chain(&block[156..]);
        let stated = signed_number(&header.as_old().cksum).ok();
        let is_valid = stated == Some(summed().map(|byte| i64::from(*byte)).sum())
            || stated == Some(summed().map(|byte| i64::from(*byte as i8)).sum());
        ensure!(is_valid, "it is not a tar, or a header's checksum is wrong");
        Ok(Some(header))
    }

    /// At the end, this has read all of the input.
    pub fn next(&mut self) -> Result<Option<Entry>> {
        let (mut pax, mut long_name, mut long_link) = (None, None, None);
        loop {
            let Some(header) = self.read_header()? else {
                ensure!(pax.is_none() && long_name.is_none() && long_link.is_none(), TRUNCATED);
                return Ok(None);
            };
            let until_nul = |bytes: Vec<u8>| bytes.into_iter().take_while(|byte| *byte != 0).collect();
            let is_repeated = match header.as_old().linkflag[0] {
                b'x' => pax.replace(Pax::parse(&self.read_extension(&header)?)?).is_some(),
                b'L' => long_name.replace(until_nul(self.read_extension(&header)?)).is_some(),
                b'K' => long_link.replace(until_nul(self.read_extension(&header)?)).is_some(),
                // Go applies no global header.
                b'g' => {
                    self.count_entry()?;
                    self.read_extension(&header)?;
                    (pax, long_name, long_link) = (None, None, None);
                    false
                }
                _ => {
                    self.count_entry()?;
                    let mut pax = pax.unwrap_or_default();
                    let path = pax.sparse_name.take().or(long_name).or(pax.path.take());
                    let path = path.unwrap_or_else(|| header.path_bytes().into());
                    let link = long_link.or(pax.link.take());
                    let link = link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
                    let (kind, attributes) = self
                        .describe(&header, pax, &path, link)
                        .with_context(|| format!("the entry {}", quote(&path)))?;
                    return Ok(Some(Entry { path, kind, attributes }));
                }
            };
            ensure!(!is_repeated, "the tar has two extensions of one kind for one entry");
        }
    }

    fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= limits::FILES, "the tar has more than {} entries", limits::FILES);
        Ok(())
    }

    fn describe(
        &mut self,
        header: &Header,
        pax: Pax,
        path: &[u8],
        link: Vec<u8>,
    ) -> Result<(Kind, Attributes)> {
        for name in [path, &link] {
            ensure!(name.len() <= limits::PATH, "a path is longer than {} bytes", limits::PATH);
            ensure!(!name.contains(&0), "a path has a NUL");
        }
        let old = header.as_old();
        let kind = match old.linkflag[0] {
            0 if path.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' | b'S' => self.describe_file(header, &pax)?,
            b'1' => Kind::HardLink(link),
            b'2' => Kind::Symlink(link),
            b'3' => Kind::CharacterDevice(device(header)?),
            b'4' => Kind::BlockDevice(device(header)?),
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            other => bail!("its type `{}` is unknown", other.escape_ascii()),
        };
        let id = |extended: Option<u64>, field| {
            let id = extended.map_or_else(|| number(field), Ok)?;
            u32::try_from(id).ok().filter(|id| *id != u32::MAX).context("its owner or group is out of range")
        };
        let attributes = Attributes {
            mode: (number(&old.mode)? & 0o7777) as u16,
            uid: id(pax.uid, &old.uid)?,
            gid: id(pax.gid, &old.gid)?,
            mtime: pax.mtime.map_or_else(|| signed_number(&old.mtime).map(|seconds| (seconds, 0)), Ok)?,
            xattrs: pax.xattrs.into_iter().collect(),
        };
        Ok((kind, attributes))
    }

    fn describe_file(&mut self, header: &Header, pax: &Pax) -> Result<Kind> {
        let mut stored = pax.size.map_or_else(|| number(&header.as_old().size), Ok)?;
        self.padding = stored.wrapping_neg() % BLOCK;
        let (size, map) = if header.entry_type().is_gnu_sparse() {
            self.read_gnu_map(header)?
        } else if pax.has_map_in_contents {
            let before = self.size;
            let map = self.read_pax_map()?;
            stored = stored.checked_sub(self.size - before).context(BAD_MAP)?;
            (pax.sparse_size.context(BAD_MAP)?, map)
        } else if let Some(size) = pax.sparse_size {
            (size, pax.sparse_map.clone())
        } else {
            (stored, vec![0, stored])
        };
        ensure!(size <= limits::LAYER_SIZE, "it is larger than {} GiB", limits::LAYER_SIZE >> 30);
        let (pairs, []) = map.as_chunks() else { bail!(BAD_MAP) };
        let (mut end, mut total) = (0, 0);
        for &[offset, length] in pairs {
            ensure!(end <= offset && offset <= size && length <= size - offset, BAD_MAP);
            (end, total) = (offset + length, total + length);
        }
        ensure!(total == stored, BAD_MAP);
        // Each extent takes a block of the disk, however short it is. No tool writes one of less than a tar's block.
        ensure!(pairs.len() as u64 <= stored / BLOCK + 2, LONG_MAP);
        Ok(Kind::File {
            size,
            extents: pairs.iter().map(|&[offset, length]| Extent { offset, length }).collect(),
        })
    }

    /// Returns the file's size, and each extent's offset and length.
    fn read_gnu_map(&mut self, header: &Header) -> Result<(u64, Vec<u64>)> {
        let gnu = header.as_gnu().context(BAD_MAP)?;
        let mut map = Vec::new();
        let mut add = |slots: &[GnuSparseHeader]| {
            let used = slots.iter().take_while(|slot| slot.offset[0] != 0);
            used.flat_map(|slot| [&slot.offset, &slot.numbytes])
                .try_for_each(|it| number(it).map(|it| map.push(it)))
        };
        add(&gnu.sparse)?;
        let (mut has_more, start) = (gnu.isextended[0] != 0, self.size);
        while has_more {
            ensure!(self.size - start < limits::EXTENSION_SIZE, LONG_MAP);
            let mut more = GnuExtSparseHeader::new();
            more.as_mut_bytes().copy_from_slice(&self.read(BLOCK)?);
            add(&more.sparse)?;
            has_more = more.isextended[0] != 0;
        }
        Ok((number(&gnu.realsize)?, map))
    }

    /// GNU's format 1.0 starts the contents with lines: the number of extents, and then each one's offset and length.
    fn read_pax_map(&mut self) -> Result<Vec<u64>> {
        let (mut numbers, mut line, start) = (Vec::<u64>::new(), Vec::new(), self.size);
        loop {
            ensure!(self.size - start < limits::EXTENSION_SIZE, LONG_MAP);
            for byte in self.read(BLOCK)? {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                numbers.push(pax::decimal(&std::mem::take(&mut line))?);
                if (numbers.len() as u64 - 1) == numbers[0].saturating_mul(2) {
                    return Ok(numbers.split_off(1));
                }
            }
        }
    }
}

const BAD_MAP: &str = "its sparse map is invalid";
const LONG_MAP: &str = "its sparse map is too long";

/// A path for a message.
pub fn quote(path: &[u8]) -> String {
    format!("{:.200}", String::from_utf8_lossy(path))
}

/// A field in octal, where no digits mean 0, or in GNU's base 256.
fn signed_number(field: &[u8]) -> Result<i64> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let high = i128::from((first << 1) as i8 >> 1);
            i64::try_from(rest.iter().fold(high, |value, byte| value << 8 | i128::from(*byte))).ok()
        }
        _ => {
            let is_blank = |byte: &u8| matches!(byte, 0 | b' ');
            let mut digits = field.iter().skip_while(|it| is_blank(it)).take_while(|it| !is_blank(it));
            digits.try_fold(0, |value, digit| Some(value << 3 | i64::from(char::from(*digit).to_digit(8)?)))
        }
    };
    value.context("a number in a header is invalid")
}

fn number(field: &[u8]) -> Result<u64> {
    signed_number(field)?.try_into().ok().context("a number in a header is negative")
}

/// A device's number, as Linux's `new_encode_dev` gives it.
fn device(header: &Header) -> Result<u32> {
    let bytes = header.as_bytes();
    let (major, minor) =
        (number(&bytes[329..337])? as u32 & 0xfff, number(&bytes[337..345])? as u32 & 0xf_ffff);
    Ok(minor & 0xff | major << 8 | (minor & !0xff) << 12)
}

//! A layer's journal: which lower files were copied up, their state at that time, and which were removed.
//!
//! The journal is a sequence of frames, each a path and its `Record`. A path's last frame counts.

use crate::files::Xattrs;
use crate::protocol::FileStat;
use crate::wire;
use abi::errno::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};

pub type Records = BTreeMap<Vec<u8>, Record>;

/// The state of one path. The default record is empty, and cancels the path's earlier records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub base: Option<Base>,
    /// The lower entry does not show, though the upper tree has none.
    pub is_removed: bool,
}

/// A lower file as it was at copy-up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    /// As `st_mode`, with the file type.
    pub mode: u32,
    pub links: u32,
    pub stamp: Stamp,
    /// SHA-256 of the contents or the link's target, if the layer has read them.
    pub digest: Option<Vec<u8>>,
    pub xattrs: Xattrs,
}

/// The attributes that change when a file is written or replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified: (i64, u32),
    pub changed: (i64, u32),
}

impl Stamp {
    pub(super) fn of(status: &FileStat) -> Self {
        let [modified, changed] = [status.modified, status.changed].map(|time| (time.seconds, time.nanos));
        Self { inode: status.identity.inode, size: status.size, modified, changed }
    }
}

impl Record {
    fn inode_and(&self, path: &[u8]) -> Option<(u64, Vec<u8>)> {
        self.base.as_ref().filter(|base| base.links > 1).map(|base| (base.stamp.inode, path.into()))
    }

    /// Adds its frame to `journal`.
    pub fn encode(&self, path: &[u8], journal: &mut Vec<u8>) -> SysResult<()> {
        let mut frame = Vec::new();
        wire::encode(&(path, self), &mut frame)?;
        journal.append(&mut frame);
        Ok(())
    }

    /// Takes every whole frame from `journal`.
    pub fn decode_all(journal: &mut &[u8]) -> Records {
        let mut records = Records::new();
        while let Some((path, record)) = wire::take_frame::<(Vec<u8>, Self)>(journal) {
            if record == Self::default() {
                records.remove(&path)
            } else {
                records.insert(path, record)
            };
        }
        records
    }
}

pub struct Journal {
    file: File,
    /// The length of the complete frames.
    length: u64,
    records: Records,
    /// The paths whose base has several links, each after its inode number.
    by_inode: BTreeSet<(u64, Vec<u8>)>,
}

impl Journal {
    pub fn open(mut file: File) -> SysResult<Self> {
        let mut frames = Vec::new();
        file.read_to_end(&mut frames)?;
        let mut rest = &frames[..];
        let records = Record::decode_all(&mut rest);
        let by_inode = records.iter().filter_map(|(path, record)| record.inode_and(path)).collect();
        Ok(Self { length: (frames.len() - rest.len()) as u64, file, records, by_inode })
    }

    /// The paths at which the layer covers a lower file with this inode number.
    pub fn paths_of(&self, inode: u64) -> Vec<Vec<u8>> {
        let all = self.by_inode.range((inode, Vec::new())..).take_while(|it| it.0 == inode);
        all.map(|it| it.1.clone()).collect()
    }

    pub fn is_removed(&self, path: &[u8]) -> bool {
        self.records.get(path).is_some_and(|record| record.is_removed)
    }

    pub fn get(&self, path: &[u8]) -> Record {
        self.records.get(path).cloned().unwrap_or_default()
    }

    pub fn set(&mut self, path: &[u8], record: Record) -> SysResult<()> {
        if self.get(path) == record {
            return Ok(());
        }
        let mut frame = Vec::new();
        record.encode(path, &mut frame)?;
        self.file.seek(SeekFrom::Start(self.length))?;
        // Half a frame would make all later ones unreadable.
        self.file.write_all(&frame).inspect_err(|_| _ = rustix::fs::ftruncate(&self.file, self.length))?;
        self.length += frame.len() as u64;
        self.by_inode.extend(record.inode_and(path));
        self.records.insert(path.into(), record);
        Ok(())
    }

    pub fn duplicate(&self) -> SysResult<File> {
        Ok(self.file.try_clone()?)
    }
}

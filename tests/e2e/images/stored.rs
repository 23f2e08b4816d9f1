//! Reads a store by docs/reference/image-store.md, with no code of cloison's but EROFS's structures.

#![allow(dead_code, reason = "each test program uses only a part")]

use crate::harness::Scene;
use abi::erofs::*;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use zerocopy::FromBytes;

const BLOCK: usize = BLOCK_SIZE as usize;

pub fn store(scene: &Scene) -> PathBuf {
    scene.outside.join("home/.local/share/cloison/images")
}

/// How many entries one of the store's directories has.
pub fn count(scene: &Scene, directory: &str) -> usize {
    fs::read_dir(store(scene).join(directory)).map_or(0, Iterator::count)
}

/// An image's index, and its layers' blobs.
pub fn files_of(scene: &Scene, id: &str) -> (PathBuf, Vec<PathBuf>) {
    let path = |kind: &str, digest: &str| store(scene).join(kind).join(digest.trim_start_matches("sha256:"));
    let summary: Value =
        serde_json::from_slice(&fs::read(path("images", id).join("summary.json")).unwrap()).unwrap();
    let blobs = summary["layers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| path("layers", it.as_str().unwrap()).join("blob"));
    (path("indexes", summary["index"].as_str().unwrap()), blobs.collect())
}

pub struct StoredFile {
    pub nid: u64,
    pub inode: Inode,
    pub xattrs: BTreeMap<String, Vec<u8>>,
    /// A file's contents, or a link's target.
    pub data: Vec<u8>,
}

fn read<T: FromBytes>(bytes: &[u8], offset: usize) -> T {
    T::read_from_prefix(&bytes[offset..]).ok().unwrap().0
}

fn read_file(index: &[u8], blobs: &[fs::File], nid: u64) -> StoredFile {
    let start = (nid * INODE_SLOT_SIZE) as usize;
    let inode: Inode = read(index, start);
    let (size, tail) = (inode.size as usize, start + size_of::<Inode>() + inode.xattr_size());
    let (mut xattrs, mut at) = (BTreeMap::new(), start + size_of::<Inode>() + size_of::<XattrHeader>());
    while at < tail {
        let entry: XattrEntry = read(index, at);
        let prefix = XATTR_PREFIXES.iter().find(|(number, _)| *number == entry.name_index).unwrap().1;
        let (name, rest) = index[at + 4..].split_at(entry.name_len.into());
        xattrs.insert(
            String::from_utf8([prefix, name].concat()).unwrap(),
            rest[..entry.value_size.into()].into(),
        );
        at = (at + 4 + name.len() + usize::from(entry.value_size)).next_multiple_of(4);
    }
    let data = match inode.format {
        FORMAT_FLAT_PLAIN if size == 0 => Vec::new(),
        FORMAT_FLAT_PLAIN => index[inode.union as usize * BLOCK..][..size].into(),
        FORMAT_FLAT_INLINE => index[tail..(tail / BLOCK + 1) * BLOCK][..size].into(),
        FORMAT_CHUNK_BASED => {
            assert!(BLOCK << (inode.union & CHUNK_FORMAT_BLKBITS_MASK) >= size);
            let chunk: ChunkIndex = read(index, tail.next_multiple_of(8));
            let mut data = vec![0; size.next_multiple_of(BLOCK)];
            let blob = &blobs[usize::from(chunk.device_id) - 1];
            blob.read_exact_at(&mut data, u64::from(chunk.blkaddr) * BLOCK_SIZE).unwrap();
            assert!(data.split_off(size).iter().all(|byte| *byte == 0));
            data
        }
        other => panic!("the format {other}"),
    };
    StoredFile { nid, inode, xattrs, data }
}

fn entries(directory: &[u8]) -> Vec<(String, u64)> {
    let mut entries = Vec::new();
    for block in directory.chunks(BLOCK) {
        let dirent = |number: usize| read::<Dirent>(block, number * size_of::<Dirent>());
        let count = usize::from(dirent(0).nameoff) / size_of::<Dirent>();
        for number in 0..count {
            let end = if number + 1 < count { dirent(number + 1).nameoff.into() } else { block.len() };
            let name = str::from_utf8(&block[dirent(number).nameoff.into()..end]).unwrap();
            entries.push((name.trim_end_matches('\0').into(), dirent(number).nid));
        }
    }
    assert!(entries.is_sorted());
    entries
}

/// Every file of an image, by its path without the first slash. It also checks the link counts.
pub fn tree(scene: &Scene, id: &str) -> BTreeMap<String, StoredFile> {
    let (index, blobs) = files_of(scene, id);
    let blobs: Vec<_> = blobs.iter().map(|path| fs::File::open(path).unwrap()).collect();
    let index = fs::read(index).unwrap();
    let root = read::<SuperBlock>(&index, SUPER_OFFSET as usize).root_nid.into();
    let (mut files, mut links, mut pending) =
        (BTreeMap::new(), BTreeMap::new(), vec![(PathBuf::new(), root)]);
    while let Some((path, nid)) = pending.pop() {
        let mut file = read_file(&index, &blobs, nid);
        if u32::from(file.inode.mode) & libc::S_IFMT == libc::S_IFDIR {
            for (name, child) in entries(&std::mem::take(&mut file.data)) {
                *links.entry(child).or_insert(0) += 1;
                pending.extend((name != "." && name != "..").then(|| (path.join(name), child)));
            }
        }
        files.insert(path.to_str().unwrap().to_string(), file);
    }
    assert!(files.values().all(|file| file.inode.nlink == links[&file.nid]));
    files
}

/// A line for each file but the root: `PATH MODE UID:GID DATA`.
pub fn listing(scene: &Scene, id: &str) -> Vec<String> {
    let line = |(path, StoredFile { inode, data, .. }): (String, StoredFile)| {
        format!("{path} {:o} {}:{} {}", inode.mode, inode.uid, inode.gid, data.escape_ascii())
            .trim_end()
            .into()
    };
    tree(scene, id).into_iter().skip(1).map(line).collect()
}

//! Properties that each parser must satisfy on any input. The fuzzers and the seeded tests both call these functions,
//! which return whether the input was accepted.

use crate::archive::{Decoded, Decoder, Entry, padding};
use crate::exec::{self, HEAD_SIZE};
use crate::fs::erofs::index::Index;
use crate::kernel::seccomp::{Instruction, Program};
use abi::file::FileKind;
use abi::memory::PAGE_SIZE;
use platform::{FpState, GUEST_TOP};
use zerocopy::FromBytes;

fn read(file: &[u8], bytes: &mut [u8]) -> usize {
    let count = bytes.len().min(file.len());
    bytes[..count].copy_from_slice(&file[..count]);
    count
}

fn head_of(file: &[u8]) -> [u8; HEAD_SIZE] {
    let mut head = [0; HEAD_SIZE];
    read(file, &mut head);
    head
}

/// The segments of an accepted ELF file have the bounds and alignment that the loader relies on.
pub fn elf(file: &[u8]) -> bool {
    let read_at = |offset, bytes: &mut [u8]| Ok(read(&file[offset as usize..], bytes));
    let Ok((_, segments)) = exec::elf::read_headers(&head_of(file), file.len() as u64, read_at) else {
        return false;
    };
    for segment in segments.iter().filter(|it| it.kind == abi::elf::LOAD && it.memory_size > 0) {
        assert!(segment.address + segment.memory_size <= GUEST_TOP);
        assert!(segment.file_size <= segment.memory_size);
        if segment.file_size > 0 {
            assert!(segment.offset + segment.file_size <= file.len() as u64);
            assert_eq!(segment.address % PAGE_SIZE, segment.offset % PAGE_SIZE);
        }
    }
    true
}

/// The interpreter and option of an accepted `#!` line are not empty, and hold no NUL or newline.
pub fn script(file: &[u8]) -> bool {
    let head = head_of(file);
    let Ok(Some((interpreter, option))) = exec::script::parse(&head) else { return false };
    assert!(!interpreter.is_empty() && !interpreter.iter().any(|byte| b" \t\n\0".contains(byte)));
    assert!(option.is_none_or(|it| !it.is_empty() && !it.iter().any(|byte| b"\n\0".contains(byte))));
    true
}

/// A walk of an image's index gives only names that a directory may have.
pub fn erofs(bytes: &[u8]) -> bool {
    /// An index may have loops.
    const MAX_VISITS: usize = 1000;
    let Ok((index, root)) = Index::new(bytes).and_then(|index| Ok((index, index.root()?))) else {
        return false;
    };
    let mut pending = vec![root];
    for _ in 0..MAX_VISITS {
        let Some(inode) = pending.pop() else { break };
        let _ = (inode.chunk(), inode.xattrs(), index.link_target(&inode));
        for entry in index.list(&inode).into_iter().flatten().filter(|_| inode.kind == FileKind::Directory) {
            assert!(!matches!(entry.name, b"" | b"." | b"..") && !entry.name.contains(&b'/'));
            pending.extend(index.lookup(&inode, entry.name).and_then(|nid| index.inode(nid)));
        }
    }
    true
}

/// The first entry of a tar stream, and what follows its header. `None` if it is refused.
fn next_entry(mut stream: &[u8]) -> Option<(Option<Entry>, &[u8])> {
    let mut decoder = Decoder::default();
    loop {
        let (block, rest) = stream.split_first_chunk()?;
        match decoder.header(block).ok()? {
            Decoded::End => return Some((None, rest)),
            Decoded::Entry(entry) => return Some((Some(entry), rest)),
            Decoded::Extension(size) => {
                decoder.extend(rest.get(..size)?).ok()?;
                stream = &rest[size..];
            }
        }
    }
}

/// No entry of a tar stream has a path that leaves its top, and each keeps its path and type when it is written again.
pub fn archive(mut stream: &[u8]) -> bool {
    while let Some((entry, rest)) = next_entry(stream) {
        let Some(entry) = entry else { return true };
        let mut names = entry.path.split(|byte| *byte == b'/');
        assert!(entry.path.is_empty() || names.all(|name| !matches!(name, b"" | b"." | b"..")));
        if let Some((again, _)) = next_entry(&entry.encode()) {
            assert!(again.is_some_and(|again| again.path == entry.path && again.kind == entry.kind));
        }
        stream =
            rest.get((entry.size() as usize).saturating_add(padding(entry.size()))..).unwrap_or_default();
    }
    false
}

/// A guest's BPF program that was accepted terminates.
pub fn filter(code: &[u8]) -> bool {
    let rows = code.chunks(size_of::<Instruction>()).flat_map(|row| Instruction::read_from_bytes(row).ok());
    let Ok(program) = Program::new(&rows.collect::<Vec<_>>()) else { return false };
    for word in [0, 1, 32, u32::MAX] {
        program.run(&[word; 16], &mut false);
    }
    true
}

/// The vector registers of a frame that was accepted are in a form that is accepted again, unchanged.
pub fn signal_frame(frame: &[u8]) -> bool {
    let Ok(state) = FpState::from_frame(|bytes| read(frame, bytes)) else { return false };
    let again = FpState::from_frame(|bytes| read(state.as_frame(), bytes));
    assert!(again.is_ok_and(|again| again.as_frame() == state.as_frame()));
    true
}

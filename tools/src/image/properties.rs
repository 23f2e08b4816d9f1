//! What must hold of a layer, whatever it holds. The fuzzer and the seeded test both call this.

use super::{index, layer};
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;

/// Checks that a tar which is split joins to the same bytes, and that it can be merged with itself or is refused. Returns
/// whether it was accepted.
pub fn layer(tar: &[u8]) -> bool {
    let tar = with_checksums(tar);
    let (blob, mut headers) = (File::from(memfd_create("blob", MemfdFlags::CLOEXEC).unwrap()), Vec::new());
    let Ok(summary) = layer::split(&tar[..], &blob, &mut headers) else { return false };
    let (mut joined, mut image) = (Vec::new(), Vec::new());
    layer::join(&blob, &headers[..], &mut joined).unwrap();
    assert!(joined == tar && summary.size == tar.len() as u64);
    let _ = layer::members::list(std::io::Cursor::new(&tar));
    let is_accepted = index::write([&headers[..], &headers[..]], &mut image).is_ok();
    assert!((image.len() as u64).is_multiple_of(abi::erofs::BLOCK_SIZE));
    is_accepted
}

/// Without this, nearly all damage would stop at a header's checksum.
fn with_checksums(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    tar
}

//! Merges the headers of an image's layers into its index, an EROFS file system. All of this runs in a jail.

mod erofs;
mod tree;

use super::layer::{BUFFER_SIZE, blob::Placement, tar};
use anyhow::{Context, Result};
use std::io::{BufReader, BufWriter, Read, Write};

/// `layers` has each layer's headers, lowest first.
pub fn write(layers: impl IntoIterator<Item = impl Read>, index: impl Write) -> Result<()> {
    let (tree, blob_sizes) = merge(layers)?;
    let mut index = BufWriter::with_capacity(BUFFER_SIZE, index);
    erofs::write(&tree, &blob_sizes, &mut index)?;
    Ok(index.flush()?)
}

fn merge(layers: impl IntoIterator<Item = impl Read>) -> Result<(tree::Tree, Vec<u64>)> {
    let (mut tree, mut blob_sizes) = (tree::Tree::new(), Vec::new());
    for headers in layers {
        let mut reader = tar::Reader::new(BufReader::with_capacity(BUFFER_SIZE, headers), std::io::sink());
        let mut placement = Placement::default();
        while let Some(tar::Entry { path, kind, attributes }) = reader.next()? {
            let start = if let tar::Kind::File { size, .. } = kind { placement.place(size)? } else { 0 };
            tree.add(&path, kind, attributes, start).with_context(|| {
                format!("the entry {} of layer {}", tar::quote(&path), blob_sizes.len() + 1)
            })?;
        }
        tree.end_layer();
        blob_sizes.push(placement.end);
    }
    Ok((tree, blob_sizes))
}

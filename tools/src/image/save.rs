//! Writes images as a tar that is both an archive of Docker's and an OCI layout, as `docker save` does.

use super::digest::Digest;
use super::layer::{BUFFER_SIZE, tar::BLOCK};
use super::manifest::{self, Descriptor, IMAGE_NAME, REF_NAME};
use super::reference::Reference;
use super::source::layout::blob_path;
use super::store::{Image, Store};
use anyhow::Result;
use serde_json::{Value, json};
use std::collections::HashSet;
use std::io::{BufWriter, Write};

struct Writer<W> {
    output: W,
    blobs: HashSet<Digest>,
}

impl<W: Write> Writer<W> {
    fn add(&mut self, path: &str, size: u64, write: impl FnOnce(&mut W) -> Result<()>) -> Result<()> {
        let (mut header, is_directory) = (tar::Header::new_ustar(), path.ends_with('/'));
        header.set_path(path)?;
        header.set_entry_type(if is_directory { tar::EntryType::Directory } else { tar::EntryType::Regular });
        header.set_mode(if is_directory { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header.set_cksum();
        self.output.write_all(header.as_bytes())?;
        write(&mut self.output)?;
        Ok(self.output.write_all(&[0; BLOCK as usize][..(size.wrapping_neg() % BLOCK) as usize])?)
    }

    fn add_file(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        self.add(path, bytes.len() as u64, |output| Ok(output.write_all(bytes)?))
    }

    fn add_document(&mut self, bytes: &[u8]) -> Result<()> {
        let digest = Digest::of(bytes);
        if self.blobs.insert(digest.clone()) { self.add_file(&blob_path(&digest), bytes) } else { Ok(()) }
    }
}

/// Each image comes with the name that it is to have, if any.
pub fn save(store: &Store, images: &[(Image, Option<Reference>)], output: impl Write) -> Result<()> {
    let mut writer = Writer { output: BufWriter::with_capacity(BUFFER_SIZE, output), blobs: HashSet::new() };
    ["blobs/", "blobs/sha256/"].into_iter().try_for_each(|path| writer.add_file(path, b""))?;
    let (mut index, mut list) = (Vec::new(), Vec::<Value>::new());
    for (image, name) in images {
        for layer in image.layers() {
            if writer.blobs.insert(layer.clone()) {
                writer.add(&blob_path(layer), store.tar_size(layer)?, |output| {
                    store.write_tar(layer, output)
                })?;
            }
        }
        let config = image.raw_config()?;
        let manifest = store.manifest(&config, image.layers())?;
        writer.add_document(&config)?;
        writer.add_document(&manifest)?;

        let annotate = |name: &Reference| {
            [(IMAGE_NAME.into(), name.to_string()), (REF_NAME.into(), name.version.as_str().into())].into()
        };
        index.push(Descriptor {
            annotations: name.as_ref().map(annotate),
            ..Descriptor::of(manifest::MANIFEST, &manifest)
        });
        let config_path = blob_path(&image.id);
        if list.iter().all(|entry| entry["Config"] != config_path) {
            let same = images.iter().filter(|(other, _)| other.id == image.id);
            let tags: Vec<_> = same.filter_map(|(_, name)| name.as_ref().map(Reference::familiar)).collect();
            let layers: Vec<_> = image.layers().iter().map(blob_path).collect();
            list.push(json!({"Config": config_path, "RepoTags": tags, "Layers": layers}));
        }
    }
    for (path, document) in [
        ("index.json", json!({"schemaVersion": 2, "mediaType": manifest::INDEX, "manifests": index})),
        ("manifest.json", list.into()),
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
    ] {
        writer.add_file(path, document.to_string().as_bytes())?;
    }
    writer.output.write_all(&[0; 2 * BLOCK as usize])?;
    Ok(writer.output.flush()?)
}

//! Makes layers, images and OCI layouts, with no other program.
//!
//! ```ignore
//! let layer = Layer::new().file("etc/motd", "hello").with(Entry::file("bin/su", "").mode(0o4755)).whiteout("old");
//! let source = TestImage::new([layer]).config(json!({"Env": ["A=1"]})).write_layout(scene, "../image");
//! scene.run(&["image", "pull", &source]);
//! ```

#![allow(dead_code, reason = "each test program uses only a part")]

use crate::harness::Scene;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use tar::{EntryType, Header};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
/// The time of an entry that sets none.
pub const MTIME: u64 = 1_700_000_000;

pub fn digest(bytes: &[u8]) -> String {
    let sum = ring::digest::digest(&ring::digest::SHA256, bytes);
    sum.as_ref().iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

pub fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
}

/// An entry of a tar, owned by root. Its path is written as it is given, however bad.
#[derive(Clone)]
pub struct Entry {
    pub header: Header,
    pax: Vec<(String, Vec<u8>)>,
    contents: Vec<u8>,
}

impl Entry {
    pub fn new(kind: EntryType, path: &str, mode: u32) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mtime(MTIME);
        let mut entry = Self { header, pax: Vec::new(), contents: Vec::new() }.mode(mode).owner(0, 0);
        match entry.header.as_old_mut().name.get_mut(..path.len()) {
            Some(name) => name.copy_from_slice(path.as_bytes()),
            None => entry = entry.pax("path", path),
        }
        entry
    }

    pub fn file(path: &str, contents: impl AsRef<[u8]>) -> Self {
        Self { contents: contents.as_ref().into(), ..Self::new(EntryType::Regular, path, 0o644) }
    }

    pub fn directory(path: &str) -> Self {
        Self::new(EntryType::Directory, path, 0o755)
    }

    pub fn symlink(path: &str, target: &str) -> Self {
        Self::new(EntryType::Symlink, path, 0o777).target(target)
    }

    /// As under Docker, the link's owner and mode become the file's.
    pub fn hard_link(path: &str, target: &str) -> Self {
        Self::new(EntryType::Link, path, 0o644).target(target)
    }

    pub fn device(kind: EntryType, path: &str, major: u32, minor: u32) -> Self {
        let mut entry = Self::new(kind, path, 0o666);
        entry.header.set_device_major(major).and(entry.header.set_device_minor(minor)).unwrap();
        entry
    }

    fn target(mut self, target: &str) -> Self {
        if self.header.set_link_name_literal(target).is_ok() { self } else { self.pax("linkpath", target) }
    }

    pub fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    pub fn owner(mut self, uid: u64, gid: u64) -> Self {
        self.header.set_uid(uid);
        self.header.set_gid(gid);
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }

    pub fn pax(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax.push((key.into(), value.as_ref().into()));
        self
    }
}

#[derive(Clone, Default)]
pub struct Layer(Vec<Entry>);

impl Layer {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn with(mut self, entry: Entry) -> Self {
        self.0.push(entry);
        self
    }

    pub fn file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.with(Entry::file(path, contents))
    }

    pub fn program(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.with(Entry::file(path, contents).mode(0o755))
    }

    pub fn directory(self, path: &str) -> Self {
        self.with(Entry::directory(path))
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.with(Entry::symlink(path, target))
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.with(Entry::hard_link(path, target))
    }

    pub fn whiteout(self, path: &str) -> Self {
        let (directory, name) = path.rsplit_once('/').unwrap_or((".", path));
        self.file(&format!("{directory}/.wh.{name}"), "")
    }

    pub fn opaque(self, directory: &str) -> Self {
        self.file(&format!("{directory}/.wh..wh..opq"), "")
    }

    pub fn tar(&self) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for Entry { header, pax, contents } in &self.0 {
            tar.append_pax_extensions(pax.iter().map(|(key, value)| (key.as_str(), &value[..]))).unwrap();
            let mut header = header.clone();
            header.set_size(contents.len() as u64);
            header.set_cksum();
            tar.append(&header, &contents[..]).unwrap();
        }
        tar.into_inner().unwrap()
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

#[derive(Clone)]
pub struct TestImage {
    /// The whole configuration.
    pub configuration: Value,
    /// The layers as a registry would hold them: at first, uncompressed.
    pub layers: Vec<Vec<u8>>,
}

impl TestImage {
    pub fn new(layers: impl IntoIterator<Item = Layer>) -> Self {
        Self::of_tars(layers.into_iter().map(|layer| layer.tar()).collect())
    }

    pub fn of_tars(layers: Vec<Vec<u8>>) -> Self {
        let diff_ids: Vec<_> = layers.iter().map(|tar| digest(tar)).collect();
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        Self {
            configuration: json!({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}),
            layers,
        }
    }

    /// Sets `Env`, `Cmd`, `User` and the like.
    pub fn config(mut self, config: Value) -> Self {
        self.configuration["config"] = config;
        self
    }

    pub fn compressed(self, compress: fn(&[u8]) -> Vec<u8>) -> Self {
        Self { layers: self.layers.iter().map(|tar| compress(tar)).collect(), ..self }
    }

    pub fn id(&self) -> String {
        digest(self.configuration.to_string().as_bytes())
    }

    pub fn manifest(&self) -> Vec<u8> {
        let describe = |layer: &Vec<u8>| {
            let suffix = match layer[..] {
                [0x1f, 0x8b, ..] => "+gzip",
                [0x28, 0xb5, ..] => "+zstd",
                _ => "",
            };
            descriptor(&format!("application/vnd.oci.image.layer.v1.tar{suffix}"), layer)
        };
        let config =
            descriptor("application/vnd.oci.image.config.v1+json", self.configuration.to_string().as_bytes());
        let layers: Vec<_> = self.layers.iter().map(describe).collect();
        json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers})
            .to_string()
            .into()
    }

    /// The manifest, the configuration and the layers, by digest.
    pub fn blobs(&self) -> BTreeMap<String, Vec<u8>> {
        let documents = [self.manifest(), self.configuration.to_string().into()];
        documents.into_iter().chain(self.layers.clone()).map(|blob| (digest(&blob), blob)).collect()
    }

    /// Writes a layout whose one image has the tag `latest`, at a path relative to the workspace. Returns `oci:DIR`.
    pub fn write_layout(&self, scene: &Scene, path: &str) -> String {
        write_layout(&scene.path(path), &[("latest", self)]);
        format!("oci:{}", scene.path(path).canonicalize().unwrap().display())
    }
}

/// Writes images with their tags, so that anyone may read them.
pub fn write_layout(directory: &Path, images: &[(&str, &TestImage)]) {
    std::fs::create_dir_all(directory.join("blobs/sha256")).unwrap();
    let mut manifests = Vec::new();
    for (tag, image) in images {
        for (digest, blob) in image.blobs() {
            std::fs::write(directory.join("blobs").join(digest.replace(':', "/")), blob).unwrap();
        }
        let mut entry = descriptor(MANIFEST, &image.manifest());
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        manifests.push(entry);
    }
    let index = json!({"schemaVersion": 2, "manifests": manifests});
    std::fs::write(directory.join("index.json"), index.to_string()).unwrap();
    std::fs::write(directory.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
}

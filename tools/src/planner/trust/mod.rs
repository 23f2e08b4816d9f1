//! Makes a guest's programs trust the certificate authority with which the network gofer adds secrets to HTTPS
//! requests.
//!
//! Many programs take their trust store from a variable. For the rest, the certificate is added to each of the system's
//! stores, in the throw-away layer.

mod keystore;

use crate::plan::mount;
use base64::{Engine, prelude::BASE64_STANDARD};
use gofer::net::SecretConfig;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustix::fs::{Dir, Mode, OFlags, ResolveFlags};
use sentry::config::{MountConfig, MountSource};
use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// `BUNDLE` and `KEYSTORE` hold the sandbox's authority, and every one that the host trusts.
pub const BUNDLE: &str = "/run/cloison/ca-certificates.crt";
const KEYSTORE: &str = "/run/cloison/cacerts";
/// The variables that are set to `BUNDLE`.
pub const VARIABLES: [&str; 11] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "DENO_CERT",
    "NIX_SSL_CERT_FILE",
];

/// The system bundles of Debian, Alpine and Arch, of Fedora, and of SUSE.
const SYSTEM_BUNDLES: [&str; 7] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/ca-trust/extracted/openssl/ca-bundle.trust.crt",
    "/etc/ssl/ca-bundle.pem",
];
/// Where OpenSSL looks a certificate up by the hash of its subject.
const HASHED_DIRECTORIES: [&str; 2] = ["/etc/ssl/certs", "/etc/pki/tls/certs"];
/// What p11-kit serves to GnuTLS and NSS, and what the bundles are rebuilt from.
const ANCHOR_DIRECTORIES: [&str; 4] = [
    "/usr/local/share/ca-certificates",
    "/etc/ca-certificates/trust-source/anchors",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
];
const SYSTEM_KEYSTORES: [&str; 2] = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
/// Each directory in these may be a JDK with a store of its own.
const JDK_PLACES: [&str; 5] = ["/usr/lib/jvm", "/usr/java", "/usr/local", "/opt", "/opt/java"];
const MAX_JDKS: usize = 256;
const MAX_STORE: u64 = 4 << 20;

/// The guest's system directories, as the host has them.
struct System {
    root: Option<File>,
    /// The files that have been read, since many of these paths are links to each other.
    seen: HashSet<(u64, u64)>,
}

impl System {
    fn open(&self, path: &str, flags: OFlags) -> Option<File> {
        let (root, flags) = (self.root.as_ref()?, flags | OFlags::CLOEXEC);
        Some(rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()?.into())
    }

    fn has_directory(&self, path: &str) -> bool {
        self.open(path, OFlags::PATH | OFlags::DIRECTORY).is_some()
    }

    /// Reads a world-readable regular file. `None` if the same file has been read before.
    fn read(&mut self, path: &str) -> Option<Vec<u8>> {
        let status = self.open(path, OFlags::PATH)?.metadata().ok()?;
        let is_store = status.is_file() && status.mode() & 0o004 != 0 && status.len() <= MAX_STORE;
        (is_store && self.seen.insert((status.dev(), status.ino()))).then_some(())?;
        let mut contents = Vec::new();
        self.open(path, OFlags::NONBLOCK)?.take(MAX_STORE).read_to_end(&mut contents).ok()?;
        Some(contents)
    }

    fn keystores(&self) -> Vec<String> {
        let mut paths = Vec::from(SYSTEM_KEYSTORES.map(String::from));
        for place in JDK_PLACES {
            let entries = self.open(place, OFlags::DIRECTORY).and_then(|directory| Dir::new(directory).ok());
            for entry in entries.into_iter().flatten().map_while(Result::ok).take(MAX_JDKS) {
                let name = entry.file_name().to_str().ok().filter(|name| !name.starts_with('.'));
                let stores =
                    |name| ["lib", "jre/lib"].map(|lib| format!("{place}/{name}/{lib}/security/cacerts"));
                paths.extend(name.into_iter().flat_map(stores));
            }
        }
        paths
    }
}

fn to_pem(certificate: &[u8]) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// OpenSSL's hash of a subject that has only this common name, which must be short and in lower case.
fn subject_hash(name: &str) -> u32 {
    const COMMON_NAME: &[u8] = &[6, 3, 0x55, 4, 3];
    let tagged = |tag: u8, contents: &[u8]| [&[tag, contents.len() as u8], contents].concat();
    let subject = tagged(0x31, &tagged(0x30, &[COMMON_NAME, &tagged(0x0c, name.as_bytes())].concat()));
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &subject).as_ref().first_chunk().map_or(0, |it| u32::from_le_bytes(*it))
}

pub fn install(secret_config: &SecretConfig, rootfs: Option<&Path>, mounts: &mut Vec<MountConfig>) {
    let all =
        || [&secret_config.authority].into_iter().chain(&secret_config.host_authorities).map(Vec::as_slice);
    let (pem, bundle) =
        (to_pem(&secret_config.authority), all().map(to_pem).collect::<String>().into_bytes());
    let keystore = keystore::new(all());
    let mut system = System { root: File::open(rootfs.unwrap_or("/".as_ref())).ok(), seen: HashSet::new() };
    let mut files = Vec::<(String, Vec<u8>)>::new();
    for path in SYSTEM_BUNDLES {
        files.extend(system.read(path).map(|own| (path.into(), [&own[..], b"\n", pem.as_bytes()].concat())));
    }
    if files.is_empty() {
        files.push((SYSTEM_BUNDLES[0].into(), bundle.clone()));
    }
    let hashed =
        HASHED_DIRECTORIES.map(|it| (it, format!("{:08x}.0", subject_hash(&secret_config.authority_name))));
    for (directory, name) in hashed.into_iter().chain(ANCHOR_DIRECTORIES.map(|it| (it, "cloison.crt".into())))
    {
        files.extend(
            system.has_directory(directory).then(|| (format!("{directory}/{name}"), pem.clone().into())),
        );
    }
    for path in system.keystores() {
        let extend = |own: Vec<u8>| {
            keystore::extended(&own, &secret_config.authority).unwrap_or_else(|| keystore.clone())
        };
        files.extend(system.read(&path).map(extend).map(|contents| (path, contents)));
    }
    // These writes come before the first share is mounted, so that no symbolic link can lead one to the host.
    let place =
        mounts.iter().position(|it| matches!(it.source, MountSource::Host(_))).unwrap_or(mounts.len());
    mounts.splice(place..place, files.into_iter().map(|(path, it)| mount(path, MountSource::Contents(it))));
    mounts.extend(
        [(BUNDLE, bundle), (KEYSTORE, keystore)].map(|(path, it)| mount(path, MountSource::Text(it))),
    );
}

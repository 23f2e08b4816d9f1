//! Makes a guest's programs trust the certificate authority with which the network gofer adds secrets to HTTPS
//! requests.
//!
//! Many programs take their trust store from a variable. For the rest, the certificate is added to each of the system's
//! stores, in the throw-away layer.

mod keystore;

use super::root::Root;
use crate::plan::mount;
use base64::{Engine, prelude::BASE64_STANDARD};
use gofer::net::SecretConfig;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use sentry::config::{MountConfig, MountSource};
use std::collections::HashSet;

/// `BUNDLE` and `KEYSTORE` hold the sandbox's authorities, and every one that the host trusts.
pub const BUNDLE: &str = "/run/cloison/ca-certificates.crt";
const KEYSTORE: &str = "/run/cloison/cacerts";
/// The variables that are set to `bundle_path`.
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

/// The path and the new contents of a file.
pub type Store = (String, Vec<u8>);

fn keystores(root: &dyn Root) -> Vec<String> {
    let mut paths = Vec::from(SYSTEM_KEYSTORES.map(String::from));
    for place in JDK_PLACES {
        for name in root.list(place, MAX_JDKS).into_iter().flatten().filter(|name| !name.starts_with('.')) {
            paths.extend(["lib", "jre/lib"].map(|lib| format!("{place}/{name}/{lib}/security/cacerts")));
        }
    }
    paths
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

fn authorities(secret_config: &SecretConfig) -> impl Iterator<Item = &[u8]> {
    let own = secret_config.saved.authorities.iter().map(|certificate| &certificate.0);
    own.chain(&secret_config.host_authorities).map(Vec::as_slice)
}

/// A restored sandbox has its earlier files already, so with each new authority it gets others.
fn numbered(path: &str, secret_config: &SecretConfig) -> String {
    match secret_config.saved.authorities.len() {
        0 | 1 => path.into(),
        count => format!("{path}.{count}"),
    }
}

pub fn bundle_path(secret_config: &SecretConfig) -> String {
    numbered(BUNDLE, secret_config)
}

fn bundle(secret_config: &SecretConfig) -> Vec<u8> {
    authorities(secret_config).map(to_pem).collect::<String>().into_bytes()
}

/// The system's stores, each with the sandbox's authority added.
pub fn system_stores(secret_config: &SecretConfig, root: &dyn Root) -> Vec<Store> {
    // Many of these paths are links to each other.
    let mut seen = HashSet::new();
    let mut read =
        |path: &str| root.read(path, MAX_STORE).filter(|(id, _)| seen.insert(*id)).map(|(_, it)| it);
    let (pem, mut files) = (to_pem(&secret_config.authority), Vec::<Store>::new());
    for path in SYSTEM_BUNDLES {
        files.extend(read(path).map(|own| (path.into(), [&own[..], b"\n", pem.as_bytes()].concat())));
    }
    if files.is_empty() {
        files.push((SYSTEM_BUNDLES[0].into(), bundle(secret_config)));
    }
    let hashed =
        HASHED_DIRECTORIES.map(|it| (it, format!("{:08x}.0", subject_hash(&secret_config.authority_name))));
    for (directory, name) in hashed.into_iter().chain(ANCHOR_DIRECTORIES.map(|it| (it, "cloison.crt".into())))
    {
        files.extend(root.list(directory, 0).map(|_| (format!("{directory}/{name}"), pem.clone().into())));
    }
    for path in keystores(root) {
        let extend = |own: Vec<u8>| {
            keystore::extended(&own, &secret_config.authority)
                .unwrap_or_else(|| keystore::new(authorities(secret_config)))
        };
        files.extend(read(&path).map(extend).map(|contents| (path, contents)));
    }
    files
}

pub fn install(secret_config: &SecretConfig, stores: Vec<Store>, mounts: &mut Vec<MountConfig>) {
    // These writes come before the first share is mounted, so that no symbolic link can lead one to the host.
    let place =
        mounts.iter().position(|it| matches!(it.source, MountSource::Host(_))).unwrap_or(mounts.len());
    mounts.splice(place..place, stores.into_iter().map(|(path, it)| mount(path, MountSource::Contents(it))));
    let own = [
        (bundle_path(secret_config), bundle(secret_config)),
        (numbered(KEYSTORE, secret_config), keystore::new(authorities(secret_config))),
    ];
    mounts.extend(own.map(|(path, it)| mount(path, MountSource::Text(it))));
}

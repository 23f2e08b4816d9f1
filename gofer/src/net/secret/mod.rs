//! Secrets that a guest uses without holding them.
//!
//! A `SecretConfig` is made before any process of the sandbox, so all have a copy. It holds no value: those go from the
//! supervisor to the network gofer alone, once the others exist.

mod injector;
mod saved;

use super::tls::{self, Error};
use super::{HeaderRule, Rule, dns};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, ServerConfig};
use saved::{Der, Identity};
use std::net::{IpAddr, SocketAddr};

pub(super) use injector::SecretInjector;
pub use saved::SavedSecrets;

pub(super) const HTTPS: u16 = 443;

/// `NAME@HOST[:PORT]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    /// It is empty for a host that only has a `HeaderRule`.
    pub name: String,
    /// A host name in lower case without the last dot, or an address.
    host: String,
    port: u16,
    /// The rule that allows that host and port.
    pub rule: Rule,
}

impl std::str::FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_variable =
            |name: &str| !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let parts = text.split_once('@').filter(|(name, _)| is_variable(name));
        let (name, rule) = parts.ok_or("expected NAME@HOST[:PORT], where NAME is a variable of yours")?;
        let (rule, host, port) = rule
            .parse::<Rule>()?
            .single(HTTPS)
            .ok_or("a secret is for one host, not for a wildcard or a block")?;
        Ok(Self { name: name.into(), host, port, rule })
    }
}

impl Secret {
    /// Whether a client that is connected to `to` asks for this secret's host.
    fn is_for(&self, host: &str, to: SocketAddr) -> bool {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().map(|address| address.to_string());
        self.port == to.port()
            && address.ok().or_else(|| dns::normal_name(host)).is_some_and(|it| it == self.host)
    }
}

#[derive(Clone)]
struct Entry {
    secret: Secret,
    placeholder: String,
    /// The TLS configuration with which the gofer impersonates the secret's host.
    server: ServerConfig,
}

#[derive(Clone)]
pub struct SecretConfig {
    entries: Vec<Entry>,
    client: ClientConfig,
    /// The certificate of the sandbox's authority, in DER.
    pub authority: Vec<u8>,
    /// The authority's common name, which is its whole subject, in lower case.
    pub authority_name: String,
    /// The certificates that the host trusts.
    pub host_authorities: Vec<Vec<u8>>,
    pub saved: SavedSecrets,
}

/// `random_text` follows it in a placeholder.
pub const PLACEHOLDER_PREFIX: &str = "cloison-secret-";

fn random_text() -> Result<String, Error> {
    let mut bytes = [0; 16];
    SystemRandom::new().fill(&mut bytes).map_err(|_| "no random numbers")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

impl SecretConfig {
    /// Reads the host's trust store. The authority's key is gone once each host has its certificate. The placeholders
    /// and certificates that are in `saved` are kept. The hosts of `headers` get certificates too.
    pub fn new(secrets: &[Secret], headers: &[HeaderRule], mut saved: SavedSecrets) -> Result<Self, Error> {
        saved.check()?;
        let others = headers.iter().filter_map(|it| it.host.clone().single(HTTPS));
        let others = others.map(|(rule, host, port)| Secret { name: String::new(), host, port, rule });
        // They come last, so that the secrets' entries are in the order of their values.
        let secrets = &Vec::from_iter(secrets.iter().cloned().chain(others));
        let host_authorities = tls::host_authorities()?;
        let authority_name = format!("cloison {}", random_text()?);
        let (mut authority, key) = (CertificateParams::default(), KeyPair::generate()?);
        authority.distinguished_name.push(DnType::CommonName, &authority_name);
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = authority.self_signed(&key)?;
        let issuer = Issuer::new(authority, key);

        if secrets.iter().any(|secret| !saved.hosts.contains_key(&secret.host)) {
            saved.authorities.push(Der(certificate.der().to_vec()));
        }
        let mut entries = Vec::new();
        for secret in secrets {
            if !saved.hosts.contains_key(&secret.host) {
                let (mut leaf, key) = (CertificateParams::new([secret.host.clone()])?, KeyPair::generate()?);
                leaf.distinguished_name.push(DnType::CommonName, "cloison");
                leaf.use_authority_key_identifier_extension = true;
                leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
                let certificate = Der(leaf.signed_by(&key, &issuer)?.der().to_vec());
                saved
                    .hosts
                    .insert(secret.host.clone(), Identity { certificate, key: Der(key.serialize_der()) });
            }
            let Identity { certificate, key } = saved.hosts[&secret.host].clone();
            let server = ServerConfig::builder_with_provider(tls::provider())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(vec![certificate.0.into()], PrivatePkcs8KeyDer::from(key.0).into())?;
            let new = format!("{PLACEHOLDER_PREFIX}{}", random_text()?);
            let placeholder = match &*secret.name {
                "" => String::new(),
                name => saved.placeholders.entry(name.into()).or_insert(new).clone(),
            };
            entries.push(Entry { secret: secret.clone(), placeholder, server });
        }
        let (client, authority) = (tls::client(&host_authorities)?, certificate.der().to_vec());
        Ok(Self { entries, client, authority, authority_name, host_authorities, saved })
    }

    /// Each variable with its placeholder, in the order in which `ControlMessage::SetSecretsAndProxies` gives the values.
    pub fn placeholders(&self) -> impl Iterator<Item = (&str, &str)> {
        let secrets = self.entries.iter().filter(|entry| !entry.secret.name.is_empty());
        secrets.map(|entry| (&*entry.secret.name, &*entry.placeholder))
    }

    /// The hosts whose requests the gofer can read, each with its port.
    pub fn hosts(&self) -> impl Iterator<Item = &Rule> {
        self.entries.iter().map(|entry| &entry.secret.rule)
    }
}

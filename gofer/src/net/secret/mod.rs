//! Secrets that a guest uses without holding them.
//!
//! A `Vault` is made before any process of the sandbox, so all have a copy. It holds no value: those go from the
//! supervisor to the network gofer alone, once the others exist.

mod mask;
mod proxy;

use super::{Rule, dns};
use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub(super) use proxy::Keeper;

const HTTPS: u16 = 443;
const HTTP_1: &[u8] = b"http/1.1";

type Error = Box<dyn std::error::Error + Send + Sync>;

/// `NAME@HOST[:PORT]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub name: String,
    /// A name in its normal form, or an address.
    host: String,
    port: u16,
    /// It allows that host and port.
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
    /// Whether a client that is connected to `to` asks for its host.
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
    /// With which the gofer stands in for the host.
    server: Arc<ServerConfig>,
}

#[derive(Clone)]
pub struct Vault {
    entries: Vec<Entry>,
    client: Arc<ClientConfig>,
    /// What the guest is to trust, as PEM: the sandbox's authority, and all that the host trusts.
    pub bundle: Vec<u8>,
}

fn random_text() -> Result<String, Error> {
    let mut bytes = [0; 16];
    SystemRandom::new().fill(&mut bytes).map_err(|_| "no random numbers")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

fn to_pem(certificate: &CertificateDer) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

impl Vault {
    /// Reads the host's trust store. The authority's key is gone once each host has its certificate.
    pub fn new(secrets: &[Secret]) -> Result<Self, Error> {
        let mut trusted = rustls_native_certs::load_native_certs();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.certs.iter().cloned());
        if roots.is_empty() {
            return Err(trusted
                .errors
                .pop()
                .map_or("the host trusts no certificate authority".into(), Error::from));
        }
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, as docs/secrets.md says")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        client.alpn_protocols = vec![HTTP_1.into()];

        let (mut authority, key) = (CertificateParams::default(), KeyPair::generate()?);
        authority.distinguished_name.push(DnType::CommonName, format!("cloison {}", random_text()?));
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = authority.self_signed(&key)?;
        let issuer = Issuer::new(authority, key);

        let mut entries = Vec::<Entry>::new();
        for secret in secrets {
            let (mut leaf, key) = (CertificateParams::new([secret.host.clone()])?, KeyPair::generate()?);
            leaf.distinguished_name.push(DnType::CommonName, "cloison");
            leaf.use_authority_key_identifier_extension = true;
            leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            let chain = vec![leaf.signed_by(&key, &issuer)?.der().clone()];
            let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
            let mut server = ServerConfig::builder_with_provider(provider.clone())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, key)?;
            server.alpn_protocols = vec![HTTP_1.into()];
            let placeholder = match entries.iter().find(|entry| entry.secret.name == secret.name) {
                Some(same_variable) => same_variable.placeholder.clone(),
                None => format!("cloison-secret-{}", random_text()?),
            };
            entries.push(Entry { secret: secret.clone(), placeholder, server: server.into() });
        }
        let bundle = [certificate.der()].into_iter().chain(&trusted.certs).map(to_pem).collect::<String>();
        Ok(Self { entries, client: client.into(), bundle: bundle.into() })
    }

    /// Each variable with its placeholder, in the order in which `Order::Reveal` gives the values.
    pub fn placeholders(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries.iter().map(|entry| (&*entry.secret.name, &*entry.placeholder))
    }
}

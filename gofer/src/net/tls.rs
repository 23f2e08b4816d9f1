//! The TLS client configuration and root certificates for the gofer's own connections.

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};
use std::sync::Arc;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, as docs/use/secrets.md says")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Reads the host's trust store. Each certificate is in DER.
pub fn host_authorities() -> Result<Vec<Vec<u8>>, Error> {
    let mut found = rustls_native_certs::load_native_certs();
    if found.certs.is_empty() {
        return Err(found
            .errors
            .pop()
            .map_or("the host trusts no certificate authority".into(), Error::from));
    }
    Ok(found.certs.iter().map(|certificate| certificate.to_vec()).collect())
}

pub fn client(authorities: &[Vec<u8>]) -> Result<ClientConfig, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities.iter().map(|it| CertificateDer::from_slice(it)));
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

//! TLS between replicas. Each derives the same Ed25519 key from the peer key, and accepts only that key at the other end
//! (RFC 7250). So no secret is sent to an address that another pod has taken over, and there is no certificate to renew.

use anyhow::{Context, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use std::sync::Arc;
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// What precedes the seed of an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// What a connection carries. The handshake settles it, so nothing in a client's request can make that a replica's call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Protocol {
    Calls,
    Forwarded,
}

impl Protocol {
    /// For ALPN. Replicas whose versions of it differ refuse each other.
    pub fn name(self) -> &'static [u8] {
        match self {
            Self::Calls => b"cloison-calls/1",
            Self::Forwarded => b"cloison-forwarded/1",
        }
    }
}

pub struct Tls {
    pub acceptor: TlsAcceptor,
    /// By `Protocol`.
    connectors: [TlsConnector; 2],
}

impl Tls {
    pub fn new(peer_key: &str) -> Result<Self> {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let secret = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, peer_key.as_bytes());
        let private = [&PKCS8_PREFIX[..], ring::hmac::sign(&secret, b"cloison peer tls").as_ref()].concat();
        let private = provider.key_provider.load_private_key(PrivateKeyDer::Pkcs8(private.into()))?;
        let public =
            CertificateDer::from(private.public_key().context("the key has no public half")?.to_vec());
        let key = Arc::new(CertifiedKey::new(vec![public.clone()], private));
        let verifier = Arc::new(SameKey { public, algorithms: provider.signature_verification_algorithms });
        let (versions, protocols) = ([&rustls::version::TLS13], [Protocol::Calls, Protocol::Forwarded]);

        let mut server = rustls::ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.clone())));
        (server.alpn_protocols, server.send_tls13_tickets) = (protocols.map(|it| it.name().into()).into(), 0);
        let mut client = rustls::ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
        client.resumption = Resumption::disabled();
        let connectors = protocols.map(|protocol| {
            let mut client = client.clone();
            client.alpn_protocols = vec![protocol.name().into()];
            Arc::new(client).into()
        });
        Ok(Self { acceptor: Arc::new(server).into(), connectors })
    }

    pub fn connector(&self, protocol: Protocol) -> &TlsConnector {
        &self.connectors[protocol as usize]
    }
}

#[derive(Debug)]
struct SameKey {
    public: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verdict<T> = std::result::Result<T, Error>;

impl SameKey {
    fn check(&self, public: &CertificateDer<'_>) -> Verdict<()> {
        (*public == self.public).then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// The methods that both kinds of verifier have.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Verdict<HandshakeSignatureValid> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Verdict<HandshakeSignatureValid> {
            verify_tls13_signature_with_raw_key(message, &self.public[..].into(), signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        public: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        self.check(public).map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        public: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Verdict<ClientCertVerified> {
        self.check(public).map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}

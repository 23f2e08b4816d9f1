//! Peeks at a client's first bytes, to detect its protocol and the host that it asks for.

use super::dns;
use rustix::net::RecvFlags;
use std::io::ErrorKind::WouldBlock;
use std::time::Duration;
use tokio::io::Interest;
use tokio::net::UnixStream;

const MAX_SNIFFED: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 22;

/// Host names are in lower case, without the last dot.
pub enum SniffedProtocol {
    Tls {
        name: Option<String>,
        protocols: Vec<Vec<u8>>,
    },
    Http {
        name: Option<String>,
        wants_upgrade: bool,
    },
    /// Another protocol, or nothing in time.
    Other,
}

impl SniffedProtocol {
    pub async fn peek(client: &UnixStream, sniff_timeout: Duration) -> Self {
        let mut buffer = vec![0; MAX_SNIFFED];
        let look = || {
            let count = rustix::net::recv(client, &mut buffer[..], RecvFlags::PEEK)?.0;
            let known = match &buffer[..count] {
                [] => Some(Self::Other),
                bytes @ [TLS_HANDSHAKE, ..] => Self::of_tls(bytes),
                bytes => Self::of_http(bytes),
            };
            known.or((count == MAX_SNIFFED).then_some(Self::Other)).ok_or(WouldBlock.into())
        };
        let peeking = tokio::time::timeout(sniff_timeout, client.async_io(Interest::READABLE, look));
        peeking.await.ok().and_then(Result::ok).unwrap_or(Self::Other)
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Tls { name, .. } | Self::Http { name, .. } => name.as_deref(),
            Self::Other => None,
        }
    }

    /// `None` if more bytes are needed.
    fn of_tls(mut bytes: &[u8]) -> Option<Self> {
        let mut acceptor = rustls::server::Acceptor::default();
        while !bytes.is_empty() {
            match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
                None => return Some(Self::Other),
                Some(None) => {}
                Some(Some(accepted)) => {
                    let hello = accepted.client_hello();
                    let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
                    return Some(Self::Tls {
                        name: hello.server_name().and_then(dns::normal_name),
                        protocols,
                    });
                }
            }
        }
        None
    }

    fn of_http(bytes: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 256];
        let mut request = httparse::Request::new(&mut headers);
        let Ok(status) = request.parse(bytes) else { return Some(Self::Other) };
        let header = |name| request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        let host = header("host").and_then(|host| http::uri::Authority::try_from(host.value).ok());
        status.is_complete().then(|| Self::Http {
            name: host.and_then(|host| dns::normal_name(host.host())),
            wants_upgrade: header("upgrade").is_some_and(|it| it.value.eq_ignore_ascii_case(b"websocket")),
        })
    }
}

//! Opens a tunnel through an upstream proxy.

use super::{Proxies, Proxy, Scheme};
use crate::net::http::Reader;
use crate::net::tls::{self, Error};
use base64::{Engine, prelude::BASE64_STANDARD};
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_socks::tcp::{Socks4Stream, Socks5Stream};

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

impl Proxies {
    /// Starts TLS on a connection to the proxy, if it wants that.
    pub(in crate::net) async fn greet(
        &self,
        proxy: &Proxy,
        stream: TcpStream,
    ) -> Result<Box<dyn Stream>, Error> {
        if proxy.scheme != Scheme::Https {
            return Ok(Box::new(stream));
        }
        let client = self.client.get_or_init(|| tls::client(&self.authorities).map(Arc::new)).clone()?;
        Ok(Box::new(TlsConnector::from(client).connect(proxy.host.clone().try_into()?, stream).await?))
    }
}

impl Proxy {
    /// What follows `Basic` in `Proxy-Authorization`.
    pub fn credentials(&self) -> Option<String> {
        self.login.as_ref().map(|(user, password)| BASE64_STANDARD.encode(format!("{user}:{password}")))
    }

    pub fn password(&self) -> Option<&str> {
        self.login.as_ref().map(|(_, password)| &**password)
    }

    /// `target` is `HOST:PORT`. No error quotes the proxy, which might quote the login.
    pub async fn tunnel(&self, mut stream: Box<dyn Stream>, target: &str) -> Result<Box<dyn Stream>, Error> {
        Ok(match (self.scheme, &self.login) {
            (Scheme::Socks4, None) => Box::new(Socks4Stream::connect_with_socket(stream, target).await?),
            (Scheme::Socks4, Some((user, _))) => {
                Box::new(Socks4Stream::connect_with_userid_and_socket(stream, target, user).await?)
            }
            (Scheme::Socks5, None) => Box::new(Socks5Stream::connect_with_socket(stream, target).await?),
            (Scheme::Socks5, Some((user, password))) => Box::new(
                Socks5Stream::connect_with_password_and_socket(stream, target, user, password).await?,
            ),
            (Scheme::Http | Scheme::Https, _) => {
                let login = self.credentials().map(|it| format!("Proxy-Authorization: Basic {it}\r\n"));
                let request = format!(
                    "CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n",
                    login.unwrap_or_default()
                );
                stream.write_all(request.as_bytes()).await?;
                stream.flush().await?;
                let mut reader = Reader::new(stream);
                let status = http::StatusCode::from_u16(reader.reply().await?.status)?;
                if !status.is_success() {
                    return Err(format!("it answered {status}").into());
                }
                // A server that speaks first may have done so already.
                let (stream, early) = reader.into_parts();
                let (input, output) = tokio::io::split(stream);
                Box::new(tokio::io::join(std::io::Cursor::new(early).chain(input), output))
            }
        })
    }
}

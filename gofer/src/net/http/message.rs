//! The parts of a message that every version of HTTP has.

use bytes::Bytes;
use http::uri::Authority;
use std::io;

/// Headers or trailers, in the order and the spelling in which they came.
#[derive(Clone, Default)]
pub struct Fields(pub Vec<(String, Vec<u8>)>);

pub struct Request {
    pub method: String,
    /// A path or a URL.
    pub target: String,
    pub fields: Fields,
}

/// A body that is being received.
pub trait Source {
    /// The next piece, or `None` at the end. Nothing is lost if the future is cancelled.
    async fn next(&mut self) -> io::Result<Option<Bytes>>;
    async fn trailers(&mut self) -> io::Result<Fields>;
}

/// A message that is being sent, whose first line is final.
pub trait Sink {
    async fn begin(&mut self, headers: Fields) -> io::Result<()>;
    async fn write(&mut self, data: Bytes) -> io::Result<()>;
    async fn end(&mut self, trailers: Fields) -> io::Result<()>;
}

/// Copies a body with its trailers.
pub async fn copy(source: &mut impl Source, sink: &mut impl Sink) -> io::Result<()> {
    while let Some(piece) = source.next().await? {
        sink.write(piece).await?;
    }
    sink.end(source.trailers().await?).await
}

impl Fields {
    pub fn all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| &value[..])
    }

    pub fn has(&self, name: &str) -> bool {
        self.all(name).next().is_some()
    }

    /// The members of a field that is a list.
    pub fn list(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let members = self.all(name).flat_map(|value| value.split(|byte| *byte == b','));
        members.map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
    }

    pub fn starts_with(&self, name: &str, prefix: &str) -> bool {
        self.all(name).any(|value| value.to_ascii_lowercase().starts_with(prefix.as_bytes()))
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(own, _)| !own.eq_ignore_ascii_case(name));
    }

    pub fn set(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        self.remove(name);
        self.0.push((name.into(), value.into()));
    }
}

impl Request {
    /// Each host that the request names, by `Host` or in a URL. `None` if a server could read one in another way.
    pub fn authorities(&self) -> Option<Vec<Authority>> {
        let mut named: Vec<_> =
            self.fields.all("host").map(|host| Authority::try_from(host).ok()).collect::<Option<_>>()?;
        if named.len() > 1 {
            return None;
        }
        if !self.target.starts_with('/') && self.target != "*" {
            named.push(self.target.parse::<http::Uri>().ok()?.into_parts().authority?);
        }
        named.iter().all(|authority| !authority.as_str().contains('@')).then_some(named)
    }
}

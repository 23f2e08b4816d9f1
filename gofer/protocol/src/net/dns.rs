//! A minimal DNS codec: enough to parse a query, build a new one for the name server, and build a response.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const HEADER: usize = 12;
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;
const INTERNET: u16 = 1;
const A: u16 = 1;
const AAAA: u16 = 28;
const IS_RESPONSE: u16 = 0x8000;
const OPERATION: u16 = 0x7800;
const IS_TRUNCATED: u16 = 0x200;
const WANTS_RECURSION: u16 = 0x100;
const OFFERS_RECURSION: u16 = 0x80;
/// A compressed name that points at the question's.
const SAME_NAME: u16 = 0xc000 | HEADER as u16;
/// The TTL of the answers that are built here, in seconds.
const LIFETIME: u32 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Success = 0,
    Malformed = 1,
    Failure = 2,
    NoSuchName = 3,
}

pub struct Question<'a> {
    /// The header and the question, as they came.
    query: &'a [u8],
    /// In lower case, without the last dot.
    pub name: String,
    kind: u16,
}

fn word(message: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*message.get(offset..)?.first_chunk()?))
}

fn words<const N: usize>(words: [u16; N]) -> Vec<u8> {
    words.into_iter().flat_map(u16::to_be_bytes).collect()
}

/// A host name in lower case and without the last dot, if that is what `text` is.
pub fn normal_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=MAX_LABEL).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
    };
    (name.len() <= MAX_NAME && name.split('.').all(is_label)).then(|| name.to_ascii_lowercase())
}

/// Whether a name, as `normal_name` returns it, always means the loopback addresses.
pub fn is_localhost(name: &str) -> bool {
    name.rsplit('.').next() == Some("localhost")
}

/// The A and AAAA queries for a name, as `normal_name` returns it.
pub fn queries_for(name: &str) -> [Vec<u8>; 2] {
    let labels = name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    let start = words([0, WANTS_RECURSION, 1, 0, 0, 0]).into_iter().chain(labels).chain([0]);
    [A, AAAA].map(|kind| start.clone().chain(words([kind, INTERNET])).collect())
}

/// The response to a query that `Question::parse` rejected. `None` if the query lacks a whole header.
pub fn error_reply(query: &[u8]) -> Option<Vec<u8>> {
    let is_query = query.len() >= HEADER && word(query, 2)? & IS_RESPONSE == 0;
    Some(words([word(query, 0)?, IS_RESPONSE | Code::Malformed as u16, 0, 0, 0, 0])).filter(|_| is_query)
}

/// Whether a response is final, so that no other server need be asked.
pub fn is_conclusive(response: &[u8]) -> bool {
    word(response, 2)
        .is_some_and(|flags| [Code::Success as u16, Code::NoSuchName as u16].contains(&(flags & 0xf)))
}

pub fn is_truncated(response: &[u8]) -> bool {
    word(response, 2).is_some_and(|flags| flags & IS_TRUNCATED != 0)
}

impl<'a> Question<'a> {
    /// `None` unless `query` is a standard query with one question about a host name.
    pub fn parse(query: &'a [u8]) -> Option<Self> {
        if word(query, 2)? & (IS_RESPONSE | OPERATION) != 0 || word(query, 4)? != 1 {
            return None;
        }
        let (mut name, mut offset) = (String::new(), HEADER);
        while let length @ 1.. = usize::from(*query.get(offset)?) {
            let label = str::from_utf8(query.get(offset + 1..offset + 1 + length)?).ok();
            name.extend([label.filter(|label| !label.contains('.') && name.len() <= MAX_NAME)?, "."]);
            offset += 1 + length;
        }
        let (kind, class) = (word(query, offset + 1)?, word(query, offset + 3)?);
        (class == INTERNET).then_some(Self { query: &query[..offset + 5], name: normal_name(&name)?, kind })
    }

    /// Whether this is a reverse lookup, which programs make as a side effect.
    pub fn is_reverse(&self) -> bool {
        self.name.ends_with(".in-addr.arpa") || self.name.ends_with(".ip6.arpa")
    }

    pub fn is_for_addresses(&self) -> bool {
        matches!(self.kind, A | AAAA)
    }

    pub fn is_for_ipv4(&self) -> bool {
        self.kind == A
    }

    /// A query that keeps nothing of the original but the name and the kind of record.
    pub fn upstream_query(&self, id: u16) -> Vec<u8> {
        let mut query = words([id, WANTS_RECURSION, 1, 0, 0, 0]);
        query.extend(self.query[HEADER..self.query.len() - 4].to_ascii_lowercase());
        query.extend(words([self.kind, INTERNET]));
        query
    }

    fn response(&self, flags: u16, answers: u16) -> Vec<u8> {
        let flags = flags | IS_RESPONSE | WANTS_RECURSION | OFFERS_RECURSION;
        [&self.query[..2], &words([flags, 1, answers, 0, 0]), &self.query[HEADER..]].concat()
    }

    pub fn fail(&self, code: Code) -> Vec<u8> {
        self.response(code as u16, 0)
    }

    /// The response that says to ask again over TCP.
    pub fn truncate(&self) -> Vec<u8> {
        self.response(IS_TRUNCATED, 0)
    }

    /// A response with those of `addresses` that are of the kind asked for.
    pub fn answer(&self, addresses: &[IpAddr]) -> Vec<u8> {
        let records = addresses.iter().filter_map(|address| match (address, self.kind) {
            (IpAddr::V4(address), A) => Some(address.octets().to_vec()),
            (IpAddr::V6(address), AAAA) => Some(address.octets().to_vec()),
            _ => None,
        });
        let records: Vec<_> = records.take(u8::MAX.into()).collect();
        let mut response = self.response(Code::Success as u16, records.len() as u16);
        for data in records {
            response.extend(words([SAME_NAME, self.kind, INTERNET]));
            response.extend(LIFETIME.to_be_bytes().into_iter().chain(words([data.len() as u16])).chain(data));
        }
        response
    }

    /// Turns a server's response to `upstream_query(id)` into a response to the original query. `None` if it does not match.
    pub fn response_for_client(&self, id: u16, mut response: Vec<u8>) -> Option<Vec<u8>> {
        let question = response.get(HEADER..self.query.len())?;
        let is_ours = word(&response, 0)? == id
            && word(&response, 2)? & IS_RESPONSE != 0
            && word(&response, 4)? == 1
            && question.eq_ignore_ascii_case(&self.query[HEADER..]);
        is_ours.then(|| {
            response[..2].copy_from_slice(&self.query[..2]);
            response[HEADER..self.query.len()].copy_from_slice(&self.query[HEADER..]);
            response
        })
    }

    /// The addresses among the answers of a response to this question. `None` if it is malformed.
    pub fn addresses_in(&self, response: &[u8]) -> Option<Vec<IpAddr>> {
        let (mut addresses, mut offset) = (Vec::new(), self.query.len());
        for _ in 0..word(response, 6)? {
            // The owner's name is skipped, so no pointer is ever followed.
            offset += loop {
                match usize::from(*response.get(offset)?) {
                    0 => break 1,
                    0xc0.. => break 2,
                    length => offset += 1 + length,
                }
            };
            let (start, length) = (offset + 10, usize::from(word(response, offset + 8)?));
            let data = response.get(start..start + length)?;
            match word(response, offset)? {
                A => addresses.push(<[u8; 4]>::try_from(data).ok()?.into()),
                AAAA => addresses.push(<[u8; 16]>::try_from(data).ok()?.into()),
                _ => {}
            }
            offset = start + length;
        }
        Some(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\x20\0\x01\0\0\0\0\0\x01\x03WwW\x04Test\0\0\x01\0\x01hidden";

    #[test]
    fn a_fresh_query_carries_only_the_name_and_the_kind() {
        let question = Question::parse(QUERY).unwrap();
        assert_eq!(question.name, "www.test");
        assert_eq!(
            question.upstream_query(7),
            b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x03www\x04test\0\0\x01\0\x01"
        );
    }

    #[test]
    fn a_response_is_passed_on_only_if_it_matches() {
        let (question, address) = (Question::parse(QUERY).unwrap(), IpAddr::from([192, 0, 2, 1]));
        let fresh = question.upstream_query(7);
        let response = Question::parse(&fresh).unwrap().answer(&[address, [1u16; 8].into()]);
        assert_eq!(question.response_for_client(8, response.clone()), None);
        assert_eq!(question.response_for_client(7, fresh), None);
        let adopted = question.response_for_client(7, response).unwrap();
        assert_eq!(adopted, question.answer(&[address]));
        assert_eq!(question.addresses_in(&adopted), Some(vec![address]));
        assert_eq!(question.addresses_in(&adopted[..adopted.len() - 1]), None);
    }

    #[test]
    fn a_malformed_question_is_turned_down() {
        for length in 0..QUERY.len() - b"hidden".len() {
            assert!(Question::parse(&QUERY[..length]).is_none(), "{length}");
        }
        for name in [&b"\x08www.test\0"[..], b"\xc0\x0c", b"\x03a b\0", b"\0"] {
            assert!(Question::parse(&[&QUERY[..HEADER], name, b"\0\x01\0\x01"].concat()).is_none());
        }
    }
}

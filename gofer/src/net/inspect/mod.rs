//! Reading what a client sends, to see which host it asks for.
//!
//! A stream is TLS, whose first message names the server; or HTTP/1, whose every request names it; or something
//! else, which names none and passes as it is. What names a host is held back until it has been checked.

mod http;
mod tls;

/// The most that is held back: a ClientHello, or the head of a request.
const MAX_HELD: usize = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    /// The client asks for this host, which is not allowed.
    Host(String),
    /// Describes traffic whose host cannot be determined.
    Unchecked(&'static str),
}

/// Whether a client may ask for this host, as it spells it; or, for `None`, for no host at all.
pub type Check<'a> = &'a dyn Fn(Option<&str>) -> bool;

#[derive(Default)]
pub struct Inspector(Protocol);

#[derive(Default)]
enum Protocol {
    #[default]
    Unknown,
    Tls(tls::Hello),
    Http(http::Requests),
    Opaque,
}

/// How far a protocol's reader has come.
#[derive(PartialEq, Eq)]
enum Progress {
    Reading,
    /// Nothing more of the stream names a host.
    Done,
}

fn require(check: Check<'_>, host: Option<&str>, without: &'static str) -> Result<(), Violation> {
    match host {
        _ if check(host) => Ok(()),
        Some(host) => Err(Violation::Host(host.into())),
        None => Err(Violation::Unchecked(without)),
    }
}

impl Inspector {
    /// An inspector that passes everything.
    pub fn done() -> Self {
        Self(Protocol::Opaque)
    }

    /// Takes the client's next bytes, and appends to `output` those that may go to the server.
    pub fn feed(
        &mut self,
        mut input: &[u8],
        output: &mut Vec<u8>,
        check: Check<'_>,
    ) -> Result<(), Violation> {
        while let Some(first) = input.first() {
            let progress = match &mut self.0 {
                Protocol::Unknown => {
                    let is_record = tls::RECORD_KINDS.contains(first);
                    self.0 = if is_record {
                        Protocol::Tls(Default::default())
                    } else {
                        Protocol::Http(Default::default())
                    };
                    continue;
                }
                Protocol::Tls(hello) => hello.step(&mut input, output, check)?,
                Protocol::Http(requests) => requests.step(&mut input, output, check)?,
                Protocol::Opaque => {
                    output.extend_from_slice(input);
                    break;
                }
            };
            if progress == Progress::Done {
                self.0 = Protocol::Opaque;
            }
        }
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        matches!(self.0, Protocol::Opaque)
    }

    /// Whether the server is waiting for bytes that are held back here.
    pub fn is_holding(&self) -> bool {
        match &self.0 {
            Protocol::Tls(hello) => hello.is_holding(),
            Protocol::Http(requests) => requests.is_holding(),
            _ => false,
        }
    }
}

/// Whether a datagram opens a QUIC connection, whose name is encrypted: any long header on the port of
/// HTTPS, and elsewhere version 1, version 2 or a draft.
pub fn opens_quic(datagram: &[u8], port: u16) -> bool {
    port == 443 && matches!(datagram, [0x80..=0xff, ..])
        || matches!(
            datagram,
            [0xc0..=0xff, 0, 0, 0, 1, ..]
                | [0xc0..=0xff, 0x6b, 0x33, 0x43, 0xcf, ..]
                | [0xc0..=0xff, 0xff, 0, 0, ..]
        ) && datagram.len() >= 1200
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What reaches the server, and the verdict, which must not depend on how the bytes are split.
    fn inspect(input: &[u8]) -> (Vec<u8>, Result<(), Violation>) {
        let [whole, bytewise] = [input.len(), 1].map(|size| {
            let (mut inspector, mut output) = (Inspector::default(), Vec::new());
            let verdict = input
                .chunks(size)
                .try_for_each(|part| inspector.feed(part, &mut output, &|host| host == Some("a.test")));
            (output, verdict)
        });
        assert_eq!(whole.1, bytewise.1);
        bytewise
    }

    fn hello(names: &[&str], record_size: usize) -> Vec<u8> {
        let sized = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
        let extension = |name: &&str| {
            [&[0, 0], &sized(&sized(&[&[0], &sized(name.as_bytes())[..]].concat()))[..]].concat()
        };
        let extensions: Vec<u8> = names.iter().flat_map(extension).collect();
        let body = [&[3, 3][..], &[7; 32], &[0], &sized(&[0x13, 1]), &[1, 0], &sized(&extensions)].concat();
        let message = [&[1, 0], &sized(&body)[..]].concat();
        message.chunks(record_size).flat_map(|part| [&[22, 3, 1], &sized(part)[..]].concat()).collect()
    }

    #[test]
    fn a_hello_passes_only_with_an_allowed_name() {
        for record_size in [3, 1000] {
            let good = [hello(&["a.test"], record_size), b"anything".to_vec()].concat();
            assert_eq!(inspect(&good), (good.clone(), Ok(())));
            for before in [&[][..], &[21, 3, 1, 0, 2, 1, 0], &[23, 0, 0, 0, 0], &[22, 3, 1, 0, 0]] {
                let (output, verdict) = inspect(&[before, &hello(&["b.test"], record_size)].concat());
                assert!(verdict == Err(Violation::Host("b.test".into())) && output.len() < before.len() + 14);
            }
        }
        for bad in [
            hello(&[], 99),
            hello(&["a.test", "b.test"], 99),
            [&[22, 4, 1], &hello(&[], 99)[3..]].concat(),
            b"\x16\x03\x01\0\x05\x01\0\0\x01x".to_vec(),
        ] {
            assert!(matches!(inspect(&bad), (output, Err(Violation::Unchecked(_))) if output.len() < 9));
        }
    }

    #[test]
    fn every_request_of_a_connection_is_checked() {
        let good = "POST / HTTP/1.1\r\nHost: a.test:80\r\nContent-Length: 14\r\n\r\nHost: b.test\r\n\
                    \r\nPUT http://a.test/ HTTP/1.1\r\nhost:a.test\r\nTransfer-Encoding: chunked\r\n\r\n\
                    3;x=y\r\nabc\r\n0\r\nDigest: 1\r\n\r\nGET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n";
        let framed = [good.as_bytes(), b"\x81\x02hi"].concat();
        assert_eq!(inspect(&framed), (framed.clone(), Ok(())));
        for bad in [
            "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n",
            "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
            "CONNECT b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.test\r\nHost : b.test\r\n\r\n",
            "GET / HTTP/1.0\n\n",
            "GET  /  http/1.1\r\nHost: b.test\r\n\r\n",
            "GET /\r\nHost: b.test\r\n\r\n",
            "GET /\0 RTSP/1.0\r\nHost: b.test\r\n\r\n",
            "GET\0 / HTTP/1.1\r\nHost: b.test\r\n\r\n",
            "GET x\0 HTTP/1.1\r\nHost: b.test\r\n\r\n",
            "\x0bGET / HTTP/1.1\r\nHost: b.test\r\n\r\n",
            "CONNECT b.test:443/://a.test HTTP/1.1\r\nHost: a.test\r\n\r\n",
            "PRI * HTTP/2.0\r\n\r\n",
            "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        ] {
            for before in ["", "\r\n", good] {
                let (output, verdict) = inspect(format!("{before}{bad}").as_bytes());
                assert!(verdict.is_err() && !output[before.len()..].contains(&b'\n'), "{before}{bad}");
            }
        }
    }

    #[test]
    fn other_protocols_pass_without_delay() {
        for input in [&b"SSH-2.0-x y\r\n\0\0"[..], b"ping", b"hello there", b"\0\0\0\x08", &[b'x'; 70_000]] {
            assert_eq!(inspect(input), (input.to_vec(), Ok(())));
        }
    }

    #[test]
    fn a_length_that_looks_like_a_record_is_not_taken_for_one() {
        for length in (16..1100u32).chain([0x0a20, 0x0a09]) {
            for id in [0, 1, 256, 0x1234_5678] {
                let mut message = [length, id, 0, 2013].map(u32::to_le_bytes).concat();
                message.resize(length as usize, 0);
                assert_eq!(inspect(&message), (message.clone(), Ok(())));
            }
        }
        for short in [&b"\x16"[..], b"\x14hello", b"\x16\0\0\0\x01\x01", b"\x15\x03\x01\0\x02"] {
            assert_eq!(inspect(short), (short.to_vec(), Ok(())));
        }
    }

    #[test]
    fn a_binary_protocol_may_carry_paths_and_versions() {
        let input = b"A\x01\0\0 /path HTTP/1.1 \x02\n\0";
        assert_eq!(inspect(input), (input.to_vec(), Ok(())));
    }

    #[test]
    fn what_lies_beyond_the_limit_does_not_count() {
        let late_target = [&[b'x'; MAX_HELD + 1][..], b" /\n"].concat();
        assert_eq!(inspect(&late_target), (late_target.clone(), Ok(())));
        let mut padded = hello(&["a.test"], 1);
        padded.splice(24..24, b"\x16\x03\x01\0\0".repeat(MAX_HELD / 5));
        assert!(inspect(&padded).1.is_err());
    }

    #[test]
    fn what_is_held_back_is_bounded() {
        let endless_head = [&b"GET / HTTP/1.1\r\nA: "[..], &[b'x'; MAX_HELD]].concat();
        for input in [endless_head, b"\x16\x03\x01\0\x04\x01\xff\xff\xff".repeat(MAX_HELD / 8)] {
            assert!(inspect(&input).1.is_err());
        }
    }
}

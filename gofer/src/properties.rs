//! Properties that each parser must satisfy on any input. The fuzzers and the seeded tests both call these functions,
//! which return whether the input was accepted.

use crate::net::dns::{self, Question};
use crate::net::inspect::{Inspector, opens_quic};
use crate::protocol::{Request, WatchId};
use crate::{net, wire};
use serde::{Serialize, de::DeserializeOwned};

/// A message is no longer once it is encoded again, and then means the same.
fn survives<T: Serialize + DeserializeOwned + std::fmt::Debug>(body: &[u8]) -> bool {
    let Ok(message) = wire::decode::<T>(body) else { return false };
    let mut frame = Vec::new();
    wire::encode(&message, &mut frame).expect("it was decoded");
    assert!(frame.len() <= wire::HEADER + body.len());
    let again = wire::decode::<T>(&frame[wire::HEADER..]).expect("it was encoded");
    assert_eq!(format!("{again:?}"), format!("{message:?}"));
    true
}

/// All that a Sentry sends to either gofer.
pub fn messages(body: &[u8]) -> bool {
    survives::<((Vec<WatchId>, Request), bool)>(body)
        | survives::<net::protocol::Request>(body)
        | survives::<net::protocol::Packet>(body)
}

/// The name that is checked is the name that is asked, and nothing else of a query goes out.
pub fn dns(query: &[u8]) -> bool {
    dns::error_reply(query);
    let Some(question) = Question::parse(query) else { return false };
    let fresh = question.upstream_query(7);
    assert_eq!(fresh.len(), 12 + question.name.len() + 2 + 4);
    let asked = Question::parse(&fresh).expect("it is our own");
    assert_eq!(asked.name, question.name);
    let answer =
        question.response_for_client(7, asked.answer(&[[192, 0, 2, 1].into()])).expect("it is the answer");
    assert!(question.addresses_in(&answer).is_some_and(|addresses| addresses.len() <= 1));
    // The same bytes stand for a server's response.
    question.addresses_in(query);
    question.response_for_client(7, query.into());
    true
}

/// A TLS or HTTP stream passes unchanged or is cut short, and its verdict does not depend on how it is split.
pub fn inspection(stream: &[u8]) -> bool {
    opens_quic(stream, 443);
    let verdicts = [stream.len().max(1), 1, 7].map(|size| {
        let (mut inspector, mut output) = (Inspector::default(), Vec::new());
        let mut feed = |part| inspector.feed(part, &mut output, &|host| host == Some("a.test"));
        let passes = stream.chunks(size).all(|part| feed(part).is_ok());
        assert!(stream.starts_with(&output));
        passes
    });
    assert_eq!(verdicts, [verdicts[0]; 3]);
    verdicts[0]
}

/// Whatever a guest's settings are, the host gets none that names a program, and keeps its own.
pub fn git_settings(file: &[u8]) -> bool {
    use crate::git::{config, settings};
    const HOST: &[u8] = b"[core]\npager = less\n[remote \"origin\"]\nurl = https://u:p@h/r\n";
    let Some(guest) = config::parse(file) else { return false };
    let host = config::parse(HOST).expect("it is sound");
    let destination = settings::Destination { text: HOST, is_new: false, inherited: &[] };
    if let Some(merged) = destination.merge(&settings::shown(&host), &guest) {
        let mut merged = config::parse(&merged).expect("what the host gets is sound");
        merged.retain(|it| {
            it.key.is_among("core.pager core.fsmonitor include.path remote.*.url remote.*.pushurl")
        });
        assert_eq!(merged, host);
    }
    true
}

//! An HTTP relay that adds credentials to requests and masks them in replies.
//!
//! An `Editor` checks and rewrites each request. Nothing here knows of rules, secrets or proxies.

mod coding;
mod framing;
mod grpc;
pub mod http1;
pub mod http2;
mod mask;
mod message;
mod reply;
mod websocket;
mod zstd;

pub use framing::Reader;
pub use message::Request;

/// No secret that is shorter is searched for, since ordinary data would have it by chance.
pub const MIN_SECRET: usize = 12;
/// The most of a request's or a reply's head, or of its trailers.
const MAX_HEAD: usize = 128 << 10;

/// Each form of a credential that a reply must not show. None is empty or has a control character.
pub type Secrets = Vec<Vec<u8>>;

/// Whether masking `value` is sure to leave ordinary data alone. A word or a number needs to be longer.
pub fn can_be_masked(value: &[u8]) -> bool {
    let is_plain = value.iter().all(u8::is_ascii_alphabetic) || value.iter().all(u8::is_ascii_digit);
    value.len() >= if is_plain { 16 } else { MIN_SECRET } && !value.iter().any(u8::is_ascii_control)
}

/// The answer to a request that is not passed on.
pub struct Denial {
    pub status: http::StatusCode,
    pub reason: &'static str,
}

pub trait Editor: Send + Sync {
    fn edit(&self, request: &mut Request) -> Result<Secrets, Denial>;
    /// Whether the guest may have a reply with this status.
    fn admit(&self, _status: u16) -> Result<(), Denial> {
        Ok(())
    }
    /// Tells the user why a request or a reply was not relayed.
    fn report_error(&self, reason: &str);
}

impl Denial {
    fn body(&self) -> String {
        format!("cloison: {}\n", self.reason)
    }
}

/// The editor's verdict, after the changes that keep the reply searchable.
fn prepare(editor: &dyn Editor, request: &mut Request) -> Result<Secrets, Denial> {
    if ["CONNECT", "TRACE"].iter().any(|method| request.method.eq_ignore_ascii_case(method)) {
        let reason = "CONNECT and TRACE are not passed on";
        return Err(Denial { status: http::StatusCode::NOT_IMPLEMENTED, reason });
    }
    let secrets = editor.edit(request)?;
    if !secrets.is_empty() {
        coding::restrict_accepted_codings(&mut request.fields);
        // Without the offer of permessage-deflate, messages come as they are.
        request.fields.remove("sec-websocket-extensions");
    }
    Ok(secrets)
}

/// An error that is reported to the user, unlike an ordinary connection failure.
#[derive(Debug)]
struct Fault(&'static str);

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Fault {}

fn fault(reason: &'static str) -> std::io::Error {
    std::io::Error::other(Fault(reason))
}

fn report_fault(error: &std::io::Error, editor: &dyn Editor) {
    if let Some(Fault(reason)) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
        editor.report_error(reason);
    }
}

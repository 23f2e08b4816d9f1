//! A connection to a kernel's shell and IOPub channels, in Jupyter's messaging protocol.

use super::zmtp::Socket;
use crate::serve::tokens;
use bytes::Bytes;
use ring::hmac;
use serde::Deserialize;
use serde_json::{Value, json};
use std::io::{Error, ErrorKind, Result};
use std::time::Duration;
use tokio::net::UnixStream;
use tokio::time::timeout;

const DELIMITER: &[u8] = b"<IDS|MSG>";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a status that comes with a reply may lag behind it.
const SUBSCRIPTION_TIMEOUT: Duration = Duration::from_millis(20);

pub struct Connection {
    shell: Socket,
    iopub: Socket,
    key: hmac::Key,
    session: String,
}

/// Its signature is not checked: the guest has the key.
pub struct Message {
    pub kind: String,
    /// The id of the request that caused it.
    pub parent: String,
    pub content: Bytes,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    msg_id: String,
    msg_type: String,
}

fn parse(frames: Vec<Bytes>) -> Result<Message> {
    let start = frames.iter().position(|frame| frame == DELIMITER).unwrap_or(frames.len());
    let [_, _signature, header, parent, _metadata, content, ..] = &frames[start..] else {
        return Err(Error::new(ErrorKind::InvalidData, "a message lacks a part"));
    };
    let (header, parent): (Header, Header) =
        (serde_json::from_slice(header)?, serde_json::from_slice(parent)?);
    Ok(Message { kind: header.msg_type, parent: parent.msg_id, content: content.clone() })
}

impl Connection {
    pub async fn open(shell: UnixStream, iopub: UnixStream, key: &str) -> Result<Self> {
        let sockets = async { tokio::try_join!(Socket::open(shell, "DEALER"), Socket::open(iopub, "SUB")) };
        let (shell, mut iopub) = timeout(HANDSHAKE_TIMEOUT, sockets).await??;
        iopub.subscribe().await?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes());
        Ok(Self { shell, iopub, key, session: tokens::new_id() })
    }

    /// A subscription is not acknowledged, and what is published before it holds is lost. So this asks until it hears the
    /// kernel go busy or idle for a request. It also waits for a cell that an earlier connection has left running.
    pub async fn wait_until_subscribed(&mut self) -> Result<()> {
        loop {
            let (id, mut is_heard) = (self.request("kernel_info_request", json!({})).await?, false);
            loop {
                let message = self.receive().await?;
                is_heard |= message.kind == "status";
                if message.parent == id && message.kind == "kernel_info_reply" {
                    break;
                }
            }
            if is_heard || timeout(SUBSCRIPTION_TIMEOUT, self.iopub.receive()).await.is_ok() {
                return Ok(());
            }
        }
    }

    /// Returns the request's id.
    async fn request(&mut self, kind: &str, content: Value) -> Result<String> {
        let id = tokens::new_id();
        let header = json!({
            "msg_id": id, "msg_type": kind, "session": self.session, "username": "cloison", "version": "5.3",
            "date": humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string(),
        });
        let (header, content) = (header.to_string(), content.to_string());
        let parts = [header.as_bytes(), b"{}", b"{}", content.as_bytes()];
        let tag = hmac::sign(&self.key, &parts.concat());
        let signature = String::from_iter(tag.as_ref().iter().map(|byte| format!("{byte:02x}")));
        self.shell.send(&[&[DELIMITER, signature.as_bytes()], &parts[..]].concat()).await?;
        Ok(id)
    }

    /// Queues code, and returns the request's id. Silent code is not counted.
    pub async fn execute(&mut self, code: &str, is_silent: bool) -> Result<String> {
        let content = json!({
            "code": code, "silent": is_silent, "store_history": !is_silent, "user_expressions": {},
            "allow_stdin": false, "stop_on_error": false,
        });
        self.request("execute_request", content).await
    }

    /// From either channel. Nothing is lost if the future is dropped.
    pub async fn receive(&mut self) -> Result<Message> {
        parse(tokio::select! {
            biased;
            frames = self.iopub.receive() => frames?,
            frames = self.shell.receive() => frames?,
        })
    }
}

//! The files of `COPY` steps. Each upload becomes an image in the cache of build steps, so nothing is unpacked on the host.

use super::source;
use crate::build;
use crate::failure::Failure;
use crate::image::{Image, Store};
use crate::serve::{Error, Result, blocking, tokens};
use crate::text::sha256;
use axum::body::Body;
use axum::http::StatusCode;
use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::json;
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::time::{Duration, Instant};
use tokio::runtime::Handle;

/// Of the tar, once it is decompressed.
const MAX_SIZE: u64 = 8 << 30;
const MAX_PENDING: usize = 4096;
const URL_LIFETIME: Duration = Duration::from_secs(3600);
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// For the digest of each token that has not been used, the files' hash and when the token was made.
#[derive(Default)]
pub struct Uploads(Mutex<HashMap<String, (String, Instant)>>);

/// A body, for a thread that may block.
struct BodyReader {
    body: axum::body::BodyDataStream,
    chunk: Bytes,
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            match Handle::current().block_on(tokio::time::timeout(IDLE_TIMEOUT, self.body.next()))? {
                Some(chunk) => self.chunk = chunk.map_err(io::Error::other)?,
                None => return Ok(0),
            }
        }
        (&self.chunk.split_to(buffer.len().min(self.chunk.len()))[..]).read(buffer)
    }
}

/// The hash is the client's own, and cannot be checked.
fn key(hash: &str) -> String {
    json!(["upload", hash]).to_string()
}

pub fn find(store: &Store, hash: &str) -> anyhow::Result<Option<Image>> {
    store.cached_step(&key(hash))
}

fn store(hash: &str, body: Body) -> anyhow::Result<()> {
    let mut body = BufReader::new(BodyReader { body: body.into_data_stream(), chunk: Bytes::new() });
    let tar: Box<dyn Read> = match body.fill_buf()?.first() {
        Some(0x1f) => Box::new(flate2::bufread::MultiGzDecoder::new(body)),
        _ => Box::new(body),
    };
    let (store, mut tar) = (Store::open()?, tar.take(MAX_SIZE));
    let layers = build::add_layer(&store, &[], &mut tar, None);
    anyhow::ensure!(tar.limit() > 0, "it is larger than {} GiB", MAX_SIZE >> 30);
    store.cache_step(&key(hash), &source::add_image(&store, &layers?, json!({}))?)
}

impl Uploads {
    /// A token that is good for one upload.
    pub fn offer(&self, hash: String) -> Result<String> {
        let mut pending = self.0.lock();
        pending.retain(|_, (_, made)| made.elapsed() < URL_LIFETIME);
        if hash.len() > 128 {
            return Err(Error::bad_request("the hash is too long"));
        } else if pending.len() >= MAX_PENDING {
            // The SDKs ask for a URL even when they will not use it.
            let oldest = pending.iter().min_by_key(|(_, (_, made))| *made).map(|(digest, _)| digest.clone());
            oldest.map(|oldest| pending.remove(&oldest));
        }
        let token = tokens::new_token();
        pending.insert(sha256(&[token.as_bytes()]), (hash, Instant::now()));
        Ok(token)
    }

    pub fn has_offered(&self, token: &str) -> bool {
        self.0.lock().contains_key(&sha256(&[token.as_bytes()]))
    }

    pub async fn receive(&self, token: &str, body: Body) -> Result<StatusCode> {
        let offered = self.0.lock().remove(&sha256(&[token.as_bytes()]));
        let (hash, _) = offered
            .filter(|(_, made)| made.elapsed() < URL_LIFETIME)
            .ok_or_else(|| Error::forbidden("the URL is wrong, has been used, or has expired"))?;
        let stored = blocking(move || store(&hash, body)).await;
        stored.map_err(|error| Error::bad_request(format!("the upload: {}", Failure::from(error))))?;
        Ok(StatusCode::OK)
    }
}

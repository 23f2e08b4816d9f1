//! The parts of a `multipart/form-data` body.
//!
//! multer buffers all that its stream has ready, and any length of headers. So it gets a chunk only when it cannot go on
//! without one, and only so many for each step.

use super::body::RequestBody;
use crate::serve::{Error, Result};
use bytes::Bytes;
use futures_util::FutureExt;
use multer::Field;
use std::convert::Infallible;
use tokio::sync::mpsc;

/// The most bytes that may come before a part's data does.
const MAX_HEAD: usize = 1 << 20;

pub struct Multipart<'a> {
    parser: multer::Multipart<'static>,
    feed: Feed<'a>,
}

struct Feed<'a> {
    body: &'a mut RequestBody,
    /// `None` once the body has ended.
    chunks: Option<mpsc::UnboundedSender<Bytes>>,
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::bad_request(format!("invalid multipart body: {cause}"))
}

impl<'a> Multipart<'a> {
    pub fn new(content_type: &str, body: &'a mut RequestBody) -> Result<Self> {
        let boundary = multer::parse_boundary(content_type).map_err(invalid)?;
        let (chunks, mut receiver) = mpsc::unbounded_channel();
        let stream = futures_util::stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|chunk| chunk.map(Ok::<Bytes, Infallible>))
        });
        Ok(Self {
            parser: multer::Multipart::new(stream, boundary),
            feed: Feed { body, chunks: Some(chunks) },
        })
    }

    /// The part before must have been read to its end and dropped.
    pub async fn next_part(&mut self) -> Result<Option<Field<'static>>> {
        self.feed.drive(self.parser.next_field()).await
    }

    pub async fn next_chunk(&mut self, part: &mut Field<'static>) -> Result<Option<Bytes>> {
        self.feed.drive(part.chunk()).await
    }
}

impl Feed<'_> {
    async fn drive<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> Result<T> {
        // Otherwise the channel could seem empty when tokio wants the task to yield.
        let (mut step, mut fed) = (std::pin::pin!(tokio::task::unconstrained(step)), 0);
        loop {
            if let Some(outcome) = step.as_mut().now_or_never() {
                return outcome.map_err(invalid);
            }
            let chunks = self.chunks.as_ref().ok_or_else(|| invalid("it is cut short"))?;
            if fed > MAX_HEAD {
                return Err(invalid("a part's headers are too long"));
            }
            match self.body.next_in_time().await? {
                Some(chunk) => {
                    fed += chunk.len();
                    chunks.send(chunk).map_err(invalid)?;
                }
                None => self.chunks = None,
            }
        }
    }
}

//! HTTP content codings: decoding in bounded pieces, and encoding again.

use super::fault;
use super::message::Fields;
use super::zstd::Zstd;
use bytes::{Buf, BytesMut};
use compression_codecs::core::Level;
use compression_codecs::core::util::{PartialBuffer, WriteBuffer};
use compression_codecs::*;
use std::io;

const PIECE: usize = 32 << 10;
/// How many codings one body may have.
const MAX_STACKED: usize = 3;
const NO_MEMORY: &str = "the network gofer has no memory left to search a compressed reply";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coding {
    Gzip,
    /// What HTTP calls deflate.
    Zlib,
    /// What some servers send under that name.
    Deflate,
    Brotli,
    Zstd,
}

impl Coding {
    fn named(name: &[u8]) -> Option<Self> {
        match &name.to_ascii_lowercase()[..] {
            b"gzip" | b"x-gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Zlib),
            b"br" => Some(Self::Brotli),
            b"zstd" => Some(Self::Zstd),
            _ => None,
        }
    }

    /// The codings that these fields list, in the order of their application. Any other name is taken to change nothing.
    pub fn listed(fields: &Fields, names: &[&str]) -> Vec<Self> {
        names.iter().flat_map(|name| fields.list(name)).filter_map(Self::named).take(MAX_STACKED).collect()
    }

    fn decoder(self) -> io::Result<Box<dyn DecodeV2 + Send>> {
        Ok(match self {
            Self::Gzip => Box::new(GzipDecoder::new()),
            Self::Zlib => Box::new(ZlibDecoder::new()),
            Self::Deflate => Box::new(DeflateDecoder::new()),
            Self::Brotli => Box::new(BrotliDecoder::new()),
            Self::Zstd => Box::new(Zstd(zstd::stream::raw::Decoder::new()?)),
        })
    }

    fn encoder(self) -> io::Result<Box<dyn EncodeV2 + Send>> {
        Ok(match self {
            Self::Gzip => Box::new(GzipEncoder::new(Level::Fastest.into())),
            Self::Zlib => Box::new(ZlibEncoder::new(Level::Fastest.into())),
            Self::Deflate => Box::new(DeflateEncoder::new(Level::Fastest.into())),
            Self::Brotli => {
                Box::new(BrotliEncoder::new(brotli::params::EncoderParams::default().quality(Level::Fastest)))
            }
            Self::Zstd => Box::new(Zstd(zstd::stream::raw::Encoder::new(1)?)),
        })
    }
}

/// Leaves a request offering only the codings that can be undone here.
pub fn restrict_accepted_codings(fields: &mut Fields) {
    // A part of a compressed body cannot be decoded.
    if fields.has("range") {
        return fields.set("Accept-Encoding", "identity");
    }
    let is_known = |offer: &&[u8]| {
        let name = offer.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii();
        Coding::named(name).is_some() || name.eq_ignore_ascii_case(b"identity")
    };
    for name in ["Accept-Encoding", "grpc-accept-encoding", "connect-accept-encoding"] {
        if !fields.list(name).all(|offer| is_known(&offer)) {
            let known = fields.list(name).filter(is_known).collect::<Vec<_>>().join(&b","[..]);
            fields.set(name, if known.is_empty() { b"identity".into() } else { known });
        }
    }
}

struct Stage {
    coding: Coding,
    /// Made at the first byte, which tells the two kinds of deflate apart.
    codec: Option<Box<dyn DecodeV2 + Send>>,
    input: BytesMut,
    /// A whole stream has been decoded, and nothing of another.
    is_whole: bool,
    is_between_streams: bool,
    has_failed: bool,
}

impl Stage {
    /// Decodes one piece. `None` if more input is needed.
    fn step(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.has_failed {
            self.input.clear();
            // Clients ignore what follows the end.
            return if self.is_whole { Ok(None) } else { Err(io::ErrorKind::InvalidData.into()) };
        }
        let codec = match (&mut self.codec, self.input.first()) {
            (Some(codec), _) if !self.is_between_streams => codec,
            (_, None) => return Ok(None),
            (codec, Some(first)) => {
                if self.coding == Coding::Zlib && first & 0x8f != 8 {
                    self.coding = Coding::Deflate;
                }
                codec.insert(self.coding.decoder()?)
            }
        };
        let mut piece = vec![0; PIECE];
        let (mut input, mut output) =
            (PartialBuffer::new(&self.input[..]), WriteBuffer::new_initialized(&mut piece));
        let outcome = match codec.decode(&mut input, &mut output) {
            // A client could decode it all the same, so it must not pass unsearched.
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => return Err(fault(NO_MEMORY)),
            outcome => outcome,
        };
        let (taken, made) = (input.written_len(), output.written_len());
        // Some decoders report empty input as an error. The output from before a real error is still returned.
        self.has_failed = !self.input.is_empty() && (outcome.is_err() || taken + made == 0);
        self.is_between_streams = matches!(outcome, Ok(true));
        self.is_whole = self.is_between_streams || self.is_whole && made == 0;
        self.input.advance(taken);
        piece.truncate(made);
        Ok((taken + made > 0 || self.has_failed).then_some(piece))
    }
}

/// The coding that was applied first comes first.
pub struct Decoder(Vec<Stage>);

impl Decoder {
    pub fn new(codings: &[Coding]) -> Self {
        let stage = |coding: &Coding| Stage {
            coding: *coding,
            codec: None,
            input: BytesMut::new(),
            is_whole: false,
            is_between_streams: false,
            has_failed: false,
        };
        Self(codings.iter().map(stage).collect())
    }

    pub fn push(&mut self, coded: &[u8]) {
        self.0.last_mut().into_iter().for_each(|stage| stage.input.extend_from_slice(coded));
    }

    /// The next piece, which may be empty. `None` once all that was pushed has been decoded. The error is `InvalidData` if
    /// no client could decode it either.
    pub fn pull(&mut self) -> io::Result<Option<Vec<u8>>> {
        for index in 0..self.0.len() {
            let Some(piece) = self.0[index].step()? else { continue };
            let Some(inner) = index.checked_sub(1) else { return Ok(Some(piece)) };
            self.0[inner].input.extend_from_slice(&piece);
            return Ok(Some(Vec::new()));
        }
        Ok(None)
    }

    pub fn is_whole(&self) -> bool {
        self.0.iter().all(|stage| stage.is_whole)
    }

    /// An encoder for the codings that this decoder has found.
    pub fn encoder(&self) -> io::Result<Encoder> {
        self.0.iter().map(|stage| stage.coding.encoder()).collect::<Result<_, _>>().map(Encoder)
    }
}

pub struct Encoder(Vec<Box<dyn EncodeV2 + Send>>);

impl Encoder {
    /// All of `data` can be decoded from what this and the earlier calls have returned.
    pub fn encode(&mut self, mut data: Vec<u8>, is_last: bool) -> io::Result<Vec<u8>> {
        for codec in &mut self.0 {
            let (mut input, mut coded, mut piece) =
                (PartialBuffer::new(&data[..]), Vec::new(), vec![0; PIECE]);
            let mut is_done = data.is_empty() && !is_last;
            while !is_done {
                let mut output = WriteBuffer::new_initialized(&mut piece);
                match (input.unwritten(), is_last) {
                    ([_, ..], _) => codec.encode(&mut input, &mut output)?,
                    ([], false) => is_done = codec.flush(&mut output)?,
                    ([], true) => is_done = codec.finish(&mut output)?,
                }
                coded.extend_from_slice(output.written());
            }
            data = coded;
        }
        Ok(data)
    }
}

#[cfg(test)]
mod tests {
    use super::Coding::{Brotli, Deflate, Gzip, Zlib, Zstd};
    use super::*;

    fn drain(decoder: &mut Decoder) -> Vec<u8> {
        std::iter::from_fn(|| decoder.pull().unwrap()).flatten().collect()
    }

    #[test]
    fn each_piece_can_be_decoded_as_soon_as_it_is_written() {
        let long: Vec<_> =
            (0..40_000u32).flat_map(|it| it.wrapping_mul(2_654_435_761).to_le_bytes()).collect();
        for codings in [&[Gzip][..], &[Zlib], &[Deflate], &[Brotli], &[Zstd], &[Gzip, Brotli]] {
            let named: Vec<_> = codings.iter().map(|it| if *it == Deflate { Zlib } else { *it }).collect();
            let (mut encoder, mut decoder) = (Decoder::new(codings).encoder().unwrap(), Decoder::new(&named));
            for (piece, is_last) in
                [(&b"first"[..], false), (&long, false), (&[0; 200_000], false), (b"end", true)]
            {
                assert!(!decoder.is_whole());
                let coded = encoder.encode(piece.into(), is_last).unwrap();
                let decode = |part| {
                    decoder.push(part);
                    drain(&mut decoder)
                };
                assert!(coded.chunks(997).flat_map(decode).eq(piece.iter().copied()));
            }
            assert!(decoder.is_whole());
        }
    }

    #[test]
    fn members_follow_each_other_and_padding_is_overlooked() {
        let mut decoder = Decoder::new(&[Gzip]);
        for member in ["one", "two"] {
            decoder.push(&decoder.encoder().unwrap().encode(member.into(), true).unwrap());
        }
        decoder.push(&[0; 20]);
        assert!(drain(&mut decoder) == b"onetwo" && decoder.is_whole());
    }
}

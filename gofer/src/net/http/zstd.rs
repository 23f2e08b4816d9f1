//! Implements the other codecs' traits for Zstandard. The codec crate's own support needs a zstd release whose licence
//! .deny.toml does not allow.

use compression_codecs::core::util::{PartialBuffer, WriteBuffer};
use compression_codecs::{DecodeV2, EncodeV2};
use std::io;
use zstd::stream::raw::{Decoder, Encoder, InBuffer, Operation, OutBuffer};

pub struct Zstd<T>(pub T);

/// Whether the step says that nothing remains.
fn writing(
    output: &mut WriteBuffer<'_>,
    step: impl FnOnce(&mut OutBuffer<'_, [u8]>) -> io::Result<usize>,
) -> io::Result<bool> {
    let mut room = OutBuffer::around(output.initialize_unwritten());
    let (remaining, written) = (step(&mut room), room.pos());
    output.advance(written);
    Ok(remaining? == 0)
}

impl<T: Operation> Zstd<T> {
    fn run(&mut self, input: &mut PartialBuffer<&[u8]>, output: &mut WriteBuffer<'_>) -> io::Result<bool> {
        let mut rest = InBuffer::around(input.unwritten());
        let (outcome, taken) = (writing(output, |room| self.0.run(&mut rest, room)), rest.pos());
        input.advance(taken);
        // The crate gives only the text of an error.
        let lacks_memory = |error: &io::Error| error.to_string().contains("memory");
        outcome.map_err(|error| if lacks_memory(&error) { io::ErrorKind::OutOfMemory.into() } else { error })
    }
}

impl DecodeV2 for Zstd<Decoder<'static>> {
    fn reinit(&mut self) -> io::Result<()> {
        self.0.reinit()
    }

    fn decode(&mut self, input: &mut PartialBuffer<&[u8]>, output: &mut WriteBuffer<'_>) -> io::Result<bool> {
        self.run(input, output)
    }

    fn flush(&mut self, output: &mut WriteBuffer<'_>) -> io::Result<bool> {
        writing(output, |room| self.0.flush(room))
    }

    fn finish(&mut self, output: &mut WriteBuffer<'_>) -> io::Result<bool> {
        DecodeV2::flush(self, output)
    }
}

impl EncodeV2 for Zstd<Encoder<'static>> {
    fn encode(&mut self, input: &mut PartialBuffer<&[u8]>, output: &mut WriteBuffer<'_>) -> io::Result<()> {
        self.run(input, output).map(drop)
    }

    fn flush(&mut self, output: &mut WriteBuffer<'_>) -> io::Result<bool> {
        writing(output, |room| self.0.flush(room))
    }

    fn finish(&mut self, output: &mut WriteBuffer<'_>) -> io::Result<bool> {
        writing(output, |room| self.0.finish(room, true))
    }
}

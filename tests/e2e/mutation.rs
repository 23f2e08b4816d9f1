//! Seeded damage to the fuzzers' samples.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use std::cell::Cell;

const CASES: u32 = 3000;

pub fn samples(target: &str) -> Vec<Vec<u8>> {
    let files =
        std::fs::read_dir(format!("{}/tests/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut samples: Vec<_> = files.map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
    samples.sort();
    samples
}

fn damage(bytes: &mut Vec<u8>, (kind, [place, other], byte): (u8, [Index; 2], u8)) {
    let [at, from] = [place, other].map(|index| index.index(bytes.len() + 1));
    let end = bytes.len().min(at + 8);
    match kind {
        0 => bytes.insert(at, byte),
        1 => bytes[at..end].fill(byte),
        2 => drop(bytes.drain(at..end.min(at + 1 + usize::from(byte % 8)))),
        3 => bytes.truncate(at),
        4 => drop(bytes.splice(from..from, bytes[at..end].to_vec())),
        _ => bytes.get_mut(at).into_iter().for_each(|own| *own = byte),
    }
}

/// `property` panics if it does not hold, and says whether the parser accepted the input.
pub fn check(property: fn(&[u8]) -> bool, samples: &[Vec<u8>]) {
    assert!(samples.iter().all(|sample| property(sample)), "a sample is refused");
    let byte = prop_oneof![any::<u8>(), select(&b"\0\x01\x7f\x80\xff\n\r\"\\ "[..])];
    let edits = vec((0..8u8, any::<[Index; 2]>(), byte), 1..5);
    let inputs = (select(samples.to_vec()), edits).prop_map(|(mut bytes, edits)| {
        edits.into_iter().for_each(|edit| damage(&mut bytes, edit));
        bytes
    });
    let config = Config { cases: CASES, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let accepted = Cell::new(0);
    let count = |input: Vec<u8>| {
        accepted.set(accepted.get() + u32::from(property(&input)));
        Ok(())
    };
    runner.run(&inputs, count).unwrap();
    assert!((1..CASES).contains(&accepted.get()), "the damage is too light or too heavy");
}

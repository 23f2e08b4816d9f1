//! The records of a snapshot's state, read as docs/reference/snapshot-format.md describes them.

use super::{STORE, read_note, save_ready, script};
use crate::harness::*;
use ciborium::Value;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use std::fs;
use std::path::{Path, PathBuf};

const HEADER_SIZE: usize = "cloison state\n".len() + 4;

#[derive(Clone)]
struct Record {
    number: u32,
    kind: String,
    fields: Value,
}

fn read(directory: &Path) -> Vec<Record> {
    let state = fs::read(directory.join("state")).unwrap();
    let (mut rest, mut records) = (&state[HEADER_SIZE..], Vec::new());
    while !rest.is_empty() {
        let mut take = |count| rest.split_off(..count).unwrap();
        let [number, length] = [take(4), take(4)].map(|it| u32::from_le_bytes(it.try_into().unwrap()));
        let kind_length = take(1)[0].into();
        let kind = str::from_utf8(take(kind_length)).unwrap().into();
        records.push(Record { number, kind, fields: ciborium::from_reader(take(length as usize)).unwrap() });
    }
    records
}

/// Replaces the records, and gives the manifest their checksum.
fn write(directory: &Path, records: &[Record]) {
    let mut state = fs::read(directory.join("state")).unwrap();
    state.truncate(HEADER_SIZE);
    for Record { number, kind, fields } in records {
        let mut bytes = Vec::new();
        ciborium::into_writer(fields, &mut bytes).unwrap();
        let [number, length] = [*number, bytes.len() as u32].map(u32::to_le_bytes);
        state.extend([&number[..], &length, &[kind.len() as u8], kind.as_bytes(), &bytes].concat());
    }
    let mut manifest: serde_json::Value =
        serde_json::from_slice(&fs::read(directory.join("manifest.json")).unwrap()).unwrap();
    manifest["state"] = serde_json::json!({"size": state.len(), "crc32": crc32fast::hash(&state)});
    let manifest = manifest.to_string();
    fs::write(directory.join("state"), state).unwrap();
    fs::write(directory.join("manifest.crc32"), format!("{:08x}\n", crc32fast::hash(manifest.as_bytes())))
        .unwrap();
    fs::write(directory.join("manifest.json"), manifest).unwrap();
}

fn field<'a>(map: &'a mut Value, name: &str) -> &'a mut Value {
    &mut map.as_map_mut().unwrap().iter_mut().find(|(key, _)| key.as_text() == Some(name)).unwrap().1
}

fn processor(records: &mut [Record]) -> &mut Value {
    field(&mut records.iter_mut().find(|it| it.number == 0).unwrap().fields, "processor")
}

seccomp_test!(a_missing_feature_of_the_processor_is_named, |scene| {
    let directory = save_ready(scene);
    let mut records = read(&directory);
    field(processor(&mut records), "flags").as_array_mut().unwrap().push("avx1024".into());
    write(&directory, &records);
    read_note(scene, "ready").assert_refused(125, "lacks these features that the snapshot's had: avx1024");
});

/// Imports tests/samples/snapshot-1 as `sample`.
fn import_sample(scene: &Scene) -> PathBuf {
    let mut own = read(&save_ready(scene));
    scene.write("../sample.gz", include_bytes!("../../samples/snapshot-1/snapshot.gz"));
    scene.write("../image.gz", include_bytes!("../../samples/snapshot-1/image.tar.gz"));
    script(
        scene,
        "cloison image load -i ../image.gz; gzip -d <../sample.gz | cloison snapshot import - sample",
    )
    .output();
    // The sample uses only what every x86-64 processor has, and must run on whichever the tests have.
    let directory = scene.path(STORE).join("named/sample");
    let mut records = read(&directory);
    *processor(&mut records) = processor(&mut own).clone();
    write(&directory, &records);
    directory
}

test!(the_sample_of_format_1_goes_on, |scene| {
    import_sample(scene);
    assert_eq!(script(scene, "echo | cloison do --from sample").output(), "as it was");
});

fn values<'a>(value: &'a mut Value, all: &mut Vec<&'a mut Value>) {
    match value {
        Value::Map(entries) => entries.iter_mut().for_each(|(_, value)| values(value, all)),
        Value::Array(items) => items.iter_mut().for_each(|item| values(item, all)),
        value => all.push(value),
    }
}

/// Changes one value, and keeps its type so that the record still parses.
fn damage(records: &mut [Record], random: &mut TestRng) -> String {
    let (count, mut kinds) = (records.len() as u64, Vec::from_iter(records.iter().map(|it| it.kind.clone())));
    kinds.sort();
    kinds.dedup();
    let kind = kinds.swap_remove(random.random_range(..kinds.len()));
    let mut all = Vec::new();
    records.iter_mut().filter(|it| it.kind == kind).for_each(|it| values(&mut it.fields, &mut all));
    let index = random.random_range(..all.len());
    let (value, reference) = (all.swap_remove(index), random.random_range(..count));
    let numbers =
        [0, 1, reference, reference, 255, 65535, i32::MAX as u64, u32::MAX.into(), i64::MAX as u64, u64::MAX];
    let before = format!("{value:.9?}");
    match value {
        Value::Integer(_) | Value::Null => *value = numbers[random.random_range(..numbers.len())].into(),
        Value::Bool(flag) => *flag = !*flag,
        Value::Bytes(bytes) if !bytes.is_empty() && random.random() => bytes.fill(0xff),
        Value::Bytes(bytes) => bytes.resize([0, 1, 5000][random.random_range(..3usize)], b'/'),
        Value::Text(text) => text.clear(),
        _ => {}
    }
    format!("value {index} of {kind}: {before:.60} to {:.60}", format!("{value:?}"))
}

seccomp_test!(a_damaged_record_never_causes_a_panic, |scene| {
    let number = |name| std::env::var(name).ok().map(|it| it.parse::<u32>().unwrap());
    let directory = import_sample(scene);
    let whole = read(&directory);
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[number("SEED").unwrap_or(1) as u8; 32]);
    let (mut panics, mut refused) = (Vec::new(), 0);
    for _ in 0..number("CASES").unwrap_or(40) {
        let mut records = whole.clone();
        let change = damage(&mut records, &mut random);
        write(&directory, &records);
        let outcome = script(scene, "echo | cloison do --from sample --timeout 0.5s");
        refused += u32::from(outcome.stderr.contains("damaged"));
        panics.extend(outcome.stderr.contains("panicked").then(|| format!("{change}\n{}", outcome.stderr)));
    }
    assert!(panics.is_empty() && refused > 0, "{}", panics.concat());
});

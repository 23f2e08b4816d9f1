//! Java's JKS files, which every JDK reads as a trust store whatever its own format.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN};

/// The magic number and version 2. The number of entries follows.
const HEADER: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
const TRUSTED_CERTIFICATE: u32 = 2;
/// The password of every `cacerts` file. It is used only for the checksum.
const PASSWORD: &str = "changeit";

fn entry(alias: &str, certificate: &[u8]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let (created, length) = (0u64.to_be_bytes(), (certificate.len() as u32).to_be_bytes());
    [&TRUSTED_CERTIFICATE.to_be_bytes(), &*text(alias), &created, &text("X.509"), &length, certificate]
        .concat()
}

fn store(count: u32, entries: &[u8]) -> Vec<u8> {
    let contents = [HEADER, &count.to_be_bytes(), entries].concat();
    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    PASSWORD.encode_utf16().for_each(|unit| checksum.update(&unit.to_be_bytes()));
    checksum.update(b"Mighty Aphrodite");
    checksum.update(&contents);
    [&contents, checksum.finish().as_ref()].concat()
}

pub fn new<'a>(certificates: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let entries: Vec<_> =
        certificates.enumerate().map(|(index, it)| entry(&format!("cloison-{index}"), it)).collect();
    store(entries.len() as u32, &entries.concat())
}

/// Adds a certificate to a store. `None` if the store is not a JKS file.
pub fn extended(original: &[u8], certificate: &[u8]) -> Option<Vec<u8>> {
    let (count, rest) = original.strip_prefix(HEADER)?.split_first_chunk()?;
    let (entries, _) = rest.split_last_chunk::<SHA1_OUTPUT_LEN>()?;
    Some(store(
        u32::from_be_bytes(*count).checked_add(1)?,
        &[entries, &entry("cloison", certificate)].concat(),
    ))
}

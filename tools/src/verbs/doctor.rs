//! `cloison doctor`

pub fn run() -> anyhow::Result<u8> {
    anyhow::bail!("doctor is not available yet")
}

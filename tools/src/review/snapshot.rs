//! A review as one file of a snapshot.

pub fn save(_: &std::path::Path, _: &std::fs::File) -> anyhow::Result<()> {
    anyhow::bail!("UNWRITTEN")
}

//! The `options` of a bundle's mount.

use crate::cgroup::parse_size;
use anyhow::{Context, Result, bail, ensure};
use sentry::config::MountConfig;

/// Each also has a recursive form, with an `r` before it. Here every flag is recursive.
const FLAGS: [&str; 18] = [
    "ro",
    "rw",
    "noexec",
    "exec",
    "nosuid",
    "suid",
    "nodev",
    "dev",
    "nosymfollow",
    "symfollow",
    "atime",
    "noatime",
    "relatime",
    "norelatime",
    "strictatime",
    "nostrictatime",
    "diratime",
    "nodiratime",
];
const BIND_AND_PROPAGATION: [&str; 8] =
    ["bind", "rbind", "private", "rprivate", "slave", "rslave", "unbindable", "runbindable"];
/// Flags of a superblock. Linux ignores them for a bind, and they mean nothing for files in memory.
const WITHOUT_EFFECT: [&str; 14] = [
    "defaults",
    "async",
    "sync",
    "dirsync",
    "mand",
    "nomand",
    "silent",
    "loud",
    "lazytime",
    "nolazytime",
    "iversion",
    "noiversion",
    "acl",
    "noacl",
];
/// Options of file systems that the Sentry provides. They tune the host's memory, or label files that it does not have.
const DATA_WITHOUT_EFFECT: [&str; 14] = [
    "newinstance",
    "ptmxmode",
    "nr_inodes",
    "huge",
    "mpol",
    "inode32",
    "inode64",
    "nsdelegate",
    "memory_recursiveprot",
    "seclabel",
    "context",
    "fscontext",
    "defcontext",
    "rootcontext",
];

/// What `cloison features` lists.
pub fn names() -> Vec<String> {
    let plain = FLAGS.iter().chain(&BIND_AND_PROPAGATION).chain(&WITHOUT_EFFECT).chain(&["tmpcopyup"]);
    plain.map(ToString::to_string).chain(FLAGS.map(|flag| format!("r{flag}"))).collect()
}

/// The options other than the flags of a `MountConfig`.
#[derive(Default)]
pub struct MountOptions {
    pub mode: Option<u32>,
    pub uid: u32,
    pub gid: u32,
    pub size: Option<u64>,
    pub is_copied_up: bool,
    /// It has `bind`, and not `rbind`.
    pub omits_submounts: bool,
    pub is_slave: bool,
}

impl MountOptions {
    /// Sets the flags in `config`, and returns the rest.
    pub fn parse(given: &[String], config: &mut MountConfig) -> Result<Self> {
        let has = |name| given.iter().any(|option| option == name);
        let mut options = Self { omits_submounts: has("bind") && !has("rbind"), ..Self::default() };
        given.iter().try_for_each(|option| options.add(option, config))?;
        Ok(options)
    }

    fn add(&mut self, option: &str, config: &mut MountConfig) -> Result<()> {
        let invalid = || format!("invalid option {option}");
        let plain = option.strip_prefix('r').filter(|flag| FLAGS.contains(flag)).unwrap_or(option);
        match plain.split_once('=').unwrap_or((plain, "")) {
            (name @ ("ro" | "rw"), "") => config.read_only = name == "ro",
            (name @ ("noexec" | "exec"), "") => config.no_exec = name == "noexec",
            (name @ ("nosuid" | "suid"), "") => config.no_suid = name == "nosuid",
            (name @ ("nodev" | "dev"), "") => config.no_dev = name == "nodev",
            (name @ ("nosymfollow" | "symfollow"), "") => config.no_symfollow = name == "nosymfollow",
            ("slave" | "rslave", "") => self.is_slave = true,
            ("private" | "rprivate" | "unbindable" | "runbindable", "") => self.is_slave = false,
            ("mode", value) => {
                self.mode = Some(u32::from_str_radix(value, 8).with_context(invalid)? & 0o7777)
            }
            ("uid", value) => self.uid = value.parse().with_context(invalid)?,
            ("gid", value) => self.gid = value.parse().with_context(invalid)?,
            ("size", value) => self.size = Some(parse_size(value).with_context(invalid)?),
            ("nr_blocks", value) => {
                let size = parse_size(value).and_then(|blocks| blocks.checked_mul(abi::memory::PAGE_SIZE));
                self.size = Some(size.with_context(invalid)?);
            }
            (name @ ("tmpcopyup" | "notmpcopyup"), "") => self.is_copied_up = name == "tmpcopyup",
            ("noswap", "") => {
                ensure!(!crate::host::has_swap(), "the option noswap needs a host without swap")
            }
            ("bind" | "rbind", "") | ("hidepid", "0" | "off") => {}
            (name, "") if FLAGS.contains(&name) || WITHOUT_EFFECT.contains(&name) => {}
            (name, _) if DATA_WITHOUT_EFFECT.contains(&name) => {}
            _ => bail!("the option {option} is not supported"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sentry::config::MountSource;

    fn parse(options: &str) -> Result<(MountOptions, MountConfig)> {
        let mut config = crate::plan::mount("/", MountSource::Proc);
        let given = Vec::from_iter(options.split(' ').map(String::from));
        Ok((MountOptions::parse(&given, &mut config)?, config))
    }

    #[test]
    fn every_listed_option_is_accepted() {
        parse(&names().join(" ")).unwrap();
    }

    #[test]
    fn the_last_of_two_opposites_holds() {
        let (options, config) = parse("rw rro noexec rexec rnosymfollow rslave rprivate rbind bind").unwrap();
        assert!(config.read_only && !config.no_exec && config.no_symfollow);
        assert!(!options.is_slave && !options.omits_submounts);
    }

    #[test]
    fn protection_that_is_missing_is_refused() {
        assert!(["hidepid=2", "subset=pid", "rshared", "idmap", "max=4"].iter().all(|it| parse(it).is_err()));
    }
}
